"""Jobs whose first weights, or whose training loss, say little of the best rate."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, random

import sls_jax as sls
from benchmarks.training.irregular.job import (
    LABELS,
    PIXELS,
    best_checkpoint,
    cross_entropies,
    digit_rows,
    init,
    trained,
)
from benchmarks.training.varied.job import mlp


def far_posterior(opt, seed, steps):
    """Mean-field VI for a regression whose weights are about 50. The KL divergence."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(300, 10)) + 0.5 * rng.normal(size=(300, 1))
    precision, mean = jnp.float32(x.T @ x), jnp.float32(50 * rng.normal(size=10))
    k0, k1 = random.split(random.key(seed))

    def loss(p, noise):
        offset = p["loc"] + jnp.exp(p["log_scale"]) * noise - mean
        return offset @ precision @ offset / 2 - p["log_scale"].sum()

    p = {
        "loc": random.uniform(k0, (10,), minval=-2, maxval=2),
        "log_scale": jnp.full(10, np.log(0.1), "f"),
    }
    p = trained(opt, loss, p, lambda k: (random.normal(k, (10,)),), steps, k1)
    spread = jnp.diag(precision) @ jnp.exp(2 * p["log_scale"])
    return loss(p, 0) + (spread - 10 - np.linalg.slogdet(x.T @ x)[1]) / 2


def clicks(opt, seed, steps):
    """One pass, with sparse embeddings that start at 0.01. The excess log-loss."""
    rng, n = np.random.default_rng(0), steps * 128 + 20000
    zipf = 1 / (np.arange(1000) + 5.0)
    user, item = (rng.choice(1000, n, p=zipf / zipf.sum()) for _ in "ui")
    truth = 0.7 * (rng.normal(size=(1000, 4))[user] * rng.normal(size=(1000, 4))[item]).sum(1)
    truth += rng.normal(size=1000)[item] - 1
    user, item, y, truth = map(
        jnp.asarray, (user, item, 1.0 * (rng.logistic(size=n) < truth), truth)
    )
    (k0, k1, k2), cost = random.split(random.key(seed), 3), optax.sigmoid_binary_cross_entropy
    users, items = 0.01 * random.normal(k0, (2, 1000, 8))

    def score(p, rows):
        a, b = p["users"][user[rows]], p["items"][item[rows]]
        return (a * b).sum(1) + mlp(p["mlp"], jnp.concatenate([a, b], 1))[:, 0]

    opt, p = opt, {"users": users, "items": items, "mlp": init(k1, [16, 32, 1])}
    step = sls.make_step(lambda p, rows: cost(score(p, rows), y[rows]).mean(), opt)
    batches = random.permutation(k2, steps)[:, None] * 128 + jnp.arange(128)
    p = lax.scan(lambda c, rows: (step(*c, rows)[:2], None), (p, opt.init(p)), batches)[0][0]
    held_out = slice(-20000, None)
    chance = jax.nn.sigmoid(truth[held_out])
    return (cost(score(p, held_out), chance) - cost(truth[held_out], chance)).mean()


def noisy_labels(opt, seed, steps):
    """300 digits with 15% wrong labels, stopped early."""
    rng, (k0, k1) = np.random.default_rng(0), random.split(random.key(seed))
    y = jnp.where(rng.random(300) < 0.15, rng.integers(10, size=300), LABELS[:300])
    return best_checkpoint(
        opt,
        lambda p, rows: cross_entropies(mlp(p, PIXELS[rows]), y[rows]).mean(),
        init(k0, [64, 64, 10]),
        lambda key: (digit_rows(key, 300),),
        steps,
        k1,
        lambda p: cross_entropies(mlp(p, PIXELS[300:]), LABELS[300:]).mean(),
    )[1]


def far_groups(opt, seed, steps):
    """Mean-field VI, from zeros, for 40 means that lie near 300. The KL divergence."""
    rng = np.random.default_rng(2)
    mean, width = jnp.float32(rng.normal(300, 40, 40)), jnp.float32(rng.uniform(0.5, 5, 40))

    def loss(p, noise):
        drawn = p["loc"] + jax.nn.softplus(p["scale"]) * noise
        return (((drawn - mean) / width) ** 2 / 2 - jnp.log(jax.nn.softplus(p["scale"]))).sum()

    p = {"loc": jnp.zeros(40), "scale": jnp.full(40, -2.0)}
    p = trained(opt, loss, p, lambda k: (random.normal(k, (40,)),), steps, random.key(seed))
    return (loss(p, 1) + loss(p, -1)) / 2 + (jnp.log(width) - 0.5).sum()


def word_vectors(opt, seed, steps):
    """Pairs of 600 words of Zipf's frequencies, with word2vec's start. The excess log-loss."""
    k0, k1 = random.split(random.key(seed))
    left, right = 0.9 * random.normal(random.key(3), (2, 600, 6))
    cost = optax.sigmoid_binary_cross_entropy

    def sample(key, n=256):
        a, b = random.split(key)
        word, context = jnp.int32(601 ** random.uniform(a, (2, n))) - 1
        truth = (left[word] * right[context]).sum(1)
        return word, context, 1.0 * (random.logistic(b, (n,)) < truth)

    def loss(p, word, context, y):
        return cost((p[0][word] * p[1][context]).sum(1), y).mean()

    start = random.uniform(k0, (600, 12), minval=-0.5, maxval=0.5) / 12, jnp.zeros((600, 12))
    p, held_out = trained(opt, loss, start, sample, steps, k1), sample(random.key(999), 50_000)
    return loss(p, *held_out) - loss((left, right), *held_out)
