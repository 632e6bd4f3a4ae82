"""What users run today."""

import contextlib
import itertools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from jax.flatten_util import ravel_pytree
from sklearn.linear_model import LogisticRegression

from benchmarks.convex.measure import TARGET, Curve, timed

MAX_STEPS = 1000
ADAM_BATCH, ADAM_PASSES = 256, (2, 8, 32)


def lbfgs_loop(loss, goal, memory=10):
    """One program that is told the value to stop at. It returns the steps and their log."""
    optimizer = optax.lbfgs(memory_size=memory)

    def run(params, data):
        def value_fn(params):
            return jax.vmap(loss, (None, 0))(params, data).mean()

        def step(carry):
            params, state, count, log = carry
            value, grad = optax.value_and_grad_from_state(value_fn)(params, state=state)
            updates, state = optimizer.update(
                grad, state, params, value=value, grad=grad, value_fn=value_fn
            )
            row = [optax.tree.get(state, name) for name in ("num_linesearch_steps", "value")]
            return optax.apply_updates(params, updates), state, count + 1, log.at[count].set(row)

        def unfinished(carry):
            return (optax.tree.get(carry[1], "value") > goal) & (carry[2] < MAX_STEPS)

        start = params, optimizer.init(params), 0, jnp.zeros((MAX_STEPS, 2))
        # A weak type in the state would have the step traced twice.
        start = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), start)
        return jax.lax.while_loop(unfinished, step, start)[2:]

    return jax.jit(run)


def optax_lbfgs(case, memory=10):
    """Its curve, and its compilation time."""
    run, arguments = (
        lbfgs_loop(case.problem.loss, case.goal, memory),
        (case.problem.params, case.data),
    )
    compiled, compilation = timed(lambda: run.lower(*arguments).compile())
    (count, log), seconds = timed(lambda: compiled(*arguments))
    if seconds < 2:
        seconds = min(seconds, timed(lambda: compiled(*arguments), 2)[1])
    evaluations, values = np.asarray(log, float)[: int(count)].T
    passes = 1 + np.cumsum(evaluations)
    return Curve(passes, seconds * passes / passes[-1], case.gap_of(values)), compilation


def scipy_lbfgsb(case, memory=50):
    start, unravel = ravel_pytree(case.problem.params)
    evaluate = jax.jit(jax.value_and_grad(lambda x, data: case.mean(unravel(x), data)))
    jax.block_until_ready(evaluate(start, case.data))
    log, began = [], time.perf_counter()

    def objective(x):
        value, grad = evaluate(x.astype(np.float32), case.data)
        log.append((case.gap_of(float(value)), time.perf_counter() - began))
        if log[-1][0] <= TARGET:
            raise StopIteration
        return float(value), np.asarray(grad, float)

    options = {"maxcor": memory, "ftol": 0, "gtol": 0, "maxfun": MAX_STEPS}
    with contextlib.suppress(StopIteration):
        scipy.optimize.minimize(
            objective, np.asarray(start, float), jac=True, method="L-BFGS-B", options=options
        )
    gaps, seconds = np.array(log).T
    return Curve(1.0 + np.arange(len(log)), seconds, np.minimum.accumulate(gaps))


class Adam:
    """Cosine decay over a set number of passes, on batches that are drawn at random."""

    def __init__(self, case):
        self.case, self.size = case, len(case.data[1])
        self.train = jax.jit(self._train)

    def _train(self, data, rate, steps):
        optimizer = optax.adam(lambda count: rate * (1 + jnp.cos(jnp.pi * count / steps)) / 2)

        def step(count, carry):
            rows = jax.random.randint(jax.random.key(count), (ADAM_BATCH,), 0, self.size)
            grad = jax.grad(self.case.mean)(carry[0], jax.tree.map(lambda leaf: leaf[rows], data))
            updates, state = optimizer.update(grad, carry[1])
            return optax.apply_updates(carry[0], updates), state

        params = self.case.problem.params
        return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))[0]

    def run(self, rate, passes):
        steps = passes * self.size // ADAM_BATCH
        params, seconds = timed(lambda: self.train(self.case.data, float(rate), steps))
        return np.nan_to_num(self.case.gap(params), nan=np.inf), seconds

    def tune(self):
        """The best of 17 rates for the first budget, then the best near it for each further one."""
        rates, candidates = [], 10 ** np.arange(-4, 4.1, 0.5)
        for passes in ADAM_PASSES:
            rates.append(
                float(candidates[np.argmin([self.run(rate, passes)[0] for rate in candidates])])
            )
            candidates = rates[-1] * 10 ** np.arange(-1, 0.6, 0.5)
        return rates

    def curve(self, rates):
        self.run(rates[0], 0)
        gaps, seconds = np.array(list(map(self.run, rates, ADAM_PASSES))).T
        return Curve(np.array(ADAM_PASSES), seconds, gaps)


def fit_sklearn(case, solver, iterations):
    """Whether the target was met, and the seconds."""
    x, y = case.problem.data
    if solver == "newton-cholesky":
        x = x.astype(float)  # in float32 it finds a softmax Hessian singular, and gives up
    model = LogisticRegression(
        C=1 / (case.problem.l2 * len(y)), solver=solver, tol=1e-12, max_iter=iterations
    )
    with warnings.catch_warnings(action="ignore"):
        _, seconds = timed(lambda: model.fit(x, y))
    return case.meets_target(
        {"w": model.coef_.T.squeeze(), "b": model.intercept_.squeeze()}
    ), seconds


def tune_sklearn(case):
    """For each solver that can keep up with the best, the fewest iterations, to within 6%."""
    # A Hessian of more parameters than this takes longer to form than the others take to finish.
    small = ravel_pytree(case.problem.params)[0].size < 2000
    found, best = {}, np.inf
    for solver in ["newton-cholesky"] * small + ["newton-cg", "lbfgs", "sag"]:
        for power in itertools.count(2):
            met, seconds = fit_sklearn(case, solver, 2**power)
            if met or seconds > min(best, 300):
                break
        if not met:
            continue
        low, high = 2 ** (power - 1) * (power > 2), 2**power
        while high - low > max(1, 0.06 * high):
            met, took = fit_sklearn(case, solver, middle := (low + high) // 2)
            low, high, seconds = (low, middle, took) if met else (middle, high, seconds)
        found[solver], best = high, min(best, seconds)
    return found
