"""Count false successes on 500 fits that may have several minima.

    python -m benchmarks.trust.local [--harder] [--solver argmin] [--seed 1] [--tol 1e-4]

Half are in float32, and each has 2,000 passes. scipy then goes on in float64, from the answer and
from points beside it. A fit is solved if that gains at most 1e-4 of the smaller of the loss and the
decrease, or only round-off. So a local minimum passes, and a saddle, a slope or a valley does not.
"""

import argparse
import collections
import functools
import warnings

import jax
import numpy as np
from scipy import optimize

import sls_jax as sls
from benchmarks.convex.measure import print_table
from benchmarks.precision import x64
from benchmarks.trust import harder, nonlinear


def derivatives(loss):
    def mean(w, data, args):
        if data is None:
            return loss(w, *args)
        return jax.vmap(lambda example: loss(w, example, *args))(data).mean()

    return jax.jit(jax.value_and_grad(mean)), jax.jit(jax.hessian(mean))


def lowest_nearby(fit, answer, both, hessian, rng):
    """The loss at the answer and at the start, the least that scipy finds, and diag H."""
    given, l1 = jax.tree.map(lambda leaf: leaf.astype(float), (fit.data, fit.args)), fit.l1 or 0

    def evaluate(w):
        value, gradient = both(w, *given)
        return float(value) + l1 * abs(w).sum(), np.array(gradient)

    value, matrix = evaluate(answer)[0], np.nan_to_num(hessian(answer, *given))
    diagonal = abs(np.diag(matrix))
    steps = np.sqrt(abs(value) / np.where(diagonal > 0, diagonal, abs(value)))
    basis, low, high = np.diag(steps), *(fit.bounds or (None, None))
    if fit.bounds is None and not l1:
        curvatures, vectors = np.linalg.eigh(steps * matrix * steps[:, None] / abs(value))
        basis = basis @ vectors / np.sqrt(np.maximum(abs(curvatures), 1e-14))
    elif l1:  # each weight is the difference of two that are not negative
        basis, low = np.hstack([basis, -basis]), 0
    parts = np.maximum(np.append(answer, -answer), 0) if l1 else answer
    units = np.tile(steps, len(parts) // len(steps))

    def scaled(z):
        w = answer + basis @ z
        found, gradient = evaluate(w)
        found += l1 * ((parts + units * z).sum() - abs(w).sum())
        slope = gradient @ basis + l1 * units
        return (found / abs(value), slope / abs(value)) if np.isfinite(found) else (1e30, 0 * z)

    ends = -np.inf if low is None else low, np.inf if high is None else high
    box = optimize.Bounds(*((end - parts) / units for end in ends))
    run = functools.partial(optimize.minimize, scaled, jac=True, method="L-BFGS-B", bounds=box)
    options = {"ftol": 1e-15, "gtol": 0, "maxcor": 50, "maxfun": 300}
    starts = (size * rng.normal(size=len(parts)) for size in (0, 1e-3, 1e-3))
    found = [run(np.clip(z, box.lb, box.ub), options=options).fun * abs(value) for z in starts]
    return value, evaluate(fit.start.astype(float))[0], min(value, *found), diagonal


def judged(solver, fit, dtype, compiled, rng):
    narrow = jax.tree.map(lambda leaf: np.asarray(leaf, dtype), (fit.start, fit.data, fit.args))
    fit = fit._replace(**dict(zip(("start", "data", "args"), narrow, strict=True)))
    with x64(dtype == np.float64):
        try:
            found = solver(*fit[:4], bounds=fit.bounds, l1=fit.l1, max_passes=2000)
        except ValueError as error:
            return "Refused", str(error)[:40]
    answer, eps = np.asarray(found.params, float), float(np.finfo(dtype).eps)
    with x64():
        value, first, best, diagonal = lowest_nearby(fit, answer, *compiled, rng)
    round_off = 8 * eps * abs(best) + min(diagonal @ (eps * answer) ** 2, eps * abs(first))
    solved = value - best <= 1e-4 * min(abs(best), first - best) + round_off
    verdicts = ("Honestly unsolved", "Falsely successful"), ("Solved, but did not say so", "Solved")
    status = getattr(found, "status", "")
    details = f"{value:.7g} for {best:.7g}, {found.passes:.0f} passes {status}"
    return verdicts[bool(solved)][bool(found.success)], details


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--solver", choices=["minimize", "argmin"], default="minimize")
    parser.add_argument("--seed", type=int, default=0, help="another draw of every fit")
    parser.add_argument("--match", default="", help="only the kinds whose name contains this")
    parser.add_argument("--harder", action="store_true", help="500 other fits, most of them wider")
    parser.add_argument("--tol", type=float, help="in place of the default")
    parser.add_argument("--draws", type=int, default=25, help="of each kind")
    options = parser.parse_args()
    solver = functools.partial(getattr(sls, options.solver), tol=options.tol)
    warnings.simplefilter("ignore")
    counts = collections.Counter({"Solved": 0, "Falsely successful": 0})
    for index, (name, kind) in enumerate((harder if options.harder else nonlinear).KINDS.items()):
        compiled = derivatives(kind(np.random.default_rng(0)).loss)
        for draw in range(options.draws * (options.match in name)):
            rng, dtype = (
                np.random.default_rng([options.seed, index, draw]),
                np.dtype("fd"[draw % 2]),
            )
            verdict, details = judged(solver, kind(rng), dtype, compiled, rng)
            counts[verdict] += 1
            if verdict != "Solved":
                print(f"{verdict}: {name} {draw}, {dtype}: {details}", flush=True)
    print_table(list(counts), [[str(count) for count in counts.values()]])


if __name__ == "__main__":
    main()
