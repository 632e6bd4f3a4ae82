"""Products with the Hessian. The certificate, `covariance` and derivatives of fits all use them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._core.backend import cond, namespace, once
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._objective.sources import Chunk

Times = Callable[[jax.Array, Any], jax.Array]  # H times the first `count` of some rows


def product(
    function: Callable[[jax.Array], jax.Array], x: jax.Array, by_differences: bool = False
) -> Callable[[jax.Array], jax.Array]:
    """v ↦ ∇²function(x)·v. It differences the gradient if JAX cannot differentiate that again."""

    @jax.jit
    def exact(vector: jax.Array) -> jax.Array:
        # Reverse mode twice, because forward mode fails on a custom_vjp.
        return jax.grad(lambda x: jax.grad(function)(x) @ vector)(x)

    def differenced(vector: jax.Array) -> jax.Array:
        relative = jnp.sum(abs(vector / jnp.where(x == 0, 1, x))) / jnp.count_nonzero(vector)
        length = jnp.where(relative > 0, jnp.finfo(x.dtype).eps ** (1 / 3) / relative, 1)
        ends = lax.map(jax.grad(function), jnp.stack([x + length * vector, x - length * vector]))
        return ((ends[0] - ends[1]) / (2 * length)).astype(x.dtype)

    if by_differences:
        return differenced
    try:
        exact.eval_shape(x)
    except (ValueError, TypeError, NotImplementedError):  # its gradient has a loop or a callback
        return differenced
    return exact


def of_function(
    function: Callable[[jax.Array], jax.Array], x: jax.Array, together: int = 1
) -> Times:
    """The Hessian of a traced function. It multiplies every row, and so many `together`."""

    def times(rows: jax.Array, count: Any) -> jax.Array:
        def products(by_differences: bool) -> jax.Array:
            each = product(function, x, by_differences)
            return jax.vmap(each)(rows) if together >= len(rows) else lax.map(each, rows)

        found = products(False)
        return once(~jnp.isfinite(found).all(), lambda: products(True), found)

    return times


def of_sample(objective: Objective, x: jax.Array, sample: Sample) -> Times:
    """The Hessian of the sample's mean loss. Each product costs one evaluation of each example."""

    def times(rows: jax.Array, count: Any) -> jax.Array:
        xp = namespace(x)
        limits = xp.array([sample.start, sample.stop, count], jnp.int32)
        call = functools.partial(objective.call, _mean_products, x, rows, limits, sample.key)
        found = call(by_differences=False)
        # A term such as 0 ** 1.5 has a finite gradient, and a second derivative of 0 · ∞.
        return cond(xp.isfinite(found).all(), lambda: found, lambda: call(by_differences=True))

    return times


def _mean_products(
    objective: Objective,
    x: jax.Array,
    rows: jax.Array,
    limits: jax.Array,
    key: jax.Array | None,
    by_differences: bool,
) -> jax.Array:
    def add(so_far: tuple[Any, Any], _: jax.Array, chunk: Chunk) -> tuple[Any, Any]:
        (examples, sums), (batch, present) = so_far, chunk

        def total(x: jax.Array) -> jax.Array:
            return jnp.sum(jnp.where(present, objective.unpenalised.losses(x, batch), 0))

        times = product(total, objective.per_replica(x), by_differences)
        # One at a time, so that a chunk needs no more memory for a matrix than for a vector.
        sums = lax.fori_loop(0, limits[2], lambda i, sums: sums.at[i].add(times(rows[i])), sums)
        return examples + present.sum(dtype=x.dtype), sums

    empty = jnp.zeros((), x.dtype), jnp.zeros_like(rows)
    sample = Sample(limits[0], limits[1], key)
    examples, sums = objective.total(objective.sweep(add, empty, sample))
    means = sums / jnp.maximum(examples, 1)
    if objective.terms.penalty is None:
        return means
    times = product(objective.penalty, x, by_differences)
    return lax.fori_loop(0, limits[2], lambda i, means: means.at[i].add(times(rows[i])), means)
