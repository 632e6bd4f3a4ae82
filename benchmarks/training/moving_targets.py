"""Two workloads whose loss rises while training goes well."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchmarks.datasets import fashion_mnist
from benchmarks.training.loop import Workload, take_step
from benchmarks.training.workloads import forward, layers_of

LATENT = 16


def fashion_vae(folder):
    """The weight of the KL term rises from 0 to 1 over the first half of the run."""

    def init(key):
        encoder, decoder = jax.random.split(key)
        return layers_of(encoder, [784, 64, 2 * LATENT]), layers_of(decoder, [LATENT, 64, 784])

    def prepare(pixels, key, fraction_done):
        return (
            pixels,
            jax.random.normal(key, (len(pixels), LATENT)),
            jnp.minimum(2 * fraction_done, 1),
        )

    def loss(params, batch):
        pixels, noise, weight = batch
        mean, log_variance = jnp.split(forward(params[0], pixels), 2, axis=-1)
        drawn = forward(params[1], mean + jnp.exp(log_variance / 2) * noise)
        divergence = (mean**2 + jnp.exp(log_variance) - log_variance - 1) / 2
        return jnp.mean(jnp.sum((drawn - pixels) ** 2, -1) + weight * jnp.sum(divergence, -1))

    test = prepare(fashion_mnist(folder, "t10k")[0], jax.random.key(0), 1.0)
    return Workload(loss, init, fashion_mnist(folder)[0], test, 64, 2000, prepare=prepare)


def push(cart, action):
    """One step of the cart and pole of Barto, Sutton and Anderson, and whether it has fallen."""
    position, speed, angle, spin = cart
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    force = (20.0 * action - 10 + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * force) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    cart = cart + 0.02 * jnp.array([speed, force - 0.05 * turn * cos / 1.1, spin, turn])
    return cart, (abs(cart[0]) > 2.4) | (abs(cart[2]) > 0.21)


def _upright(key, *count):
    return jax.random.uniform(key, (*count, 4), minval=-0.05, maxval=0.05)


@jax.jit
def _mean_return(params):
    def step(carry, _):
        carts, alive = carry
        carts, fallen = jax.vmap(push)(carts, jnp.argmax(forward(params, carts), -1))
        return (carts, alive & ~fallen), alive

    start = _upright(jax.random.key(0), 100), jnp.ones(100, bool)
    return jax.lax.scan(step, start, length=200)[1].sum(0).mean()


class CartPole(NamedTuple):
    """A DQN with a replay buffer and a target network. Its score is minus the greedy return."""

    steps: int = 10_000
    first_rate: float = 3e-3

    def trainer(self, contender):
        @jax.jit
        def run(key, setting):
            optimizer = contender.build(self.steps, setting)

            def step(carry, index):
                params, state, target, cart, replay = carry
                keys = jax.random.split(jax.random.fold_in(key, index), 4)
                explores = jax.random.uniform(keys[0]) < jnp.maximum(
                    1 - 3 * index / self.steps, 0.05
                )
                greedy = jnp.argmax(forward(params, cart))
                action = jnp.where(explores, jax.random.randint(keys[1], (), 0, 2), greedy)
                after, fallen = push(cart, action)
                replay = replay.at[index].set(jnp.r_[cart, after, action, fallen])
                rows = replay[jax.random.randint(keys[2], (64,), 0, index + 1)]
                goal = 1 + 0.99 * (1 - rows[:, 9]) * forward(target, rows[:, 4:8]).max(-1)

                def loss(params):
                    left, right = forward(params, rows[:, :4]).T
                    return optax.huber_loss(jnp.where(rows[:, 8], right, left), goal).mean()

                params, state = take_step(optimizer, loss, params, state)
                target = optax.periodic_update(params, target, index, 100)
                cart = jnp.where(fallen, _upright(keys[3]), after)
                return (params, state, target, cart, replay), None

            params, replay = layers_of(key, [4, 64, 64, 2]), jnp.zeros((self.steps, 10))
            start = params, optimizer.init(params), params, _upright(key), replay
            params, state, *_ = jax.lax.scan(step, start, jnp.arange(self.steps))[0]
            return contender.eval_params(state, params)

        return lambda seed, setting: -float(_mean_return(run(jax.random.key(seed), setting)))
