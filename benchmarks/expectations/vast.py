"""Two million rows on a small budget: read as a stream, and as a smaller set would be.

python -m benchmarks.expectations.vast
"""

import jax
import numpy as np

import sls_jax as sls


class AsSmaller(sls.methods.Auto):
    _vast = 2**29


def logistic(w, row):
    return jax.nn.softplus(-row[1] * (row[0] @ w))


if __name__ == "__main__":
    rng, units = np.random.default_rng(0), np.geomspace(1, 100, 20, dtype=np.float32)
    x = rng.standard_normal((2**21, 20), np.float32).cumsum(1) * units
    y = np.sign(x @ (np.cos(np.arange(20)) / units / 4) + rng.logistic(size=len(x)))

    def loss(method, passes, key=0):
        w = sls.minimize(logistic, 0 * units, (x, y), (), method, max_passes=passes, key=key).params
        return np.logaddexp(0, -y * (x @ np.asarray(w))).mean()

    least = loss("auto", 100)
    for passes in (0.1, 0.5, 1, 2.5):
        for label, method in (("as a stream", "auto"), ("as a smaller set", AsSmaller())):
            excess = np.median([loss(method, passes, key) - least for key in range(3)])
            print(f"{passes} passes, {label}: {excess:.2g}", flush=True)
