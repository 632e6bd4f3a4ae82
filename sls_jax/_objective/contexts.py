"""Traces that no cache can answer with an old trace of the user's code.

JAX keeps the trace of a helper, such as a `jit` or the body of a loop, under the context's value.
A new value hides them all, but JAX keeps a trace for as long as its function lives, and those of
`jax.numpy` never die. So a value is used again while it is seen to hold only traces of JAX's own
code, which reads none of the user's variables.
"""

import contextlib
import functools
import re
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import jax

from sls_jax._core.types import PyTree

# JAX and what it calls. A name that is missing here costs memory, and never gives an old trace.
_LIBRARIES = re.compile(
    r"(jax|jaxlib|numpy|ml_dtypes|opt_einsum|namedtuple_\w+|abc|collections|contextlib|dataclasses"
    r"|enum|functools|importlib|inspect|logging|re|reprlib|typing|weakref)(\.|$)"
)
_context = jax.make_user_context()
_reusable: list[object] = []
_retired = object()  # the last value that may hold traces of the user's code
_kept: "weakref.WeakSet[CodeType]" = weakref.WeakSet()  # functions that a cache was seen to keep


class Reading:
    """The traces of one call, which share a value of the context."""

    def __enter__(self) -> "Reading":
        self.value = _reusable.pop() if _reusable else object()
        self._is_clean = sys.gettrace() is None  # or a debugger needs the hook
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        global _retired
        if self._is_clean and error is None:
            _reusable.append(self.value)
        else:
            _retired = self.value

    def trace(self, function: Callable[..., Any], inputs: PyTree) -> tuple[Any, Any]:
        """A jaxpr, and the structure of its result."""

        def once() -> Any:
            return jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*inputs)

        was_clean, self._is_clean = self._is_clean, False
        with _context(self.value), jax.default_matmul_precision(chosen_precision()):
            (jaxpr, result), called = _watched(once) if was_clean else (once(), None)
            # What a cache has kept is not called by a second trace.
            again = _watched(once)[1] if called else called
        if called is not None and again is not None:
            self._is_clean = called == again
            _kept.update([code for code in called if code not in again][:1])
        return jaxpr, jax.tree.structure(result)


def chosen_precision() -> str:
    return getattr(jax.config, "jax_default_matmul_precision") or "highest"  # noqa: B009


def as_last_read() -> contextlib.AbstractContextManager[Any]:
    """JAX runs rules of derivatives long after the trace. Here they too meet no older trace."""
    return _context(_retired)


def _watched(run: Callable[[], Any]) -> tuple[Any, list[CodeType] | None]:
    """Its result, and the user's functions that JAX called. None if the watch ended early."""
    called = []

    def watch(frame: Any, *_: Any) -> None:
        if _owner(frame.f_globals.get("__name__")) != "user":
            return
        caller = frame.f_back
        while (owner := _owner(caller.f_globals.get("__name__"))) == "wrapper":
            caller = caller.f_back
        if owner == "library":
            called.append(frame.f_code)
            if frame.f_code in _kept:
                sys.settrace(None)  # the outcome is known, and watching slows the trace

    sys.settrace(watch)
    try:
        result = run()
    finally:
        if has_watched := sys.gettrace() is watch:
            sys.settrace(None)
    return result, called if has_watched else None


@functools.cache
def _owner(module: str | None) -> str:
    if module == __name__:
        return "reading"
    if str(module).startswith("sls_jax."):
        return "wrapper"
    return "library" if _LIBRARIES.match(str(module)) else "user"
