"""A covariance matrix, as users read it."""

import dataclasses
import html

import jax
import numpy as np
from scipy import special

from sls_jax._core.types import PyTree

_ROWS_SHOWN = 60
_NAMES_SHOWN = 8


@dataclasses.dataclass(frozen=True, repr=False)
class Covariance:
    """How precisely the data determine the parameters. It prints as a table.

    Attributes:
        params: The parameters, or what `of` made of them, as NumPy arrays.
        matrix: Their covariance, in the order of `jax.flatten_util.ravel_pytree`. It is NaN for
            those that `bounds` or `l1` hold fixed.
        kind: "sandwich" or "hessian".
        notes: The lines below the table: how the weights were read, and what is held.
        name: What the table calls an array that has no name of its own.
    """

    params: PyTree
    matrix: np.ndarray
    kind: str
    notes: tuple[str, ...] = ()
    name: str = "params"

    @property
    def standard_errors(self) -> PyTree:
        """The roots of the matrix's diagonal, shaped like the parameters."""
        leaves, structure = jax.tree.flatten(self.params)
        ends = np.cumsum([leaf.size for leaf in leaves])
        pairs = zip(np.split(np.sqrt(np.diag(self.matrix)), ends[:-1]), leaves, strict=True)
        return jax.tree.unflatten(structure, [part.reshape(leaf.shape) for part, leaf in pairs])

    def __repr__(self) -> str:
        rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
        return "\n".join([*("  ".join(line).rstrip() for line in lines), *self.notes])

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for index, row in enumerate(self._table())
            for tag in ["td" if index else "th"]
        )
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>{notes}"

    def _table(self) -> list[list[str]]:
        columns = names(self.params, self.name), flat(self.params), np.sqrt(np.diag(self.matrix))
        rows = list(map(_row, *columns))
        if len(rows) > _ROWS_SHOWN:
            half = _ROWS_SHOWN // 2
            rows[half:-half] = [[f"({len(rows) - _ROWS_SHOWN:,} more)", *[""] * 5]]
        return [["name", "estimate", "std. error", "z", "p", "95% interval"], *rows]


@np.errstate(all="ignore")
def _row(name: str, estimate: float, error: float) -> list[str]:
    if np.isnan(error):
        return [name, f"{estimate:.6g}", "fixed", "", "", ""]
    z, reach = estimate / error, special.ndtri(0.975) * error
    p, interval = 2 * special.ndtr(-abs(z)), f"[{estimate - reach:.6g}, {estimate + reach:.6g}]"
    return [name, f"{estimate:.6g}", f"{error:.4g}", f"{z:.2f}", f"{p:.2g}", interval]


def flat(params: PyTree) -> np.ndarray:
    return np.concatenate([leaf.ravel().astype(float) for leaf in jax.tree.leaves(params)])


def names(params: PyTree, whole: str) -> list[str]:
    return [
        (jax.tree_util.keystr(path, simple=True, separator=".") or whole)
        + (str(list(index)) if index else "")
        for path, leaf in jax.tree.leaves_with_path(params)
        for index in np.ndindex(leaf.shape)
    ]


def listed(params: PyTree, chosen: np.ndarray, whole: str = "params") -> str:
    found = np.array(names(params, whole))[chosen]
    more = f" and {len(found) - _NAMES_SHOWN:,} more" if len(found) > _NAMES_SHOWN else ""
    return ", ".join(found[:_NAMES_SHOWN]) + more
