"""Small networks that train from a random start. Each entry takes the data folder."""

import gzip

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.datasets import fashion_mnist, find, table
from benchmarks.training.loop import Workload


def dense(key, fan_in, fan_out, gain=1.0):
    weight = jax.random.normal(key, (fan_in, fan_out)) * gain * fan_in**-0.5
    return {"w": weight, "b": jnp.zeros(fan_out)}


def affine(layer, x):
    return x @ layer["w"] + layer["b"]


def forward(layers, x):
    for layer in layers[:-1]:
        x = jax.nn.relu(affine(layer, x))
    return affine(layers[-1], x)


def layers_of(key, sizes):
    keys = jax.random.split(key, len(sizes))
    return [dense(k, a, b) for k, a, b in zip(keys, sizes, sizes[1:], strict=False)]


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def squared_error(outputs, targets):
    return jnp.mean((outputs - targets) ** 2)


def mlp(sizes, criterion):
    def loss(params, batch):
        return criterion(forward(params, batch[0]), batch[1])

    return loss, lambda key: layers_of(key, sizes)


def transformer(vocab, length, width=48, depth=2):
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}

    def init(key):
        keys = iter(jax.random.split(key, 3 + 4 * depth))
        return {
            "token": 0.1 * jax.random.normal(next(keys), (vocab, width)),
            "position": 0.1 * jax.random.normal(next(keys), (length, width)),
            "blocks": [
                {n: dense(next(keys), a * width, b * width, 0.5) for n, (a, b) in shapes.items()}
                for _ in range(depth)
            ],
            "head": dense(next(keys), width, vocab, 0.5),
        }

    def loss(params, batch):
        x = params["token"][batch[:, :-1]] + params["position"]
        for block in params["blocks"]:
            heads = affine(block["qkv"], jax.nn.standardize(x)).reshape(*x.shape[:2], 12, -1)
            mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
            x += affine(block["out"], mixed.reshape(x.shape))
            x += affine(block["down"], jax.nn.gelu(affine(block["up"], jax.nn.standardize(x))))
        return cross_entropy(affine(params["head"], jax.nn.standardize(x)), batch[:, 1:])

    return loss, init


def split(x, y):
    """A fixed, shuffled 80/20 split."""
    first, second = np.split(np.random.default_rng(0).permutation(len(x)), [len(x) * 4 // 5])
    x = x.astype(np.float32)
    return (x[first], y[first]), (x[second], y[second])


def shakespeare_text(folder):
    return gzip.decompress(find(folder, "text/tinyshakespeare.txt.gz").read_bytes())


def fashion_mlp(folder):
    model = mlp([784, 128, 128, 10], cross_entropy)
    return Workload(*model, fashion_mnist(folder), fashion_mnist(folder, "t10k"), 128, 2400)


def fashion_autoencoder(folder):
    train, test = fashion_mnist(folder)[0], fashion_mnist(folder, "t10k")[0]
    model = mlp([784, 64, 16, 64, 784], squared_error)
    return Workload(*model, (train, train), (test, test), 64, 2400)


def houses_mlp(folder):
    x, y = table(folder, "537_houses")
    y = ((y - y.mean()) / y.std()).astype(np.float32)[:, None]
    return Workload(*mlp([8, 64, 64, 64, 1], squared_error), *split(x, y), 64, 5000, 1e-2)


def sleep_mlp(folder):
    x, y = table(folder, "sleep")
    y = np.unique(y, return_inverse=True)[1]
    return Workload(*mlp([13, 64, 64, 5], cross_entropy), *split(x, y), 32, 8000, 1e-2)


def shakespeare(folder, width=48, depth=2):
    text = np.frombuffer(shakespeare_text(folder), np.uint8)
    symbols, codes = np.unique(text, return_inverse=True)
    rows = codes[: len(codes) // 33 * 33].reshape(-1, 33)
    model = transformer(len(symbols), 32, width, depth)
    return Workload(*model, rows[:-2000], rows[-2000:], 16, 1500, 1e-2)


def shakespeare_large(folder):
    """The transformer at width 104 instead of 48, with 4.3 times the parameters."""
    return shakespeare(folder, width=104)._replace(steps=800, first_rate=3e-3)


def shakespeare_wide(folder):
    """One block of width 1,024, with 12.8 million parameters. It is only timed."""
    return shakespeare(folder, width=1024, depth=1)._replace(steps=48, first_rate=3e-4)


def fashion_bytes(folder):
    """Pixels left at 0..255, as users forget to scale them."""
    train, test = ((x * 255, y) for x, y in (fashion_mnist(folder, s) for s in ("train", "t10k")))
    return Workload(*mlp([784, 64, 64, 10], cross_entropy), train, test, 128, 2400)


def completion(folder):
    """Rank-8 completion of a 500 x 784 matrix of pixel bytes."""
    pixels = fashion_mnist(folder)[0][:500] * 255
    cells = np.indices(pixels.shape).reshape(2, -1).T

    def init(key):
        left, right = jax.random.split(key)
        return jax.random.normal(left, (500, 8)), jax.random.normal(right, (784, 8))

    def loss(params, batch):
        row, column = batch[0].astype(int).T
        return squared_error(jnp.sum(params[0][row] * params[1][column], -1), batch[1])

    return Workload(loss, init, *split(cells, pixels.ravel()), 512, 2000, 0.3)


WORKLOADS = {
    load.__name__: load
    for load in (
        fashion_mlp,
        fashion_autoencoder,
        houses_mlp,
        sleep_mlp,
        shakespeare,
        shakespeare_large,
        fashion_bytes,
        completion,
    )
}
