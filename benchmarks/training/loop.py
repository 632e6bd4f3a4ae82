"""A workload, and a training loop that compiles once for all seeds and settings of an optimizer."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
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
    checkpoints: int = 1  # of which the best counts, for a workload that overfits

    def batch(self, data, key):
        rows = jax.random.randint(key, (self.batch_size,), 0, len(jax.tree.leaves(data)[0]))
        return jax.tree.map(lambda column: column[rows], data)

    def start(self, seed: int):
        """The first parameters, and a key for each step's batch."""
        init_key, batch_key = jax.random.split(jax.random.key(seed))
        return self.init(init_key), jax.random.split(batch_key, self.steps)

    def trainer(self, contender: Contender) -> Callable[..., float]:
        """A function from a seed and a setting to the held-out loss."""
        data, held_out_loss = jax.device_put(self.train), jax.jit(self.held_out_loss or self.loss)

        @jax.jit
        def run(params, keys, data, setting):
            optimizer = contender.build(self.steps, setting)

            def step(carry, key):
                batch = self.batch(data, key)
                return take_step(optimizer, lambda params: self.loss(params, batch), *carry), None

            def stretch(carry, keys):
                params, state = carry = jax.lax.scan(step, carry, keys)[0]
                return carry, contender.eval_params(state, params)

            keys = keys.reshape(self.checkpoints, -1)
            return jax.lax.scan(stretch, (params, optimizer.init(params)), keys)[1]

        def train(seed, setting):
            saved = run(*self.start(seed), data, setting)
            each = (jax.tree.map(itemgetter(at), saved) for at in range(self.checkpoints))
            return min(float(held_out_loss(params, self.test)) for params in each)

        return train
