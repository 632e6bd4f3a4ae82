"""A line search as the optimizer of NumPyro's SVI. It needs the `numpyro` extra."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import optional_imports, trees
from sls_jax._core.types import PyTree
from sls_jax._training.averaging import eval_params
from sls_jax._training.make_step import searched_update

with optional_imports.needed("numpyro", "numpyro"):
    from numpyro.optim import _NumPyroOptim  # SVI accepts only its instances

__all__ = ["optimizer"]

_State = tuple[jax.Array, tuple[PyTree, optax.OptState]]  # as `optax_to_numpyro` lays it out


def optimizer(opt: optax.GradientTransformation) -> Any:
    """Wrap an optax optimizer for `numpyro.infer.SVI`, so that it gets the loss for its trials.

    A trial sees the same random draws as the gradient. `svi.get_params` and the result of `svi.run`
    give `sls.eval_params`. `sls.diagnose` and `sls.metrics` take the state of SVI as it is.

    Examples:
        >>> import sls_jax as sls, sls_jax.numpyro
        >>> optim = sls_jax.numpyro.optimizer(sls.adam_linesearch(total_steps=1000))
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
