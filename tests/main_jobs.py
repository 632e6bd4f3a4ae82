"""Each main job once, at an ordinary size. test_no_hang.py runs this with XLA's own flags.

It keeps to two cores, as in Colab, where two batches of LAPACK calls can wait for each other for
good. A job that hangs ends the process, with a traceback.
"""

import faulthandler
import os

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
from fits import classification, least_squares, logistic, logistic_gap, regression, squared_error
from numpyro.distributions import Normal
from numpyro.infer.autoguide import AutoNormal

import sls_jax as sls
import sls_jax.numpyro
from sls_jax._core import backend
from sls_jax.sklearn import LineSearchClassifier, LineSearchRegressor

SECONDS = 240  # for a job that takes a few
rng = np.random.default_rng(0)


def fall(opt, shape, transform=lambda function: function):
    """The share of the loss of two wide layers that is left after 20 steps."""
    w, x = np.float32(rng.normal(size=shape) / 32), np.float32(rng.normal(size=(8, shape[-1])))
    step = sls.make_step(lambda w: jnp.mean((jnp.tanh(x @ w[0]) @ w[1] - x) ** 2), opt)
    w, step = tuple(w), jax.jit(transform(step))
    state, values = transform(opt.init)(w), []
    for _ in range(20):
        w, state, info = step(w, state)
        values.append(info.value)
    return np.max(values[-1] / values[0])


def adam():
    assert fall(sls.adam_linesearch(20), (2, 1024, 1024)) < 0.1


def soap():
    assert fall(sls.soap_linesearch(20), (2, 1024, 1024)) < 0.1
    assert fall(sls.soap_linesearch(20), (2, 2, 256, 256), jax.vmap) < 0.1


def chain():
    opt = optax.chain(optax.clip_by_global_norm(1.0), sls.stochastic_linesearch())
    assert fall(opt, (2, 1024, 1024)) < 0.1


def factorisations():
    def whitened(matrix):
        factor = backend.cholesky(matrix)
        return backend.solve_lower(factor, backend.solve_lower(factor, matrix).T)

    roots = np.float32(rng.normal(size=(6, 64, 128, 128)) / 32)
    matrices = list(roots @ roots.mT + np.eye(128, dtype="f"))
    side_by_side = jax.jit(lambda stacks: [jax.vmap(whitened)(stack) for stack in stacks])
    for _ in range(10):
        assert abs(np.array(side_by_side(matrices)) - np.eye(128)).max() < 1e-4


def table():
    data = classification(50_000, 50)
    result = sls.minimize(logistic, np.zeros(50), data)
    assert result.success and logistic_gap(result.params, *data) < 1e-6


def stream():
    def draws(key, n):
        return jax.random.normal(key, (n, 20))

    result = sls.minimize(lambda w, noise: jnp.sum(jnp.exp(w + noise) - w), np.zeros(20), draws)
    assert result.success
    np.testing.assert_allclose(result.params, -0.5, atol=0.05)


def many_fits_and_their_derivative():
    x, _ = regression(200, 10)
    targets = np.float32(rng.normal(size=(1000, 200)))

    def first_weight(y):
        return sls.argmin(squared_error, np.zeros(10), (x, y)).params[0]

    weights, slopes = jax.jit(jax.vmap(jax.value_and_grad(first_weight)))(targets)
    row = np.linalg.pinv(np.float64(x))[0]
    np.testing.assert_allclose(weights, targets @ row, atol=1e-3)
    np.testing.assert_allclose(slopes, np.broadcast_to(row, slopes.shape), atol=1e-5)


def covariance():
    x, y = regression(50_000, 50)
    w = least_squares(x, y)
    influences = np.linalg.pinv(np.float64(x)) * (x @ w - y)
    found = sls.covariance(squared_error, w, (x, y)).standard_errors
    np.testing.assert_allclose(found, np.linalg.norm(influences, axis=1), rtol=1e-4)


def estimators():
    x, y = regression(20_000, 50)
    regressor = LineSearchRegressor(alpha=0, fit_intercept=False).fit(x, y)
    np.testing.assert_allclose(regressor.coef_, least_squares(x, y), atol=1e-4)
    # This C makes the penalty that of `logistic`.
    classifier = LineSearchClassifier(C=1e3 / len(x), fit_intercept=False).fit(x, y > 0)
    assert logistic_gap(classifier.coef_[0], x, y > 0) < 1e-6


def variational_fit():
    def model(x, y):
        w = numpyro.sample("w", Normal(jnp.zeros(20)).to_event())
        numpyro.sample("y", Normal(x @ w), obs=y)

    x, y = regression(1000, 20)
    result = sls_jax.numpyro.fit(model, AutoNormal(model), x, y)
    precision = np.eye(20) + x.T @ x
    error = result.params["w_auto_loc"] - np.linalg.solve(precision, x.T @ y)
    assert result.success and error @ precision @ error / 2 < 0.03  # the tolerance, in nats


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for job in (
        adam,
        soap,
        chain,
        factorisations,
        table,
        stream,
        many_fits_and_their_derivative,
        covariance,
        estimators,
        variational_fit,
    ):
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        job()
