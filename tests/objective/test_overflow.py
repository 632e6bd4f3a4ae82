"""Arithmetic on integers that wraps is refused, and no other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sls_jax as sls

N = np.arange(0, 2000, 20)
TABLE = np.c_[1_700_000_000 + N, N, N % 7]  # a time and two counts
WRAPS = {
    "cube": (lambda n: n**3, N),
    "product": (lambda n: n[0] * n[1], (1000 * N, N)),
    "constant": (lambda n: 86_400 * -n * 365, N),
    "powers": (lambda n: jnp.sum(n ** jnp.arange(4)), N),
    "high power": (lambda n: jnp.sum(n ** jnp.array([1, 40])), 10**6 * N),
    "unsigned": (lambda n: n * n * n, N.astype(np.uint64)),
    "row": (lambda row: row[1] ** 3, np.c_[N % 2, N]),
    "sum": (jnp.sum, np.full((9, 3), 2**30)),
    "dot": (lambda row: row @ row, np.c_[N, 30 * N]),
    "helper": (lambda n: jax.jit(jnp.square)(jnp.where(n > 5, 100 * n, 0)), N),
    "branch": (lambda n: lax.cond(n > 0, lambda: n**3, lambda: n), N),
    "sort": (lambda row: 2 * jnp.sort(row)[2], TABLE),
    "reversal": (lambda row: 2 * row[::-1][2], TABLE),
    "scatter": (lambda row: 2 * jnp.zeros(3, int).at[0].set(row[0])[0], TABLE),
    "segment sum": (lambda row: jax.ops.segment_sum(row, 0 * row, 1)[0], np.full((9, 3), 2**30)),
    "shift": (lambda n: n << 21, N),
    "divided afterwards": (lambda n: n**3 // 1000, N),
    "shifted afterwards": (lambda n: n**3 >> 4, N),
    "remainder afterwards": (lambda n: n**3 % 1000, N),
    "looked up": (lambda n: jnp.arange(2000)[n] ** 3, N),
    "compared": (lambda n: n**3 > 0, N),
    "scan": (lambda row: lax.scan(lambda c, x: (c + x, c), 0, row)[0], np.full((9, 3), 2**30)),
    "while": (lambda n: lax.fori_loop(0, n % 7, lambda _, c: c * n, 1), N),
    "checkpoint": (jax.checkpoint(lambda n: n**3), N),
    "rule": (lambda n: jax.nn.relu(n**3), N),
    "bytes": (lambda flag: 2 * flag - 1, np.uint8([1, 0])),
    "the last of many rows": (lambda n: n**3, np.r_[np.zeros(100_000, int), 2000]),
}
FITS = {
    "square": (lambda n: n**2 - n // 3 + n % 7, N),
    "powers": (lambda n: jnp.sum(n ** jnp.arange(3)), N),
    "powers of a row": (lambda row: jnp.sum(row[:, None] ** np.arange(3)), np.c_[N, -N]),
    "converted": (lambda n: (1.0 * n) ** 3 + n.astype(float) ** 3, N),
    "index": (lambda n: jnp.arange(4000)[2 * n + 1] ** 2, N),
    "row": (lambda row: (lambda _, b: b**3 * row[1])(*row), np.c_[10**5 * N, N % 50]),
    "duration": (lambda t: (t[1] - t[0]) ** 2, (10**6 * N, 10**6 * N + N)),
    "remainder": (lambda n: (n % 1000) ** 3, 10**6 * N + N),
    "seed": (lambda n: jax.random.randint(jax.random.key(n), (), 0, 9), 10**6 * N),
    "hash": (lambda n: n.astype(jnp.uint32) * jnp.uint32(2654435761), N),
    "signed hash": (lambda n: (lambda h: (h ^ (h >> 16)) % 64)(n * 73_244_475), N),
    "buckets": (lambda n: n * 73_244_475 % 64, N),
    "any integer": (lambda n: jax.random.randint(jax.random.key(n), (), -(2**31), 2**31 - 1), N),
    "generator": (lambda n: ((jnp.arange(9) * 1_103_515_245 + 12_345) & 0x7FFF)[n % 9], N),
    "gather": (lambda row: jnp.sum(row[np.array([1, 2])] ** 2), TABLE),
    "split": (lambda row: jnp.sum(jnp.split(row, [1])[1] ** 2), TABLE),
    "argmin": (lambda row: 2 * jnp.argmin(row), TABLE),
    "days": (lambda row: 24 * lax.div(row[0], 86400), TABLE),
    "the greatest": (lambda n: n + 1, np.array([2**31 - 2])),
    "zero divisor": (lambda n: jnp.where(n > 0, 8 // n + 8 % n, 0), N),
    "guarded": (lambda n: jnp.where(n < 1000, n**3, 0), N),
    "branch not taken": (lambda n: lax.cond(n < 1000, lambda: n**3, lambda: n), N),
    "loops": (lambda n: lax.fori_loop(0, n % 3, lambda _, c: c * n, 1), N),
}


def start(function, data):
    init, _ = sls.solver(lambda w, example: w * function(example))
    return jax.eval_shape(lambda: init(0.0, data))


@pytest.mark.parametrize("case", WRAPS)
def test_integers_that_would_wrap_are_refused(case):
    with pytest.raises(OverflowError, match=r"integers in data.*astype\(float\)"):
        start(*WRAPS[case])


@pytest.mark.filterwarnings("ignore:.*loses digits")
@pytest.mark.parametrize("case", FITS)
def test_integers_that_fit_are_taken(case):
    assert start(*FITS[case]).value.shape == ()


YEARS = np.arange(1975, 2025)


def cubic(w, example):
    return (w * example[0] ** 3 - example[1]) ** 2


def test_every_door_refuses():
    for door in (sls.minimize, sls.argmin, sls.covariance):
        with pytest.raises(OverflowError, match=r"data\[0\]"):
            door(cubic, 0.0, (np.int32(YEARS), 2.0 * YEARS**3))


def test_so_are_integers_in_args_or_in_a_closure():
    years = jnp.asarray(YEARS)
    with pytest.raises(OverflowError, match="integers in args"):
        sls.minimize(lambda w, years: cubic(w, (years, 1.0)).sum(), 0.0, args=(years,))
    with pytest.raises(OverflowError, match="integers in what it closes over"):
        sls.minimize(lambda w: cubic(w, (years, 1.0)).sum(), 0.0)


def test_a_stream_is_tried_on_its_first_draws():
    def years(key, n):
        return jax.random.randint(key, (n,), 1975, 2025)

    with pytest.raises(OverflowError, match="integers in data"):
        sls.minimize(lambda w, year: (w - year**3) ** 2, 0.0, years)
    found = sls.minimize(lambda w, year: (w - year**2) ** 2, 0.0, years, tol=1e-2).params
    assert found == pytest.approx(2000**2, 1e-2)


def test_a_traced_fit_fails_only_if_it_wraps():
    years = np.stack([YEARS, YEARS - 1950])
    fits = jax.jit(jax.vmap(lambda *data: sls.argmin(cubic, 0.0, data)))(years, 2.0 * years**3)
    assert fits.success.tolist() == [False, True]
    assert fits.params[1] == pytest.approx(2)


def test_one_replica_that_wraps_stops_them_all():
    def loss(w, n):
        return (w - lax.fori_loop(0, n % 7, lambda _, c: c * n, 0 * n + 1)) ** 2

    init, _ = sls.solver(loss, axis_name="rows")
    specs = {"in_specs": jax.P("rows"), "out_specs": jax.P()}
    mesh = jax.sharding.Mesh(jax.devices()[:2], "rows")
    first = jax.jit(jax.shard_map(lambda data: init(0.0, data).params, mesh=mesh, **specs))
    assert first(N % 10) == 0
    assert np.isnan(first(np.where(N < 1500, N % 10, N)))
