"""What users run today. Each returns parameters, and the evaluations of one draw that it made."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from jax.flatten_util import ravel_pytree

RATES = np.float32([1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1, 3, 10, 30])


def adam(problem, steps):
    """A compiled function of (rate, seed): one new draw a step, with cosine decay."""

    @jax.jit
    def run(rate, seed):
        opt = optax.chain(optax.adam(optax.cosine_decay_schedule(1.0, steps)), optax.scale(rate))

        def step(carry, noise):
            params, state = carry
            updates, state = opt.update(jax.grad(problem.loss)(params, noise), state)
            return (optax.apply_updates(params, updates), state), None

        draws = problem.draw(jax.random.key(seed), steps)
        return jax.lax.scan(step, (problem.start, opt.init(problem.start)), draws)[0][0]

    return lambda rate, seed: (jax.block_until_ready(run(rate, seed)), steps)


def bare_gradients(problem, draws=4096, steps=8):
    """A function of the seed: a compiled loop that only draws, and takes the mean's gradient."""

    def gradient(key, params):
        noise = problem.draw(key, draws)
        return jax.grad(lambda p: jax.vmap(problem.loss, (None, 0))(p, noise).mean())(params)

    run = jax.jit(lambda keys, params: jax.lax.map(lambda key: gradient(key, params), keys))

    def timed(seed):
        jax.block_until_ready(run(jax.random.split(jax.random.key(seed), steps), problem.start))
        return problem.start, draws * steps

    return timed


def deterministic_advi(problem, draws=30):
    """A function of the seed: fixed draws and trust-ncg, after Giordano, Ingram and Broderick."""
    start, unravel = ravel_pytree(problem.start)

    def mean(x, noise):
        return jax.vmap(problem.loss, (None, 0))(unravel(x), noise).mean()

    both = jax.jit(jax.value_and_grad(mean))
    times = jax.jit(lambda x, v, noise: jax.jvp(lambda x: jax.grad(mean)(x, noise), (x,), (v,))[1])

    def run(seed):
        noise, calls = problem.draw(jax.random.key(seed), draws), []

        def counted(function, *vectors):
            calls.append(None)
            found = function(*(np.asarray(vector, start.dtype) for vector in vectors), noise)
            return jax.tree.map(
                lambda part: np.nan_to_num(np.asarray(part, float), nan=1e30), found
            )

        found = scipy.optimize.minimize(
            lambda x: counted(both, x),
            np.asarray(start, float),
            jac=True,
            hessp=lambda x, v: counted(times, x, v),
            method="trust-ncg",
            options={"maxiter": 1000},
        )
        return unravel(jnp.asarray(found.x, start.dtype)), draws * len(calls)

    return run
