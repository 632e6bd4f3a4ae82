"""The probabilistic line search: Bayesian optimisation on a line, until a likely Wolfe point."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core import transition, trees
from sls_jax._core.checks import require_between, require_count
from sls_jax._core.transition import CEILING, FLOOR
from sls_jax._fit.moves import Iterate, Move
from sls_jax._objective.estimates import Moments
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax.methods._frames import Buckets, Frame
from sls_jax.methods._rivals import shared, wiener
from sls_jax.methods._rivals.shared import Rival

_POINTS = 7  # on one line, before the lowest is taken
_RETREAT = 0.01  # the share of its shortest step that a search settles for if it finds no descent
_MAX_NOISE = 1e12  # observations this noisy already say nothing, and more would overflow
_AVERAGING, _RESET = 0.95, 100  # a first step so many times off the running average is reset to it


class Line(NamedTuple):
    """A search from x along −gradient. Its t is in units of `first_alpha`."""

    gradient: jax.Array
    noise: jax.Array  # the variances of a scaled value and slope
    first_alpha: jax.Array
    average_alpha: jax.Array  # of accepted steps; zero before x has been evaluated
    times: jax.Array  # zero where nothing has been seen
    states: jax.Array  # the scaled value and slope at each
    stride: jax.Array  # of the next extrapolation
    settled: jax.Array  # whether the next trial is accepted whatever it shows

    @classmethod
    def along(
        cls, gradient: jax.Array, noise: jax.Array, first: jax.Array, average: jax.Array
    ) -> "Line":
        times, states = jnp.zeros(_POINTS, first.dtype), jnp.zeros((_POINTS, 2), first.dtype)
        stride, settled = jnp.ones_like(first), jnp.bool_(False)
        return cls(gradient, noise, first, average, times, states, stride, settled)


@dataclasses.dataclass(frozen=True)
class MahsereciHennig(Rival):
    """The probabilistic line search of Mahsereci and Hennig (2017), along −g.

    Every trial takes a value and a slope from a new batch, and adds them to a Gaussian process.
    Unless a batch is the whole data set, it cannot tell that it has converged, so give it a budget.

    Attributes:
        batch_size: Examples in each trial. Rounded to whole chunks.
        c1: The Wolfe constant of sufficient decrease.
        c2: The Wolfe constant of curvature.
        threshold: The probability of the Wolfe conditions above which a point is accepted.
        extrapolation: The next search starts from the accepted step times this.
        whiten: Run in the whitened coordinates of `PaquetteScheinberg`.
    """

    batch_size: int = 128
    c1: float = 0.05
    c2: float = 0.5
    threshold: float = 0.3
    extrapolation: float = 1.3
    whiten: bool = False

    def __post_init__(self) -> None:
        require_count("batch_size", self.batch_size, 2)
        require_between("c1", self.c1, 0, 1)
        require_between("c2", self.c2, self.c1, 1)
        require_between("threshold", self.threshold, 0, 1)
        require_between("extrapolation", self.extrapolation, 0)

    def _batch_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        return min(self.batch_size, 256), super()._batch_shape(size, layout)[1]

    def _first_memory(self, objective: Objective, x: jax.Array) -> Line:
        noise, first, average = (jnp.zeros(shape, x.dtype) for shape in (2, (), ()))
        return Line.along(jnp.zeros_like(x), noise, first, average)

    def _attempt(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        x, value, search, memory = now
        curvature, frame, line = memory.curvature, memory.frame, memory.own
        tried, alpha, gradient = line.average_alpha > 0, search.alpha, line.gradient
        chunks = shared.nearest_chunks(objective, self.batch_size)
        chunks = shared.affordable(objective, chunks, room)
        uphill = frame.solve(gradient)
        point, squared = x - alpha * uphill, gradient @ uphill
        found = frame.estimate(objective, point, Sample(0, chunks, key))

        change, usable = found.mean[0] - value, shared.is_usable(value, -squared)
        state = jnp.stack([change / line.first_alpha, -found.mean[1:] @ uphill]) / squared
        finite = trees.all_finite(state)
        continued, t, is_wolfe = self._continued(line, alpha / line.first_alpha, state)
        # A point that is not finite cannot be modelled, so it is forgotten, and a nearer one tried.
        continued, t = trees.select(finite, (continued, t), (line, alpha / line.first_alpha / 10))
        success = finite & (is_wolfe | line.settled)
        advanced = transition.advance(self._rule(curvature), search, -squared, success, usable)
        search = trees.select(tried, advanced, search)

        opens = search.accepted | ~usable
        first, average = self._next_start(alpha, line.average_alpha, search.accepted)
        noise = _scaled_noise(frame, found, first, objective.is_exact(chunks))
        line = trees.select(opens, Line.along(found.mean[1:], noise, first, average), continued)
        alpha = jnp.clip(jnp.where(opens, 1, t) * line.first_alpha, FLOOR, CEILING)
        search = search._replace(alpha=alpha)
        seen = Iterate(point, found.mean[0], search, memory._replace(own=line))
        now = now._replace(value=jnp.where(squared == 0, seen.value, value))  # it is the same point
        # Batches never grow, so only exact gradients count as evidence of convergence.
        error = shared.gradient_error(objective, gradient, jnp.inf, chunks)
        return shared.concluded(objective, now, seen, tol, tried, gradient, error, chunks)

    def _continued(
        self, line: Line, t: jax.Array, state: jax.Array
    ) -> tuple[Line, jax.Array, jax.Array]:
        """The line with a new observation, where to look next, and whether `t` is acceptable."""
        slot = jnp.argmin(line.times)
        times, states = line.times.at[slot].set(t), line.states.at[slot].set(state)
        posterior = wiener.Posterior.fit(times, states, times > 0, line.noise)

        # The mean is a cubic between knots. Unseen times are zero, and make cells of no width.
        knots = jnp.sort(jnp.append(times, 0 * t))
        means = posterior.at(knots)[0].reshape(-1, 2)
        candidates = jnp.append(wiener.cubic_minima(knots, means), knots[-1] + line.stride)
        points = jnp.concatenate([times, candidates])
        mean, deviation, wolfe = jax.vmap(lambda t: posterior.assess(t, self.c1, self.c2))(points)
        gain = means[:, 0].min() - mean[:, 0]
        utility = (wiener.expected_improvement(gain, deviation) * wolfe)[_POINTS:]
        best = jnp.argmax(jnp.where(jnp.isfinite(candidates), jnp.nan_to_num(utility), -1))

        acceptable = (times > 0) & (wolfe[:_POINTS] > self.threshold)
        earlier = times[jnp.argmin(jnp.where(acceptable, mean[:_POINTS, 0], jnp.inf))]
        lowest, uphill = knots[jnp.argmin(means[:, 0])], ~(means[0, 1] < 0)
        retreat = _RETREAT * jnp.min(jnp.where(times > 0, times, jnp.inf))
        endings = [uphill, acceptable.any(), jnp.all(times > 0)]
        ends = [retreat, earlier, jnp.where(lowest > 0, lowest, retreat)]
        stride = jnp.where(best == _POINTS, 2 * line.stride, line.stride)
        settled = jnp.stack(endings).any()
        line = line._replace(times=times, states=states, stride=stride, settled=settled)
        return line, jnp.select(endings, ends, candidates[best]), acceptable[slot]

    def _next_start(
        self, alpha: jax.Array, average: jax.Array, accepted: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The first step of the next search, and the running average of steps."""
        average = jnp.where(average > 0, _AVERAGING * average + (1 - _AVERAGING) * alpha, alpha)
        first = jnp.where(accepted, self.extrapolation * alpha, alpha)
        strays = (first > _RESET * average) | (first < average / _RESET)
        return jnp.clip(jnp.where(strays, average, first), FLOOR, CEILING), average


def _scaled_noise(
    frame: Frame, found: Moments | Buckets, alpha: jax.Array, exact: jax.Array
) -> jax.Array:
    """The variances of a batch's value and slope, on the scale of a line along its gradient."""
    value, gradient = found.mean[0], found.mean[1:]
    uphill = frame.solve(gradient)
    norm = jnp.sqrt(gradient @ uphill)
    if isinstance(found, Buckets):
        along = found.variance_along(uphill / norm)
    else:  # as published, with the entries taken to be independent
        along = (gradient / norm) ** 2 @ found.variance[1:]
    variance = jnp.where(exact, 0, jnp.stack([found.variance[0], along]) / found.examples)
    of_value = (jnp.sqrt(variance[0]) + transition.round_off(value)) / (alpha * norm * norm)
    return jnp.fmin(jnp.stack([of_value**2, variance[1] / norm / norm]), _MAX_NOISE)
