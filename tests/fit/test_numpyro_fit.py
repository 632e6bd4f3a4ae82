"""`sls_jax.numpyro.fit`, on models whose posterior is known exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive, TraceGraph_ELBO, TraceMeanField_ELBO, autoguide

import sls_jax as sls
from sls_jax.numpyro import fit

RNG = np.random.default_rng(0)
# A price, a fraction, a count near 50 and an intercept: far from the prior, and correlated.
X = np.c_[RNG.normal(size=(200, 3)) * [1e3, 1e-2, 5] + [0, 0, 50], np.ones(200)]
Y = X @ [0.02, 300, -4, 700] + 2 * RNG.normal(size=200)
COVARIANCE = np.linalg.inv(X.T @ X / 4 + np.eye(4) / 1e6)
MEAN, SD = COVARIANCE @ X.T @ Y / 4, np.sqrt(np.diag(COVARIANCE))


def regression(x, y=None, constant=0.0):
    w = numpyro.sample("w", dist.Normal(0, 1000).expand([4]).to_event(1))
    numpyro.factor("constant", constant)
    numpyro.sample("y", dist.Normal(x @ w, 2), obs=y)


def location(y, batch=None):
    mean = numpyro.sample("mean", dist.Normal(0, 100))
    with numpyro.plate("rows", len(y), subsample_size=batch):
        numpyro.sample("y", dist.Normal(mean, 1), obs=numpyro.subsample(y, 0))


@pytest.mark.parametrize(
    "kind",
    [
        autoguide.AutoNormal,
        autoguide.AutoMultivariateNormal,
        autoguide.AutoLowRankMultivariateNormal,
        autoguide.AutoDelta,
    ],
)
def test_posterior_means_in_any_units(kind):
    guide = kind(regression)
    found = fit(regression, guide, X, y=Y)
    assert found.success
    assert (abs(guide.median(found.params)["w"] - MEAN) < SD / 4).all()


def test_a_constant_in_the_log_density_does_not_loosen_the_tolerance():
    guide = autoguide.AutoNormal(regression)
    found = fit(regression, guide, X, Y, constant=-1e7)
    assert found.success
    assert (abs(found.params["w_auto_loc"] - MEAN) < SD / 4).all()
    np.testing.assert_allclose(
        found.params["w_auto_scale"], np.diag(np.linalg.inv(COVARIANCE)) ** -0.5, rtol=0.15
    )


def test_a_guide_with_constrained_parameters_and_a_rejection_sampler():
    def model(counts):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 1))), obs=counts)

    def guide(counts):
        positive = dist.constraints.positive
        shape, rate = (numpyro.param(name, 1.0, constraint=positive) for name in "ab")
        numpyro.sample("rate", dist.Gamma(shape, rate))

    counts = np.array([12, 9, 15, 11, 8])
    found = fit(model, guide, counts)
    exact = dist.Gamma(2.0 + counts.sum(), 1.0 + len(counts))
    assert found.success
    assert dist.kl_divergence(dist.Gamma(found.params["a"], found.params["b"]), exact) < 0.03


def test_a_plate_that_subsamples():
    y = 40 + RNG.normal(size=1000)
    guide = autoguide.AutoNormal(location)
    found = fit(location, guide, jnp.asarray(y), batch=50)
    assert found.success
    assert abs(found.params["mean_auto_loc"] - y.mean()) < 1000**-0.5 / 4


def test_options_and_the_models_keywords_do_not_collide(capsys):
    def model(tol, *, key):
        numpyro.sample("mean", dist.Normal(key, tol))

    guide = autoguide.AutoNormal(model)
    options = {"fit_tol": 1e-3, "fit_key": jax.random.key(1), "loss": TraceMeanField_ELBO()}
    found = fit(model, guide, tol=5.0, key=30.0, progress=True, **options)
    assert found.params["mean_auto_loc"] == pytest.approx(30, abs=0.25)
    assert found.params["mean_auto_scale"] == pytest.approx(5, rel=0.03)
    assert "samples" in capsys.readouterr().err


def test_the_result_serves_numpyro_and_our_plots():
    from sls_jax import plot

    guide, start = autoguide.AutoNormal(regression), {"w_auto_loc": jnp.float32(MEAN)}
    with pytest.warns(UserWarning, match="budget"):
        found = fit(regression, guide, X, Y, max_samples=100, init_params=start)
    assert isinstance(found, sls.Result) and found.samples <= 100
    drawn = Predictive(regression, guide=guide, params=found.params, num_samples=2)
    assert drawn(jax.random.key(0), X)["y"].shape == (2, 200)
    assert abs(found.params["w_auto_loc"][3] - MEAN[3]) < 5 * SD[3]
    assert plot.history(found) is not None


def test_a_subsample_that_uses_up_the_budget_gets_advice():
    with pytest.warns(UserWarning, match="Raise max_samples.*'rows'.*whole data") as caught:
        fit(location, autoguide.AutoNormal(location), jnp.arange(100.0), batch=5, max_samples=1000)
    assert "max_passes" not in str(caught[0].message)


def test_a_parameter_may_start_from_init_params_alone_and_be_read_by_the_model():
    def model():
        numpyro.sample("z", dist.Normal(3.0, 1.0))
        numpyro.factor("pull", -((numpyro.param("loc") - 1) ** 2) / 2)

    def guide():
        numpyro.sample("z", dist.Normal(numpyro.param("loc"), 1.0))

    found = fit(model, guide, init_params={"loc": jnp.zeros(())})
    assert found.success and found.params["loc"] == pytest.approx(2, abs=0.17)


def test_a_guide_on_the_sphere():
    def model():
        numpyro.sample("way", dist.ProjectedNormal(jnp.array([2.0, 0.0])))

    def guide():
        numpyro.sample("way", dist.ProjectedNormal(numpyro.param("to", jnp.ones(2))))

    found = fit(model, guide)
    assert found.success
    np.testing.assert_allclose(found.params["to"], [2, 0], atol=0.4)


def test_an_ill_conditioned_factor_gains_nothing_from_round_off():
    """The negative ELBO is here the guide's divergence from the prior, which is Σ Lᵢⱼ²/2."""

    def model():
        numpyro.sample("z", dist.Normal().expand([30]).to_event())

    start = {"auto_loc": jnp.zeros(30), "auto_scale_tril": jnp.eye(30) - 3 * jnp.tri(30, k=-1)}
    guide = autoguide.AutoMultivariateNormal(model)
    with pytest.warns(UserWarning, match="budget"):
        found = fit(model, guide, init_params=start, max_samples=32)
    assert found.value == pytest.approx(9 * 435 / 2, rel=0.8)


def coin():
    numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Bernoulli(0.5)), 1), obs=1.0)


def coin_guide():
    numpyro.sample("z", dist.Bernoulli(logits=numpyro.param("logit", 0.0)))


def angle():
    numpyro.sample("z", dist.VonMises(0, 1))


def angle_guide():
    numpyro.sample("z", dist.VonMises(0, numpyro.param("concentration", 2.0)))


def counter():
    numpyro.primitives.mutable("calls", {"count": 0})
    numpyro.sample("z", dist.Normal())


@pytest.mark.parametrize(
    ("model", "guide", "options", "cause"),
    [
        (coin, coin_guide, {}, "'z' has no reparameterised gradient"),
        (coin, coin_guide, {"loss": TraceGraph_ELBO()}, "'z' has no"),
        (coin, autoguide.AutoNormal(coin), {}, "'z' has no"),
        (angle, angle_guide, {}, "'z' has no"),
        (counter, autoguide.AutoNormal(counter), {}, "mutable state 'calls'"),
    ],
)
def test_what_it_cannot_do_points_to_the_optimizer(model, guide, options, cause):
    with pytest.raises(ValueError, match=f"{cause}.*sls_jax.numpyro.optimizer"):
        fit(model, guide, **options)
