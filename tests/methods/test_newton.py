"""Trials along Newton's step."""

import numpy as np
import pytest

from sls_jax._core import transition
from sls_jax.methods import _newton


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_step_that_always_fails_is_given_up_before_alpha_starts_again(dtype):
    search = transition.initial_state(_newton.RULE, dtype, np)
    for _ in range(200):
        search = transition.advance(_newton.RULE, search, dtype(-1), np.False_, np.True_)
        if not _newton.goes_on(search, dtype(1), np.False_):
            break
    assert search.num_trials < 200 and search.alpha < np.finfo(dtype).eps
