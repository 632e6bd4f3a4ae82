"""Each solver as its users call it. One that cannot take a fit returns None."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from jax.flatten_util import ravel_pytree

import sls_jax as sls

GRADIENT_TOLERANCE = 1e-5  # on the largest entry, as in scipy


class Answer(NamedTuple):
    params: Any
    success: bool
    status: str
    passes: float


def ours(fit, method="auto"):
    if fit.options and method != "auto":
        return None
    options = {"max_passes": fit.budget, "progress": False, **fit.options}
    try:
        result = sls.minimize(fit.loss, fit.params, fit.data, fit.args, method, **options)
    except ValueError as refusal:
        return Answer(fit.params, False, f"refused ({refusal})", 0)
    return Answer(result.params, result.success, str(result.status), result.passes)


def _mean(loss, params, data, args):
    return jax.vmap(lambda example: loss(params, example, *args))(data).mean()


@functools.partial(jax.jit, static_argnums=0)
def _lbfgs_loop(loss, params, data, args, budget):
    optimizer, value_fn = optax.lbfgs(), lambda params: _mean(loss, params, data, args)

    def step(carry):
        params, state, passes = carry
        value, grad = optax.value_and_grad_from_state(value_fn)(params, state=state)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=value_fn
        )
        passes += optax.tree.get(state, "num_linesearch_steps").astype(passes.dtype)
        return optax.apply_updates(params, updates), state, passes

    def largest(state):
        return abs(ravel_pytree(optax.tree.get(state, "grad"))[0]).max()

    def unfinished(carry):
        _, state, passes = carry
        return (passes == 1) | ((largest(state) > GRADIENT_TOLERANCE) & (passes < budget))

    start = params, optimizer.init(params), jnp.int32(1)
    params, state, passes = jax.lax.while_loop(unfinished, step, start)
    return params, largest(state) <= GRADIENT_TOLERANCE, passes


def optax_lbfgs(fit):
    if fit.options:
        return None
    params, success, passes = _lbfgs_loop(fit.loss, fit.params, fit.data, fit.args, fit.budget)
    return Answer(params, bool(success), "small gradient" if success else "gave up", int(passes))


@functools.partial(jax.jit, static_argnums=0)
def _value_and_gradient(loss, flat, like, data, args):
    unravel = ravel_pytree(like)[1]
    return jax.value_and_grad(lambda flat: _mean(loss, unravel(flat), data, args))(flat)


def scipy_lbfgsb(fit, **options):
    """An L1 penalty is made smooth in the usual way: w = u − v, with u and v at least zero."""
    start, unravel = ravel_pytree(fit.params)
    start, constants = np.asarray(start, float), jax.device_put((fit.params, fit.data, fit.args))

    def flatten(tree):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=float)

    def smooth(flat):
        value, gradient = _value_and_gradient(fit.loss, flat.astype(fit.dtype), *constants)
        return float(value), np.asarray(gradient, float)

    def split(parts):
        u, v = parts.reshape(2, -1)
        value, gradient = smooth(u - v)
        return value + l1 @ (u + v), np.append(l1 + gradient, l1 - gradient)

    infinite = np.full_like(start, np.inf)
    lower, upper = map(flatten, fit.options.get("bounds", (-infinite, infinite)))
    if "l1" in fit.options:
        l1, upper = flatten(fit.options["l1"]), np.append(upper, -lower)
        start, lower = np.append(start, -start).clip(0), 0
    found = scipy.optimize.minimize(
        split if "l1" in fit.options else smooth,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(lower, upper),
        options={"maxfun": fit.budget, **options},
    )
    flat = np.subtract(*found.x.reshape(2, -1)) if "l1" in fit.options else found.x
    return Answer(unravel(flat.astype(fit.dtype)), bool(found.success), found.message, found.nfev)


OURS = {
    "minimize": ours,
    "whitened": functools.partial(ours, method="paquette-scheinberg-whitened"),
}
PEERS = {
    "optax": optax_lbfgs,
    "scipy": scipy_lbfgsb,
    "scipy-tight": functools.partial(scipy_lbfgsb, maxcor=50, ftol=0, gtol=1e-10),
}
SOLVERS = OURS | PEERS
