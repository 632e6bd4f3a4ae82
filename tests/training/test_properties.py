"""Invariants for any sequence of values, slopes and trials, NaN and inf included."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sls_jax as sls

LARGEST = float(np.finfo(np.float32).max)
anything = st.floats(width=32) | st.sampled_from([0, 1, -1, np.nan, np.inf, -np.inf, LARGEST])
finite = st.floats(width=32, allow_nan=False, allow_infinity=False)
# Each event is repeated, so that α and δ reach their bounds.
events = st.tuples(anything, anything, anything, anything, st.sampled_from([1, 2, 150]))
options = st.fixed_dictionaries(
    {
        "init_alpha": st.sampled_from([1e-35, 1e-3, 1.0, 1e35]),
        "theta": st.floats(0.01, 0.99),
        "gamma": st.floats(1.01, 1e6),
    }
)
OPTIMIZERS = {
    "table": sls.scale_by_stochastic_linesearch,
    "fallback": functools.partial(sls.scale_by_stochastic_linesearch, gradient_fallback=True),
    "ready-made": functools.partial(sls.stochastic_linesearch, optax.adam(1.0, eps=1e-3)),
}


@functools.partial(jax.jit, static_argnums=0)
def history(name, constants, start, sequence):
    opt = OPTIMIZERS[name](**constants)

    def step(carry, event):
        (params, state), (value, grad, direction, trial) = carry, event
        keywords = {"value": value, "grad": jnp.full(2, grad), "value_fn": lambda _: trial}
        updates, after = opt.update(jnp.full(2, direction), state, params, **keywords)
        params = optax.apply_updates(params, updates)
        return (params, after), (updates, params, state, after)

    params = jnp.full(2, start, jnp.float32)
    return jax.lax.scan(step, (params, opt.init(params)), sequence)[1]


@pytest.mark.parametrize("name", OPTIMIZERS)
@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(options, finite, st.lists(events, min_size=1, max_size=8))
def test_invariants(name, constants, start, sequence):
    rows = np.repeat(np.float32(sequence)[:, :4], [event[4] for event in sequence], axis=0)
    updates, params, *states = jax.device_get(
        history(name, constants, start, np.resize(rows, (1200, 4)))
    )
    before, after = map(sls.linesearch_state, states)
    assert np.all(after.alpha > 0) and np.all(after.delta > 0)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((params, states)))
    assert not updates[~after.accepted].any()
    assert np.all((after.alpha == before.alpha) & (after.delta == before.delta) | ~after.skipped)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_step_that_overflows_is_rejected_even_if_the_loss_falls(dtype):
    opt, params = sls.scale_by_stochastic_linesearch(), jnp.full(2, np.finfo(dtype).max)
    keywords = {"value": 0.0, "grad": jnp.full(2, -1e-3), "value_fn": lambda _: -LARGEST}
    updates, state = opt.update(params, opt.init(params), params, **keywords)
    assert not state.accepted and not state.skipped and not updates.any()
