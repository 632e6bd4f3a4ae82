"""The methods by name."""

from sls_jax.methods._auto.method import Auto
from sls_jax.methods._base import Method
from sls_jax.methods._published import PaquetteScheinberg
from sls_jax.methods._rivals.backtracking import Backtracking, StochasticBacktracking
from sls_jax.methods._rivals.bollapragada import Bollapragada
from sls_jax.methods._rivals.cartis_scheinberg import CartisScheinberg
from sls_jax.methods._rivals.friedlander_schmidt import FriedlanderSchmidt
from sls_jax.methods._rivals.mahsereci_hennig import MahsereciHennig

METHODS: dict[str, type[Method]] = {
    "auto": Auto,
    "paquette-scheinberg": PaquetteScheinberg,
    "backtracking": Backtracking,
    "stochastic-backtracking": StochasticBacktracking,
    "cartis-scheinberg": CartisScheinberg,
    "friedlander-schmidt": FriedlanderSchmidt,
    "bollapragada": Bollapragada,
    "mahsereci-hennig": MahsereciHennig,
}


def resolve(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    if method not in METHODS:
        raise ValueError(
            f"Unknown method {method!r}. Choose from {', '.join(METHODS)}, or pass an instance of "
            "a class in sls_jax.methods."
        )
    return METHODS[method]()
