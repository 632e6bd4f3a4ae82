"""One move on a finite set: an examination by the certificate, or else one sweep.

| The sweep | Point     | Examples                                             |
| surveys   | the start | all, once                                            |
| grows     | x         | those by which the sample grows                      |
| tries     | x + αd    | the sample in hand, and then fresh ones for the test |
"""

from typing import NamedTuple

import jax

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace, norm, select
from sls_jax._core.result import Status
from sls_jax._fit import stream
from sls_jax._fit.moves import Iterate, Move
from sls_jax._fit.sketch import Sketch
from sls_jax._objective.mean_loss import Sample
from sls_jax._stopping import certificate
from sls_jax.methods._auto.direction import PATIENCE, Course
from sls_jax.methods._auto.examination import examined
from sls_jax.methods._auto.sampling import Sampling, next_size, sampled
from sls_jax.methods._auto.setting import Setting, slack
from sls_jax.methods._auto.trial import KEPT, Outcome, tried

_CAUTION = 8  # a quasi-Newton model underestimates f − f*, for it has not seen every direction


class Memory(NamedTuple):
    sampling: Sampling
    course: Course
    decrease: jax.Array  # of the loss, over the run
    retried: jax.Array  # whether Newton's method has had its turn from the start
    drawing: stream.Memory | None  # for a set that may be read as a stream


def move(setting: Setting, now: Iterate, room: jax.Array) -> tuple[Iterate, Move]:
    objective, course = setting.objective, now.memory.course
    sampling = now.memory.sampling.within_budget(objective, room)
    now = now._replace(memory=now.memory._replace(sampling=sampling))
    surveying = sampling.wants_survey(objective, room)
    sample = sampling.next_sample(objective, surveying)
    cost = objective.examples(sample.stop) - objective.examples(sample.start)
    trying = ~surveying & (sampling.wanted == sampling.chunks)
    least = cost + (trying & ~objective.is_exact(sample.stop)) * 2 * objective.examples(1)

    def sweeping() -> tuple[Iterate, Move]:
        return cond(
            least <= room,
            lambda: _swept(setting, now, sample, surveying, trying, room - cost),
            lambda: (now, Move.over_budget(now)),
        )

    due = trying & (course.wait <= 0) & ~course.following
    due &= room // cost >= certificate.least_passes(objective)
    return cond(due, lambda: examined(setting, now, sample, room // cost), sweeping)


def _swept(
    setting: Setting,
    now: Iterate,
    sample: Sample,
    surveying: jax.Array,
    trying: jax.Array,
    room: jax.Array,
) -> tuple[Iterate, Move]:
    """All three kinds share one sweep, so that a trace compiles the loss once for them."""
    objective, xp, sampling = setting.objective, namespace(now.x), now.memory.sampling
    face, direction = setting.face(now), now.memory.course.direction(now.search.alpha)
    point = now.x + now.search.alpha * direction
    point = point if face is None else face.project(point)
    point = select(trying, point, select(surveying, sampling.origin.x, now.x))

    found = setting.swept(point, sample)
    after, outcome = cond(
        trying,
        lambda: tried(setting, now, direction, point, found, room),
        lambda: (sampled(objective, now, point, found, surveying), Outcome.none(point)),
    )
    current = (after.x == point).all() & xp.isfinite(after.value)
    after = _planned(setting, after, found, current, trying, outcome.outgrown)

    size, fresh = objective.examples(sampling.wanted), objective.examples(outcome.chunks)
    cost = objective.examples(sample.stop) - objective.examples(sample.start) + 2 * fresh
    status = Status.first((Status.NOT_FINITE, ~xp.isfinite(after.value) & (after.x == point).all()))
    slope = norm(sampling.estimate.gradient if face is None else face.gradient)
    sizes = size, select(objective.is_exact(sampling.wanted), size, fresh)
    return after, Move(trying, cost, status, slope, *sizes)


def _planned(
    setting: Setting,
    now: Iterate,
    found: Sketch,
    current: jax.Array,
    trying: jax.Array,
    outgrown: jax.Array,
) -> Iterate:
    """The next cheap direction, and whether the sample must grow or the point be examined."""
    (objective, shape, *_), xp, (sampling, course, *_) = setting, namespace(now.x), now.memory
    face, gradient = setting.face(now), sampling.estimate.gradient
    curvature = course.curvature.with_sketch(shape, found, current, ~trying, face is None)
    curvature, cheap, outlook = curvature.plan(shape, now.x, now.value, gradient, face)
    trials = course.trials.after(now.value, slack(now), outlook.remaining, ~trying)

    allowed, noise = setting.tolerance(now).gap, sampling.noise(objective) * outlook.sampling_error
    wait = course.wait
    if face is not None:
        # The certificate judges one face, so it is of little use while entries still come and go.
        steady = (~face.free | (face.holds(now.x) & face.holds(now.x + cheap))).all()
        wait = wait + ((wait <= 0) & ~steady & (outlook.remaining < allowed))
        allowed = xp.where(steady, allowed, xp.minimum(allowed, transition.round_off(now.value)))
    settled = (_CAUTION * outlook.remaining <= allowed) | (trials.idle >= PATIENCE)
    # One unseen example can change everything, so only the whole of a finite set is examined.
    exact = objective.is_exact(sampling.chunks)
    proposed = settled & exact & ~course.following
    grow = trying & ~exact & (outgrown | settled | (outlook.remaining <= KEPT * noise))
    wanted = cond(grow, lambda: next_size(objective, sampling.wanted), lambda: sampling.wanted)
    wait = xp.where(proposed, 0, wait)
    course = course._replace(curvature=curvature, cheap=cheap, trials=trials, wait=wait)
    memory = now.memory._replace(sampling=sampling._replace(wanted=wanted), course=course)
    return now._replace(memory=memory)
