"""A fit with matrix products rounded as an accelerator rounds them by default, on a CPU.

python -m benchmarks.rounding [METHOD ...]

In float32, a GPU since Ampere multiplies in TF32 (10 bits of mantissa) and a TPU in bfloat16 (7),
unless the product asks for `Precision.HIGHEST`. This rounds the operands of every other float32
product of two matrices in the same way. It patches a private table of JAX, so it only measures.
"""

import argparse
import contextlib

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir
from sklearn.datasets import load_digits

import sls_jax as sls
from benchmarks.convex.measure import print_table
from benchmarks.convex.problems import classification

MANTISSA = {"float32": 23, "tf32": 10, "bfloat16": 7}


@contextlib.contextmanager
def products_in(name):
    table, exact = mlir._platform_specific_lowerings["cpu"], (lax.Precision.HIGHEST,) * 2
    before = table.get(lax.dot_general_p)
    original = (before or mlir._lowerings[lax.dot_general_p]).rule

    def rounded(x, y, **options):
        x, y = (lax.reduce_precision(a, 8, MANTISSA[name]) for a in (x, y))
        return lax.dot_general_p.bind(x, y, **options | {"precision": exact})

    def rule(context, *operands, **options):
        matrices = all(a.dtype == jnp.float32 and a.ndim > 1 for a in context.avals_in)
        lower = matrices and options["precision"] != exact
        chosen = mlir.lower_fun(rounded, False) if lower else original
        return chosen(context, *operands, **options)

    mlir.register_lowering(lax.dot_general_p, rule, platform="cpu")
    jax.clear_caches()
    try:
        yield
    finally:
        table.pop(lax.dot_general_p)
        table.update({lax.dot_general_p: before} if before else {})
        jax.clear_caches()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("methods", nargs="*", default=["auto"])
    pixels, labels = load_digits(return_X_y=True)
    problem = classification(pixels / 17, labels)
    rows = [[method] for method in parser.parse_args().methods]
    for name in MANTISSA:
        for row in rows:
            with products_in(name):
                result = sls.minimize(*problem[:3], method=row[0], max_passes=300, progress=False)
            value = problem.objective(result.params)
            row.append(f"{result.passes:.0f} passes, {result.status}, f = {value:.7f}")
    print_table(["The digits", *MANTISSA], rows)


if __name__ == "__main__":
    main()
