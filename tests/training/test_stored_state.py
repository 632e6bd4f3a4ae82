"""Optimizer states survive orbax, and those that earlier releases saved still open.

Never regenerate a directory under stored/: if one fails to open, so do users' checkpoints.
"""

import functools
import pickle
import pickletools
from pathlib import Path

import chex
import flax.serialization
import jax
import networks
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from loops import START, bare, error, quadratic, run

import sls_jax as sls

OPT = sls.stochastic_linesearch(optax.sgd(1.0, momentum=0.5))


STORED = Path(__file__).parents[1] / "stored"
# Each with the steps that it had taken on `quadratic` when it was saved.
SAVED = {
    "scale_by_stochastic_linesearch": (bare(), 5),
    "stochastic_linesearch": (OPT, 5),
    "adam_linesearch": (sls.adam_linesearch(), 80),
    "adam_linesearch_400": (sls.adam_linesearch(400), 80),
    "accumulating_linesearch": (sls.accumulating_linesearch(), 80),
}


@functools.partial(jax.jit, static_argnums=0)
def advance(opt, x, state):
    return run(opt, loss, x, 320, state)


def restored(path, opt):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, (jax.device_put(START), opt.init(START)))


def raw(path):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path)


def loss(x, _):
    return quadratic(x)


@pytest.mark.parametrize("name", SAVED)
def test_a_restored_run_continues_bit_for_bit(tmp_path, name):
    opt = SAVED[name][0]
    halfway = advance(opt, *jax.device_put((START, opt.init(START)), jax.devices()[0]))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", halfway)
    again = jax.device_put(restored(tmp_path / "saved", opt), jax.devices()[0])
    chex.assert_trees_all_equal(advance(opt, *again), advance(opt, *halfway), strict=True)


@pytest.mark.parametrize("name", SAVED)
def test_states_of_release_0_1_open_whole_and_go_on_training(name):
    opt, steps = SAVED[name]
    saved = pickle.loads((STORED / "pickles-0.1" / f"{name}.pickle").read_bytes())
    fresh = jax.device_put((START, opt.init(START)))
    x, state = sls.upgraded(saved, fresh)
    chex.assert_trees_all_equal_shapes_and_dtypes((x, state), fresh)
    chex.assert_trees_all_equal((x, state), sls.upgraded(raw(STORED / "orbax-0.1" / name), fresh))
    if "adam" not in name:
        chex.assert_trees_all_equal(saved, (x, state), restored(STORED / "orbax-0.1" / name, opt))
    search = sls.linesearch_state(state)
    assert 0 < search.num_trials <= steps and not sls.diagnose(state).problems
    x_after, after = advance(opt, *jax.device_put((x, state), jax.devices()[0]))
    assert sls.linesearch_state(after).num_trials > search.num_trials
    assert error(sls.eval_params(after, x_after)) < min(error(x) / 10, 1e-2)
    assert "total_steps" not in str(sls.diagnose(after))


def test_new_pickles_name_only_public_paths():
    opts = [opt for opt, _ in SAVED.values()] + [sls.soap_linesearch()]
    states = [opt.init(START) for opt in opts]
    written = pickle.dumps((states, sls.diagnose(states[0]), sls.StepInfo(0.0, None, None)))
    words = {word for _, word, _ in pickletools.genops(written) if isinstance(word, str)}
    assert {word for word in words if word.startswith("sls_jax")} == {"sls_jax"}
    chex.assert_trees_all_equal(pickle.loads(written)[0], states)


def test_opens_the_state_of_release_0_1():
    x, state = restored(STORED / "stochastic_linesearch_0.1", OPT)
    search = jax.tree.map(lambda leaf: leaf.item(), sls.linesearch_state(state))._asdict()
    assert search == {
        "alpha": 0.0625,
        "delta_squared": 24.0625,
        "accepted": False,
        "reliable": False,
        "skipped": False,
        "steps_without_move": 1,
        "num_trials": 6,
        "num_skipped": 1,
        "streak": -1,
    }
    assert np.all(optax.tree.get(state, "trace") < 0)
    assert error(advance(OPT, *jax.device_put((x, state), jax.devices()[0]))[0]) < 1e-3


# What was saved after the first 200 steps of `networks.train`.
MIDWAY = {
    "adam_600": sls.adam_linesearch(600),
    "soap_600": sls.soap_linesearch(600),
    "soap": sls.soap_linesearch(),
    "clipped_adam": optax.chain(
        optax.clip_by_global_norm(1.0), sls.adam_linesearch(weight_decay=1e-3)
    ),
    "fine_tuning_600": sls.adam_linesearch(600),
    "accumulating": sls.accumulating_linesearch(),
    "stochastic": sls.stochastic_linesearch(optax.adam(1.0)),
}
STEPS = {name: sls.make_step(networks.loss, opt) for name, opt in MIDWAY.items()}


@pytest.mark.parametrize(
    ("release", "name"),
    [("489b8d5", name) for name in MIDWAY] + [("f92751b", name) for name in list(MIDWAY)[:4]],
)
def test_a_network_saved_midway_by_pickle_orbax_or_flax_goes_on(release, name):
    opt, path = MIDWAY[name], STORED / f"optimizers-{release}" / name
    saved = pickle.loads(path.with_suffix(".pickle").read_bytes())
    target = jax.device_put((networks.START, opt.init(networks.START)))
    packed = flax.serialization.msgpack_restore(path.with_suffix(".msgpack").read_bytes())
    params, state = upgraded = sls.upgraded(saved, target)
    for form in raw(path), packed, upgraded:
        chex.assert_trees_all_equal(upgraded, sls.upgraded(form, target))
    for field in "trace", "nu", "row_basis", "column_covariance":
        kept = (optax.tree.get_all_with_path(tree, field) for tree in (saved, upgraded))
        chex.assert_trees_all_equal(*([value for _, value in found] for found in kept))

    step = STEPS[name]
    if "rate" in (before := sls.metrics(saved)):
        after = sls.metrics(step(params, state, networks.X[:32], networks.Y[:32])[1])
        assert after["rate"] == pytest.approx(before["rate"], rel=0.5)
    for rows in networks.ROWS[200:]:
        params, state, _ = step(params, state, networks.X[rows], networks.Y[rows])
    assert networks.error(params, state) < 0.8 * networks.error(*saved)
    assert not sls.diagnose(state).problems


def test_a_state_with_injected_options_gains_b1_and_b2():
    saved = pickle.loads((STORED / "optimizers-f92751b" / "injected.pickle").read_bytes())
    opt = optax.inject_hyperparams(sls.adam_linesearch)(600)
    params, state = sls.upgraded(saved, (networks.START, opt.init(networks.START)))
    assert state.hyperparams["b1"] == pytest.approx(0.9) and state.count == 200
    step = sls.make_step(networks.loss, opt)
    for rows in networks.ROWS[200:]:
        params, state, _ = step(params, state, networks.X[rows], networks.Y[rows])
    assert networks.error(params) < 0.8 * networks.error(saved[0])


def test_soap_goes_on_with_the_larger_blocks_that_it_was_saved_with():
    w, saved = pickle.loads((STORED / "optimizers-f92751b" / "soap_wide.pickle").read_bytes())
    opt, target = sls.soap_linesearch(60), np.linspace(-1, 1, w.size).reshape(w.shape)
    state = sls.upgraded(saved, opt.init(w))
    assert opt.init(w).preconditioner.column_basis.shape != saved.preconditioner.column_basis.shape
    chex.assert_trees_all_equal(state.preconditioner, saved.preconditioner)
    after = run(opt, lambda w, _: ((w - target) ** 2).mean(), w, 40, state)[0]
    # It was saved just after a spike, which leaves the steps short for long.
    assert np.mean((after - target) ** 2) < 0.8 * np.mean((w - target) ** 2)


@pytest.mark.parametrize("release", ["489b8d5", "f92751b"])
def test_a_state_that_needs_upgrading_and_a_wrong_target_are_named(release):
    params, state = pickle.loads(
        (STORED / f"optimizers-{release}" / "adam_600.pickle").read_bytes()
    )
    assert not sls.diagnose(state).problems
    with pytest.raises(ValueError, match="sls.upgraded"):
        STEPS["adam_600"](params, state, networks.X, networks.Y)
    with pytest.raises(ValueError, match="optimizer and model that were saved"):
        sls.upgraded(state, MIDWAY["adam_600"].init(START))
