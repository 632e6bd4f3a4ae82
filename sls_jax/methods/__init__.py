"""The methods of `minimize`, as objects that can be configured."""

from sls_jax.methods._auto import Auto
from sls_jax.methods._published import PaquetteScheinberg
from sls_jax.methods._rivals.backtracking import Backtracking, StochasticBacktracking
from sls_jax.methods._rivals.bollapragada import Bollapragada
from sls_jax.methods._rivals.cartis_scheinberg import CartisScheinberg
from sls_jax.methods._rivals.friedlander_schmidt import FriedlanderSchmidt
from sls_jax.methods._rivals.mahsereci_hennig import MahsereciHennig

__all__ = [
    "Auto",
    "Backtracking",
    "Bollapragada",
    "CartisScheinberg",
    "FriedlanderSchmidt",
    "MahsereciHennig",
    "PaquetteScheinberg",
    "StochasticBacktracking",
]
