"""Bounds, in each way that people write them."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import Bounds

import sls_jax as sls
from sls_jax._objective.constraints import Constraints
from sls_jax._objective.flatten import Layout

INF, Line = np.inf, collections.namedtuple("Line", "slope offset")
PAIRS, LOWER, UPPER = [(0, 1), (2, None), (None, 5)], [0, 2, -INF], [1, INF, 5]
READINGS = {
    "pairs": (np.zeros(3), PAIRS, LOWER, UPPER),
    "a tuple of pairs": (np.zeros(3), tuple(PAIRS), LOWER, UPPER),
    "an array of pairs": (np.zeros(3), np.c_[LOWER, UPPER], LOWER, UPPER),
    "a list of numbers": ([0.0, 0.0, 0.0], PAIRS, LOWER, UPPER),
    "a matrix": (np.zeros((1, 3)), PAIRS, LOWER, UPPER),
    "one pair": (0.0, [(0, None)], [0], [INF]),
    "Bounds": (np.zeros(3), Bounds(LOWER, UPPER), LOWER, UPPER),
    "Bounds with None": (np.zeros(2), Bounds([0, None], [None, 3]), [0, -INF], [INF, 3]),
    "Bounds for a tree": ({"a": 0.0, "b": np.zeros(1)}, Bounds(0), [0, 0], [INF, INF]),
    "two arrays": (np.zeros(2), (np.array([0, 1]), np.array([2, 3])), [0, 1], [2, 3]),
    "as for curve_fit": (np.zeros(2), ([0, 1], [2, 3]), [0, 1], [2, 3]),
    "named tuples": (Line(0.0, 0.0), (Line(0, 1), Line(2, 3)), [0, 1], [2, 3]),
    "two numbers": (np.zeros(2), (0, None), [0, 0], [INF, INF]),
    "two trees": ((0.0, np.zeros(2)), ((0, 1), (2, None)), [0, 1, 1], [2, INF, INF]),
}


@pytest.mark.parametrize("case", READINGS)
def test_each_spelling_is_read_as_it_is_meant(case):
    params, bounds, lower, upper = READINGS[case]
    found = Constraints.of(Layout.of(params), bounds, None)
    np.testing.assert_array_equal([found.lower, found.upper], [lower, upper])


@pytest.mark.parametrize("params", [np.array([0.5, 2.5]), (0.5, 2.5)])
@pytest.mark.parametrize(
    "bounds", [[(0, 1), (2, 3)], ((0, 1), (2, 3)), [[0, 1], [2, 3]], np.array([[0, 1], [2, 3]])]
)
def test_two_pairs_for_two_parameters_are_refused_with_both_readings(params, bounds):
    both = r"Bounds\(\[0, 2\], \[1, 3\]\).*Bounds\(\[0, 1\], \[2, 3\]\)"
    with pytest.raises(ValueError, match=both):
        sls.minimize(lambda w: (w[0] - 5) ** 2 + (w[1] - 5) ** 2, params, bounds=bounds)


def test_pairs_need_parameters_in_a_known_order_and_of_that_number():
    with pytest.raises(ValueError, match="one array or list"):
        Constraints.of(Layout.of({"c": 0.0, "b": 0.0, "a": 0.0}), PAIRS, None)
    with pytest.raises(TypeError, match="each of the 4 parameters"):
        Constraints.of(Layout.of(np.zeros(4)), PAIRS, None)


def test_a_fit_under_pairs_with_a_traced_end():
    def fit(end):
        bounds = [(0, end), (7, None), (None, 9)]
        return sls.argmin(lambda w: jnp.sum((w - 5) ** 2), np.zeros(3), bounds=bounds).params

    np.testing.assert_allclose(jax.jit(fit)(1.0), [1, 7, 5], rtol=1e-5)
