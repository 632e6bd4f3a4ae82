"""Small likelihoods that are dear to evaluate, beside scipy's L-BFGS-B with a jitted gradient.

python -m benchmarks.likelihoods

Both run in float64 from the same start, and are warm. `minimize` has its defaults and runs to
"converged". scipy is told when its gap is 1e-5 of the decrease.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from scipy import optimize

import sls_jax as sls
from benchmarks.convex.measure import GAP, geometric_mean, print_table, timed


def hidden_markov(rng):
    """Three states with normal emissions, in 20 sequences of 200 steps."""

    def loss(w, sequence):
        moves = jax.nn.log_softmax(jnp.column_stack([jnp.zeros(3), w[6:].reshape(3, 2)]))
        emissions = jax.scipy.stats.norm.logpdf(sequence[:, None], w[:3], jnp.exp(w[3:6]))

        def forward(alpha, emission):
            return logsumexp(alpha[:, None] + moves, 0) + emission, None

        return -logsumexp(jax.lax.scan(forward, emissions[0], emissions[1:])[0])

    states = np.cumsum(rng.choice(3, (20, 200), p=[0.8, 0.1, 0.1]), 1) % 3
    return loss, np.r_[-1.0, 0.5, 2, np.zeros(9)], 2.0 * states - 2 + rng.normal(0, 0.7, (20, 200))


def cox(rng):
    """The partial likelihood of 2,000 subjects in order of falling time, with 10 covariates."""
    x = rng.normal(size=(2000, 10))
    order = np.argsort(-rng.exponential(np.exp(-x @ rng.normal(0, 0.3, 10))))
    x, died = x[order], rng.random(2000) < 0.7

    def loss(w):
        scores = x @ w
        return -jnp.mean(died * (scores - jnp.log(jnp.cumsum(jnp.exp(scores)))))

    return loss, np.zeros(10), None


def kalman(rng):
    """An autoregression seen through noise, for 1,000 steps."""
    level = np.convolve(rng.normal(size=1000), 0.9 ** np.arange(100))[:1000]
    series = 3 + level + rng.normal(size=1000)

    def loss(w):
        mean, kept, drive, noise = w[0], jnp.tanh(w[1]), jnp.exp(w[2]), jnp.exp(w[3])

        def filtered(state, y):
            error, variance = y - mean - state[0], state[1] + noise
            gain = state[1] / variance
            after = kept * (state[0] + gain * error), kept**2 * (1 - gain) * state[1] + drive
            return after, error**2 / variance + jnp.log(variance)

        return jax.lax.scan(filtered, (0.0, 10.0), series)[1].mean() / 2

    return loss, np.zeros(4), None


def gaussian_process(rng):
    """The marginal likelihood of 200 points, with a length for each of three inputs."""
    x = rng.uniform(-2, 2, (200, 3))
    y = np.sin(x @ [2, 1, 0.5]) + 0.2 * rng.normal(size=200)

    def loss(w):
        distances = (x[:, None] - x) ** 2 @ jnp.exp(-2 * w[:3])
        factor = jnp.linalg.cholesky(jnp.exp(w[3] - distances / 2) + jnp.exp(w[4]) * jnp.eye(200))
        z = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        return z @ z / 2 + jnp.log(jnp.diag(factor)).sum()

    return loss, np.zeros(5), None


def item_response(rng):
    """Two parameters for each of 15 items, with 1,000 abilities integrated out."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(21)
    scores = np.outer(rng.normal(size=1000), rng.uniform(0.5, 2, 15)) + rng.normal(size=15)

    def loss(w, answers):
        logits = nodes[:, None] * w[:15] + w[15:]
        return -logsumexp(logits @ answers - jax.nn.softplus(logits).sum(1) + np.log(weights))

    return loss, np.r_[np.ones(15), np.zeros(15)], 1.0 * (scores > rng.logistic(size=scores.shape))


def by_scipy(loss, start, data, least):
    def mean(w, data):
        return loss(w) if data is None else jax.vmap(loss, (None, 0))(w, data).mean()

    both, data = jax.jit(jax.value_and_grad(mean)), jax.device_put(data)
    goal = least + GAP * (float(both(start, data)[0]) - least)

    def stop(intermediate_result):
        if intermediate_result.fun <= goal:
            raise StopIteration

    def run():
        options = {"jac": True, "callback": stop, "options": {"ftol": 0, "gtol": 0}}
        return optimize.minimize(
            lambda w: jax.device_get(both(w, data)), start, method="L-BFGS-B", **options
        ).fun

    value, seconds = timed(run, 3)
    return seconds if value <= goal else np.inf


def main():
    jax.config.update("jax_enable_x64", True)
    rows, speeds = [], []
    for make in hidden_markov, cox, kalman, gaussian_process, item_response:
        problem = make(np.random.default_rng(0))
        result, ours = timed(lambda problem=problem: sls.minimize(*problem, progress=False), 4)
        theirs = by_scipy(*problem, result.value)
        speeds.append(theirs / ours)
        cells = f"{result.passes:.0f}", f"{1e3 * ours:.1f}", f"{1e3 * theirs:.1f}"
        rows.append([make.__name__, result.status, *cells, f"{speeds[-1]:.2f}×"])
    rows.append(["Geometric mean", *[""] * 4, f"{geometric_mean(speeds):.2f}×"])
    print_table(["Warm", "Status", "Passes", "minimize, ms", "scipy, ms", "Our speed"], rows)


if __name__ == "__main__":
    main()
