"""The Paquette–Scheinberg stochastic line search for JAX."""

from sls_jax import _stored_names, methods, problems, theory
from sls_jax._core.result import History, Result, Status
from sls_jax._core.transition import LinesearchState
from sls_jax._inference.covariance import covariance
from sls_jax._inference.table import Covariance
from sls_jax._metrics import metrics
from sls_jax._solve.argmin import Fit, argmin
from sls_jax._solve.compare import compare
from sls_jax._solve.minimize import minimize
from sls_jax._solve.solver import solver
from sls_jax._solve.state import SolverState
from sls_jax._training.accumulating import (
    AccumulatingLinesearchState,
    Evidence,
    accumulating_linesearch,
)
from sls_jax._training.adam import AdamLinesearchState, adam_linesearch, soap_linesearch
from sls_jax._training.averaging import AverageState, eval_params
from sls_jax._training.check_step import check_step
from sls_jax._training.diagnose import Diagnosis, diagnose
from sls_jax._training.make_step import StepInfo, make_step
from sls_jax._training.nnx import nnx_step
from sls_jax._training.progress import ProgressState
from sls_jax._training.rates import PaceState
from sls_jax._training.soap import SoapState, scale_by_soap
from sls_jax._training.stochastic import StochasticLinesearchState, stochastic_linesearch
from sls_jax._training.transformation import linesearch_state, scale_by_stochastic_linesearch
from sls_jax._training.upgrade import RateState, upgraded

__all__ = [
    "AccumulatingLinesearchState",
    "AdamLinesearchState",
    "AverageState",
    "Covariance",
    "Diagnosis",
    "Evidence",
    "Fit",
    "History",
    "LinesearchState",
    "PaceState",
    "ProgressState",
    "RateState",
    "Result",
    "SoapState",
    "SolverState",
    "Status",
    "StepInfo",
    "StochasticLinesearchState",
    "accumulating_linesearch",
    "adam_linesearch",
    "argmin",
    "check_step",
    "compare",
    "covariance",
    "diagnose",
    "eval_params",
    "linesearch_state",
    "make_step",
    "methods",
    "metrics",
    "minimize",
    "nnx_step",
    "problems",
    "scale_by_soap",
    "scale_by_stochastic_linesearch",
    "soap_linesearch",
    "solver",
    "stochastic_linesearch",
    "theory",
    "upgraded",
]

_stored_names.register(__name__, methods.__name__, theory.__name__)
