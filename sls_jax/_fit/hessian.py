"""Products with the Hessian. Newton's method, `covariance` and derivatives of fits all use them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._core.backend import namespace, once
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._objective.sources import Chunk

Function = Callable[[jax.Array], jax.Array]

_BLOCK_ENTRIES = 2**24  # that the products of one block may make


def product(function: Function, x: jax.Array, by_differences: bool = False) -> Function:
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


def of_function(function: Function, work: int, x: jax.Array, rows: jax.Array) -> jax.Array:
    """The Hessian of a traced function times each row. One value makes `work` numbers."""
    return _finite(lambda differences: _in_blocks(product(function, x, differences), rows, work))


def of_sample(objective: Objective, sample: Sample, x: jax.Array, rows: jax.Array) -> jax.Array:
    """The Hessian of the sample's mean loss times each row. Each costs one pass over the sample."""
    limits = namespace(x).array([sample.start, sample.stop], jnp.int32)
    arguments = x, rows, limits, sample.key
    return _finite(
        lambda differences: objective.call(
            _mean_products, *arguments, work=objective.work, by_differences=differences
        )
    )


def _finite(products: Callable[[bool], jax.Array]) -> jax.Array:
    """A term such as 0 ** 1.5 has a finite gradient, and a second derivative of 0 · ∞."""
    exact = products(False)
    return once(~namespace(exact).isfinite(exact).all(), lambda: products(True), exact)


def _in_blocks(times: Function, rows: jax.Array, work: int) -> jax.Array:
    """A block is one matrix product, which is far faster than its rows one at a time."""
    if len(rows) == 1:
        return times(rows[0])[None]
    blocks = min(len(rows), -(-len(rows) * work // _BLOCK_ENTRIES))
    if blocks <= 1:
        return jax.vmap(times)(rows)
    # Equal blocks, so that the loss is compiled once.
    padded = jnp.pad(rows, ((0, -len(rows) % blocks), (0, 0))).reshape(blocks, -1, rows.shape[1])
    return lax.map(jax.vmap(times), padded).reshape(-1, rows.shape[1])[: len(rows)]


def _mean_products(
    objective: Objective,
    x: jax.Array,
    rows: jax.Array,
    limits: jax.Array,
    key: jax.Array | None,
    work: int,
    by_differences: bool,
) -> jax.Array:
    def add(so_far: tuple[Any, Any], _: jax.Array, chunk: Chunk) -> tuple[Any, Any]:
        (examples, sums), (batch, present) = so_far, chunk

        def total(x: jax.Array) -> jax.Array:
            return jnp.sum(jnp.where(present, objective.unpenalised.losses(x, batch), 0))

        times = product(total, objective.per_replica(x), by_differences)
        return examples + present.sum(dtype=x.dtype), sums + _in_blocks(times, rows, work)

    empty = jnp.zeros((), x.dtype), jnp.zeros_like(rows)
    sample = Sample(limits[0], limits[1], key)
    examples, sums = objective.total(objective.sweep(add, empty, sample))
    means = sums / jnp.maximum(examples, 1)
    if objective.terms.penalty is None:
        return means
    return means + _in_blocks(product(objective.penalty, x, by_differences), rows, work)
