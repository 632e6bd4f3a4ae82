import dataclasses
import json

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pytest
from matplotlib import pyplot
from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event

import sls_jax as sls
from sls_jax import plot

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def fitted():
    log, data = [], np.random.default_rng(0).normal(3, 1, 2000)
    result = sls.minimize(
        lambda mean, y: (mean - y) ** 2,
        0.0,
        data,
        method="paquette-scheinberg",
        max_passes=30,
        callback=lambda state: log.append(sls.metrics(state)),
    )
    return result, log


def train(opt, steps, nan_at=-1):
    """The stacked states and the losses of a short loop."""
    step = sls.make_step(lambda w, scale: scale * jnp.sum(jnp.array([1, 9]) * w**2), opt)

    def body(carry, index):
        w, state, info = step(*carry, jnp.where(index == nan_at, jnp.nan, 1))
        return (w, state), (state, info.value)

    return jax.lax.scan(body, (jnp.ones(2), opt.init(jnp.ones(2))), jnp.arange(steps))[1]


def shares(ax):
    bars = {patch.get_label(): patch.get_data() for patch in ax.patches}
    return {name: (bar.values - bar.baseline) / 0.8 for name, bar in bars.items()}


def test_a_solver_logs_what_its_history_records(fitted):
    result, log = fitted
    for name in set(result.history._fields) - {"outcome"}:
        logged = [row[name] for row in log]
        np.testing.assert_allclose(logged, getattr(result.history, name), rtol=1e-6)
    assert json.loads(json.dumps(log[-1])) == log[-1]


def test_metrics_reach_tensorboard(tmp_path):
    opt = optax.chain(optax.clip(1.0), sls.stochastic_linesearch(init_alpha=0.25))
    scalars = sls.metrics(opt.init(jnp.ones(2)), "search/")
    with SummaryWriter(str(tmp_path)) as writer:
        for name, value in scalars.items():
            writer.add_scalar(name, value, 0)
    records, read = next(tmp_path.iterdir()).read_bytes(), {}
    while records:  # a length and its checksum, then an event and its checksum
        end = 12 + int.from_bytes(records[:8], "little")
        read |= {v.tag: v.simple_value for v in Event.FromString(records[12:end]).summary.value}
        records = records[end + 4 :]
    assert read == scalars and read["search/alpha"] == 0.25


def test_metrics_stay_flat_for_several_searches_and_for_vmap():
    def start(alpha):
        return sls.stochastic_linesearch(init_alpha=alpha).init(jnp.ones(2))

    assert sls.metrics((start(1.0), start(2.0)))["1/alpha"] == 2
    assert sls.metrics(jax.vmap(start)(jnp.array([1.0, 4.0])))["alpha/1"] == 4
    with pytest.raises(ValueError, match="no line search"):
        sls.metrics(optax.adam(1.0).init(jnp.ones(2)))
    assert jax.jit(sls.metrics)(start(0.5)) == sls.metrics(start(0.5))


def test_a_result_and_its_log_draw_the_same_five_panels(fitted):
    result, log = fitted
    for run in (result, log):
        axes = plot.history(run)
        axes[0].figure.canvas.draw()
        assert len(axes) == 5 and all(ax.get_ylabel() for ax in axes) and axes[-1].get_xlabel()
        for ax, name in zip(axes, ("value", "alpha", "delta", "gradient_size"), strict=False):
            drawn = ax.lines[0].get_ydata()
            np.testing.assert_allclose(drawn, getattr(result.history, name), rtol=1e-6)
        for name, share in shares(axes[-1]).items():
            np.testing.assert_allclose(share, result.history.outcome == name)


def test_every_form_of_a_loops_log():
    stacked, values = train(sls.stochastic_linesearch(), 12, nan_at=5)
    search = sls.linesearch_state(stacked)
    states = [jax.tree.map(lambda leaf, i=i: leaf[i], stacked) for i in range(12)]
    for log in (stacked, states, [sls.metrics(state, "a/") | {"epoch": 0} for state in states]):
        _, given = pyplot.subplots(2, 2)
        axes = plot.history(log, values, axes=given)
        assert list(axes) == list(given.ravel())
        np.testing.assert_array_equal(axes[1].lines[0].get_ydata(), search.alpha)
        drawn = shares(axes[3])
        np.testing.assert_allclose(drawn["skipped"], np.arange(12) == 5)
        np.testing.assert_allclose(drawn["reliable"] + drawn["unreliable"], search.accepted)
    assert len(plot.history(stacked)) == 3

    for arguments, keywords, message in [
        ((states[0],), {}, "a state for each step"),
        (([],), {}, "log is empty"),
        ((stacked, values[1:]), {}, "each of the 12 steps"),
        ((stacked,), {"axes": given}, "needs 3 axes"),
        (([sls.metrics((states[0], states[1]))],), {}, "several line searches"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot.history(*arguments, **keywords)


def test_a_step_without_a_trial_has_no_outcome():
    stacked, _ = train(sls.adam_linesearch(), 110)
    drawn = sum(share.sum() for share in shares(plot.history(stacked)[-1]).values())
    assert drawn == pytest.approx(int(sls.linesearch_state(stacked).num_trials[-1]))
    assert drawn < 110


@pytest.mark.parametrize("by", ["passes", "samples", "seconds"])
def test_compare_draws_each_run_against_its_cost(fitted, by):
    result, _ = fitted
    _, given = pyplot.subplots()
    ax = plot.compare({"ours": result, "peer": ([0, 1], [9, 0.25])}, by, optimum=0.5, ax=given)
    ax.figure.canvas.draw()
    (ours, peer), labels = ax.get_legend_handles_labels()
    assert ax is given and labels == ["ours", "peer"]
    costs = result.seconds if by == "seconds" else getattr(result.history, by)
    np.testing.assert_array_equal(ours.get_xdata()[:-1], costs)
    assert ours.get_ydata()[-1] == result.value - 0.5
    np.testing.assert_array_equal(peer.get_ydata(), [8.5, np.nan])


def test_compare_tells_runs_apart_without_colour(fitted):
    lines, _ = plot.compare({str(n): fitted[0] for n in range(9)}).get_legend_handles_labels()
    assert len({(line.get_linestyle(), line.get_marker()) for line in lines}) == 9


def test_compare_counts_a_stream_in_evaluations(fitted):
    runs = {"stream": dataclasses.replace(fitted[0], passes=np.nan)}
    assert plot.compare(runs).get_xlabel() == "evaluations"
    with pytest.raises(ValueError, match="no passes"):
        plot.compare(runs, "passes")
    with pytest.raises(ValueError, match="by must be one of"):
        plot.compare(runs, "epochs")
