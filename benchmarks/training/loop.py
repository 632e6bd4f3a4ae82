"""A workload, and a training loop that compiles once for all seeds and settings of an optimizer."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class Contender(NamedTuple):
    build: Callable[[int, jax.Array], optax.GradientTransformation]  # (steps, setting)
    eval_params: Callable[[Any, Any], Any] = lambda state, params: params


def take_step(optimizer, value_fn, params, state):
    value, grad = jax.value_and_grad(value_fn)(params)
    updates, state = optax.with_extra_args_support(optimizer).update(
        grad, state, params, value=value, grad=grad, value_fn=value_fn
    )
    return optax.apply_updates(params, updates), state


class Workload(NamedTuple):
    loss: Callable[[Any, Any], jax.Array]  # (params, batch) -> mean loss
    init: Callable[[jax.Array], Any]
    train: Any
    test: Any
    batch_size: int
    steps: int
    first_rate: float = 3e-3  # where the sweep of a peer's rate begins
    held_out_loss: Callable[[Any, Any], jax.Array] | None = None  # if it is not `loss`
    prepare: Callable = lambda batch, key, fraction_done: batch
    checkpoints: int = 1  # of which the best counts, for a workload that overfits

    def batch(self, data, key, fraction_done):
        rows = jax.random.randint(key, (self.batch_size,), 0, len(jax.tree.leaves(data)[0]))
        batch = jax.tree.map(lambda column: column[rows], data)
        return self.prepare(batch, jax.random.fold_in(key, 2), fraction_done)

    def trainer(self, contender: Contender) -> Callable[..., float]:
        """A function from a seed and a setting to the held-out loss."""
        data, held_out_loss = jax.device_put(self.train), jax.jit(self.held_out_loss or self.loss)

        @jax.jit
        def run(params, data, keys, setting, loss_scale, nan_rate, rise):
            optimizer = contender.build(self.steps, setting)

            def step(carry, inputs):
                key, fraction_done = inputs
                batch = self.batch(data, key, fraction_done)
                spoiled = jax.random.uniform(jax.random.fold_in(key, 1)) < nan_rate
                scale = jnp.where(spoiled, jnp.nan, loss_scale)

                def value_fn(params):
                    return scale * self.loss(params, batch) + rise * fraction_done

                return take_step(optimizer, value_fn, *carry), None

            def stretch(carry, inputs):
                params, state = carry = jax.lax.scan(step, carry, inputs)[0]
                return carry, contender.eval_params(state, params)

            inputs = keys, jnp.arange(self.steps) / self.steps
            inputs = [column.reshape(self.checkpoints, -1) for column in inputs]
            return jax.lax.scan(stretch, (params, optimizer.init(params)), inputs)[1]

        def train(seed, setting, loss_scale=1.0, nan_rate=0.0, rise=0.0):
            init_key, batch_key = jax.random.split(jax.random.key(seed))
            keys = jax.random.split(batch_key, self.steps)
            saved = run(self.init(init_key), data, keys, setting, loss_scale, nan_rate, rise)
            each = (jax.tree.map(itemgetter(at), saved) for at in range(self.checkpoints))
            return min(float(held_out_loss(params, self.test)) for params in each)

        return train
