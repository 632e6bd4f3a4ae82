"""The optimizers that are compared. The setting of a tuned one is its peak rate."""

from unittest import mock

import jax.numpy as jnp
import optax
from optax import contrib

import sls_jax as sls
from benchmarks.training.loop import Contender
from sls_jax._training import progress, rates

FIRST_ALPHA = 1e-4  # the default, passed as the setting so that other values need no compilation


def warmup_cosine(steps, rate):
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 20, steps)
    return lambda count: rate * shape(count)


def our_schedule(steps, rate):
    return lambda count: rate * rates.schedule(count + 1.0, steps)


def _with_our_momentum(preconditioner, steps, rate):
    """What `adam_linesearch` does, at a given rate."""
    momentum = optax.trace(0.9, nesterov=True), optax.scale(0.1)
    return optax.chain(preconditioner, *momentum, optax.sgd(our_schedule(steps, rate)))


def _unmeasured(steps, _):
    """Progress and noise have no say: the rate is a fixed multiple of α, and a typical one."""
    opt = sls.adam_linesearch(steps)

    def fixed(state, *_):
        return state._replace(gain=jnp.full_like(state.gain, 8))

    return opt._replace(update=mock.patch.object(progress, "steered", fixed)(opt.update))


def _misled(steps, factor):
    """After a dozen steps, when the search for α is over, α is made wrong by `factor`."""
    opt = sls.adam_linesearch(steps)

    def update(updates, state, params, **keywords):
        alpha = state.linesearch.alpha * jnp.where(state.num_steps == 12, factor, 1)
        state = state._replace(linesearch=state.linesearch._replace(alpha=alpha))
        return opt.update(updates, state, params, **keywords)

    return opt._replace(update=update)


def _muon(steps, rate):
    """Scaled to the size of Adam's steps, so that one rate suits the matrices and the rest."""
    return contrib.muon(our_schedule(steps, rate), adam_b2=0.99, consistent_rms=0.2)


def _backtracking(steps, rate):
    return optax.chain(optax.sgd(rate), optax.scale_by_backtracking_linesearch(15))


TUNED = {
    "Adam": Contender(lambda steps, rate: optax.adam(warmup_cosine(steps, rate))),
    "NAdam": Contender(lambda steps, rate: optax.nadam(our_schedule(steps, rate), b2=0.99)),
    "Muon": Contender(_muon),
    "SOAP": Contender(lambda steps, rate: _with_our_momentum(sls.scale_by_soap(), steps, rate)),
}
OURS = {
    "adam_linesearch": Contender(lambda steps, a: sls.adam_linesearch(steps, init_alpha=a)),
    "soap_linesearch": Contender(lambda steps, a: sls.soap_linesearch(steps, init_alpha=a)),
    "adam_linesearch()": Contender(lambda _, a: sls.adam_linesearch(init_alpha=a), sls.eval_params),
    "soap_linesearch()": Contender(lambda _, a: sls.soap_linesearch(init_alpha=a), sls.eval_params),
    "unmeasured": Contender(_unmeasured),
    "misled": Contender(_misled),
}
UNTUNED = {
    # Prodigy gives NaN under a schedule that starts at zero.
    "Prodigy, cosine": Contender(lambda n, _: contrib.prodigy(optax.cosine_decay_schedule(1.0, n))),
    "Prodigy": Contender(lambda *_: contrib.prodigy()),
    "schedule-free": Contender(
        lambda *_: contrib.schedule_free_adamw(), contrib.schedule_free_eval_params
    ),
    "MoMo-Adam": Contender(lambda *_: contrib.momo_adam()),
    "backtracking": Contender(lambda steps, _: _backtracking(steps, 1.0)),
}
CONTENDERS = TUNED | OURS | UNTUNED
