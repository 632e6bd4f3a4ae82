"""Points that look like minima and are not, and minima that are hard to recognise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fits import classification, least_squares, logistic, logistic_gap, squared_error

import sls_jax as sls

ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0]


def double_well(w, depth):
    z = ROTATION @ w
    return depth * (z[0] ** 2 - 1) ** 2 + z[1:] @ z[1:] + 1


@pytest.mark.parametrize("depth", [1e-3, 0.03, 10.0])
def test_a_start_on_a_saddle_is_left_however_shallow_it_is(depth):
    result = sls.minimize(double_well, np.zeros(5), args=(depth,))
    assert result.success and result.value == pytest.approx(1, abs=1e-5)


def test_a_method_that_cannot_leave_a_saddle_does_not_claim_it():
    result = sls.minimize(double_well, np.zeros(5), None, (1.0,), "backtracking", max_passes=300)
    assert result.status == "budget" and result.value == pytest.approx(2)


@pytest.mark.parametrize(("first", "least"), [(-0.1, 0.9), (0.1, 1)])
def test_a_corner_is_a_minimum_only_if_no_inward_direction_curves_down(first, least):
    def loss(w, first):
        """Its lowest eigenvector leads out of the box both ways."""
        return first * w[0] ** 2 + w[1:] @ w[1:] + 8 * w[0] * w[1:].sum() + 1

    result = sls.minimize(loss, np.zeros(6), args=(first,), bounds=(0, 1))
    assert result.success and result.value == pytest.approx(least)


def test_a_faint_way_out_of_a_corner_does_not_hide_a_clear_one():
    squares = np.array([1e-4, -1, 0.3, -1])
    result = sls.minimize(lambda w: jnp.sum((w**2 - squares) ** 2), np.zeros(4), bounds=(0, None))
    assert result.success and result.value == pytest.approx(2)


def test_equal_components_part_along_a_valley_that_bends():
    def loss(w, y):
        return -jax.nn.logsumexp(-(((y - w[:2]) * jnp.exp(-w[2:])) ** 2) / 2 - w[2:])

    y = np.random.default_rng(0).normal(size=1000) + 5 * (np.arange(1000) % 2)
    result = sls.minimize(loss, np.zeros(4), y)
    assert result.success
    np.testing.assert_allclose(np.sort(result.params[:2]), [0, 5], atol=0.15)


def test_a_saddle_among_many_parameters_is_left():
    def loss(w, y):
        return jnp.sum((w[:15] * w[15:] - y) ** 2) + 1e-3 * w @ w

    y = 1 + np.random.default_rng(0).normal(size=(1000, 15))
    result = sls.minimize(loss, np.zeros(30), y)
    assert result.success
    np.testing.assert_allclose(result.params[:15] * result.params[15:], y.mean(0) - 1e-3, atol=4e-3)


def test_a_loose_tolerance_does_not_excuse_a_saddle_that_falls_slowly_at_first():
    def loss(w, example):
        return (w[0] + (w[1] - w[0]) * jax.nn.sigmoid(w[3] * (example[0] - w[2])) - example[1]) ** 2

    t = np.linspace(0, 0.01, 40)
    y = 500 + 2000 / (1 + np.exp(7 - 1500 * t)) + 50 * np.sin(9999 * t)
    result = sls.minimize(loss, np.zeros(4), (t, y), tol=1e-2, max_passes=300)
    assert result.value < 0.9 * y.var()


@pytest.mark.parametrize("seed", range(9))
def test_a_loose_tolerance_holds_in_a_long_valley_that_bends(seed, x64):
    def loss(w, floor):
        return 1e4 * (w[1] - w[0] ** 2) ** 2 + 1e-2 * (1 - w[0]) ** 2 + floor

    start = np.random.default_rng(seed).uniform(-3, -1, 2)
    result = sls.minimize(loss, start, args=(1.0,), tol=1e-3)
    assert result.success and result.value - 1 <= 1e-3


@pytest.mark.parametrize(
    ("seed", "status"), [(13, "converged"), (17, "stalled"), (24, "stalled"), (32, "stalled")]
)
def test_a_power_law_stalls_if_it_runs_off_towards_a_logarithm(seed, status, recwarn):
    def loss(w, row):
        return (w[0] * row[0] ** w[1] + w[2] - row[1]) ** 2

    rng = np.random.default_rng([7, seed])
    t = 10 ** rng.uniform(0, rng.uniform(1, 6), 60)
    y = t ** rng.uniform(-1, 0) * 10 ** rng.uniform(0, 2) * (1 + 0.05 * rng.normal(size=60))
    result = sls.minimize(loss, np.ones(3), (t, y), max_passes=1200)
    columns = (np.c_[t**power, np.ones(60)] for power in np.linspace(-1, 1, 2000))
    least = min(np.linalg.lstsq(x, y)[1][0] for x in columns) / 60
    assert result.status == status
    assert result.success == (result.value < least * (1 + 1e-4))


@pytest.mark.parametrize(
    ("side", "status"), [(1e2, "converged"), (1e4, "stalled"), (1e6, "precision")]
)
def test_curvature_that_a_steep_side_lends_does_not_end_a_valley(side, status, recwarn):
    def loss(w, side):
        return side * (w[1] - w[0] ** 2) ** 2 + 1e-3 * (1 - w[0]) ** 2 + 1

    start = np.random.default_rng(0).uniform(-3, 3, 2)
    result = sls.minimize(loss, start, args=(side,), max_passes=1000)
    assert result.status == status
    assert loss(np.asarray(result.params, float), side) < 1 + 2e-5


@pytest.mark.parametrize("seed", range(4))
def test_equal_components_part_though_the_data_has_no_skew(seed):
    def loss(w, y):
        return 3 - jax.nn.logsumexp(-(((y - w[:2]) * jnp.exp(-w[2:])) ** 2) / 2 - w[2:])

    rng = np.random.default_rng(seed)
    half = 2 + rng.normal(size=500)
    result = sls.minimize(loss, np.zeros(4), np.r_[half, -half] + 2)
    assert result.success
    np.testing.assert_allclose(np.sort(result.params[:2]), [0, 4], atol=0.2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mirrored", [False, True])
def test_equal_components_part_among_many_other_parameters(dtype, mirrored, request):
    def loss(w, row):
        z = (row[0] - row[1] @ w[4:] - w[:2]) * jnp.exp(-w[2:4])
        return 3 - jax.nn.logsumexp(-(z**2) / 2 - w[2:4])

    if dtype == np.float64:
        request.getfixturevalue("x64")
    noise, *columns = np.random.default_rng(1).normal(size=(31, 2, 1000)).astype(dtype)
    if mirrored:  # so that no curvature is negative
        noise, columns = noise[[0, 0]] * [[1], [-1]], np.array(columns)[:, [0, 0]]
    data = dtype(noise + [[4], [0]]).ravel(), np.reshape(columns, (30, -1)).T
    result = sls.minimize(loss, np.zeros(34, dtype), data)
    assert result.success
    np.testing.assert_allclose(np.sort(result.params[:2]), [0, 4], atol=0.2)


@pytest.mark.parametrize("shape", [(1, 0, 0), (0, -1, 0), (0, -0.5, 1)], ids=str)
def test_a_fall_of_higher_order_is_found_among_too_many_parameters_for_the_matrix(shape):
    def loss(w, cubic, quartic, bend):
        along, across = w.sum() / len(w) ** 0.5, w - w.mean()
        side = across - bend * along**2 * np.resize([1, -1], len(w)) / len(w) ** 0.5
        return cubic * along**3 + quartic * along**4 + along**6 + side @ side + 1

    result = sls.minimize(loss, np.zeros(1100), args=tuple(map(float, shape)))
    assert result.success and result.value < 0.99


def test_a_loose_tolerance_is_not_met_by_the_way_down_to_a_valleys_floor():
    def loss(w):
        return 100 * (w[1] - w[0] ** 2) ** 2 + 1e-2 * (1 - w[0]) ** 2 + 1

    result = sls.minimize(loss, np.random.default_rng(3).uniform(-3, 3, 2), tol=1e-2)
    assert result.success and result.value - 1 <= 1e-2


def test_a_slope_whose_curvature_underflows_is_no_minimum(recwarn):
    def loss(w, t, y):
        return jnp.sum((w[0] / w[1] * jnp.exp(-(((t - w[2]) / w[1]) ** 2) / 2) - y) ** 2)

    t = np.linspace(400, 500, 35)
    y = 0.37 * np.exp(-(((t - 451) / 4) ** 2) / 2)
    for size in np.geomspace(3e16, 3e17, 5):
        result = sls.minimize(loss, size * np.array([137, 1, 3.9]), args=(t, y), max_passes=300)
        assert result.status == "precision"


def wide_well(w, rotation, depth, stiffness):
    z = rotation @ w
    return depth * (z[0] ** 2 - 1) ** 2 + (stiffness * z[1:]) @ z[1:] + 1


@pytest.mark.parametrize("seed", range(4))
def test_a_shallow_saddle_among_many_stiffer_directions_is_left(seed):
    rng = np.random.default_rng(seed)
    args = np.linalg.qr(rng.normal(size=(160, 160)))[0], 2e-3, 10 ** rng.uniform(-1, 1, 159)
    result = sls.minimize(wide_well, np.zeros(160), args=args)
    assert result.success and result.value == pytest.approx(1, abs=1e-5)


def test_a_maximum_at_which_no_example_has_a_gradient_is_left():
    x = np.random.default_rng(0).normal(size=(1200, 30))
    y = x.sum(1) ** 2 + np.sin(np.arange(1200))
    result = sls.minimize(lambda w, e: ((e[0] @ w) ** 2 - e[1]) ** 2, np.zeros(30), (x, y))
    assert result.success
    np.testing.assert_allclose(abs(result.params), 1, atol=0.02)


@pytest.mark.parametrize("depth", [3, 4])
def test_a_deep_network_of_zeros_is_left_though_it_has_no_curvature(depth):
    def loss(w, target):
        return jnp.sum((jnp.prod(w, 0) - target) ** 2) + 1

    for target in [1.0, 2.0], [-1.0, 0.1], [0.1, -0.1], [-0.02, -0.03]:
        result = sls.minimize(loss, np.zeros((depth, 2)), args=(np.array(target),))
        assert result.value == pytest.approx(1, abs=1e-5)


def test_a_flat_valley_among_many_columns_is_solved_or_blamed_on_the_dtype(recwarn):
    statuses = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        t = rng.uniform(0, 2, 1500) + seed % 3
        x = np.float32(np.column_stack([t[:, None] ** np.arange(7), rng.normal(size=(1500, 25))]))
        y = np.sin(2 * t) + x[:, 7] + 0.05 * rng.normal(size=1500)
        result = sls.minimize(squared_error, np.zeros(32), (x, y))
        wide = np.float64(x) / abs(x).max(0)
        least = np.mean((wide @ np.linalg.lstsq(wide, y)[0] - y) ** 2)
        found = np.mean((x @ np.asarray(result.params, float) - y) ** 2)
        assert found < least * (1 + (1e-4 if result.success else 1e-2))
        statuses.append(result.status)
    # The seed moves t away from zero. At the middle distance, round-off decides.
    assert statuses[0::3] == ["converged"] * 2 and statuses[2::3] == ["precision"] * 2
    assert set(statuses[1::3]) <= {"converged", "precision"}


def test_with_no_data_the_first_gradient_does_not_fix_the_units():
    def total_variation(w, y):
        return jnp.sum((w - y) ** 2) + 20 * jnp.sum(jnp.sqrt(0.01 + jnp.diff(w) ** 2))

    rng = np.random.default_rng(0)
    y = np.cumsum(rng.normal(size=2000)) / 10 + rng.normal(size=2000)
    assert sls.minimize(total_variation, np.zeros(2000), args=(y,), max_passes=800).success


@pytest.mark.parametrize("start", [20.0, 80.0])
def test_a_steep_start_does_not_loosen_the_tolerance(start):
    result = sls.minimize(lambda w: jnp.cosh(w[0] - 1) + (w[1] - 2) ** 2, np.array([start, 0]))
    assert result.success
    np.testing.assert_allclose(result.params, [1, 2], atol=2e-3)


@pytest.mark.parametrize(
    ("offset", "status"), [(0, "converged"), (1, "converged"), (30, "precision")]
)
def test_a_raw_polynomial_is_solved_or_blamed_on_the_dtype(offset, status, recwarn):
    t = np.linspace(0, 2, 400)
    x, y = np.float32((offset + t[:, None]) ** np.arange(6)), np.sin(3 * t) + np.sin(999 * t) / 9
    result = sls.minimize(squared_error, np.zeros(6), (x, y))
    found, least = (
        np.mean((x @ np.asarray(w, float) - y) ** 2) for w in (result.params, least_squares(x, y))
    )
    assert result.status == status
    assert result.success == (found <= least * (1 + 1e-4))


def test_a_stiff_quadratic_takes_few_of_newtons_steps():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(40, 40)))[0]
    root = np.geomspace(1, 1e3, 40)[:, None] * rotation
    result = sls.minimize(lambda w: jnp.sum((root @ w - 1) ** 2) + 1, np.zeros(40), max_passes=400)
    assert result.success and result.value == pytest.approx(1, abs=1e-4)


def test_a_loss_far_below_the_terms_that_it_is_made_of_converges(x64):
    t = np.linspace(0, 2, 24)
    y = np.round(60 * np.exp(0.3 * t), 6)
    result = sls.minimize(lambda w: jnp.sum((w[0] * jnp.exp(w[1] * t) - y) ** 2), np.ones(2))
    assert result.success
    np.testing.assert_allclose(result.params, [60, 0.3], rtol=1e-6)


@pytest.mark.parametrize("start", [0, 1e-12])
def test_parameters_that_only_a_penalty_touches_cost_few_passes(start, x64):
    x, y = classification(1000, 30)
    x = np.hstack([x, np.zeros((1000, 4))])
    result = sls.minimize(logistic, np.full(34, float(start)), (x, y), max_passes=150)
    assert result.success and logistic_gap(result.params, x, y) < 1e-12


def test_a_start_that_is_not_finite_is_named_with_no_data_too():
    with pytest.raises(ValueError, match="The start is not finite"):
        sls.minimize(lambda w: jnp.log(w).sum(), -np.ones(7))


def with_sentinels(columns, code):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, columns))
    y = x[:, :6] @ [0.3, -0.2, 0.1, 1, 1, 1] + rng.normal(size=2000)
    x[1000, :3] = code
    return x, y


@pytest.mark.parametrize("code", [-1e9, 1e12])
def test_a_row_of_sentinels_is_blamed_on_the_dtype_at_every_door(code):
    data = with_sentinels(6, code)
    with pytest.warns(UserWarning, match=r"dtype limits (params\[[012]\],? ?)+\.$"):
        assert sls.minimize(squared_error, np.zeros(6), data).status == "precision"
    assert not sls.argmin(squared_error, np.zeros(6), data).success


def test_a_row_of_sentinels_among_many_columns_is_not_converged(recwarn):
    assert sls.minimize(squared_error, np.zeros(40), with_sentinels(40, -1e9)).status == "precision"


def test_sentinels_among_too_many_columns_for_a_hessian():
    with pytest.warns(UserWarning, match=r"dtype limits (params\[[012]\],? ?)+\.$"):
        result = sls.minimize(squared_error, np.zeros(1100), with_sentinels(1100, -1e9))
    assert result.status == "precision"


def test_a_polynomial_among_too_many_columns_for_a_hessian(monkeypatch):
    monkeypatch.setattr("sls_jax._fit.finish.MAX_DENSE", 30)
    rng = np.random.default_rng(0)
    x, u = rng.normal(size=(500, 40)), rng.uniform(size=500)
    y = np.sin(9 * u) + x[:, 20] + 0.1 * rng.normal(size=500)
    x[:, :11] = u[:, None] ** np.arange(11)
    with pytest.warns(UserWarning, match="dtype limits"):
        assert sls.minimize(squared_error, np.zeros(40), (x, y)).status == "precision"

    x[:, :11] = x[:, 11:22]  # duplicates are as flat, and hide nothing
    assert sls.minimize(squared_error, np.zeros(40), (x, y)).success


def test_a_row_of_sentinels_is_solved_in_float64(x64):
    x, y = with_sentinels(6, -1e9)
    result = sls.minimize(squared_error, np.zeros(6), (x, y))
    assert result.success
    np.testing.assert_allclose(result.params, least_squares(x, y), atol=1e-4)


@pytest.mark.parametrize("tol", [None, 1e-4, 1e-2])
def test_a_loose_tolerance_does_not_excuse_a_flat_saddle_among_many_parameters(tol):
    def loss(w):
        along, across = w.sum() / len(w) ** 0.5, w - w.mean()
        return along**6 - along**4 + across @ across + 1

    result = sls.minimize(loss, np.sin(np.arange(1100) * 2 * np.pi / 11) / 10, tol=tol)
    assert result.success and result.value == pytest.approx(23 / 27, rel=tol or 1e-5)


def test_a_flat_saddle_at_which_the_loss_is_zero_is_left():
    result = sls.minimize(lambda w: w[0] ** 2 + w[1] ** 3 + w[1] ** 4, np.array([1.0, 0]))
    assert result.success and result.value == pytest.approx(-27 / 256, rel=1e-5)


def test_a_huge_first_loss_does_not_make_a_small_one_count_as_zero(recwarn):
    rng = np.random.default_rng([5, 11, 18])
    t = 10 ** rng.uniform(0, rng.uniform(1, 6), 60)
    y = t ** rng.uniform(-1, 1.5) * 10 ** rng.uniform(-2, 2) * (1 + 0.05 * rng.normal(size=60))
    result = sls.minimize(lambda w, e: (w[0] * e[0] ** w[1] + w[2] - e[1]) ** 2, np.ones(3), (t, y))
    assert result.value < 3.0091e-7  # it passes 1.4e-4 with a loss that began at 1.5e10


def test_a_variance_of_zero_on_the_log_scale_is_explained():
    def loss(w, y):
        variance = 1 + jnp.exp(w["log_variance"])
        return (y - w["mean"]) ** 2 / variance + jnp.log(variance)

    y = 0.8 * np.random.default_rng(0).normal(size=500)
    with pytest.warns(UserWarning, match=r"\['log_variance'\] ran towards minus infinity"):
        result = sls.minimize(loss, {"log_variance": 0.0, "mean": 1.0}, y)
    assert result.status == "no-effect" and "separable" not in result.advice
    assert result.params["mean"] == pytest.approx(y.mean(), abs=1e-4)


@pytest.mark.parametrize("columns", [3, 40])
def test_the_host_keeps_its_state_in_float32(columns):
    states = []
    x, y = classification(2000, columns)
    x[:, 0] = x[:, 1]
    sls.minimize(logistic, np.zeros(columns), (x, y), (0.0,), l1=1e-3, callback=states.append)
    assert {leaf.dtype.itemsize for state in states for leaf in jax.tree.leaves(state)} == {1, 4}
