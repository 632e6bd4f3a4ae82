"""A covariance matrix, as users read it."""

import dataclasses
import html

import jax
import numpy as np
from scipy import special

from sls_jax._core.types import PyTree

_ROWS_SHOWN = 60


@dataclasses.dataclass(frozen=True, repr=False)
class Covariance:
    """How precisely the data determine the parameters. It prints as a table.

    Attributes:
        params: The parameters, as NumPy arrays.
        matrix: Their covariance, in the order of `jax.flatten_util.ravel_pytree`.
        kind: "sandwich" or "hessian".
    """

    params: PyTree
    matrix: np.ndarray
    kind: str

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
        return "\n".join("  ".join(line).rstrip() for line in lines)

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for index, row in enumerate(self._table())
            for tag in ["td" if index else "th"]
        )
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"

    def _table(self) -> list[list[str]]:
        reach, estimates = special.ndtri(0.975), flat(self.params)
        errors = np.sqrt(np.diag(self.matrix))
        with np.errstate(all="ignore"):
            scores = estimates / errors
        rows = [
            [name, f"{x:.6g}", f"{e:.4g}", f"{z:.2f}", f"{2 * special.ndtr(-abs(z)):.2g}"]
            + [f"[{x - reach * e:.6g}, {x + reach * e:.6g}]"]
            for name, x, e, z in zip(names(self.params), estimates, errors, scores, strict=True)
        ]
        if len(rows) > _ROWS_SHOWN:
            half = _ROWS_SHOWN // 2
            rows[half:-half] = [[f"({len(rows) - _ROWS_SHOWN:,} more)", *[""] * 5]]
        return [["name", "estimate", "std. error", "z", "p", "95% interval"], *rows]


def flat(params: PyTree) -> np.ndarray:
    return np.concatenate([leaf.ravel().astype(float) for leaf in jax.tree.leaves(params)])


def names(params: PyTree) -> list[str]:
    return [
        (jax.tree_util.keystr(path, simple=True, separator=".") or "params")
        + (str(list(index)) if index else "")
        for path, leaf in jax.tree.leaves_with_path(params)
        for index in np.ndindex(leaf.shape)
    ]
