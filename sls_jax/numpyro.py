"""NumPyro's variational inference, in one call or in its own loop. It needs the `numpyro` extra."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sls_jax._core import optional_imports, trees
from sls_jax._core.result import Result
from sls_jax._core.types import PyTree
from sls_jax._fit import stream
from sls_jax._objective.mean_loss import Objective
from sls_jax._objective.sources import as_key
from sls_jax._solve import minimize
from sls_jax._solve.plan import seed_of
from sls_jax._training.averaging import eval_params
from sls_jax._training.make_step import searched_update
from sls_jax.methods._auto.method import Auto

with optional_imports.needed("numpyro", "numpyro"):
    from numpyro import handlers, infer
    from numpyro.distributions import Delta, biject_to
    from numpyro.optim import SGD, _NumPyroOptim  # SVI accepts only instances of the latter

__all__ = ["fit", "optimizer"]

_State = tuple[jax.Array, tuple[PyTree, optax.OptState]]  # as `optax_to_numpyro` lays it out
_OPTIONS = "key", "tol", "max_samples", "progress", "loss", "init_params"
# A mean that is a quarter of a standard deviation off costs 1/32 of a nat.
_LEAST_TOL, _TOL_PER_PARAMETER = 0.03, 1e-4
_SAMPLES = 10**6  # a hundred usual runs of SVI
_USE_SVI = "Run SVI with sls_jax.numpyro.optimizer(sls.adam_linesearch(total_steps=...)) instead."


@dataclasses.dataclass(frozen=True)
class _Variational(Auto):
    """The default method, with a tolerance in nats and short steps in the guide's widths."""

    widths: tuple[bool, ...] = ()  # for each leaf of the parameters

    def _options(self, objective: Objective) -> stream.Options:
        layout = objective.layout
        widths = np.pad(np.repeat(self.widths, layout.sizes), (0, layout.padding))
        return super()._options(objective)._replace(absolute=True, widths=widths)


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
    _check_sites(model, False, elbo, args, kwargs)
    state = svi.init(as_key(seed_of(options["key"])), *args, init_params=init_params, **kwargs)
    _check_sites(guide, True, elbo, args, kwargs)  # an automatic guide must first have run
    start = svi.optim.get_params(state.optim_state)
    if options["max_samples"] is None:
        options["max_samples"] = _SAMPLES
    if options["tol"] is None:
        options["tol"] = max(_LEAST_TOL, _TOL_PER_PARAMETER * optax.tree.size(start))

    def negative_elbo(params: PyTree, key: jax.Array) -> jax.Array:
        return elbo.loss(key, svi.constrain_fn(params), model, guide, *args, **kwargs)

    method = _Variational(widths=_widths(svi, start, args, kwargs))
    result = minimize.quietly(negative_elbo, start, jax.random.split, (), method, **options)
    if not result.success:
        warnings.warn(f'fit ended as "{result.status}". {result.advice}', stacklevel=2)
    return dataclasses.replace(result, params=svi.constrain_fn(result.params))


def _pop_options(kwargs: dict[str, Any], model: Callable, guide: Callable) -> dict[str, Any]:
    theirs = {*inspect.signature(model).parameters, *inspect.signature(guide).parameters}
    spelled = {
        name: f"fit_{name}" if name in theirs or f"fit_{name}" in kwargs else name
        for name in _OPTIONS
    }
    return {name: kwargs.pop(keyword, None) for name, keyword in spelled.items()}


def _widths(svi: Any, start: PyTree, args: Any, kwargs: Any) -> tuple[bool, ...]:
    """Which parameters do more than shift the guide's draws, so that their effect is random."""

    def effect(params: PyTree, key: jax.Array) -> jax.Array:
        guide = handlers.substitute(handlers.seed(svi.guide, key), svi.constrain_fn(params))
        sites = handlers.trace(guide).get_trace(*args, **kwargs).values()
        drawn = [site for site in sites if site["type"] == "sample" and site["fn"].has_rsample]
        drawn = [site for site in drawn if not isinstance(site["fn"], Delta)]  # images of the rest
        free = [biject_to(site["fn"].support).inv(site["value"]) for site in drawn]
        return sum((jnp.sum(value) for value in free), jnp.zeros(()))

    twice = jax.jit(jax.vmap(jax.grad(effect), (None, 0)))
    effects = jax.device_get(twice(start, jax.random.split(jax.random.key(0))))
    return tuple(not np.allclose(pair[0], pair[1], rtol=1e-2) for pair in jax.tree.leaves(effects))


def _check_sites(function: Callable, in_guide: bool, elbo: Any, args: Any, kwargs: Any) -> None:
    """Refuse what has no gradient that a trial could test against the loss. It computes nothing."""

    def check() -> None:
        run = handlers.seed(function, 0)
        if not in_guide:  # an improper prior cannot be sampled
            run = handlers.substitute(run, substitute_fn=infer.init_to_uniform)
        for name, site in handlers.trace(run).get_trace(*args, **kwargs).items():
            if site["type"] == "mutable":
                raise ValueError(f"fit cannot keep the mutable state {name!r}. {_USE_SVI}")
            if site["type"] != "sample" or site["is_observed"]:
                continue
            summed = site["infer"].get("enumerate") and isinstance(elbo, infer.TraceEnum_ELBO)
            if not summed and (site["fn"].is_discrete or (in_guide and not site["fn"].has_rsample)):
                raise ValueError(f"The site {name!r} has no reparameterised gradient. {_USE_SVI}")

    jax.eval_shape(check)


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
