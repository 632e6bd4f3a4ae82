"""Reads a checkpoint of format 1 as one of format 2.

Format 1 named each array by its path in the solver's private state, identified the method by its
whole `repr`, and digested only about 64 rows of the data.
"""

import ast
import dataclasses
from typing import Any

import jax
import numpy as np

from sls_jax._objective import user_data
from sls_jax._solve.identity import described, digest
from sls_jax.methods._names import METHODS

_ROWS_COMPARED = 64
_PREFIXES = "state/_iterate/", "state/_", "limits/"


def migrated(
    header: dict[str, Any], arrays: dict[str, np.ndarray], data: Any
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """`data` is that of the call which resumes the run."""
    run = dict(header["run"])
    chunks = run.pop("chunks")
    run |= {"method": _described(run["method"]), "digest of bounds and l1": digest(None)}
    if callable(data):
        run["digest of data"] = digest(())
    else:
        stride = max(1, user_data.length(data) // _ROWS_COMPARED)
        if run.get("digest of data") == digest(jax.tree.map(lambda leaf: leaf[::stride], data)):
            run["digest of data"] = digest(data)

    renamed = {}
    for name, array in arrays.items():
        prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), "")
        renamed[name.removeprefix(prefix)] = array
    memory = [renamed.pop(name) for name in list(renamed) if name.startswith("memory/")]
    renamed |= {f"memory/{index}": array for index, array in enumerate(memory)}
    return {"run": run, "start": None, "memory": f"1 {chunks}"}, renamed


def _described(text: str) -> str:
    call: Any = ast.parse(text, mode="eval").body
    # NumPy prints a number as `np.float64(0.5)`.
    values = {
        k.arg: k.value.args[0] if isinstance(k.value, ast.Call) else k.value for k in call.keywords
    }
    for kind in map(type, METHODS.values()):
        if kind.__name__ == call.func.id and dataclasses.is_dataclass(kind):
            return described(
                kind(**{name: ast.literal_eval(value) for name, value in values.items()})
            )
    return text
