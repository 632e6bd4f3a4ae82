"""A check, on one batch, that the line search is wired correctly."""

import warnings
from collections.abc import Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from sls_jax._core import trees
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree
from sls_jax._training.adam import AdamLinesearchState
from sls_jax._training.batch_trial import stepped
from sls_jax._training.diagnose import (
    DECAY,
    DISAGREEMENT,
    MULTI_STEPS,
    SURROGATE,
    how_to_negate,
    under_multi_steps,
)
from sls_jax._training.trial_inputs import ValueFn, trained_part, trial_inputs

_ULPS = 64  # two compilations of one loss differ by less
_GRADIENT_TOLERANCE = 0.1  # above the error of half precision, below that of a wrong factor
_DIFFERENCES = 24  # doublings of the finite-difference step, which span the digits of float32


def check_step(opt: optax.GradientTransformation, params: PyTree, **keywords: Any) -> None:
    """Raise a ValueError that names every fault in the wiring of one step. Call it outside `jit`.

    It finds a `value_fn` that disagrees with `value` or changes from call to call, a gradient that
    is wrong or not finite, a direction that is zero or ascends, weight decay that the loss lacks,
    and `optax.MultiSteps`. The direction is that of the optimizer's first step. A surrogate
    gradient is only a warning for `adam_linesearch` and `soap_linesearch`, which train with one.

    Args:
        opt: The optimizer.
        params: The parameters at which to check.
        **keywords: What you pass to `opt.update`. `value_fn` is required; `value` and `grad` are
            computed from it if they are left out.

    Examples:
        >>> import jax.numpy as jnp, sls_jax as sls
        >>> opt, loss = sls.stochastic_linesearch(), lambda x: jnp.sum(x**2)
        >>> sls.check_step(opt, jnp.ones(2), value=2.0, grad=jnp.full(2, 2.0), value_fn=loss)
    """
    _, _, value_fn = trial_inputs(params, keywords | {"value": 0.0, "grad": params})
    if any(map(callable, jax.tree.leaves(params))):  # a whole equinox model
        arrays = jax.tree.map(lambda x: x if hasattr(x, "dtype") else None, params)
        given = keywords.get("grad", arrays)
        _, params, _, value_fn = trained_part(given, given, params, given, value_fn)
        keywords = keywords | {"value_fn": value_fn}
    own_value = value_fn(params)
    keywords = {"value": own_value} | keywords
    if "grad" not in keywords:
        keywords["grad"] = _gradient(value_fn, params)
    value, grad, _ = trial_inputs(params, keywords)
    grad = trees.without_float0(grad)
    chex.assert_trees_all_equal_structs(
        grad,
        params,
        custom_message="grad must have the structure of params. Pass only the trained leaves.",
        exception_type=ValueError,
    )
    if not trees.all_finite((value, own_value, grad)):
        raise ValueError(
            "The loss or its gradient is not finite, so this step would be skipped. Look for NaN "
            "in the batch and in the parameters, and for a log or a square root of zero."
        )

    noise = _noise(params, value, grad)
    problems = list(_value_problems(value, own_value, value_fn(params), noise))
    if not problems:  # the gradient of another function would differ as a matter of course
        problems += _gradient_problems(params, grad, value_fn)
    opt_state = opt.init(params)
    if (
        not problems
        and (ratio := _slope_mismatch(params, own_value, grad, value_fn, noise)) is not None
    ):
        finding = (
            f"Along grad, the loss changes {ratio:.3g} times as fast as grad predicts. {SURROGATE} "
            "If you meant no surrogate, look for a faulty custom_vjp or a stop_gradient."
        )
        if trees.find(opt_state, AdamLinesearchState):
            warnings.warn(finding, stacklevel=2)
        else:
            problems.append(finding)
    problems += _direction_problems(opt, opt_state, params, keywords | {"grad": grad}, value_fn)
    if problems:
        raise ValueError("This step would not train:\n" + "\n".join(f"- {p}" for p in problems))


def _gradient(value_fn: ValueFn, params: PyTree) -> PyTree:
    return optax.tree.conj(trees.without_float0(jax.grad(value_fn, allow_int=True)(params)))


def _noise(params: PyTree, value: jax.Array, grad: PyTree) -> float:
    """The round-off in the loss: from its own size, and from rounding the parameters."""
    eps = max(
        float(jnp.finfo(jnp.result_type(x)).eps) for x in trees.inexact_leaves((params, value, 0.0))
    )
    sensitivity = trees.inner(jax.tree.map(jnp.abs, params), jax.tree.map(jnp.abs, grad))
    return eps * (_ULPS * abs(float(value)) + float(sensitivity))


def _value_problems(
    value: jax.Array, first: jax.Array, second: jax.Array, noise: float
) -> Iterator[str]:
    if abs(first - second) > noise:
        yield (
            f"value_fn gave {first:.7g} and then {second:.7g} for the same parameters. It draws "
            "random numbers or mutates a model: give it a fixed key and a copy of the state."
        )
    elif abs(first - value) > noise:
        yield f"value_fn(params) is {first:.7g}, but value is {value:.7g}. {DISAGREEMENT}"


def _gradient_problems(params: PyTree, grad: PyTree, value_fn: ValueFn) -> Iterator[str]:
    try:
        own = _gradient(value_fn, params)
    except (ValueError, NotImplementedError):  # no reverse mode, which leaves the differences
        own = grad
    errors = {
        jax.tree_util.keystr(path): _norm(error)
        for path, error in jax.tree.leaves_with_path(jax.tree.map(jnp.subtract, grad, own))
    }
    if _norm(list(errors.values())) > _GRADIENT_TOLERANCE * _norm(own):
        worst = max(errors, key=errors.__getitem__)
        yield (
            f"grad is not the gradient of value_fn: its norm is {_norm(grad):.3g} against "
            f"{_norm(own):.3g}, and it differs most at params{worst}. "
            "Pass the plain gradient of the same loss on the same batch, conjugated if complex. "
            "Clip, scale and negate it in the optimizer's chain, not before."
        )


def _slope_mismatch(
    params: PyTree, value: jax.Array, grad: PyTree, value_fn: ValueFn, noise: float
) -> float | None:
    """Measured over predicted slope, unless central differences confirm it or cannot tell."""
    size, ratios = _norm(grad), []
    for doubling in range(_DIFFERENCES if size and noise else 0):
        distance = jnp.asarray(noise * 2**doubling / size / size)
        ahead, behind = stepped(params, -distance, grad), stepped(params, distance, grad)
        predicted = float(trees.inner(jax.tree.map(jnp.subtract, ahead, behind), grad))
        rise, fall = float(value_fn(ahead) - value), float(value - value_fn(behind))
        if not (predicted > 0 and abs(rise - fall) <= predicted / 2):
            continue  # the step was rounded away, or curvature dominates
        ratios.append((rise + fall) / predicted)
        if len(ratios) > 1 and all(abs(r - 1) <= _GRADIENT_TOLERANCE for r in ratios[-2:]):
            return None
    return sorted(ratios)[len(ratios) // 2] if len(ratios) > 3 else None


def _direction_problems(
    opt: optax.GradientTransformation,
    opt_state: optax.OptState,
    params: PyTree,
    keywords: dict[str, Any],
    value_fn: ValueFn,
) -> Iterator[str]:
    grad = keywords["grad"]
    if not trees.find(opt_state, LinesearchState):
        yield "The optimizer contains no line search. Pass the whole chain."
        return
    if under_multi_steps(opt_state):
        yield MULTI_STEPS
        return

    def skipped_step(grad: PyTree, value: jax.Array, loss: ValueFn) -> PyTree | None:
        """The step that a skip declined to take, as `value_fn` sees it; None if none skipped."""
        points: list[PyTree] = []

        def recording(point: PyTree) -> jax.Array:
            jax.debug.callback(points.append, point)
            return loss(point)

        given = keywords | {"value": value, "grad": grad, "value_fn": recording}
        _, state = opt.update(grad, opt_state, params, **given)
        jax.effects_barrier()
        if points and any(search.skipped for search in trees.find(state, LinesearchState)):
            return jax.tree.map(jnp.subtract, points[0], params)
        return None

    # On a flat loss, only a decay gives a direction.
    drift = skipped_step(optax.tree.zeros_like(grad), jnp.zeros(()), lambda _: jnp.zeros(()))
    if drift is not None and abs(trees.inner(drift, params)) > 0:
        yield f"The direction is not zero where the gradient is, so the run will stall. {DECAY}"
    step = skipped_step(grad, keywords["value"], value_fn)
    if step is not None and trees.inner(step, grad) > 0:
        yield (
            "The direction is an ascent direction, so every step would be skipped. "
            + how_to_negate(opt_state)
        )
    elif step is not None and _norm(grad) > 0:
        yield (
            "The direction is zero or not finite although the gradient is fine. Look for a mask "
            "that freezes everything, or a schedule that starts at zero (which is harmless)."
        )


def _norm(tree: PyTree) -> float:
    return float(trees.inner(tree, tree)) ** 0.5
