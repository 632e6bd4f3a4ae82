"""Problems with known L, μ and f*, on which the worst-case rates are nearly attained."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core.checks import require_between, require_count

__all__ = ["Problem", "convex", "nonconvex", "strongly_convex"]


@dataclasses.dataclass(frozen=True)
class Problem:
    """A smooth function of a vector, what is known of it, and a noisy version for `minimize`.

    One example adds noise·Σᵢ(aᵢ sin xᵢ + bᵢ cos xᵢ)/√n to f, with a and b standard normal. So the
    variances of its value and of its gradient are both noise², at every x.

    Attributes:
        value: f.
        start: The starting point.
        smoothness: L, the Lipschitz constant of ∇f.
        strong_convexity: μ, or zero if no use is to be made of it. None if f is not convex.
        minimum: f*, the infimum.
        noise: The standard deviation of one example.
    """

    value: Callable[[jax.Array], jax.Array]
    start: np.ndarray = dataclasses.field(compare=False)
    smoothness: float
    strong_convexity: float | None = None
    minimum: float = 0.0
    noise: float = 0.1

    def loss(self, x: jax.Array, example: jax.Array) -> jax.Array:
        """The loss of one example."""
        waves = jnp.stack([jnp.sin(x), jnp.cos(x)])
        return self.value(x) + self.noise * jnp.sum(example * waves) / len(x) ** 0.5

    def sample(self, key: jax.Array, n: int) -> jax.Array:
        """The stream of examples."""
        return jax.random.normal(key, (n, 2, len(self.start)))

    def data(self, size: int, seed: int = 0) -> np.ndarray:
        """A finite set of examples. They are centred, so that their mean loss is f itself."""
        require_count("size", size, 2)
        examples = np.random.default_rng(seed).normal(size=(size, 2, len(self.start)))
        return examples - examples.mean(0)


def nonconvex(decay: float = 0.05, noise: float = 0.1) -> Problem:
    """A hill with an endless foot, beside a valley: (1 + x²)^(−decay/2)/decay + y²/2.

    With steps of at most a constant, reaching ‖∇f‖ < ε takes of order ε^−(2 + decay)/(1 + decay)
    of them, which tends to the worst case of 1/ε² as `decay` falls. L = 1, and f* = 0 is not
    attained.
    """
    require_between("decay", decay, 0, 2, closed=True)

    def value(x: jax.Array) -> jax.Array:
        return (1 + x[0] ** 2) ** (-decay / 2) / decay + x[1] ** 2 / 2

    return Problem(value, np.ones(2), 1.0, noise=noise)


def convex(dimension: int = 20, noise: float = 0.1) -> Problem:
    """A quadratic with curvatures 1, ½, ¼ and so on, from a start of ones.

    After k steps of 1/L, the gap is about 1/(4k ln 2), the order of the worst case, until k nears
    2^dimension. Its μ is too small to matter before then, and is given as zero.
    """
    require_count("dimension", dimension)
    return Problem(
        _quadratic(0.5 ** np.arange(dimension)), np.ones(dimension), 1.0, 0.0, 0.0, noise
    )


def strongly_convex(condition: float = 10.0, dimension: int = 10, noise: float = 0.1) -> Problem:
    """A quadratic with curvatures in a geometric series from L = 1 to μ = 1/condition.

    A step of α shrinks the gap along the flattest axis by (1 − αμ)², so it takes of order
    (L/μ) log 1/ε steps, as in the worst case.
    """
    require_between("condition", condition, 1)
    require_count("dimension", dimension, 2)
    value = _quadratic(np.geomspace(1, 1 / condition, dimension))
    return Problem(value, np.ones(dimension), 1.0, 1 / condition, 0.0, noise)


def _quadratic(curvatures: np.ndarray) -> Callable[[jax.Array], jax.Array]:
    numbers = curvatures.tolist()  # JAX would remember an array in the precision of its first use
    return lambda x: jnp.sum(jnp.asarray(numbers) * x * x) / 2
