"""Fine-tuning. All but the last workload download their weights from the Hugging Face hub."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.datasets import fashion_mnist
from benchmarks.training.loop import Workload, take_step
from benchmarks.training.workloads import affine, cross_entropy, dense, mlp, shakespeare_text


def _weights(model, *unused):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download(model, "model.safetensors"))
    return {k: v for k, v in stored.items() if not any(part in k for part in unused)}


def _tokens(model, folder, length):
    """The text in rows, and the model's numbers of the tokens that occur in it."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.no_truncation()
    ids = tokenizer.encode(shakespeare_text(folder).decode(), add_special_tokens=False).ids
    used, codes = np.unique(ids, return_inverse=True)
    return codes[: len(codes) // length * length].reshape(-1, length), used


def _normalised(params, name, x, epsilon=1e-5):
    return (
        jax.nn.standardize(x, epsilon=epsilon) * params[f"{name}.weight"] + params[f"{name}.bias"]
    )


def _linear(params, name, x):
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def _attention(query, key, value, **options):
    heads = (x.reshape(*x.shape[:2], 12, -1) for x in (query, key, value))
    return jax.nn.dot_product_attention(*heads, **options).reshape(query.shape)


def distilgpt2(folder):
    """The whole language model on Shakespeare, with its vocabulary cut to that of the text."""
    rows, used = _tokens("distilbert/distilgpt2", folder, 33)
    stored = _weights("distilbert/distilgpt2", ".attn.bias")
    start = {name.removeprefix("transformer."): array for name, array in stored.items()}
    start |= {"wte.weight": start["wte.weight"][used], "wpe.weight": start["wpe.weight"][:32]}

    def loss(params, batch):
        x = params["wte.weight"][batch[:, :-1]] + params["wpe.weight"]
        for block in (f"h.{index}" for index in range(6)):
            heads = _linear(params, f"{block}.attn.c_attn", _normalised(params, f"{block}.ln_1", x))
            mixed = _attention(*jnp.split(heads, 3, -1), is_causal=True)
            x += _linear(params, f"{block}.attn.c_proj", mixed)
            wide = _linear(params, f"{block}.mlp.c_fc", _normalised(params, f"{block}.ln_2", x))
            x += _linear(params, f"{block}.mlp.c_proj", jax.nn.gelu(wide))
        return cross_entropy(_normalised(params, "ln_f", x) @ params["wte.weight"].T, batch[:, 1:])

    return Workload(loss, lambda key: start, rows[:-1000], rows[-1000::16], 4, 50, 3e-4)


def minilm_head(folder):
    """A six-layer BERT with a new head says from which eighth of the text 16 tokens come."""
    model = "sentence-transformers/all-MiniLM-L6-v2"
    rows, used = _tokens(model, folder, 16)
    stored = _weights(model, "pooler", "position_ids")
    words, places, kinds = (
        stored.pop(f"embeddings.{name}_embeddings.weight")
        for name in ("word", "position", "token_type")
    )
    body = {name: array.T for name, array in stored.items()}
    body |= {"words": words[used], "places": places[:16] + kinds[0]}

    def loss(params, batch):
        x = params["words"][batch[0]] + params["places"]
        x = _normalised(params, "embeddings.LayerNorm", x, 1e-12)
        for block in (f"encoder.layer.{index}" for index in range(6)):
            parts = (f"{block}.attention.self.{part}" for part in ("query", "key", "value"))
            mixed = _attention(*(_linear(params, part, x) for part in parts))
            x += _linear(params, f"{block}.attention.output.dense", mixed)
            x = _normalised(params, f"{block}.attention.output.LayerNorm", x, 1e-12)
            wide = jax.nn.gelu(_linear(params, f"{block}.intermediate.dense", x), False)
            x += _linear(params, f"{block}.output.dense", wide)
            x = _normalised(params, f"{block}.output.LayerNorm", x, 1e-12)
        return cross_entropy(affine(params, x.mean(1)), batch[1])

    order = np.random.default_rng(0).permutation(len(rows))
    train, test = ((rows[part], part * 8 // len(rows)) for part in (order[:2000], order[-600:]))
    return Workload(loss, lambda key: body | dense(key, 384, 8), train, test, 8, 200, 1e-4)


def _resnet_features(params, pixels, statistics=None):
    """ResNet-18's pooled features, and BatchNorm's statistics: the batch's own unless given."""
    used = {}

    def convolved(x, kernel, norm, stride=1):
        kernel = params[f"{kernel}.weight"]
        width, size = len(kernel), -(-x.shape[1] // stride)
        x = jnp.pad(x, [(0, 0), (width // 2,) * 2, (width // 2,) * 2, (0, 0)])
        # As one product, since XLA's own convolution is far slower on a CPU.
        spans = [slice(i, i + stride * (size - 1) + 1, stride) for i in range(width)]
        x = jnp.concatenate([x[:, i, j] for i in spans for j in spans], -1)
        x = x.reshape(-1, x.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
        mean, variance = used[norm] = statistics[norm] if statistics else (x.mean(0), x.var(0))
        x = (x - mean) * jax.lax.rsqrt(variance + 1e-5)
        x = x * params[f"{norm}.weight"] + params[f"{norm}.bias"]
        return x.reshape(len(pixels), size, size, -1)

    x = jnp.pad(pixels.reshape(-1, 28, 28, 1), [(0, 0), (2, 2), (2, 2), (0, 0)])
    x = jax.nn.relu(convolved(jnp.tile((x - 0.45) / 0.225, 3), "conv1", "bn1", 2))
    x = jnp.pad(x, [(0, 0), (1, 0), (1, 0), (0, 0)])
    x = jnp.max(jnp.stack([x[:, i : i + 15 : 2] for i in range(3)]), 0)
    x = jnp.max(jnp.stack([x[:, :, i : i + 15 : 2] for i in range(3)]), 0)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in params
        y = jax.nn.relu(convolved(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        if shrinks:
            x = convolved(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = jax.nn.relu(x + convolved(y, f"{block}.conv2", f"{block}.bn2"))
    return x.mean((1, 2)), used


def resnet18_head(folder):
    """With a new head, on 2,000 Fashion-MNIST images of 32 x 32 pixels."""
    stored = _weights("timm/resnet18.a1_in1k", "running", "tracked", "fc.")
    body = {k: v.transpose(2, 3, 1, 0) if v.ndim == 4 else v for k, v in stored.items()}
    train, test = (
        tuple(column[:count] for column in fashion_mnist(folder, split))
        for split, count in (("train", 2000), ("t10k", 1000))
    )

    def loss(params, batch, statistics=None):
        features, _ = _resnet_features(params, batch[0], statistics)
        return cross_entropy(affine(params, features), batch[1])

    def held_out_loss(params, batch):
        return loss(params, batch, _resnet_features(params, train[0][:500])[1])

    def init(key):
        return body | dense(key, 512, 10)

    return Workload(loss, init, train, test, 32, 125, 1e-3, held_out_loss)


def small_body(folder):
    """A network that knows five kinds of clothes learns the other five from 1,000 images."""
    loss, init = mlp([784, 128, 64, 5], cross_entropy)
    (x, y), (test_x, test_y) = fashion_mnist(folder), fashion_mnist(folder, "t10k")
    known, adam = (x[y % 2 == 1], y[y % 2 == 1] // 2), optax.adam(1e-3)

    def step(carry, batch):
        return take_step(adam, lambda params: loss(params, batch), *carry), None

    rows, start = (
        np.random.default_rng(0).integers(30_000, size=(1500, 64)),
        init(jax.random.key(9)),
    )
    batches = tuple(column[rows] for column in known)
    body = jax.lax.scan(step, (start, adam.init(start)), batches)[0][0][:-1]
    train = x[y % 2 == 0][:1000], y[y % 2 == 0][:1000] // 2
    test = test_x[test_y % 2 == 0], test_y[test_y % 2 == 0] // 2

    def with_head(key):
        return [*body, dense(key, 64, 5)]

    return Workload(loss, with_head, train, test, 32, 600, 1e-3, checkpoints=20)


PRETRAINED = {load.__name__: load for load in (distilgpt2, resnet18_head, minilm_head, small_body)}
