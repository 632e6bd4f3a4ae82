"""`optax.lbfgs` as one compiled loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.convex.measure import TARGET

MAX_STEPS = 1000


def lbfgs_loop(loss, goal):
    """One program that is told the value to stop at. It returns the steps and their log."""
    optimizer = optax.lbfgs()

    def run(params, data):
        def value_fn(params):
            return jax.vmap(loss, (None, 0))(params, data).mean()

        def step(carry):
            params, state, count, log = carry
            value, grad = optax.value_and_grad_from_state(value_fn)(params, state=state)
            updates, state = optimizer.update(
                grad, state, params, value=value, grad=grad, value_fn=value_fn
            )
            row = [optax.tree.get(state, name) for name in ("num_linesearch_steps", "value")]
            return optax.apply_updates(params, updates), state, count + 1, log.at[count].set(row)

        def unfinished(carry):
            return (optax.tree.get(carry[1], "value") > goal) & (carry[2] < MAX_STEPS)

        start = params, optimizer.init(params), 0, jnp.zeros((MAX_STEPS, 2))
        # A weak type in the state would have the step traced twice.
        start = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), start)
        return jax.lax.while_loop(unfinished, step, start)[2:]

    return jax.jit(run)


def lbfgs_passes(case):
    """To the target, or infinity if it was missed."""
    count, log = lbfgs_loop(case.problem.loss, case.goal)(case.problem.params, case.data)
    evaluations, values = np.asarray(log, float)[: int(count)].T
    return 1 + evaluations.sum() if case.gap_of(values[-1]) <= TARGET else np.inf
