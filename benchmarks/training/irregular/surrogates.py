"""Jobs whose gradient is not the derivative of their loss."""

import jax
import jax.numpy as jnp
import optax
from jax import lax, random
from jax.lax import stop_gradient

from benchmarks.training.irregular.job import (
    LABELS,
    PIXELS,
    digit_rows,
    init,
    trained,
)
from benchmarks.training.varied.job import mlp


def ternary(opt, seed, steps):
    """Weights of −s, 0 or s, with a straight-through gradient."""
    (k0, k1), teacher = random.split(random.key(seed)), init(random.key(5), [16, 16, 4])

    def rounded(w):
        size = abs(w).mean()
        return w + stop_gradient(jnp.round(w / size).clip(-1, 1) * size - w)

    def loss(p, x):
        return ((mlp([a | {"w": rounded(a["w"])} for a in p], x) - mlp(teacher, x)) ** 2).mean()

    start = init(k0, [16, 64, 64, 4])
    p = trained(opt, loss, start, lambda k: (random.normal(k, (64, 16)),), steps, k1)
    return loss(p, random.normal(random.key(999), (4096, 16)))


def vq_vae(opt, seed, steps):
    k0, k1, k2, k3 = random.split(random.key(seed), 4)
    p = {"in": init(k0, [64, 64, 16]), "out": init(k1, [16, 64, 64])}
    p["codes"] = 0.3 * random.normal(k2, (32, 4))

    def parts(p, x):
        z = mlp(p["in"], x).reshape(-1, 4)
        q = p["codes"][((p["codes"] ** 2).sum(1) - 2 * z @ p["codes"].T).argmin(1)]
        error = ((mlp(p["out"], (z + stop_gradient(q - z)).reshape(-1, 16)) - x) ** 2).mean()
        return error, ((stop_gradient(z) - q) ** 2 + (z - stop_gradient(q)) ** 2 / 4).mean()

    def loss(p, x):
        error, commitment = parts(p, x)
        return error / PIXELS.var() + commitment

    p = trained(opt, loss, p, lambda k: (PIXELS[digit_rows(k)],), steps, k3)
    return parts(p, PIXELS[1400:])[0]


def low_bit_activations(opt, seed, steps):
    """Digits, through activations of two bits and weights of three."""
    k0, k1 = random.split(random.key(seed))

    def rounded(x, levels):
        return x + stop_gradient(jnp.round(x * levels) / levels - x)

    def loss(p, x, y):
        p = [a | {"w": rounded(jnp.tanh(a["w"]), 3)} for a in p]
        logits = mlp(p, x, lambda h: rounded(h.clip(0, 1), 3))
        return optax.softmax_cross_entropy(logits, 0.9 * jax.nn.one_hot(y, 10) + 0.01).mean()

    def sample(key):
        return PIXELS[rows := digit_rows(key)], LABELS[rows]

    p = trained(opt, loss, init(k0, [64, 64, 64, 10]), sample, steps, k1)
    return loss(p, PIXELS[1400:], LABELS[1400:])


def spiking(opt, seed, steps):
    """Leaky neurons that fire for six ticks, with a sigmoid's slope for that of the threshold."""
    (k0, k1), teacher = random.split(random.key(seed)), init(random.key(2), [12, 24, 3])

    def rates(current):
        def tick(voltage, _):
            voltage = 0.8 * voltage + current
            soft = jax.nn.sigmoid(4 * (voltage - 1))
            spike = soft + stop_gradient((voltage > 1) - soft)
            return voltage - spike, spike

        return lax.scan(tick, jnp.zeros_like(current), length=6)[1].mean(0)

    def loss(p, x):
        return ((mlp(p, x, rates) - mlp(teacher, x)) ** 2).mean()

    p = trained(
        opt, loss, init(k0, [12, 96, 3]), lambda k: (random.normal(k, (32, 12)),), steps, k1
    )
    return loss(p, random.normal(random.key(999), (4096, 12)))


def binary_codes(opt, seed, steps):
    """An autoencoder of digits whose code is 24 random bits, with a straight-through gradient."""
    k0, k1, k2 = random.split(random.key(seed), 3)

    def loss(p, x, key):
        chance = jax.nn.sigmoid(mlp(p["in"], x))
        bits = chance + stop_gradient(random.bernoulli(key, chance) - chance)
        return ((mlp(p["out"], bits) - x) ** 2).mean()

    p = {"in": init(k0, [64, 48, 24]), "out": init(k1, [24, 48, 64])}
    p = trained(opt, loss, p, lambda k: (PIXELS[digit_rows(k)], random.fold_in(k, 1)), steps, k2)
    return loss(p, PIXELS[1400:], random.key(999))
