"""The recipes of docs/training-loops.md, run as they are printed, with the real libraries."""

import contextlib
import re
from pathlib import Path
from types import SimpleNamespace

import chex
import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from loops import problems
from numpyro.infer import SVI, Trace_ELBO, autoguide

import sls_jax as sls
import sls_jax.numpyro

try:
    from flax import nnx
except ImportError:  # nnx uses JAX's internals, so it can lag behind the newest JAX
    nnx = None
needs_nnx = pytest.mark.skipif(nnx is None, reason="flax.nnx does not import with this JAX")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    text = (Path(__file__).parents[2] / "docs" / "training-loops.md").read_text(encoding="utf-8")
    names = {"__name__": __name__}
    with contextlib.chdir(tmp_path_factory.mktemp("recipes")):
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            if nnx is not None or "import nnx" not in block:
                exec(block, names)
    return SimpleNamespace(**names)


def unexplained(prediction, y):
    return np.mean((prediction - y) ** 2) / np.var(y)


def test_linen(page):
    assert unexplained(page.linen_prediction, page.y) < 0.05
    assert page.ts.step == 200 and not problems(page.ts.opt_state)
    assert np.any(page.ts.batch_stats["BatchNorm_0"]["mean"] != 0)
    chex.assert_trees_all_equal(page.restored, page.ts.opt_state)


def test_apply_gradients_says_what_to_do(page):
    with pytest.raises(TypeError, match="(?s)make_step.*TrainState"):
        page.ts.apply_gradients(grads=page.ts.params)


@needs_nnx
def test_nnx(page):
    assert unexplained(page.averaged(page.x)[:, 0], page.y) < 0.05
    assert page.nnx_model.layers[3].rngs.count[...] == 300  # no trial advanced it
    assert not page.nnx_model.layers[3].deterministic
    last, mean = (model.layers[0].kernel[...] for model in (page.nnx_model, page.averaged))
    assert 0 < abs(last - mean).max() < abs(last).max() / 2
    assert not problems(page.optimizer.opt_state)
    assert sls.metrics(page.optimizer.opt_state)["rate"] > 1e-3


@needs_nnx
def test_nnx_step_with_a_stream_as_an_argument_auxiliary_output_and_a_nan_batch(page):
    model, rngs = nnx.BatchNorm(4, rngs=nnx.Rngs(0)), nnx.Rngs(1)
    optimizer = nnx.Optimizer(model, sls.stochastic_linesearch(init_alpha=1e-3), wrt=nnx.Param)

    def loss(model, x, rngs):
        return jnp.mean((model(x) - jax.random.normal(rngs(), x.shape)) ** 2), len(x)

    step = nnx.jit(lambda *inputs, rngs: sls.nnx_step(loss, *inputs, rngs=rngs))
    value, size = step(model, optimizer, page.x, rngs=rngs)
    assert value > 0 and size == 64 and sls.metrics(optimizer.opt_state)["accepted"]
    before = jax.device_get(jax.tree.leaves(nnx.state(model)))
    step(model, optimizer, page.x * np.nan, rngs=rngs)
    chex.assert_trees_all_equal(jax.tree.leaves(nnx.state(model)), before)
    assert rngs.default.count[...] == 2 and model.mean[...].any()


@needs_nnx
def test_the_error_under_nnx_optimizer_names_the_step_that_works(page):
    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, sls.adam_linesearch(100), wrt=nnx.Param)
    with pytest.raises(TypeError, match=r"sls.nnx_step\(loss, model, optimizer, \*batch\)"):
        optimizer.update(model, nnx.grad(page.nnx_loss)(model, page.x, page.y))
    step = nnx.jit(lambda *inputs: sls.nnx_step(page.nnx_loss, *inputs))
    values = [step(model, optimizer, page.x, page.y) for _ in range(100)]
    assert values[-1] < values[0] / 100


@needs_nnx
def test_nnx_step_takes_a_model_that_gains_and_grows_a_variable(page):
    class Sowing(nnx.Linear):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "outputs", y := super().__call__(x))
            return y

    model = Sowing(4, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, sls.stochastic_linesearch(), wrt=nnx.Param)
    for rows in 8, 4:
        value = sls.nnx_step(page.nnx_loss, model, optimizer, page.x[:rows], page.y[:rows])
    first, second = jax.tree.leaves(model.outputs)
    assert len(first) == 8 and value == pytest.approx(np.mean((second[:, 0] - page.y[:4]) ** 2))


@needs_nnx
def test_nnx_with_make_step(page):
    graph, params, rest = nnx.split(page.nnx_model, nnx.Param, ...)

    def loss(params, state):
        model = nnx.merge(graph, params, state)
        return jnp.mean((model(page.x)[:, 0] - page.y) ** 2), nnx.state(model, nnx.Not(nnx.Param))

    opt = sls.stochastic_linesearch(init_alpha=1e-4)
    _, state, info = sls.make_step(loss, opt)(params, opt.init(params), state=rest)
    assert sls.linesearch_state(state).accepted
    assert nnx.merge(graph, params, info.state).layers[3].rngs.count[...] == 301


@needs_nnx
@pytest.mark.skipif(
    flax.__version__.startswith("0.11."), reason="its Optimizer cannot hold any optax.partition"
)
def test_soap_on_the_partitioned_weights_of_an_nnx_model_and_the_average_of_that_group():
    opt = optax.partition(
        {2: sls.soap_linesearch(), 1: optax.sgd(0.1)}, lambda p: jax.tree.map(jnp.ndim, p)
    )
    with jax.set_mesh(jax.make_mesh((2,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))):
        split = nnx.with_partitioning(nnx.initializers.ones, ("model", None))
        model = nnx.Linear(4, 4, kernel_init=split, rngs=nnx.Rngs(0))
        optimizer, params = nnx.Optimizer(model, opt, wrt=nnx.Param), nnx.state(model, nnx.Param)
        chex.assert_trees_all_equal(sls.eval_params(optimizer.opt_state, params), params)


def test_keras(page):
    assert unexplained(page.keras_model(page.x)[:, 0], page.y) < 0.05
    assert page.history["loss"][-1] < page.history["loss"][0] / 10
    assert page.history["mae"][-1] < page.history["mae"][0] / 3
    count, _, *leaves = (variable.value for variable in page.keras_model.optimizer.variables)
    state = page.keras_model.optimizer.structure.unflatten(leaves)
    assert count == state.num_steps == 200 and not problems(state)


def test_equinox(page):
    model = eqx.nn.inference_mode(page.eqx_model)
    prediction = jax.vmap(lambda x: model(x, page.eqx_info.state)[0])(page.x)
    assert unexplained(prediction, page.y) < 0.05


@pytest.mark.parametrize(
    ("opt", "steps"),
    [
        (sls.stochastic_linesearch(), 100),
        (sls.adam_linesearch(weight_decay=1e-4), 300),
        (sls.accumulating_linesearch(), 500),
    ],
)
def test_a_whole_equinox_model_works_by_hand_and_make_step_says_how_to_split_it(page, opt, steps):
    model = eqx.nn.MLP(4, "scalar", 8, 1, key=jax.random.key(0))
    opt_state = opt.init(eqx.filter(model, eqx.is_inexact_array))

    def loss(model):
        return jnp.mean((jax.vmap(model)(page.x) - page.y) ** 2)

    @eqx.filter_jit
    def step(model, opt_state):
        value, grad = eqx.filter_value_and_grad(loss)(model)
        updates, opt_state = opt.update(
            grad, opt_state, model, value=value, grad=grad, value_fn=loss
        )
        return eqx.apply_updates(model, updates), opt_state, value

    for _ in range(steps):
        model, opt_state, value = step(model, opt_state)
    assert value < 0.05 * np.var(page.y)
    assert sls.eval_params(opt_state, model).activation is model.activation
    with pytest.raises(TypeError, match="eqx.partition"):
        sls.make_step(loss, opt)(model, opt_state)


def test_check_step_takes_a_whole_equinox_model():
    model = eqx.nn.MLP(4, "scalar", 8, 0, key=jax.random.key(0))
    keywords = {"value_fn": lambda model: model(jnp.ones(4)) ** 2}
    assert sls.check_step(sls.stochastic_linesearch(), model, **keywords) is None
    with pytest.raises(ValueError, match="ascent"):
        sls.check_step(sls.scale_by_stochastic_linesearch(), model, **keywords)


def assert_exact_posterior(page, found):
    precision = np.eye(4) + page.x.T @ page.x
    mean = np.linalg.solve(precision, page.x.T @ page.y)
    np.testing.assert_allclose(found["w_auto_loc"], mean, atol=0.05)
    np.testing.assert_allclose(found["w_auto_scale"], np.diag(precision) ** -0.5, rtol=0.25)


def test_numpyro_finds_the_exact_posterior(page):
    assert_exact_posterior(page, page.posterior)


def test_numpyro_in_forward_mode_with_the_average_and_stable_updates(page):
    def model(x, y):
        w = numpyro.sample("w", numpyro.distributions.Normal(jnp.zeros(4)).to_event())
        _, w = jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, 1 * c[1]), (0, w))
        numpyro.sample("y", numpyro.distributions.Normal(x @ w), obs=y)

    optim = sls_jax.numpyro.optimizer(sls.adam_linesearch())
    guide = autoguide.AutoNormal(
        model,
        init_loc_fn=numpyro.infer.init_to_value(values={"w": jnp.ones(4)}),
        forward_mode_differentiation=True,
    )
    options = {"stable_update": True, "forward_mode_differentiation": True, "progress_bar": False}
    result = SVI(model, guide, optim, Trace_ELBO()).run(
        jax.random.key(0), 3000, page.x, page.y, **options
    )
    assert_exact_posterior(page, result.params)
    assert not problems(result.state)
    with pytest.raises(TypeError, match="Pass an optax optimizer"):
        sls_jax.numpyro.optimizer(sls.adam_linesearch)


@pytest.mark.parametrize("opt", [optax.adam(0.3), optax.lbfgs(), sls.adam_linesearch()])
def test_stable_update_forgets_a_bad_batch_with_any_optimizer(opt):
    def model(y):
        numpyro.factor("fit", -((numpyro.param("mean", 1.0) - y) ** 2))

    svi = SVI(model, lambda y: None, sls_jax.numpyro.optimizer(opt), Trace_ELBO())
    state, update = svi.init(jax.random.key(0), 3.0), jax.jit(svi.stable_update)
    for _ in range(200):
        state, _ = update(state, 3.0)
    assert svi.get_params(state)["mean"] == pytest.approx(3, abs=0.01)
    after, value = update(state, np.inf)
    chex.assert_trees_all_equal(after.optim_state, state.optim_state)
    assert np.isnan(value)


def test_plain_svi_says_what_to_do(page):
    opt = optax.chain(sls.stochastic_linesearch())
    svi = SVI(page.model, autoguide.AutoNormal(page.model), opt, Trace_ELBO())
    with pytest.raises(TypeError, match="NumPyro's SVI"):
        svi.run(jax.random.key(0), 2, page.x, page.y, progress_bar=False)
