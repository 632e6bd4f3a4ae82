"""A network with BatchNorm, and larger transformers."""

import jax
import jax.numpy as jnp

from benchmarks.datasets import fashion_mnist
from benchmarks.training.loop import Workload
from benchmarks.training.workloads import cross_entropy, shakespeare

CHANNELS = (1, 16, 32, 32)


def _convolutional_init(key):
    *keys, head_key = jax.random.split(key, len(CHANNELS))
    kernel = jax.nn.initializers.lecun_normal()
    blocks = [
        {"kernel": kernel(k, (3, 3, a, b)), "scale": jnp.ones(b), "shift": jnp.zeros(b)}
        for k, a, b in zip(keys, CHANNELS[:-1], CHANNELS[1:], strict=True)
    ]
    return {"blocks": blocks, "w": kernel(head_key, (16 * CHANNELS[-1], 10)), "b": jnp.zeros(10)}


def _convolve(x, kernel):
    """With a stride of two, as one product: XLA's own convolution is far slower on a CPU."""
    size = (x.shape[1] + 1) // 2
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = [x[:, i : i + 2 * size : 2, j : j + 2 * size : 2] for i in range(3) for j in range(3)]
    return jnp.concatenate(windows, -1) @ kernel.reshape(-1, kernel.shape[-1])


def _convolutional_logits(params, pixels, statistics=None):
    """Logits, and BatchNorm's statistics: the batch's own unless they are given."""
    x, used = pixels.reshape(-1, 28, 28, 1), []
    for index, block in enumerate(params["blocks"]):
        x = _convolve(x, block["kernel"])
        flat = x.reshape(-1, x.shape[-1])
        mean, variance = statistics[index] if statistics else (flat.mean(0), flat.var(0))
        used.append((mean, variance))
        x = (x - mean) * jax.lax.rsqrt(variance + 1e-5)
        x = jax.nn.relu(block["scale"] * x + block["shift"])
    return x.reshape(len(x), -1) @ params["w"] + params["b"], used


def fashion_batchnorm(folder):
    """Three convolutions with BatchNorm, tested with the statistics of 2,000 training images."""
    train, test = fashion_mnist(folder), fashion_mnist(folder, "t10k")

    def loss(params, batch, statistics=None):
        logits, _ = _convolutional_logits(params, batch[0], statistics)
        return cross_entropy(logits, batch[1])

    def held_out_loss(params, batch):
        return loss(params, batch, _convolutional_logits(params, train[0][:2000])[1])

    return Workload(loss, _convolutional_init, train, test, 32, 1200, 1e-2, held_out_loss)


def shakespeare_large(folder):
    """The transformer at width 104 instead of 48, with 4.3 times the parameters."""
    return shakespeare(folder, width=104)._replace(steps=800, first_rate=3e-3)


def shakespeare_wide(folder):
    """One block of width 1,024, with 12.8 million parameters. It is only timed."""
    return shakespeare(folder, width=1024, depth=1)._replace(steps=48, first_rate=3e-4)


LARGER = {"fashion_batchnorm": fashion_batchnorm, "shakespeare_large": shakespeare_large}
