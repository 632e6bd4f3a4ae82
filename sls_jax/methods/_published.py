"""The method as published: d = −g, independent samples, Chebyshev's sizes."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._core import sample_sizes, transition, trees
from sls_jax._core.backend import namespace
from sls_jax._core.checks import require_between, require_positive
from sls_jax._core.result import Status
from sls_jax._core.transition import Rule
from sls_jax._fit import sizes
from sls_jax._fit.moves import Iterate, Move
from sls_jax._objective import estimates
from sls_jax._objective.estimates import Enlarged, Moments
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective
from sls_jax.methods import _control_variate, _staged
from sls_jax.methods._frames import Frame
from sls_jax.methods._staged import Staged

# A whitened run samples between these shares of a pass. A smaller sample would save nothing beside
# the exact passes, and would misjudge more variances. An exact pass is worth more than a larger
# one, since it is also a new anchor.
_LEAST_SHARE, _MOST_SHARE = 1 / 64, 1 / 2


class Trial(NamedTuple):
    """The latest trial. It guides the next one's sample sizes, and an audit checks it."""

    x: jax.Array
    alpha: jax.Array
    delta_squared: jax.Array
    gradient: jax.Array
    values: jax.Array  # f⁰ and fˢ
    chunks: jax.Array  # in the gradient's sample and in the values'


@dataclasses.dataclass(frozen=True)
class PaquetteScheinberg(Staged):
    """The stochastic line search of Paquette and Scheinberg, taken literally.

    The defaults that have units come from L, the curvature along the first gradient. With
    `whiten` they refer to the whitened coordinates, in which the measured L is 1.

    Attributes:
        p_g: The probability with which ‖g − ∇f‖ ≤ κ_g α‖g‖.
        p_f: The probability with which f⁰ and fˢ are both within ε_f α²‖g‖².
        kappa_g: κ_g. By default L/2.
        eps_f: ε_f. By default L/2.
        gradient_variance: A bound on E‖∇f̃ − ∇f‖² for one example. By default it is estimated.
        value_variance: A bound on the variance of one example's loss. By default it is estimated.
        init_alpha: The first step size. By default 1/L.
        max_alpha: The largest step size. By default 16/L.
        init_delta: The first δ. By default δ² starts at the first predicted decrease.
        theta: The fraction of the predicted decrease that a trial must achieve.
        gamma: The factor by which α and δ² grow and shrink.
        whiten: Run in coordinates in which the loss is nearly round, never evaluate a point exactly
            twice, and correct samples by a control variate. This is far faster, and the theorem
            covers it too. The two variances are then those of the corrected estimates.
    """

    p_g: float = 0.9
    p_f: float = 0.9
    kappa_g: float | None = None
    eps_f: float | None = None
    gradient_variance: float | None = None
    value_variance: float | None = None
    init_alpha: float | None = None
    max_alpha: float | None = None
    init_delta: float | None = None
    theta: float = 0.5
    gamma: float = 2.0
    whiten: bool = False

    def __post_init__(self) -> None:
        Rule(init_delta=self.init_delta, theta=self.theta, gamma=self.gamma).checked()
        require_between("p_g", self.p_g, 0, 1)
        require_between("p_f", self.p_f, 0, 1)
        require_between("p_g * p_f", self.p_g * self.p_f, 0.5, 1)
        require_positive(self, "kappa_g", "eps_f", "init_alpha", "max_alpha")
        for name in ("gradient_variance", "value_variance"):
            if getattr(self, name):
                require_between(name, getattr(self, name), 0)

    def _rule(self, curvature: jax.Array) -> Rule:
        return rule_of(self, curvature)

    def _needs_curvature(self) -> bool:
        return None in (self.kappa_g, self.eps_f, self.init_alpha, self.max_alpha)

    def _batch_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        if self.whiten:
            return sizes.chunk_shape(size, layout)
        return super()._batch_shape(size, layout)

    def _first_memory(self, objective: Objective, x: jax.Array) -> Trial:
        zeros = (jnp.zeros(shape, x.dtype) for shape in (x.shape, (), (), x.shape, 2))
        return Trial(*zeros, chunks=jnp.ones(2, jnp.int32))  # type: ignore[misc]

    def _with_sample(self, own: Trial, examples: jax.Array, chunks: jax.Array) -> Trial:
        return own._replace(chunks=jnp.stack([chunks, chunks]))

    def _attempt(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        x, _, search, memory = now
        rule, frame, anchored = self._rule(memory.curvature), memory.frame, self._anchors(objective)
        gradient_key, value_key = jax.random.split(key)

        drawn = self._draw_gradient(objective, now, gradient_key, room)
        value, gradient = drawn.moments.mean[0], drawn.moments.mean[1:]
        error = _gradient_variance(self, frame, drawn.moments) / objective.examples(drawn.chunks)
        if anchored:
            known = memory.anchor.is_at(x)
            value, gradient = trees.select(known, memory.anchor[1:], (value, gradient))
            chunks = jnp.where(known, objective.max_chunks, drawn.chunks)
            # If a sample is not finite at x, the exact value must decide what that means.
            sufficient = known | (drawn.sufficient & trees.all_finite((value, gradient)))
            drawn = drawn._replace(chunks=chunks, sufficient=sufficient)
        error = jnp.where(objective.is_exact(drawn.chunks), 0, error)
        direction = -frame.solve(gradient)
        slope, trial = direction @ gradient, x + search.alpha * direction
        usable = jnp.isfinite(value) & jnp.isfinite(slope) & jnp.any(gradient != 0)

        left = jnp.where(drawn.sufficient & usable, room - drawn.cost, 0)
        tested = self._draw_values(objective, now, trial, slope, value_key, left)
        if anchored:
            sufficient = tested.sufficient & jnp.isfinite(tested.moments.mean[0])
            tested = tested._replace(sufficient=sufficient)
            exact = known & ~tested.sufficient & (tested.cost + objective.size <= left)
            frame, tested = lax.cond(
                exact,
                lambda: _exact_values(objective, now, trial, tested),
                lambda: (memory.frame, tested),
            )
        before, after, change = jnp.where(usable, tested.moments.mean, value)
        slack = transition.round_off(before)
        success = transition.sufficient_decrease(rule, search, change, slope, slack)
        advanced = transition.advance(rule, search, slope, success, usable)

        decrease = jnp.where(advanced.accepted, -change, 0)
        monitor, status = _staged.observe(now, tol, before, gradient, error, decrease)
        chunks = jnp.stack([drawn.chunks, tested.chunks])
        rates = search.alpha, transition.delta_squared_for(rule, search, slope)
        record = Trial(x, *rates, gradient, jnp.stack([before, after]), chunks)
        x, value = trees.select(advanced.accepted, (trial, after), (x, before))
        made = Iterate(
            x, value, advanced, memory._replace(frame=frame, monitor=monitor, own=record)
        )

        # If a sample would cost too much, the next move evaluates x exactly, and the trial waits.
        tried = drawn.sufficient & (tested.sufficient | ~usable)
        waits = ~known if anchored else jnp.bool_(False)
        beyond = drawn.beyond_limit | tested.beyond_limit
        stopped = Status.first((Status.SAMPLE_LIMIT, beyond), (Status.BUDGET, ~waits))
        status = jnp.where(tried, status, stopped)
        move = Move(
            tried, drawn.cost + tested.cost, status, jnp.sqrt(-slope), *objective.examples(chunks)
        )
        waiting = now._replace(memory=memory._replace(wants_anchor=waits))
        return _staged.either(tried, made, waiting), move

    def _anchors(self, objective: Objective) -> bool:
        return self.whiten and objective.finite

    def _limits(
        self, objective: Objective, now: Iterate, room: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The first guess and the room for a corrected sample. A pass is kept to check the end."""
        most = jnp.where(now.memory.misled, 0, int(_MOST_SHARE * (objective.size - 1)))
        room = jnp.minimum(room - objective.size, most)
        return objective.chunks_for(_LEAST_SHARE * objective.size), room

    def _draw_gradient(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array
    ) -> Enlarged:
        if not self._anchors(objective):
            return draw_gradient(self, objective, now, now.memory.own.chunks[0], key, room)
        x, frame, anchor = now.x, now.memory.frame, now.memory.anchor
        estimate: Any = partial(_control_variate.value_and_gradient, objective, frame, anchor, x)
        guess, room = self._limits(objective, now, jnp.where(anchor.is_at(x), 0, room))
        needed = partial(_gradient_size, self, objective, now)
        return estimates.enlarge(objective, estimate, needed, guess, key, room, evaluations=2)

    def _draw_values(
        self,
        objective: Objective,
        now: Iterate,
        trial: jax.Array,
        slope: jax.Array,
        key: jax.Array,
        room: jax.Array,
    ) -> Enlarged:
        _, eps_f = accuracies_of(self, now.memory.curvature)
        rule, alpha, anchor = self._rule(now.memory.curvature), now.search.alpha, now.memory.anchor
        delta_squared = transition.delta_squared_for(rule, now.search, slope)

        def size_for(variance: jax.Array) -> jax.Array:
            variance = _given(self.value_variance, variance)
            return sample_sizes.function_size(
                variance, alpha, jnp.sqrt(-slope), delta_squared, self.p_f, eps_f, self.theta
            )

        def needed(found: Moments) -> jax.Array:
            return size_for(found.variance[:2].max())

        evaluations: Any = 2
        if self._anchors(objective):
            estimate = partial(_control_variate.values, objective, anchor, now.x, trial)
            guess, room = self._limits(objective, now, room)
            # Examples differ by about the curvature's own term. If that already asks for too many,
            # none is drawn.
            guess = jnp.maximum(guess, objective.chunks_for(size_for((alpha**2 * slope / 2) ** 2)))
            evaluations = jnp.where(anchor.is_at(now.x), jnp.int32(2), 3)
        else:
            estimate = partial(estimates.values, objective, now.x, trial)
            guess = jnp.maximum(now.memory.own.chunks[1] // 32, 1)  # this size goes as α⁻⁴
        return estimates.enlarge(objective, estimate, needed, guess, key, room, evaluations)


def rule_of(method: Any, curvature: jax.Array) -> Rule:
    """α starts at 1/L. The theorem needs a cap, and 16/L leaves room for flatter regions."""
    alphas = _given(method.init_alpha, 1 / curvature), _given(method.max_alpha, 16 / curvature)
    return Rule(*alphas, getattr(method, "init_delta", None), method.theta, method.gamma)


def accuracies_of(method: Any, curvature: jax.Array) -> tuple[jax.Array, jax.Array]:
    """κ_g and ε_f. At L/2, each kind of error is of the size of the curvature's own term."""
    eps_f = getattr(method, "eps_f", None)
    return _given(method.kappa_g, curvature / 2), _given(eps_f, curvature / 2)


def draw_gradient(
    method: Any, objective: Objective, now: Iterate, latest: Any, key: jax.Array, room: jax.Array
) -> Enlarged:
    """A sample of Chebyshev's size, after one of the `latest` number of chunks."""
    # A step can double α, which divides the size by 4. Begin below that, and enlarge.
    guess = jnp.maximum(latest // 8, 1)
    estimate: Any = partial(now.memory.frame.estimate, objective, now.x)
    needed = partial(_gradient_size, method, objective, now)
    return estimates.enlarge(objective, estimate, needed, guess, key, room)


def _gradient_size(method: Any, objective: Objective, now: Iterate, found: Moments) -> jax.Array:
    frame, (kappa_g, _) = now.memory.frame, accuracies_of(method, now.memory.curvature)
    norm = jnp.sqrt(found.mean[1:] @ frame.solve(found.mean[1:]))
    variance = _gradient_variance(method, frame, found)
    size = sample_sizes.gradient_size(variance, now.search.alpha, norm, method.p_g, kappa_g)
    # A sample whose gradients all vanish may have missed the examples that matter.
    return jnp.where((norm == 0) & objective.finite, jnp.inf, size)


def _gradient_variance(method: Any, frame: Frame, found: Any) -> jax.Array:
    return _given(getattr(method, "gradient_variance", None), frame.variance(found))


def _exact_values(
    objective: Objective, now: Iterate, trial: jax.Array, so_far: Enlarged
) -> tuple[Frame, Enlarged]:
    """For a trial from the anchor. If it is accepted, its gradient is then known as well."""
    chunks, before = jnp.int32(objective.max_chunks), now.memory.anchor.value
    frame, found, _ = now.memory.frame.survey(objective, trial, chunks)
    moments = so_far.moments._replace(mean=jnp.stack([before, found.value, found.value - before]))
    cost, sufficient = so_far.cost + objective.size, jnp.bool_(True)
    return frame, so_far._replace(moments=moments, chunks=chunks, cost=cost, sufficient=sufficient)


def _given(option: float | None, default: jax.Array) -> jax.Array:
    return default if option is None else namespace(default).asarray(option, default.dtype)
