"""Seconds for a first fit of eight schools, with compilation. Run each in a new process.

python -m benchmarks.expectations.first_call fit|svi
"""

import sys
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO, autoguide

import sls_jax.numpyro


def schools(errors, effects):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    scale = numpyro.sample("scale", dist.HalfCauchy(5))
    with numpyro.plate("schools", 8):
        offset = numpyro.sample("offset", dist.Normal())
        numpyro.sample("effects", dist.Normal(mean + scale * offset, errors), obs=effects)


if __name__ == "__main__":
    data = np.float32([[15, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]])
    guide, began, cpu = autoguide.AutoNormal(schools), time.perf_counter(), time.process_time()
    if sys.argv[1] == "fit":
        found = sls_jax.numpyro.fit(schools, guide, *data, progress=False)
    else:
        svi = SVI(schools, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
        found = svi.run(jax.random.key(0), 10_000, *data, progress_bar=False)
    jax.block_until_ready(found.params)
    print(f"{time.perf_counter() - began:.1f} s, {time.process_time() - cpu:.1f} CPU seconds")
