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
    "_solver": ("_solve.solver", "SolverState"),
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


def register(*public_modules: str) -> None:
    """Make old pickles open, and new ones name the public path of each exported class."""
    for old, (new, names) in _MOVED.items():
        module = sys.modules.setdefault(f"sls_jax.{old}", types.ModuleType(f"sls_jax.{old}"))
        for name in names.split():
            setattr(module, name, getattr(importlib.import_module(f"sls_jax.{new}"), name))
    for path in public_modules:
        for name in sys.modules[path].__all__:
            if isinstance(exported := getattr(sys.modules[path], name), type):
                exported.__module__ = path
