"""Small jobs on which a trial misleads. Each entry takes the data folder, and needs none."""

from benchmarks.training.irregular import games, scales, surrogates
from benchmarks.training.irregular.job import Job


def _by_name(*jobs):
    return {job.run.__name__: lambda _, job=job: job for job in jobs}


# The floor and the ceiling were chosen on these.
IRREGULAR = _by_name(
    Job(surrogates.ternary, 1500),
    Job(surrogates.vq_vae, 1500),
    Job(games.gan, 2000),
    Job(games.ppo, 960),
    Job(scales.far_posterior, 1500, 1.0),
    Job(scales.clicks, 1500),
    Job(scales.noisy_labels, 1000),
)
# These were written later. Only the last two had a part in adjusting the constants.
LATER = _by_name(
    Job(surrogates.low_bit_activations, 1200),
    Job(surrogates.spiking, 1000),
    Job(surrogates.binary_codes, 2000),
    Job(games.hinge_gan, 1500),
    Job(games.bandit, 1500),
    Job(scales.far_groups, 3000, 1.0),
    Job(scales.word_vectors, 2000),
)
