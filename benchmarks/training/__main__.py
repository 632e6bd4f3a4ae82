"""Print a table of docs/benchmarks-training.md: python -m benchmarks.training DATA TABLE"""

import argparse
import functools
from pathlib import Path

from benchmarks.convex.problems import PROBLEMS
from benchmarks.training import accumulation, cost, curves, quality
from benchmarks.training.contenders import CONTENDERS
from benchmarks.training.irregular import IRREGULAR, LATER
from benchmarks.training.pretrained import PRETRAINED
from benchmarks.training.results import Results
from benchmarks.training.varied import VARIED
from benchmarks.training.workloads import WORKLOADS, shakespeare_wide

EVERY_WORKLOAD = WORKLOADS | PRETRAINED | VARIED | IRREGULAR | LATER
EVERY_WORKLOAD |= {"shakespeare_wide": shakespeare_wide}
BOTH = ["adam_linesearch", "soap_linesearch"]
EVERY_OURS = [*BOTH, "adam_linesearch()"]
PEERS = ["Muon", "Adam@0.001", "Prodigy, cosine", "schedule-free"]
# Each table's workloads and optimizers.
TABLES = {
    "varied": (VARIED, EVERY_OURS),
    "irregular": (IRREGULAR, EVERY_OURS),
    "irregular-later": (LATER, EVERY_OURS),
    "fine-tuning": (PRETRAINED, BOTH[:1]),
    "cost": (["shakespeare", "shakespeare_wide"], BOTH),
    "first-call": (["shakespeare"], [*BOTH, "Muon"]),
    "time": (WORKLOADS, [*BOTH, *PEERS]),  # to reach tuned Adam's loss
    "plot": (["shakespeare"], [*BOTH, "Adam", "Muon"]),
    "accumulation": ([], []),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the data; see docs/benchmark-data.md")
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--only", nargs="+", choices=EVERY_WORKLOAD, help="these workloads")
    parser.add_argument("--optimizers", nargs="*", help=f"some of {', '.join(CONTENDERS)}")
    parser.add_argument("--seeds", type=int, default=1, help="how many")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the loss of each run")
    options = parser.parse_intermixed_args()
    names, columns = TABLES[options.table]
    columns = columns if options.optimizers is None else options.optimizers
    if unknown := {column.partition("@")[0] for column in columns} - CONTENDERS.keys():
        parser.error(f"there is no optimizer {unknown.pop()!r}")
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)

    def results_of(name: str) -> tuple[str, Results]:
        load = functools.partial(EVERY_WORKLOAD[name], options.folder)
        return name, Results(name, load, CONTENDERS, options.cache)

    all_results = map(results_of, options.only or names)
    if options.table == "accumulation":
        accumulation.last_iterate(PROBLEMS["a9a"](options.folder))
    elif options.table == "cost":
        cost.step_cost(all_results, columns)
    elif options.table == "first-call":
        cost.first_call(all_results, columns)
    elif options.table == "time":
        cost.time_to_target(all_results, columns, options.seeds)
    elif options.table == "plot":
        curves.draw(next(all_results)[1], columns, options.seeds)
    else:
        quality.against_adam(all_results, columns, options.seeds)


if __name__ == "__main__":
    main()
