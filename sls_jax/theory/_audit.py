"""How often the accuracy conditions held during a real run, against exact values."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core import transition
from sls_jax._core.result import Result
from sls_jax._core.types import PyTree
from sls_jax._fit.moves import Iterate
from sls_jax._objective import estimates, placement
from sls_jax._objective.flatten import Layout
from sls_jax._objective.loss_checks import Loss
from sls_jax._objective.mean_loss import Sample
from sls_jax._objective.user_data import prepared
from sls_jax._solve.minimize import minimize
from sls_jax._solve.plan import Inputs, Plan, seed_of
from sls_jax._solve.state import SolverState
from sls_jax.methods import PaquetteScheinberg
from sls_jax.methods._names import resolve
from sls_jax.methods._published import accuracies_of


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """Each trial's errors, as multiples of what the assumptions allow. Printing it sums them up.

    An entry is NaN where the sample was the whole data set, so that nothing was estimated.

    Attributes:
        gradient_error: ‖g − ∇f‖ over κ_g α‖g‖. It should be at most 1 with probability p_g.
        value_error: The larger error of f⁰ and fˢ, over ε_f α²‖g‖². Likewise, with p_f.
        squared_error: The squared errors of f⁰ and fˢ over θ²δ⁴, in two columns. Each should have
            a mean of at most 1.
        true_change: What the trial did to the exact loss.
        method: The method that ran.
        result: Its result. `passes` leaves out the exact values, which the method never saw.
    """

    gradient_error: np.ndarray
    value_error: np.ndarray
    squared_error: np.ndarray
    true_change: np.ndarray
    method: PaquetteScheinberg
    result: Result

    def __repr__(self) -> str:
        def frequency(errors: np.ndarray, promised: float) -> str:
            held, count = np.sum(errors <= 1), np.sum(~np.isnan(errors))
            share = f" ({held / count:.0%})" if count else ""
            return f"accurate in {held} of {count} sampled trials{share}, needs {promised:.4g}"

        squares = self.squared_error[~np.isnan(self.value_error)]
        mean = f"{squares.mean(0).max():.3g} θ²δ⁴, needs at most 1" if len(squares) else "none"
        rises = np.sum(self.true_change > transition.round_off(jnp.asarray(self.result.value)))
        return (
            f"gradient  {frequency(self.gradient_error, self.method.p_g)}\n"
            f"values    {frequency(self.value_error, self.method.p_f)}\n"
            f"variance  mean squared error {mean}\n"
            f"loss      rose in {rises} of {len(self.true_change)} trials"
        )


def audit(
    loss: Loss,
    params: PyTree,
    data: Any,
    args: tuple[Any, ...] = (),
    method: PaquetteScheinberg | str | None = None,
    *,
    max_passes: float = 100,
    key: jax.Array | int | None = None,
) -> Audit:
    """Run `PaquetteScheinberg` on a finite data set, and check each estimate against the truth.

    With `whiten`, lengths are those of each trial's whitened coordinates. Each trial takes three
    more passes. The arguments are those of `minimize`.
    """
    chosen = resolve(method or PaquetteScheinberg())
    if not isinstance(chosen, PaquetteScheinberg):
        raise TypeError(f"The conditions are those of methods.PaquetteScheinberg, not {method!r}.")
    if callable(data):
        raise ValueError("An audit needs exact values. Draw a data set from the stream first.")
    loss, data, args = prepared(loss, data, args, None)
    params, data, args = placement.to_auto_axes((params, data, args))
    layout = Layout.of(params, placement.vector_sharding(params))
    with placement.mesh_context((params, data, args)):
        plan, traced_args = Plan.of(loss, chosen, layout, data, args)
        source, _table = plan.open(data, np.asarray(seed_of(key)))
    rows = []

    def check(state: SolverState) -> None:
        rows.append(np.asarray(_errors(plan, Inputs(source, traced_args), state._progress.iterate)))

    result = minimize(
        loss, params, data, args, chosen, max_passes=max_passes, key=key, callback=check
    )
    table = np.array(rows, float).reshape(-1, 5)
    return Audit(table[:, 0], table[:, 1], table[:, 2:4], table[:, 4], chosen, result)


@functools.partial(jax.jit, static_argnames="plan")
@jax.default_matmul_precision("highest")
def _errors(plan: Plan, inputs: Inputs, after: Iterate) -> jax.Array:
    """One row of the audit, for the trial that led to `after`. Lengths are in the run's frame."""
    objective, method, memory = plan.objective(inputs), plan.method, after.memory
    assert isinstance(method, PaquetteScheinberg)
    x, alpha, delta_squared, gradient, values, chunks = memory.own
    everything, solve = Sample(0, objective.max_chunks), memory.frame.solve
    true_gradient = estimates.value_and_gradient(objective, x, everything).mean[1:]
    true_values = estimates.values(objective, x, x - alpha * solve(gradient), everything).mean

    kappa_g, eps_f = accuracies_of(method, memory.curvature)
    step = alpha * jnp.sqrt(gradient @ solve(gradient))
    exact_gradient, exact_values = objective.is_exact(chunks)
    gradient_error = jnp.sqrt((gradient - true_gradient) @ solve(gradient - true_gradient))
    errors = abs(values - true_values[:2])
    errors = jnp.where(exact_values | after.search.skipped, jnp.nan, errors)
    return jnp.hstack(
        [
            jnp.where(exact_gradient, jnp.nan, gradient_error / (kappa_g * step)),
            errors.max() / (eps_f * step * step),
            (errors / (method.theta * delta_squared)) ** 2,
            jnp.where(after.search.accepted, true_values[2], 0),
        ]
    )
