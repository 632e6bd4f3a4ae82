"""The experiments of docs/theory.md, with fewer runs."""

import numpy as np
import pytest

from benchmarks import mushrooms
from benchmarks.theory import common, cost, drift, random_walk, rates, renewal, why_delta
from sls_jax import theory


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [("nonconvex", 1.8, 2.05), ("convex", 0.9, 1.05), ("strongly convex", 4, 13)],
)
def test_the_rates(kind, low, high):
    epsilons = rates.EPSILONS[kind][:5]
    for times in rates.measure(64, {kind: epsilons})[kind].values():
        fit = rates.slope(kind, epsilons, times)
        assert low < fit.low and fit.high < high
        if kind == "strongly convex":  # each factor of 100 takes as long as the one before
            steps = np.diff(times.mean(0))
            assert steps.max() < 1.25 * steps.min()


def test_the_bound_holds_and_is_nearly_tight():
    bounds = theory.renewal_reward_bound(renewal.PROBABILITIES, renewal.PHI0, renewal.DECREASE)
    measured = renewal.measure(1000)
    assert all(np.all(times.high < bounds) for times in measured.values())
    assert np.all(measured[16].low > 0.85 * bounds)


def test_the_potential_falls_though_f_rises():
    proven, loose = drift.measure(2000).values()
    assert np.all(proven.change.high < -proven.guaranteed) and np.all(loose.change.high < 0)
    assert drift.rises(loose.gap).any(1).mean() > 0.3


def test_alpha_collapses_below_one_half():
    below, above = random_walk.measure(300, 200, (0.4, 0.6)).values()
    assert random_walk.late_drift(below).mean == pytest.approx(2 * 0.4 - 1, abs=0.02)
    assert abs(random_walk.late_drift(above).mean) < 0.02 and abs(np.median(above[:, -1])) < 4


def test_without_delta_the_objective_rises():
    kept, lost = why_delta.with_and_without_delta(1000).values()
    assert kept[:, -1].max() < kept[0, 0] < lost[:, -1].mean()


def test_on_fixed_batches_alpha_vanishes(x64):
    ours, plain = why_delta.on_samples(keys=3).values()
    for (result, gap), (plain_result, plain_gap) in zip(ours, plain, strict=True):
        assert plain_result.history.alpha.min() < 1e-4 and result.history.alpha.min() > 0.1
        assert gap < plain_gap / 10


def test_samples_grow_as_the_square_where_steps_grow_as_the_logarithm():
    samples = cost.priced("strongly convex", common.PROVEN)
    assert cost.slope(cost.EPSILONS["strongly convex"], samples).mean == pytest.approx(2, abs=0.2)


def test_a_real_run_pays_dearly_for_accuracy():
    epsilons = np.array([2e-2, 2e-3])
    samples = np.median([cost.drawn("paquette-scheinberg", k, epsilons, 1e7) for k in range(5)], 0)
    assert 10 * samples[0] < samples[1] < np.inf


def test_mushrooms(shared_data):
    train, test = mushrooms.kernel_split(shared_data, seed=0)
    loss, accuracy = mushrooms.fit(
        mushrooms.OPTIMIZERS["stochastic_linesearch()"], train, test, 0, 20
    )
    assert loss < 1e-2 and accuracy > 0.999
