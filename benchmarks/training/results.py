"""Runs of the optimizers on one workload, the sweep of a rate, and a store for both on disk."""

import functools
import json
import math
import statistics
from pathlib import Path

RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0, 10.0)


class Results:
    """Held-out losses. With a `folder`, a run that is in it is not made again."""

    def __init__(self, name: str, load, contenders, folder: Path | None):
        self.load, self.contenders, self.trainers = load, contenders, {}
        self.path = folder / f"{name}.json" if folder else None
        self.losses = json.loads(self.path.read_text()) if folder and self.path.exists() else {}

    @functools.cached_property
    def workload(self):
        return self.load()

    def loss(self, name: str, setting: float, seed: int, fraction=1.0) -> float:
        """After a run that is planned for, and takes, `fraction` of the workload's steps."""
        key = "/".join([name, f"{setting:g}", str(seed), f"{fraction:g}"])
        if key not in self.losses:
            if (name, fraction) not in self.trainers:
                workload = self.workload._replace(steps=round(fraction * self.workload.steps))
                self.trainers[name, fraction] = workload.trainer(self.contenders[name])
            loss = self.trainers[name, fraction](seed, setting)
            self.losses[key] = loss if math.isfinite(loss) else math.inf
            if self.path:
                self.path.write_text(json.dumps(self.losses, indent=1))
        return self.losses[key]

    def median(self, name: str, setting: float, seeds: int, **changes) -> float:
        return statistics.median(self.loss(name, setting, seed, **changes) for seed in range(seeds))

    def best_rate(self, name: str, seeds: int, **changes) -> float:
        """Widens the sweep until the best rate lies between two worse ones."""
        best = RATES.index(self.workload.first_rate)

        def loss_at(index):
            return self.median(name, RATES[index], seeds, **changes)

        while True:
            near = range(max(best - 1, 0), min(best + 2, len(RATES)))
            loss, leader = min((loss_at(index), index) for index in near)
            if loss >= loss_at(best) and (math.isfinite(loss) or best == 0):
                return RATES[best]
            best = leader
