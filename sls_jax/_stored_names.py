"""The names under which pickles find this package's classes, so that its files are free to move."""

import importlib
import sys
import types

# Each module that release 0.1's pickles name: where its classes are now, and which they are.
_MOVED = {
    "_accumulate": ("_training.accumulating", "AccumulatingLinesearchState Evidence"),
    "_adam": ("_training.adam", "AdamLinesearchState"),
    "_averaging": ("_training.averaging", "AverageState"),
    "_diagnosis": ("_training.diagnose", "Diagnosis"),
    "_flatten": ("_objective.flatten", "Layout"),
    "_optimizers": ("_training.stochastic", "StochasticLinesearchState"),
    "_rates": ("_training.rates", "RateState"),
    "_result": ("_core.result", "History Result Status"),
    "_solver": ("_solve.state", "SolverState"),
    "_step": ("_training.make_step", "StepInfo"),
    "_transition": ("_core.transition", "LinesearchState"),
    "methods._auto": ("methods", "Auto"),
    "methods._backtracking": ("methods", "Backtracking StochasticBacktracking"),
    "methods._bollapragada": ("methods", "Bollapragada"),
    "methods._cartis_scheinberg": ("methods", "CartisScheinberg"),
    "methods._friedlander_schmidt": ("methods", "FriedlanderSchmidt"),
    "methods._mahsereci_hennig": ("methods", "MahsereciHennig"),
    "methods._paquette_scheinberg": ("methods", "PaquetteScheinberg"),
}


# The working memory inside a pickled state of `solver`, which its next step rebuilds.
_RETIRED = {
    "_curvature": "Curvature",
    "_lbfgs": "Pairs",
    "_preconditioner": "Preconditioner",
    "_stopping": "_Anchor Certificate Monitor",
    "methods._auto": "Memory",
    "methods._backtracking": "Exact",
    "methods._bollapragada": "Batch",
    "methods._cartis_scheinberg": "Sampled",
    "methods._friedlander_schmidt": "Line",
    "methods._mahsereci_hennig": "Line",
    "methods._paquette_scheinberg": "Memory",
    "methods._rival": "Memory",
}


class _PlainTuple:
    def __new__(cls, *fields: object) -> tuple[object, ...]:  # type: ignore[misc]
        return fields


def register(*public_modules: str) -> None:
    """Make old pickles open, and new ones name the public path of each exported class."""
    for old, (new, names) in _MOVED.items():
        for name in names.split():
            setattr(_module(old), name, getattr(importlib.import_module(f"sls_jax.{new}"), name))
    for old, names in _RETIRED.items():
        for name in names.split():
            setattr(_module(old), name, _PlainTuple)
    for path in public_modules:
        for name in sys.modules[path].__all__:
            if isinstance(exported := getattr(sys.modules[path], name), type):
                exported.__module__ = path


def _module(name: str) -> types.ModuleType:
    return sys.modules.setdefault(f"sls_jax.{name}", types.ModuleType(f"sls_jax.{name}"))
