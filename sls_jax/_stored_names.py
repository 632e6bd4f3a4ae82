"""The names under which pickles find this package's classes, so that its files are free to move."""

import importlib
import sys
import types
from typing import Any

from sls_jax._objective.flatten import Layout

# The modules in which release 0.1's pickles look for the public classes, and for `Layout`.
_MOVED = """
    _accumulate _adam _averaging _diagnosis _flatten _optimizers _rates _result _solver _step
    _transition methods._auto methods._backtracking methods._bollapragada methods._cartis_scheinberg
    methods._friedlander_schmidt methods._mahsereci_hennig methods._paquette_scheinberg
"""

# The working memory that those pickles hold inside a state of `solver`, which drops it on opening.
# Pickles no longer name such classes, so this list is final, whatever becomes of them.
_MEMORY = {
    "_curvature": "Curvature",
    "_lbfgs": "Pairs",
    "_preconditioner": "Preconditioner",
    "_stopping": "_Anchor Certificate Monitor",
    "methods._auto": "Memory",
    "methods._auto.certificate": "Certificate Tally",
    "methods._auto.curvature": "Curvature",
    "methods._auto.memory": "Memory Origin",
    "methods._auto.preconditioner": "Preconditioner Shape",
    "methods._auto.sketch": "Sketch",
    "methods._backtracking": "Exact",
    "methods._base": "Findings Iterate",
    "methods._bollapragada": "Batch",
    "methods._cartis_scheinberg": "Sampled",
    "methods._confirmation": "Confirmation",
    "methods._frames": "Plain Point Whitened",
    "methods._friedlander_schmidt": "Line",
    "methods._lbfgs": "Pairs",
    "methods._mahsereci_hennig": "Line",
    "methods._paquette_scheinberg": "Memory",
    "methods._published": "Trial",
    "methods._rival": "Memory",
    "methods._rivals.backtracking": "Exact",
    "methods._rivals.bollapragada": "Batch",
    "methods._rivals.cartis_scheinberg": "Sampled",
    "methods._rivals.friedlander_schmidt": "Line",
    "methods._rivals.mahsereci_hennig": "Line",
    "methods._staged": "Memory",
    "methods._stopping": "_Anchor Monitor",
}


def register(*public_modules: str) -> None:
    """Make old pickles open, and new ones name the public path of each exported class."""
    classes: dict[str, type] = {"Layout": Layout}
    for path in public_modules:
        for name in sys.modules[path].__all__:
            if isinstance(exported := getattr(sys.modules[path], name), type):
                classes[name], exported.__module__ = exported, path
    for old in _MOVED.split():
        vars(_module(old)).update(classes)
    for old, names in _MEMORY.items():
        for name in names.split():
            kind = vars(_module(old)).setdefault(name, _Opaque)
            if hasattr(kind, "_fields"):
                _unpickle_any_fields(kind)


class _Opaque(tuple[object, ...]):
    """Stands for a named tuple or a dataclass that is gone."""

    def __new__(cls, *fields: object) -> "_Opaque":
        return super().__new__(cls, fields)


def _unpickle_any_fields(kind: Any) -> None:
    """Pickle calls only `__new__`, so a named tuple's check of its fields moves to `__init__`."""
    checked = kind.__new__

    def new(cls: Any, *fields: object, **named: object) -> Any:
        try:
            return checked(cls, *fields, **named)
        except TypeError:
            return tuple.__new__(cls, fields)

    def check(_: Any, *fields: object, **named: object) -> None:
        checked(kind, *fields, **named)

    kind.__new__, kind.__init__ = new, check


def _module(name: str) -> types.ModuleType:
    path = f"sls_jax.{name}"
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError:
        return sys.modules.setdefault(path, types.ModuleType(path))
