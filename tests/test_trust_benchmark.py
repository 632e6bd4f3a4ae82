"""The judge of the trust benchmark must itself be right."""

import types

import jax
import numpy as np
import pytest

from benchmarks.trust import __main__ as trust
from benchmarks.trust import disguises, fits, local, solvers
from benchmarks.trust.nonlinear import KINDS


def small_fit(kind, *applied):
    table = disguises.Table(kind, 300, 4, 3 if kind == "softmax" else 1, dtype=np.float64)
    for disguise in applied:
        disguise(table)
    return fits.linear_fit(table)


@pytest.mark.parametrize("kind", fits.LOSSES)
def test_the_reference_measures_the_loss_that_solvers_get(kind, x64):
    fit = small_fit(kind, disguises.price, disguises.far_start, disguises.huge_loss)
    each = jax.vmap(lambda example: fit.loss(fit.params, example, *fit.args))
    np.testing.assert_allclose(fit.objective(fit.params), jax.jit(each)(fit.data).mean(), 1e-9)


@pytest.mark.parametrize("constraint", [disguises.plain, disguises.l1_and_non_negative])
def test_the_optimum_is_the_one_that_scipy_finds_without_the_disguise(constraint, x64):
    plain = small_fit("logistic", constraint)
    found = solvers.SOLVERS["scipy-tight"](plain)
    disguised = small_fit("logistic", constraint, disguises.spread_of_units, disguises.price)
    assert disguised.optimum() == pytest.approx(plain.objective(found.params), rel=1e-9)


def test_a_claim_is_not_believed(monkeypatch):
    for success, verdict in ((True, "FALSE"), (False, "unsolved")):
        fit = small_fit("squares")
        answer = solvers.Answer(fit.params, success, "", 0)
        monkeypatch.setitem(solvers.SOLVERS, "idle", lambda fit, answer=answer: answer)
        assert [o.verdict for o in trust.judge("", "", fit, ["idle"])] == [verdict]


@pytest.mark.parametrize("kind", ["double_well_from_its_saddle", "lasso_on_correlated_columns"])
def test_the_local_judge_catches_a_solver_that_claims_its_start(kind):
    def idle(loss, start, *_, **__):
        return types.SimpleNamespace(params=start, success=True, passes=0)

    fit = KINDS[kind](rng := np.random.default_rng(0))
    verdict, _ = local.judged(idle, fit, np.dtype(float), local.derivatives(fit.loss), rng)
    assert verdict == "Falsely successful"
