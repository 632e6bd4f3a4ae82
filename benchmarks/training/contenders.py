"""The optimizers that are compared. The setting of a tuned one is its peak rate."""

import optax
from optax import contrib

import sls_jax as sls
from benchmarks.training.loop import Contender
from sls_jax._training import rates

FIRST_ALPHA = 1e-4  # the default, passed as the setting so that other values need no compilation


def warmup_cosine(steps, rate):
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 20, steps)
    return lambda count: rate * shape(count)


def our_schedule(steps, rate):
    return lambda count: rate * rates.schedule(count + 1.0, steps)


def _muon(steps, rate):
    """Scaled to the size of Adam's steps, so that one rate suits the matrices and the rest."""
    return contrib.muon(our_schedule(steps, rate), adam_b2=0.99, consistent_rms=0.2)


TUNED = {
    "Adam": Contender(lambda steps, rate: optax.adam(warmup_cosine(steps, rate))),
    "Muon": Contender(_muon),
}
OURS = {
    "adam_linesearch": Contender(lambda steps, a: sls.adam_linesearch(steps, init_alpha=a)),
    "soap_linesearch": Contender(lambda steps, a: sls.soap_linesearch(steps, init_alpha=a)),
    "adam_linesearch()": Contender(lambda _, a: sls.adam_linesearch(init_alpha=a), sls.eval_params),
}
UNTUNED = {
    # Prodigy gives NaN under a schedule that starts at zero.
    "Prodigy, cosine": Contender(lambda n, _: contrib.prodigy(optax.cosine_decay_schedule(1.0, n))),
    "schedule-free": Contender(
        lambda *_: contrib.schedule_free_adamw(), contrib.schedule_free_eval_params
    ),
}
CONTENDERS = TUNED | OURS | UNTUNED
