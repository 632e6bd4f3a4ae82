"""NumPyro's variational inference, in one call or in its own loop. It needs the `numpyro` extra."""

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from sls_jax._core import optional_imports, trees
from sls_jax._core.result import Result, Status
from sls_jax._core.types import PyTree
from sls_jax._fit import stream
from sls_jax._objective.mean_loss import Objective
from sls_jax._objective.sources import as_key
from sls_jax._solve import minimize
from sls_jax._solve.plan import seed_of
from sls_jax._training.averaging import eval_params
from sls_jax._training.make_step import searched_update
from sls_jax.methods._auto import Auto

with optional_imports.needed("numpyro", "numpyro"):
    from numpyro import handlers, infer
    from numpyro.distributions import (
        LowRankMultivariateNormal,
        MultivariateNormal,
    )
    from numpyro.infer.autoguide import AutoGuide
    from numpyro.optim import SGD, _NumPyroOptim  # SVI accepts only instances of the latter
    from numpyro.primitives import Messenger

__all__ = ["fit", "optimizer"]

_State = tuple[jax.Array, tuple[PyTree, optax.OptState]]  # as `optax_to_numpyro` lays it out
_OPTIONS = "key", "tol", "max_samples", "progress", "loss", "init_params"
# A mean that is a quarter of a standard deviation off costs 1/32 of a nat.
_LEAST_TOL, _TOL_PER_PARAMETER = 0.03, 1e-4
_SAMPLES = 10**6  # a hundred usual runs of SVI
_SUBSAMPLED = (
    "The plate {!r} subsamples, and its noise is slow to average out. The fit may well be near "
    "the optimum, but with no subsample_size the whole data would converge far sooner."
)
_USE_SVI = "Run SVI with sls_jax.numpyro.optimizer(sls.adam_linesearch(total_steps=...)) instead."


@dataclasses.dataclass(frozen=True)
class _Variational(Auto):
    """The default method, with a tolerance in nats and short steps in the guide's widths."""

    widths: bytes = b""  # a flag for each entry of the parameters

    def _stream_options(self, objective: Objective) -> stream.Options:
        widths = np.pad(np.frombuffer(self.widths, bool), (0, objective.layout.padding))
        return super()._stream_options(objective)._replace(absolute=True, widths=widths)


def fit(model: Callable, guide: Callable, /, *args: Any, **kwargs: Any) -> Result:
    """Maximise the ELBO as `SVI.run` does, with no optimizer and no number of steps.

    `args` and `kwargs` go to the model and the guide, except for the options below. If the model or
    the guide has a parameter of the same name, it gets that keyword. The option can always be
    spelled with a prefix, as in `fit_tol`.

    Keyword Args:
        key: A JAX key or an integer. The default is fixed, so runs repeat.
        tol: How many nats the ELBO may end below its maximum. By default 0.03, or 1e-4 for each
            parameter if that is more.
        max_samples: The budget, in evaluations of the ELBO on one draw. By default a million.
        progress: Show a progress bar, as in `sls.minimize`.
        loss: The ELBO. By default `Trace_ELBO()`.
        init_params: Starting values of `numpyro.param` sites, by name.

    Returns:
        A `Result`. Its `params` are those that SVI gives, and its `value` is the negative ELBO.
    """
    options = _pop_options(kwargs, model, guide)
    elbo, init_params = options.pop("loss") or infer.Trace_ELBO(), options.pop("init_params")
    svi = infer.SVI(model, guide, SGD(0), elbo)
    if isinstance(guide, AutoGuide):  # it would fail on such sites, with no word on what to do
        started = handlers.substitute(handlers.seed(model, 0), init_params or {})
        started = handlers.substitute(started, substitute_fn=infer.init_to_uniform)
        jax.eval_shape(lambda: _check_sites(_sites(started, args, kwargs), False, elbo))
    state = svi.init(as_key(seed_of(options["key"])), *args, init_params=init_params, **kwargs)
    start = svi.optim.get_params(state.optim_state)
    subsampled = _checked_plates(svi, start, args, kwargs)
    if options["max_samples"] is None:
        options["max_samples"] = _SAMPLES
    if options["tol"] is None:
        options["tol"] = max(_LEAST_TOL, _TOL_PER_PARAMETER * optax.tree.size(start))

    # Rényi's bound is not linear in the guide's log density.
    steady = guide if isinstance(elbo, infer.RenyiELBO) else _ExactEntropy(guide)

    def negative_elbo(params: PyTree, key: jax.Array) -> jax.Array:
        return elbo.loss(key, svi.constrain_fn(params), model, steady, *args, **kwargs)

    method = _Variational(widths=_widths(svi, start, args, kwargs))
    result = minimize.quietly(negative_elbo, start, jax.random.split, (), method, **options)
    notes = result.notes
    if result.status is Status.BUDGET:
        notes += ("To go on from here, pass init_params=result.params.",)
        notes += (_SUBSAMPLED.format(subsampled[0]),) if subsampled else ()
    result = dataclasses.replace(result, params=svi.constrain_fn(result.params), notes=notes)
    if not result.success:
        warnings.warn(f'fit ended as "{result.status}". {result.advice}', stacklevel=2)
    return result


class _ExactEntropy(Messenger):
    """Gives a correlated normal its mean log density, which has the same gradient as a draw's.

    A draw's density undoes the draw with a triangular solve. If the factor is ill-conditioned,
    round-off then makes the ELBO as large as one likes, and the fit would seek that out.
    """

    def process_message(self, msg: dict[str, Any]) -> None:
        def is_normal(part: Any) -> bool:
            return isinstance(part, MultivariateNormal | LowRankMultivariateNormal)

        def steadied(part: Any) -> Any:
            if not is_normal(part):
                return part
            normal = copy.copy(part)
            normal.log_prob = lambda value: jnp.broadcast_to(-part.entropy(), value.shape[:-1])
            return normal

        latent = msg["type"] == "sample" and not msg["is_observed"]
        if latent and any(map(is_normal, jax.tree.leaves(msg["fn"], is_normal))):
            msg["fn"] = jax.tree.map(steadied, msg["fn"], is_leaf=is_normal)


def _pop_options(kwargs: dict[str, Any], model: Callable, guide: Callable) -> dict[str, Any]:
    theirs = {*inspect.signature(model).parameters, *inspect.signature(guide).parameters}
    spelled = {
        name: f"fit_{name}" if name in theirs or f"fit_{name}" in kwargs else name
        for name in _OPTIONS
    }
    return {name: kwargs.pop(keyword, None) for name, keyword in spelled.items()}


def _widths(svi: Any, start: PyTree, args: Any, kwargs: Any) -> bytes:
    """Which entries do more than shift the guide's draws, so that their effect is random.

    They set a width, or the mean of a site whose support is bounded. Both act as logarithms do.
    """

    def effect(params: PyTree, key: jax.Array) -> jax.Array:
        guide = handlers.substitute(handlers.seed(svi.guide, key), svi.constrain_fn(params))
        sites = [site for site in _sites(guide, args, kwargs).values() if site["type"] == "sample"]
        drawn, _ = ravel_pytree([site["value"] for site in sites if site["fn"].has_rsample])
        return drawn @ jnp.linspace(1, 2, len(drawn))  # a simplex has a constant sum

    def gradient(key: jax.Array) -> jax.Array:
        return ravel_pytree(jax.grad(effect)(start, key))[0]

    effects = np.asarray(jax.jit(jax.vmap(gradient))(jax.random.split(jax.random.key(0), 4)))
    return (~np.isclose(effects, effects[0], rtol=1e-3).all(0)).tobytes()


def _sites(function: Callable, args: Any, kwargs: Any) -> dict[str, Any]:
    return handlers.trace(function).get_trace(*args, **kwargs)


def _checked_plates(svi: Any, start: PyTree, args: Any, kwargs: Any) -> list[str]:
    """Check the sites as the ELBO sees them, with nothing computed. Name plates that subsample."""
    names: list[str] = []

    def check() -> None:
        params = svi.constrain_fn(start)
        guide = _sites(handlers.substitute(handlers.seed(svi.guide, 0), params), args, kwargs)
        _check_sites(guide, True, svi.loss)
        if getattr(svi.loss, "multi_sample_guide", False):  # its draws do not fit the model's sites
            return
        model = handlers.replay(handlers.seed(svi.model, 0), guide)
        sites = _sites(handlers.substitute(model, params), args, kwargs)
        _check_sites(sites, False, svi.loss)
        plates = [site for site in sites.values() if site["type"] == "plate"]
        names.extend(site["name"] for site in plates if len(site["value"]) < site["args"][0])

    jax.eval_shape(check)
    return names


def _check_sites(sites: dict[str, Any], in_guide: bool, elbo: Any) -> None:
    """Refuse what has no gradient that a trial could test against the loss."""
    for name, site in sites.items():
        if site["type"] == "mutable":
            raise ValueError(f"fit cannot keep the mutable state {name!r}. {_USE_SVI}")
        if site["type"] != "sample" or site["is_observed"]:
            continue
        summed = site["infer"].get("enumerate") and isinstance(elbo, infer.TraceEnum_ELBO)
        if not summed and (site["fn"].is_discrete or (in_guide and not site["fn"].has_rsample)):
            raise ValueError(f"The site {name!r} has no reparameterised gradient. {_USE_SVI}")


def optimizer(opt: optax.GradientTransformation) -> Any:
    """Wrap an optax optimizer for `numpyro.infer.SVI`, so that it gets the loss for its trials.

    A trial sees the same random draws as the gradient. `svi.get_params` and the result of `svi.run`
    give `sls.eval_params`. `sls.diagnose` and `sls.metrics` take the state of SVI as it is.
    """
    if not isinstance(opt, optax.GradientTransformation):
        raise TypeError(f"Pass an optax optimizer, such as sls.adam_linesearch(), not {opt!r}.")
    return _Optimizer(opt)


class _Optimizer(_NumPyroOptim):
    def __init__(self, opt: optax.GradientTransformation) -> None:
        def init(params: PyTree) -> tuple[PyTree, optax.OptState]:
            return params, opt.init(params)

        def update(*_: Any) -> None:
            raise TypeError("A line search needs the loss. Call eval_and_update, as SVI does.")

        super().__init__(lambda: (init, update, lambda state: eval_params(state[1], state[0])))
        self._opt = opt

    def eval_and_update(
        self, fn: Callable[[PyTree], tuple], state: Any, forward_mode_differentiation: bool = False
    ) -> tuple[tuple[jax.Array, PyTree], _State]:
        output, _, state = self._step(fn, state, forward_mode_differentiation)
        return output, state

    def eval_and_stable_update(
        self, fn: Callable[[PyTree], tuple], state: Any, forward_mode_differentiation: bool = False
    ) -> tuple[tuple[jax.Array, PyTree], _State]:
        """As in NumPyro, a loss or gradient that is not finite gives NaN and changes nothing."""
        (value, mutable), grad, advanced = self._step(fn, state, forward_mode_differentiation)
        finite = trees.all_finite((value, grad))
        return (jnp.where(finite, value, jnp.nan), mutable), trees.select(finite, advanced, state)

    def _step(
        self, fn: Callable[[PyTree], tuple], state: Any, forward: bool
    ) -> tuple[tuple[jax.Array, PyTree], PyTree, _State]:
        count, (params, opt_state) = state

        def with_output(point: PyTree) -> tuple[jax.Array, tuple]:
            output = fn(point)
            return output[0], output

        grad, output = (jax.jacfwd if forward else jax.grad)(with_output, has_aux=True)(params)
        updates, opt_state = searched_update(
            self._opt, opt_state, params, output[0], grad, lambda point: fn(point)[0]
        )
        return output, grad, (count + 1, (trees.moved(params, updates), opt_state))
