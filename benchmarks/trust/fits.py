"""The list of fits. They share four losses and a few shapes, so that little is compiled."""

import functools
import itertools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from benchmarks import nist
from benchmarks.precision import x64
from benchmarks.trust import disguises as d
from benchmarks.trust import reference

DTYPES = (np.float32, np.float64)
FAMILIES = (*d.FAMILIES, "wide", "hostile", "nist", "bounds", "l1")
SMALL_BUDGET, WIDE_BUDGET, NIST_BUDGET = 1000, 300, 5000  # in passes


class Fit(NamedTuple):
    loss: Callable
    params: Any
    data: Any
    args: tuple
    options: dict  # `bounds` and `l1`, as `minimize` takes them
    budget: int
    objective: Callable  # of parameters, in float64, on the very numbers that the solver is given
    optimum: Callable

    @property
    def dtype(self):
        return jax.tree.leaves(self.params)[0].dtype

    def digest(self):
        leaves = jax.tree.leaves((self.params, self.data, self.args, self.options, self.budget))
        return functools.reduce(lambda crc, a: zlib.crc32(np.ascontiguousarray(a), crc), leaves, 0)


def _linear_loss(fit):
    def loss(params, example, root_ridge, factor, shift):
        score = example[0] @ params["w"] + params["b"]
        penalty = jnp.sum((params["w"].T * root_ridge) ** 2) / 2
        return factor * (fit(score, example[1]) + penalty) + shift

    return loss


LOSSES = {
    "squares": _linear_loss(lambda z, y: (z - y) ** 2),
    "logistic": _linear_loss(lambda z, y: jax.nn.softplus(z) - y * z),
    "poisson": _linear_loss(lambda z, y: jnp.exp(z) - y * z),
    "softmax": _linear_loss(lambda z, y: jax.nn.logsumexp(z) - z[y]),
}


def linear_fit(t):
    """What a solver is given for a table, and the same problem with the disguise taken off."""
    softmax, scales = t.kind == "softmax", t.scales[:, None]
    x, y = (t.centres + t.scales * t.x).astype(t.dtype), t.y.astype("i4" if softmax else t.dtype)
    args = tuple(np.asarray(a, t.dtype) for a in (t.l2**0.5 * t.scales, t.factor, t.shift))

    def as_tree(w, b):
        w, b = np.broadcast_to(w, t.truth.shape), np.broadcast_to(b, t.truth.shape[1:])
        w, b = (w, b) if softmax else (w[:, 0], b[0])
        return {"w": np.array(w, t.dtype), "b": np.array(b, t.dtype)}

    def as_matrix(tree):
        return np.vstack([np.reshape(tree["w"], t.truth.shape), np.ravel(tree["b"])], dtype=float)

    def model(columns, units):
        ridge = np.append(args[0].astype(float) / units, 0)[:, None] ** 2
        design = np.column_stack([columns, np.ones(len(x))])
        return reference.Model(t.kind, design, y if softmax else y.astype(float), ridge)

    low, high = t.bounds or (-np.inf, np.inf)
    bounds = as_tree(low / scales, -np.inf), as_tree(high / scales, np.inf)
    l1 = as_tree((t.l1 or 0) * scales, 0)
    options = ({"bounds": bounds} if t.bounds else {}) | ({"l1": l1} if t.l1 else {})
    lower, upper, weights = map(as_matrix, (*bounds, l1))

    def objective(params):
        w = as_matrix(params)
        value = model(x, 1).value(w) + np.sum(weights * abs(w))
        return float(args[1]) * value + t.shift if np.all((lower <= w) & (w <= upper)) else np.inf

    def optimum():
        plain, units = model((x - t.centres) / t.scales, t.scales), np.vstack([scales, [1]])
        if options:
            best = reference.constrained_optimum(
                plain, lower * units, upper * units, weights / units
            )
        else:
            best = reference.optimum(plain)
        return float(args[1]) * best + t.shift

    start = t.start[:-1] / scales
    params = as_tree(start, t.start[-1] - t.centres @ start)
    budget = SMALL_BUDGET if t.truth.size < 1000 else WIDE_BUDGET
    return Fit(LOSSES[t.kind], params, (x, y), args, options, budget, objective, optimum)


def _disguised(disguises, *table, **options):
    t = d.Table(*table, **options)
    for disguise in disguises:
        disguise(t)
    return linear_fit(t)


def _entry(disguises, kind, shape, dtype, seed):
    size = (shape[1] + 1) * (shape[2] if len(shape) > 2 else 1)
    words = " + ".join(disguise.__name__.replace("_", " ") for disguise in disguises)
    name = f"{words}, {kind}, {size} parameters, {np.dtype(dtype)}"
    seed = [seed, zlib.crc32(name.encode())]
    return name, functools.partial(_disguised, disguises, kind, *shape, seed=seed, dtype=dtype)


def _small(disguises, seed):
    for (i, disguise), (j, kind), (k, dtype) in itertools.product(
        *map(enumerate, (disguises, LOSSES, DTYPES))
    ):
        shape = ((20000, 4), (6000, 20))[(i + j + k) % 2] + (4,) * (kind == "softmax")
        yield _entry([disguise], kind, shape, dtype, seed)


# For each shape, the disguises that it wears.
_WIDE = {
    ("squares", (4000, 1100), np.float32): (d.near_duplicate_columns, d.missing_value_code)
    + (d.rare_features, d.all_columns_offset, d.start_that_lacks_one_tiny_column),
    ("squares", (4000, 1100), np.float64): (d.faint_signal_in_a_difference, d.unix_time),
    ("logistic", (6000, 1100), np.float32): (d.tiny_column_that_matters, d.one_common_factor),
    ("poisson", (4000, 1100), np.float32): (d.spread_of_units, d.calendar_year, d.wild_label),
    ("softmax", (4000, 20, 60), np.float32): (d.spread_of_units, d.all_columns_offset),
    ("softmax", (2000, 249, 20), np.float64): (d.tiny_column_that_matters, d.unix_time),
    ("logistic", (1000, 4999), np.float32): (d.plain, d.spread_of_units, d.price),
}


def _wide(seed):
    for (kind, shape, dtype), disguises in _WIDE.items():
        for disguise in disguises:
            yield _entry([disguise], kind, shape, dtype, seed)


def _constrained(constraints, seed):
    disguises = (d.plain, d.spread_of_units, d.calendar_year, d.correlated_columns, d.rare_features)
    for (i, disguise), (j, kind) in itertools.product(enumerate(disguises), enumerate(LOSSES)):
        pair = disguise, constraints[(i + j) % len(constraints)]
        shape = (6000, 20) + (4,) * (kind == "softmax")
        yield _entry(pair, kind, shape, DTYPES[j // 2 == j % 2], seed)
    for disguise, constraint in zip((d.price, d.spread_of_units), constraints, strict=False):
        yield _entry((disguise, constraint), "squares", (4000, 1100), np.float32, seed)


def _nist_fit(problem, name, start, dtype):
    loss, data, starts, certified = problem
    data = tuple(column.astype(dtype) for column in data)
    y, *x = (column.astype(float) for column in data)

    def residuals(b):
        with x64():
            return np.asarray(_predictions(nist.MODELS[name], np.asarray(b, float), *x)) - y

    def optimum():
        """Rounding the data to float32 moves the certified optimum a little."""
        limits = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
        found = scipy.optimize.least_squares(
            lambda ratios: residuals(ratios * certified), np.ones_like(certified), **limits
        )
        return np.mean(found.fun**2)

    def objective(b):
        return np.mean(residuals(b) ** 2)

    return Fit(loss, starts[start].astype(dtype), data, (), {}, NIST_BUDGET, objective, optimum)


@functools.partial(jax.jit, static_argnums=0)
def _predictions(model, b, *x):
    return jax.vmap(lambda *row: model(b, *row))(*x)


def _nist(folder):
    for name in nist.MODELS:
        problem = nist.read(nist.nist_folder(folder), name)
        for dtype, start in itertools.product(DTYPES, (0, 1)):
            make = functools.partial(_nist_fit, problem, name, start, dtype)
            yield f"{name}, start {start + 1}, {np.dtype(dtype)}", make


def family(name, seed=0, folder=None):
    """Pairs of a fit's name and a function that makes it."""
    if name == "hostile":
        return [
            (title, functools.partial(_disguised, [disguise], *table, seed=seed))
            for title, (disguise, *table) in d.HOSTILE.items()
        ]
    if name == "nist":
        return _nist(folder)
    if name == "wide":
        return _wide(seed)
    if name == "bounds":
        return _constrained((d.non_negative, d.narrow_box), seed)
    if name == "l1":
        return _constrained((d.light_l1, d.heavy_l1, d.l1_and_non_negative), seed)
    return _small(d.FAMILIES[name], seed)
