"""The recipes of docs/training-loops.md, run as they are printed, with the real libraries."""

import contextlib
import re
from pathlib import Path
from types import SimpleNamespace

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from loops import problems
from numpyro.infer import SVI, Trace_ELBO, autoguide

import sls_jax as sls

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
    assert unexplained(page.nnx_model(page.x)[:, 0], page.y) < 0.05
    assert page.nnx_model.layers[3].rngs.count[...] == 200  # no trial advanced it


@needs_nnx
def test_nnx_optimizer_forwards_the_keywords(page):
    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, sls.stochastic_linesearch(), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        graph, params = nnx.split(model)

        def value_fn(params):
            return jnp.mean((nnx.merge(graph, params)(page.x)[:, 0] - page.y) ** 2)

        value, grad = jax.value_and_grad(value_fn)(params)
        optimizer.update(model, grad, value=value, grad=grad, value_fn=value_fn)

    for _ in range(30):
        step(model, optimizer)
    assert unexplained(model(page.x)[:, 0], page.y) < 1e-4


def test_equinox(page):
    model = eqx.nn.inference_mode(page.eqx_model)
    prediction = jax.vmap(lambda x: model(x, page.eqx_info.state)[0])(page.x)
    assert unexplained(prediction, page.y) < 0.05


def test_a_whole_equinox_model_works_by_hand_and_make_step_says_how_to_split_it(page):
    model, opt = eqx.nn.MLP(4, "scalar", 8, 1, key=jax.random.key(0)), sls.stochastic_linesearch()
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

    for _ in range(100):
        model, opt_state, value = step(model, opt_state)
    assert value < 0.05 * np.var(page.y)
    with pytest.raises(TypeError, match="eqx.partition"):
        sls.make_step(loss, opt)(model, opt_state)


def test_numpyro_finds_the_exact_posterior(page):
    precision = np.eye(4) + page.x.T @ page.x
    mean = np.linalg.solve(precision, page.x.T @ page.y)
    np.testing.assert_allclose(page.posterior["w_auto_loc"], mean, atol=0.05)
    np.testing.assert_allclose(
        page.posterior["w_auto_scale"], np.diag(precision) ** -0.5, rtol=0.25
    )


def test_plain_svi_says_what_to_do(page):
    opt = optax.chain(sls.stochastic_linesearch())
    svi = SVI(page.model, autoguide.AutoNormal(page.model), opt, Trace_ELBO())
    with pytest.raises(TypeError, match="NumPyro's SVI"):
        svi.run(jax.random.key(0), 2, page.x, page.y, progress_bar=False)
