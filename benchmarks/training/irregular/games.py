"""Jobs whose loss changes in answer to each step."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import lax, random
from jax.lax import stop_gradient

import sls_jax as sls
from benchmarks.training.irregular.job import (
    LABELS,
    PIXELS,
    cross_entropies,
    digit_rows,
    init,
    trained,
)
from benchmarks.training.varied.job import mlp


def _ring(key, n):
    a, b = random.split(key)
    angle = random.randint(a, (n,), 0, 8) * jnp.pi / 4
    return 2 * jnp.stack([jnp.cos(angle), jnp.sin(angle)], 1) + 0.15 * random.normal(b, (n, 2))


def gan(opt, seed, steps):
    """Two optimizers, and eight Gaussians on a ring. The sliced Wasserstein distance."""
    k0, k1, k2 = random.split(random.key(seed), 3)
    g, d = init(k0, [4, 32, 32, 2]), init(k1, [2, 32, 32, 1])
    judge, cost = partial(mlp, activation=lambda x: jax.nn.leaky_relu(x, 0.2)), jax.nn.softplus
    d_step = sls.make_step(lambda d, x, y: (cost(-judge(d, x)) + cost(judge(d, y))).mean(), opt)
    g_step = sls.make_step(lambda g, d, z: cost(-judge(d, mlp(g, z))).mean(), opt)

    def both(carry, key):
        a, b = random.split(key)
        z = random.normal(b, (2, 64, 4))
        d, d_state, _ = d_step(*carry[2:], _ring(a, 64), mlp(carry[0], z[0]))
        return (*g_step(*carry[:2], d, z[1])[:2], d, d_state), None

    g = lax.scan(both, (g, opt.init(g), d, opt.init(d)), random.split(k2, steps))[0][0]
    angles = jnp.arange(16) * jnp.pi / 16
    axes = jnp.stack([jnp.cos(angles), jnp.sin(angles)])
    fake, real = mlp(g, random.normal(random.key(998), (2048, 4))), _ring(random.key(999), 2048)
    return abs(jnp.sort(fake @ axes, 0) - jnp.sort(real @ axes, 0)).mean()


_net = partial(mlp, activation=jnp.tanh)
_upright = partial(random.uniform, minval=-0.05, maxval=0.05)


def push(cart, action):
    """One step of the cart and pole of Barto, Sutton and Anderson, and whether it has fallen."""
    position, speed, angle, spin = cart
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    force = (20.0 * action - 10 + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * force) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    cart = cart + 0.02 * jnp.array([speed, force - 0.05 * turn * cos / 1.1, spin, turn])
    return cart, (abs(cart[0]) > 2.4) | (abs(cart[2]) > 0.21)


def ppo(opt, seed, steps):
    """600 less the mean return on cart-pole, which is at most 500."""
    return 600 - mean_return(ppo_policy(opt, seed, steps)[0])


def ppo_policy(opt, seed, steps, carts=8, horizon=64):
    """The parameters and the optimizer's state, after four epochs on each rollout."""
    k0, k1, k2, k3 = random.split(random.key(seed), 4)
    p = {"policy": init(k0, [4, 32, 32, 2], 0.01), "value": init(k1, [4, 32, 32, 1])}
    opt = optax.chain(optax.clip_by_global_norm(0.5), opt)

    def loss(p, state, action, old, advantage, target):
        logits = _net(p["policy"], state)
        ratio = jnp.exp(old - cross_entropies(logits, action))
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()
        entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(1).mean()
        return ((_net(p["value"], state)[:, 0] - target) ** 2).mean() / 4 - gain - entropy / 100

    step = sls.make_step(loss, opt)

    def one_round(carry, key):
        (p, _), (k_roll, k_rows) = carry[0], random.split(key)

        def act(world, key):
            (state, age), (a, b) = world, random.split(key)
            logits, value = _net(p["policy"], state), _net(p["value"], state)[:, 0]
            after, fell = jax.vmap(push)(state, action := random.categorical(a, logits))
            end = fell | (age >= 499)
            surprise = 1 + 0.99 * ~fell * _net(p["value"], after)[:, 0] - value
            world = jnp.where(end[:, None], _upright(b, state.shape), after), ~end * (age + 1)
            return world, (state, action, cross_entropies(logits, action), value, surprise, end)

        def look_back(advantage, seen):
            return (seen[0] + 0.99 * 0.95 * ~seen[1] * advantage,) * 2

        world, (*seen, value, surprise, end) = lax.scan(
            act, carry[1], random.split(k_roll, horizon)
        )
        advantage = lax.scan(look_back, jnp.zeros(carts), (surprise, end), reverse=True)[1]
        data = [x.reshape(-1, *x.shape[2:]) for x in (*seen, advantage, advantage + value)]
        rows = jax.vmap(lambda k: random.permutation(k, carts * horizon))(random.split(k_rows, 4))

        def learn(carry, rows):
            return step(*carry, *(x[rows] for x in data))[:2], None

        return (lax.scan(learn, carry[0], rows.reshape(16, -1))[0], world), None

    start = (p, opt.init(p)), (_upright(k2, (carts, 4)), jnp.zeros(carts, int))
    return lax.scan(one_round, start, random.split(k3, steps // 16))[0][0]


def mean_return(p):
    def play(world, key):
        after, fell = jax.vmap(push)(world[0], random.categorical(key, _net(p["policy"], world[0])))
        alive = world[1] & ~fell
        return (jnp.where(alive[:, None], after, world[0]), alive), alive.mean()

    start = _upright(random.key(999), (32, 4)), jnp.ones(32, bool)
    return lax.scan(play, start, random.split(random.key(7), 500))[1].sum()


def hinge_gan(opt, seed, steps):
    """The hinge loss with a gradient penalty, on a curve in three dimensions."""
    k0, k1, k2 = random.split(random.key(seed), 3)
    judge = partial(mlp, activation=jax.nn.silu)

    def curve(key, n):
        t, noise = (
            random.uniform(key, (n,), maxval=5),
            random.normal(random.fold_in(key, 1), (n, 3)),
        )
        return jnp.stack([jnp.cos(t), jnp.sin(t), t / 2], 1) + 0.1 * noise

    def d_loss(d, real, fake):
        slopes = jax.grad(lambda x: judge(d, x).sum())(real)
        hinge = jax.nn.relu(1 - judge(d, real)) + jax.nn.relu(1 + judge(d, fake))
        return hinge.mean() + 0.1 * (slopes**2).sum(1).mean()

    d_step = sls.make_step(d_loss, opt)
    g_step = sls.make_step(lambda g, d, z: -judge(d, mlp(g, z)).mean(), opt)

    def both(carry, key):
        a, b = random.split(key)
        z = random.normal(b, (2, 64, 6))
        d, d_state, _ = d_step(*carry[2:], curve(a, 64), mlp(carry[0], z[0]))
        return (*g_step(*carry[:2], d, z[1])[:2], d, d_state), None

    g, d = init(k0, [6, 48, 48, 3]), init(k1, [3, 48, 48, 1])
    g = lax.scan(both, (g, opt.init(g), d, opt.init(d)), random.split(k2, steps))[0][0]
    axes = random.orthogonal(random.key(997), 3, (8,)).reshape(-1, 3).T
    fake, real = mlp(g, random.normal(random.key(998), (2048, 6))), curve(random.key(999), 2048)
    return abs(jnp.sort(fake @ axes, 0) - jnp.sort(real @ axes, 0)).mean()


def bandit(opt, seed, steps):
    """REINFORCE names digits and hears only whether it was right. The share of errors."""
    k0, k1 = random.split(random.key(seed))

    def loss(p, rows, key):
        logits = mlp(p, PIXELS[rows])
        action = random.categorical(key, stop_gradient(logits))
        reward = 1.0 * (action == LABELS[rows])
        return ((reward - reward.mean()) * cross_entropies(logits, action)).mean()

    start = init(k0, [64, 64, 10], 0.01)
    p = trained(opt, loss, start, lambda k: (digit_rows(k), random.fold_in(k, 1)), steps, k1)
    return 1 - jnp.exp(-cross_entropies(mlp(p, PIXELS[1400:]), LABELS[1400:])).mean()
