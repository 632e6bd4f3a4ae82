"""The six methods that ours is set against: what they share, and what is each one's own."""

import dataclasses
import math
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sls_jax as sls
from sls_jax import methods
from sls_jax.methods._names import METHODS

EXACT = ["backtracking", "cartis-scheinberg"]
FIXED_BATCH = ["stochastic-backtracking", "mahsereci-hennig"]
NAMES = [*EXACT, *FIXED_BATCH, "friedlander-schmidt", "bollapragada"]

N = 1024
RNG = np.random.default_rng(0)
X = (RNG.normal(size=(N, 4)) * [1, 0.7, 0.5, 0.3]).astype(np.float32)
Y = (X @ [3, -2, 2, 4] + RNG.normal(size=N)).astype(np.float32)
START = np.zeros(4, np.float32)


def loss(w, example, scale, wall):
    return jnp.where(w[0] > wall, jnp.nan, scale * (example[0] @ w - example[1]) ** 2 / 2)


def exact(w):
    return np.mean((X @ np.float64(w) - Y) ** 2) / 2


BEST = exact(np.linalg.lstsq(X, Y)[0])


def run(method, max_passes=300, scale=1.0, wall=np.inf, x=X, y=Y, **options):
    args = np.float32(scale), np.float32(wall)
    return sls.minimize(
        loss, START, (x, y), args, method, max_passes=max_passes, progress=False, **options
    )


def accepted(history):
    return np.isin(history.outcome, ["reliable", "unreliable"])


def stream(key, n):
    x, noise = jnp.split(jax.random.normal(key, (n, 5)), [4], 1)
    return x, x.sum(1) + noise[:, 0]


@pytest.mark.parametrize("name", NAMES)
def test_it_descends_and_claims_only_what_it_reached(name):
    result = run(name, 200 if name in FIXED_BATCH else 2000)
    gap = exact(result.params) - BEST
    assert gap < 0.03 * (exact(START) - BEST)
    assert result.status == ("budget" if name in FIXED_BATCH else "converged")
    assert result.success == (gap < 1e-4 * BEST)


@pytest.mark.parametrize("name", NAMES)
def test_the_budget_holds_and_cuts_the_same_run_short(name):
    whole = run(name, 20).history
    for budget in (0.01, 0.6, 1.7, 2.6, 9):
        result = run(name, budget)
        assert result.status == "budget" and result.passes <= budget
        count = np.sum(whole.passes <= budget)
        np.testing.assert_array_equal(result.history.value, whole.value[:count])


@pytest.mark.parametrize("name", NAMES)
def test_the_scale_of_the_loss_does_not_matter(name):
    plain, scaled = run(name, 8), run(name, 8, scale=2.0**30)
    np.testing.assert_array_equal(plain.history.outcome, scaled.history.outcome)
    np.testing.assert_allclose(plain.params, scaled.params, rtol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_it_stays_where_the_loss_is_finite(name):
    result = run(name, 30, wall=1.0)
    assert 0 < result.params[0] <= 1
    assert result.status == ("stalled" if name == "bollapragada" else "budget")
    with pytest.raises(ValueError, match="start is not finite"):
        run(name, wall=-1.0)


@pytest.mark.parametrize("name", NAMES)
def test_a_resumed_run_is_the_same_run(name, tmp_path):
    run(name, 4, checkpoint=tmp_path)
    resumed, whole = run(name, 12, checkpoint=tmp_path).history, run(name, 12).history
    # A sample that the first budget cut short was paid for, so the resumed run may end sooner.
    assert resumed.passes[-1] > 8
    np.testing.assert_array_equal(resumed.value, whole.value[: len(resumed.value)])


def test_a_claim_that_the_budget_left_unexamined_is_examined_on_resuming(tmp_path):
    whole = run("backtracking", 2000)
    short = run("backtracking", whole.history.passes[-1] + 2, checkpoint=tmp_path)
    assert short.status == "budget" and short.passes == whole.history.passes[-1] + 1
    resumed = run("backtracking", 2000, checkpoint=tmp_path)
    assert resumed.success and (resumed.samples, resumed.value) == (whole.samples, whole.value)
    np.testing.assert_equal(resumed.history, whole.history)


# The trials, the evaluations and the parameters after 20 passes, as release 0.1 gave them.
RELEASED = {
    "paquette-scheinberg": (10, 20336, [3.162083, -2.052158, 1.410817, 1.688257]),
    "backtracking": (18, 19968, [3.021362, -1.927043, 1.609164, 1.99649]),
    "cartis-scheinberg": (12, 20384, [2.860979, -1.939936, 1.802669, 2.314482]),
    "stochastic-backtracking": (52, 20480, [3.032106, -1.940926, 1.794601, 3.19004]),
    "mahsereci-hennig": (155, 20480, [3.004571, -1.954423, 1.86929, 3.871999]),
    "friedlander-schmidt": (47, 20128, [3.00321, -1.98736, 1.822322, 3.803342]),
    "bollapragada": (56, 19696, [3.012923, -1.995955, 1.891231, 3.848863]),
}


@pytest.mark.parametrize("name", RELEASED)
def test_without_whitening_the_iterates_are_the_released_ones(name):
    result, (trials, samples, params) = run(name, 20), RELEASED[name]
    assert (len(result.history.alpha), result.samples) == (trials, samples)
    # L-BFGS amplifies round-off.
    np.testing.assert_allclose(result.params, params, 3e-3 if "schmidt" in name else 1e-4)


def test_methods_that_were_pickled_before_whitening_still_run():
    path = Path(__file__).parents[1] / "stored/pickles-0.1/methods.pickle"
    stored = jax.tree.leaves(pickle.loads(path.read_bytes()))
    found = [method for method in stored if not isinstance(method, methods.Auto)]
    assert len(set(map(type, found))) == 7 and not any(method.whiten for method in found)
    assert all(method == dataclasses.replace(method) for method in found)
    literal = found[found.index(methods.PaquetteScheinberg())]
    assert exact(run(literal, 20).params) < exact(START) / 4


# Columns in which a gradient method sees too little of what is left.
DISGUISES = {
    "tiny": np.diag([1, 1, 1, 1e-6]),
    "huge": np.diag([1e5, 1, 1, 1]),
    "collinear": np.array([[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1e-3]]),
}


@pytest.mark.parametrize("name", [name for name in RELEASED if name not in FIXED_BATCH])
def test_what_it_cannot_see_is_not_called_converged(name):
    expected = {
        "paquette-scheinberg": ["stalled", "stalled", "budget"],
        "friedlander-schmidt": ["converged", "stalled", "converged"],  # it learns the curvature
    }.get(name, ["stalled"] * 3)
    for matrix, status in zip(DISGUISES.values(), expected, strict=True):
        result = run(name, 1000, x=np.float32(X @ matrix))
        assert result.status == status
        assert result.success == (exact(matrix @ result.params) - BEST < 1e-4 * BEST)


def test_no_product_is_left_for_an_accelerator_to_round():
    """The Gaussian process's Gram matrix is not positive definite in bfloat16."""
    init, step = sls.solver(loss, "mahsereci-hennig")
    args = np.float32(1), np.float32(np.inf)
    state = jax.eval_shape(lambda: init(START, (X, Y), args))
    lines = jax.jit(step).lower(state, (X, Y), args).as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("name", EXACT)
def test_a_stream_has_no_exact_values(name):
    with pytest.raises(ValueError, match="needs exact values.*Draw a data set"):
        sls.minimize(loss, START, stream, (1.0, np.inf), name)


def test_backtracking_is_armijos_rule_at_a_pass_a_trial():
    result = run("backtracking", 30)
    history, w = result.history, np.zeros(4)
    alpha = history.alpha[0] * 2
    for outcome in accepted(history):
        gradient = X.T @ (X @ w - Y) / N
        trial = w - alpha * gradient
        assert outcome == (exact(trial) <= exact(w) - alpha * gradient @ gradient / 2)
        w, alpha = (trial, alpha) if outcome else (w, alpha / 2)
    np.testing.assert_allclose(result.params, w, rtol=1e-4)
    assert history.alpha[-1] == alpha
    assert set(np.diff(history.passes)) == {1}


def test_stochastic_backtracking_loses_alpha_and_lets_the_loss_rise():
    history = run("stochastic-backtracking", 100).history
    assert set(history.gradient_size) == {128} and set(np.diff(history.samples)) == {3 * 128}
    assert history.alpha.min() < 1e-3 * history.alpha[0]
    residual = np.float32(Y - X @ np.linalg.lstsq(X, Y)[0])  # for which the start is the optimum
    ends = np.array([run("stochastic-backtracking", 5, y=residual, key=k).params for k in range(5)])
    assert np.mean((ends @ X.T - residual) ** 2) / 2 > BEST + 1e-5


def test_cartis_scheinberg_never_rises_though_its_gradients_are_sampled():
    losses = []
    result = run("cartis-scheinberg", callback=lambda state: losses.append(exact(state.params)))
    history = result.history
    np.testing.assert_allclose(history.value, losses, rtol=1e-5)
    assert np.diff(history.value).max() <= 0
    assert set(history.function_size) == {N} and history.gradient_size[:5].min() < N / 2
    assert np.all(np.diff(history.samples) >= N + history.gradient_size[1:])


def test_friedlander_schmidt_grows_its_batch_by_the_schedule():
    history = run("friedlander-schmidt").history
    sizes, size = history.gradient_size[accepted(history)], 1
    for found in sizes:
        assert found == 16 * math.ceil(size / 16)
        size = min(size + math.ceil(size / 10) + 1, N)
    assert sizes[-1] == N


def test_friedlander_schmidt_learns_the_curvature():
    x = X * np.float32([1, 0.3, 0.1, 0.03])
    results = [
        sls.minimize(
            loss, START, (x, Y), (np.float32(1), np.float32(np.inf)), name, max_passes=100
        ).value
        for name in ("friedlander-schmidt", "backtracking")
    ]
    assert results[0] == pytest.approx(BEST, rel=1e-4) and results[1] > 1.5 * BEST


def test_bollapragada_grows_its_batch_only_for_noise():
    noisy, clean = run("bollapragada", 30).history, run("bollapragada", 1, y=X.sum(1)).history
    assert np.diff(noisy.gradient_size).min() >= 0 and noisy.gradient_size[-1] > N / 4
    assert set(clean.gradient_size) == {16} and clean.value[-1] < 0.05 * clean.value[0]


@pytest.mark.parametrize(
    ("method", "needed"),
    [
        (methods.Bollapragada("norm"), 400 / 0.9**2),
        (methods.Bollapragada(orthogonal_tolerance=1.5), 400 / 1.5**2),
    ],
)
def test_bollapragada_sizes_its_batch_by_its_test(method, needed):
    def sideways(key, n):  # the gradient is 1 along the first axis, with a variance of 400 across
        return (2 * jax.random.normal(key, (n, 101))).at[:, 0].set(1)

    result = sls.minimize(jnp.dot, np.zeros(101), sideways, method=method, max_samples=30_000)
    # The tests read ‖g‖², which the noise lengthens, so they settle for somewhat less.
    assert 0.3 * needed < result.history.gradient_size[-1] < 1.5 * needed


def test_mahsereci_hennig_without_noise_accepts_wolfe_points():
    points = [START]
    method = methods.MahsereciHennig(batch_size=N)
    history = run(method, 25, callback=lambda state: points.append(np.array(state.params))).history
    moves = np.flatnonzero(accepted(history))
    assert 5 < len(moves) < len(history.alpha)
    for index in moves[:8]:
        before, after = np.float64(points[index : index + 2])
        slopes = [(X @ w - Y) @ X @ (after - before) / N for w in (before, after)]
        assert exact(after) <= exact(before) + 0.05 * slopes[0]
        assert abs(slopes[1]) <= 0.51 * abs(slopes[0])
        step = np.linalg.norm(after - before) / history.grad_norm[index]
        assert history.alpha[index] == pytest.approx(1.3 * step, rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        (methods.Backtracking, {"init_alpha": 0}),
        (methods.StochasticBacktracking, {"batch_size": 0.5}),
        (methods.CartisScheinberg, {"p_g": 0.4}),
        (methods.FriedlanderSchmidt, {"growth": 0.9}),
        (methods.Bollapragada, {"test": "angle"}),
        (methods.MahsereciHennig, {"c2": 0.01}),
    ],
)
def test_a_bad_option_is_named(kind, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must"):
        kind(**option)


def compare(data=(X, Y), **options):
    args = np.float32(1), np.float32(np.inf)
    return sls.compare(loss, START, data, args, progress=False, **options)


def test_compare_gives_each_the_budget_and_scores_them_alike():
    results = compare(methods=NAMES, max_passes=5)
    assert list(results) == NAMES
    for name, result in results.items():
        np.testing.assert_array_equal(result.params, run(name, 5).params)
        assert result.value == pytest.approx(exact(result.params), rel=1e-5)


def test_compare_labels_objects_and_reads_an_iterator_once():
    batches = ((X[i : i + 256], Y[i : i + 256]) for i in range(0, N, 256))
    results = compare(batches, methods={"a": "backtracking", "b": methods.Backtracking()})
    assert results["a"].value == results["b"].value < 1.1 * BEST
    assert list(compare(methods=methods.Backtracking())) == ["backtracking"]


def test_compare_on_a_stream():
    results = compare(stream, methods=["friedlander-schmidt", "bollapragada"], max_samples=1e5)
    for result in results.values():
        assert result.samples <= 1e5 and result.value == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        (["bollapragada", "newton"], "Unknown method"),
        (["bollapragada", "backtracking"], "needs exact values"),
        (["bollapragada", methods.Bollapragada("norm")], "same name"),
        ([], "empty"),
    ],
)
def test_compare_refuses_before_it_runs_anything(chosen, message):
    with pytest.raises(ValueError, match=message):
        sls.compare(None, START, stream, methods=chosen)


@pytest.mark.parametrize("name", NAMES)
def test_whitening_takes_the_units_out(name):
    """It comes last, since its programs displace those that the other tests share."""
    units = np.float32([1e4, 1, 1e-2, 1e-6])
    result = run(
        dataclasses.replace(METHODS[name], whiten=True),
        100 if name in FIXED_BATCH else 300,
        x=X * units,
    )
    gap = exact(units * result.params) - BEST
    assert result.passes <= 300 and gap < (0.1 if name in FIXED_BATCH else 1e-4) * BEST
    assert result.status == ("budget" if name in FIXED_BATCH else "converged")
