"""The covariance and the standard errors of fitted parameters."""

import contextlib
import dataclasses
import html
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from sls_jax._core.types import PyTree
from sls_jax._objective import derivatives, placement, precision, user_data
from sls_jax._objective.flatten import Layout
from sls_jax._objective.loss_checks import Loss

MAX_PARAMETERS = 4096  # the matrix then takes 128 MiB, and its eigenvalues some seconds
_ROUND_OFF = 16  # of a sum over a chunk, in units of the dtype's epsilon
_ACCURACY = 1e-7  # if round-off in the Hessian may cost more than this, sweep again
_STATIONARY = 0.1  # the longest Newton step that passes, in standard errors
_LASTING = 0.5  # curvature that a second look finds to be less than this share was never there
_NAMES_SHOWN, _ROWS_SHOWN = 8, 60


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
        reach = special.ndtri(0.975)
        columns = _names(self.params), _flat(self.params), np.sqrt(np.diag(self.matrix))
        rows = [
            [name, f"{x:.6g}", f"{e:.4g}", f"[{x - reach * e:.6g}, {x + reach * e:.6g}]"]
            for name, x, e in zip(*columns, strict=True)
        ]
        if len(rows) > _ROWS_SHOWN:
            half = _ROWS_SHOWN // 2
            rows[half:-half] = [[f"({len(rows) - _ROWS_SHOWN:,} more)", "", "", ""]]
        return [["name", "estimate", "std. error", "95% interval"], *rows]


def covariance(
    loss: Loss,
    params: PyTree,
    data: Any,
    args: tuple[Any, ...] = (),
    kind: Literal["sandwich", "hessian"] = "sandwich",
) -> Covariance:
    """The covariance and the standard errors of parameters that minimise the mean of `loss`.

    Examples must be independent, and the minimum must not lie on a bound or at a kink. The sums are
    made in float64 if the platform and the loss allow it.

    Args:
        loss: `loss(params, example, *args)`, as for `minimize`, and so are `data` and `args`. The
            data must be finite, not a stream.
        params: The minimum: at most 4,096 real numbers.
        kind: With H the Hessian of the mean loss, and S the mean outer product of the examples'
            gradients, "sandwich" is H⁻¹SH⁻¹/N, and holds for any loss. "hessian" is H⁻¹/N, and
            holds if the loss is the negative log-likelihood of a model that is right.

    Raises:
        ValueError: If H is singular or not positive. The message names the parameters at fault.

    Examples:
        >>> import numpy as np, sls_jax as sls
        >>> sls.covariance(lambda p, y: (p["mean"] - y) ** 2, {"mean": 2.0}, np.arange(5.0))
        name  estimate  std. error        95% interval
        mean         2      0.6325  [0.76041, 3.23959]
    """
    _check_request(params, data, kind)
    resolution = float(jnp.finfo(Layout.of(params).dtype).eps)
    params = placement.to_host(params)
    with precision.float64(precision.has_float64()):
        loss, data, args = user_data.prepared(loss, data, args)
        data, args = jax.tree.map(derivatives.on_host, (data, args))
        wide = derivatives.traces_in_float64(loss, params, data, args)
    with precision.float64(True) if wide else contextlib.nullcontext():
        sweeps, x = derivatives.Sweeps.of(loss, params, data, args, wide), _flat(params)
        basis = _whitening_basis(sweeps, x, params)
        gradient, spread = sweeps.gradients(x, basis, kind == "sandwich")
        matrix = basis @ spread @ basis.T / user_data.length(data)
        step, errors = basis @ gradient, np.sqrt(np.maximum(np.diag(matrix), 0))
        excess = abs(step) - _STATIONARY * errors - _ROUND_OFF * resolution * abs(x)
        if np.any(excess > 0):
            worst = int(np.argmax(excess / (abs(step) + errors + np.finfo(float).tiny)))
            warnings.warn(
                f"params is not a stationary point of the loss: a Newton step would move "
                f"{_names(params)[worst]} by {-step[worst]:.3g}, and its standard error is "
                f"{errors[worst]:.3g}. Pass a converged fit of the same loss, data and args. The "
                "errors do not hold at a bound or under an L1 penalty.",
                stacklevel=2,
            )
        else:
            _require_lasting_curvature(sweeps, x - step, basis, params)
    return Covariance(params, (matrix + matrix.T) / 2, kind)


def _check_request(params: PyTree, data: Any, kind: str) -> None:
    if kind not in ("sandwich", "hessian"):
        raise ValueError(f'kind must be "sandwich" or "hessian", but it is {kind!r}.')
    if callable(data) or data is None:
        raise ValueError("Standard errors need a finite data set. Pass arrays or batches.")
    layout = Layout.of(params)
    if any(leaf.dtype.kind == "c" for leaf in layout.leaves):
        raise TypeError("params must be real. Pass real and imaginary parts as separate arrays.")
    if layout.size > MAX_PARAMETERS:
        raise ValueError(
            f"params has {layout.size:,} numbers, and covariance takes at most "
            f"{MAX_PARAMETERS:,}. Hold those that are not of interest fixed, in `args`."
        )


def _whitening_basis(sweeps: derivatives.Sweeps, x: np.ndarray, params: PyTree) -> np.ndarray:
    """B such that BᵀHB = I, and so H⁻¹ = BBᵀ. The flattest directions come first."""
    hessian = sweeps.hessian(x, np.eye(len(x)))
    if not np.isfinite(hessian).all():
        raise ValueError(
            "The loss has no finite second derivative at params. Pass a converged fit, and look "
            "for a log, root or division at the edge of its domain."
        )
    # A unit diagonal makes the eigenvalues the same in any units.
    scale = np.where(np.diag(hessian) == 0, 1, abs(np.diag(hessian))) ** -0.5
    values, vectors = np.linalg.eigh(scale[:, None] * hessian * scale)
    noise = _ROUND_OFF * sweeps.eps * abs(values).max()
    if values[0] <= noise:
        raise _not_identified(vectors[:, values <= noise], params, curves_down=values[0] < -noise)
    basis = scale[:, None] * vectors / np.sqrt(values)
    if noise > _ACCURACY * values[0]:
        # Along these directions, the large terms cancel before the examples are summed.
        values, vectors = np.linalg.eigh(sweeps.hessian(x, basis))
        if values[0] < _LASTING:
            raise _not_identified(basis @ vectors[:, values < _LASTING] / scale[:, None], params)
        basis = basis @ (vectors / np.sqrt(values)) @ vectors.T
    return basis


def _require_lasting_curvature(
    sweeps: derivatives.Sweeps, polished: np.ndarray, basis: np.ndarray, params: PyTree
) -> None:
    """Beside a curved valley of minima, as for a·b, H is regular only until a Newton step."""
    flattest = basis[:, : derivatives.DIRECTIONS]
    values, vectors = np.linalg.eigh(np.nan_to_num(sweeps.hessian(polished, flattest)))
    if values[0] < _LASTING:
        directions = flattest @ vectors[:, values < _LASTING]
        raise _not_identified(directions / np.linalg.norm(basis, axis=1)[:, None], params)


def _not_identified(directions: np.ndarray, params: PyTree, curves_down: bool = False) -> Exception:
    shares = np.linalg.norm(directions, axis=1)
    names = [
        n for n, share in zip(_names(params), shares, strict=True) if share > shares.max() / 100
    ]
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    listed = ", ".join(names[:_NAMES_SHOWN]) + more
    if curves_down:
        return ValueError(
            f"The loss curves downwards along {listed}. So params is not a minimum, or these "
            "parameters are not identified. Pass a converged fit, or fix one of them."
        )
    return ValueError(
        f"The Hessian is singular: these parameters are not identified: {listed}. Some change of "
        "them leaves the loss the same. Drop a redundant column or parameter, centre columns with "
        "a large offset, or add a penalty."
    )


def _flat(params: PyTree) -> np.ndarray:
    return np.concatenate([leaf.ravel().astype(float) for leaf in jax.tree.leaves(params)])


def _names(params: PyTree) -> list[str]:
    return [
        (jax.tree_util.keystr(path, simple=True, separator=".") or "params")
        + (str(list(index)) if index else "")
        for path, leaf in jax.tree.leaves_with_path(params)
        for index in np.ndindex(leaf.shape)
    ]
