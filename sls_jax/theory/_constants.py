"""The theorem's constants, and all that follows from them. docs/method.md has the derivation."""

import dataclasses
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core import sample_sizes
from sls_jax._core.checks import require_between
from sls_jax._core.types import Scalar
from sls_jax.methods import PaquetteScheinberg
from sls_jax.methods._published import accuracies_of, rule_of
from sls_jax.theory._renewal import renewal_reward_bound

_MARGIN = 1.001  # keeps `Constants.sufficient` clear of round-off at each limit
_RELATIONS = {">": operator.gt, "<": operator.lt, "≥": operator.ge, "≤": operator.le}


class Condition(NamedTuple):
    """One condition of the theorem: `value` must stand in `relation` to `limit`."""

    name: str
    value: float
    relation: str
    limit: float

    @property
    def holds(self) -> bool:
        return bool(_RELATIONS[self.relation](self.value, self.limit))

    def __repr__(self) -> str:
        verdict = "holds" if self.holds else "FAILS"
        return f"{verdict}: {self.name} = {self.value:.4g}, needs {self.relation} {self.limit:.4g}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Constants:
    """The constants of a problem, a method and its analysis. They need not satisfy the theorem.

    Attributes:
        smoothness: L, the Lipschitz constant of ∇f.
        p_g: The probability with which ‖g − ∇f‖ ≤ κ_g α‖g‖.
        p_f: The probability with which f⁰ and fˢ are both within ε_f α²‖g‖².
        kappa_g: κ_g.
        eps_f: ε_f.
        max_alpha: The largest step size.
        theta: θ.
        gamma: γ.
        nu: ν, the weight of f − f* in Φ. It belongs to the analysis alone. By default, the least
            that is known to suffice.
    """

    smoothness: float
    p_g: float
    p_f: float
    kappa_g: float
    eps_f: float
    max_alpha: float
    theta: float = 0.5
    gamma: float = 2.0
    nu: float | None = None

    def __post_init__(self) -> None:
        require_between("smoothness", self.smoothness, 0)
        for name in ("kappa_g", "eps_f"):
            if getattr(self, name) != 0:
                require_between(name, getattr(self, name), 0)
        require_between("p_g", self.p_g, 0, 1, closed=True)
        require_between("p_f", self.p_f, 0, 1, closed=True)
        require_between("max_alpha", self.max_alpha, 0, closed=True)
        require_between("theta", self.theta, 0, 1)
        require_between("gamma", self.gamma, 1)
        if self.nu is not None:
            require_between("nu", self.nu, 0, 1)

    @classmethod
    def sufficient(
        cls,
        smoothness: float,
        max_alpha: float | None = None,
        theta: float = 0.5,
        gamma: float = 2.0,
    ) -> "Constants":
        """Constants that just meet every condition, with κ_g = L/2. By default α_max = 1/L."""
        require_between("smoothness", smoothness, 0)
        max_alpha = 1 / smoothness if max_alpha is None else max_alpha
        require_between("max_alpha", max_alpha, 0)
        exact = cls(
            smoothness=smoothness,
            p_g=1,
            p_f=1,
            kappa_g=smoothness / 2,
            eps_f=theta / (4 * max_alpha),
            max_alpha=max_alpha,
            theta=theta,
            gamma=gamma,
        )
        p_g, p_f = 1 - (1 - exact._least_p_g) / _MARGIN, 1 - exact._most_failures / _MARGIN
        return dataclasses.replace(exact, p_g=p_g, p_f=p_f)

    @classmethod
    def of(cls, method: PaquetteScheinberg, smoothness: float) -> "Constants":
        """Those of a configured method, supposing that the curvature which it measures is L.

        A whitened method measures 1, and its `smoothness` is that of the whitened loss.
        """
        if not isinstance(method, PaquetteScheinberg):
            raise TypeError(f"The theorem is about methods.PaquetteScheinberg, not {method!r}.")
        require_between("smoothness", smoothness, 0)
        measured: Any = np.float64(1 if method.whiten else smoothness)
        kappa_g, eps_f = accuracies_of(method, measured)
        return cls(
            smoothness=smoothness,
            p_g=method.p_g,
            p_f=method.p_f,
            kappa_g=float(kappa_g),
            eps_f=float(eps_f),
            max_alpha=float(rule_of(method, measured).max_alpha),
            theta=method.theta,
            gamma=method.gamma,
        )

    def conditions(self) -> list[Condition]:
        """Every condition. Together they are sufficient, not necessary."""
        return [
            Condition("p_g·p_f", self.p_g * self.p_f, ">", 0.5),
            Condition("max_alpha", self.max_alpha, "<", math.inf),
            Condition("eps_f", self.eps_f, "≤", self.theta / (4 * self.max_alpha)),
            Condition("p_g", self.p_g, "≥", self._least_p_g),
            Condition("nu/(1 − nu)", self._odds, "≥", self._least_odds),
            Condition("1 − p_f", 1 - self.p_f, "≤", self._most_failures),
        ]

    def failures(self) -> list[Condition]:
        """The conditions that do not hold."""
        return [condition for condition in self.conditions() if not condition.holds]

    @property
    def safe_alpha(self) -> float:
        """Ā: a step no longer than this succeeds whenever its estimates are accurate."""
        return (1 - self.theta) / (self.kappa_g + self.smoothness / 2 + 2 * self.eps_f)

    def potential(self, gap: Scalar, grad_norm: Scalar, alpha: Scalar, delta: Scalar) -> Scalar:
        """Φ = ν·gap + (1 − ν)(α‖∇f‖² + θδ²), where the gap is f − f*."""
        rest = 1 / (1 + self._odds)
        return (1 - rest) * gap + rest * (alpha * grad_norm**2 + self.theta * delta**2)

    def guaranteed_decrease(self, grad_norm: Scalar, alpha: Scalar, delta: Scalar) -> Scalar:
        """Θ(α‖∇f‖² + θδ²): if every condition holds, Φ falls by at least this on average."""
        return (1 - 1 / self.gamma) / 2 * self.potential(0, grad_norm, alpha, delta)

    def convex_potential(self, phi: Scalar, epsilon: Scalar) -> Scalar:
        """Ψ = 1/(νε) − 1/Φ."""
        return 1 / self.potential(epsilon, 0, 0, 0) - 1 / phi

    def strongly_convex_potential(self, phi: Scalar, epsilon: Scalar) -> jax.Array:
        """Ψ = log Φ − log(νε)."""
        return jnp.log(phi / self.potential(epsilon, 0, 0, 0))

    def stopping_time_bound(self, phi0: Scalar, epsilon: Scalar, init_alpha: float) -> Scalar:
        """A bound on the mean number of steps until ‖∇f‖ < ε. Every condition must hold."""
        if failures := self.failures():
            raise ValueError(
                f"These constants carry no bound: {failures}. See Constants.sufficient."
            )
        # A rejection can take α from just above Ā to just above Ā/γ.
        alpha = min(self.safe_alpha / self.gamma, init_alpha, self.max_alpha)
        decrease = self.guaranteed_decrease(epsilon, alpha, 0)
        return renewal_reward_bound(self.p_g * self.p_f, phi0, decrease)

    def gradient_size(self, variance: Scalar, grad_norm: Scalar, alpha: Scalar) -> jax.Array:
        """Chebyshev's |S_g|, for a gradient estimate of this length, before rounding up."""
        return sample_sizes.gradient_size(variance, alpha, grad_norm, self.p_g, self.kappa_g)

    def function_size(
        self, variance: Scalar, grad_norm: Scalar, alpha: Scalar, delta: Scalar
    ) -> jax.Array:
        """Chebyshev's |S_f|, likewise."""
        accuracy = self.p_f, self.eps_f, self.theta
        return sample_sizes.function_size(variance, alpha, grad_norm, delta**2, *accuracy)

    @property
    def _least_p_g(self) -> float:
        return 4 * self.gamma**2 / (4 * self.gamma**2 + self.gamma - 1)

    @property
    def _least_odds(self) -> float:
        gamma, theta = self.gamma, self.theta
        by_smoothness = 2 * gamma * (self.smoothness * self.max_alpha) ** 2
        by_error = (2 * gamma - 1 / gamma) * (
            1 + (self.kappa_g and self.kappa_g * self.max_alpha)
        ) ** 2
        return 2 / theta * (by_smoothness + by_error + theta * (gamma - 1 / gamma))

    @property
    def _odds(self) -> float:
        return self._least_odds if self.nu is None else self.nu / (1 - self.nu)

    @property
    def _most_failures(self) -> float:
        return ((1 - 1 / self.gamma) / (4 * self._odds)) ** 2
