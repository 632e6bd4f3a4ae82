"""Digits of agreement with NIST's certified nonlinear regressions.

python -m benchmarks.nist DATA
"""

import argparse
import itertools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import sls_jax as sls
from benchmarks.datasets import find


def saturation(b, x):
    return b[0] * (1 - jnp.exp(-b[1] * x))


def chwirut(b, x):
    return jnp.exp(-b[0] * x) / (b[1] + b[2] * x)


def rational(b, x):
    top, bottom = jnp.split(b, [len(b) // 2 + 1])
    return jnp.polyval(top[::-1], x) / (1 + x * jnp.polyval(bottom[::-1], x))


def enso(b, x):
    angles = 2 * jnp.pi * x / jnp.array([12, b[3], b[6]])
    return b[0] + b[1::3] @ jnp.cos(angles) + b[2::3] @ jnp.sin(angles)


def gauss(b, x):
    return b[0] * jnp.exp(-b[1] * x) + b[2::3] @ jnp.exp(-(((x - b[3::3]) / b[4::3]) ** 2))


MODELS = {
    "BoxBOD": saturation,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Gauss1": gauss,
    "Hahn1": rational,
    "Kirby2": rational,
    "Lanczos3": lambda b, x: b[::2] @ jnp.exp(-b[1::2] * x),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH17": lambda b, x: b[0] + b[1:3] @ jnp.exp(-x * b[3:]),
    "Misra1a": saturation,
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * jnp.exp(-b[2] * x2),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Thurber": rational,
}


def read(folder, name):
    """The loss, the data, the two starts and the certified parameters. `folder` holds the files."""
    lines = (folder / f"{name}.dat").read_text().splitlines()
    rows = [line.split()[2:5] for line in lines if re.match(r"\s*b\d+ =", line)]
    *starts, certified = np.array(rows, float).T
    y, *x = np.loadtxt(lines[60:]).T
    data = (np.log(y) if name == "Nelson" else y, *x)

    def loss(b, example):
        return (MODELS[name](b, *example[1:]) - example[0]) ** 2

    return loss, data, starts, certified


def nist_folder(data_folder):
    return [find(data_folder, f"nist/{name}.dat") for name in MODELS][0].parent


def orders(name, size):
    """A sum of exponentials is the same model in any order of its terms."""
    if name == "Lanczos3":
        return [np.ravel(terms) for terms in itertools.permutations([(0, 1), (2, 3), (4, 5)])]
    return [np.arange(size)] + [[0, 2, 1, 4, 3]] * (name == "MGH17")


def fit(folder, name):
    """The result and its fewest correct digits, from each of the two starts."""
    loss, data, starts, certified = read(folder, name)
    for start in starts:
        result = sls.minimize(loss, start, data, tol=1e-12, max_passes=20_000, progress=False)
        found = np.asarray(result.params)
        errors = (np.max(abs(found[order] / certified - 1)) for order in orders(name, len(found)))
        yield result, -np.log10(min(errors))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the data folder: see docs/benchmark-data.md")
    folder = nist_folder(parser.parse_args().folder)
    jax.config.update("jax_enable_x64", True)
    print("| Problem | First start: digits, passes, status | Second start |\n|---|---|---|")
    for name in MODELS:
        cells = (f"{digits:.1f}, {r.passes:.0f}, {r.status}" for r, digits in fit(folder, name))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
