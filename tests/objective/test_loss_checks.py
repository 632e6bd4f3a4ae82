import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sls_jax._objective.loss_checks import cost, traced

EXAMPLE = jax.ShapeDtypeStruct((1000,), np.float32)
MEGABYTES_IN_A_CHUNK = 268


def rows(loss, size=1000):
    params = jax.ShapeDtypeStruct((size,), np.float32)
    return cost(traced(loss, params, EXAMPLE, ()).jaxpr, params, EXAMPLE).rows


def outer(w, x):
    return jnp.outer(w, x).sum()  # 4 MB for each example


WAYS_TO_CALL = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda w, x: jax.lax.cond(w[0] > 0, f, lambda w, x: x[0], w, x),
}


@pytest.mark.parametrize("way", WAYS_TO_CALL)
def test_large_arrays_for_each_example_shrink_the_chunk(way):
    assert rows(WAYS_TO_CALL[way](outer)) == pytest.approx(MEGABYTES_IN_A_CHUNK / 4, rel=0.05)


@pytest.mark.parametrize("way", WAYS_TO_CALL)
@pytest.mark.parametrize("size", [7919, 10**7])
def test_a_penalty_on_many_parameters_does_not(way, size):
    assert rows(WAYS_TO_CALL[way](lambda w, x: w[:1000] @ x + jnp.sum(w**2)), size) > 30_000


def test_a_branch_on_the_example_copies_the_parameters_for_each():
    def branching(w, x):
        return jax.lax.cond(x[0] > 0, lambda: w[0], lambda: w[1])

    assert rows(branching, 10**5) == pytest.approx(MEGABYTES_IN_A_CHUNK / (4 * 0.4), rel=0.05)


def test_every_step_of_a_scan_counts():
    def recurrent(w, x):
        return jax.lax.scan(lambda state, step: (state * step, None), w, x)[0].sum()

    assert rows(recurrent) == pytest.approx(MEGABYTES_IN_A_CHUNK / 4, rel=0.05)


def test_a_loss_that_has_no_weak_reference():
    class Scaled(float):
        __slots__ = ()

        def __call__(self, w, x):
            return float(self) * outer(w, x)

    assert rows(Scaled(2)) == rows(outer)
