"""The methods by name."""

from sls_jax.methods._auto import Auto
from sls_jax.methods._base import Method
from sls_jax.methods._published import PaquetteScheinberg
from sls_jax.methods._rivals.backtracking import Backtracking, StochasticBacktracking
from sls_jax.methods._rivals.bollapragada import Bollapragada
from sls_jax.methods._rivals.cartis_scheinberg import CartisScheinberg
from sls_jax.methods._rivals.friedlander_schmidt import FriedlanderSchmidt
from sls_jax.methods._rivals.mahsereci_hennig import MahsereciHennig

METHODS: dict[str, Method] = {
    "auto": Auto(),
    "paquette-scheinberg": PaquetteScheinberg(),
    "paquette-scheinberg-whitened": PaquetteScheinberg(whiten=True),
    "backtracking": Backtracking(),
    "stochastic-backtracking": StochasticBacktracking(),
    "cartis-scheinberg": CartisScheinberg(),
    "friedlander-schmidt": FriedlanderSchmidt(),
    "bollapragada": Bollapragada(),
    "mahsereci-hennig": MahsereciHennig(),
}


def resolve(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    if method not in METHODS:
        raise ValueError(
            f"Unknown method {method!r}. Choose from {', '.join(METHODS)}, or pass an instance of "
            "a class in sls_jax.methods."
        )
    return METHODS[method]


def name_of(method: Method) -> str:
    """A label. It ignores every option but `whiten`."""
    name = next((name for name, known in METHODS.items() if type(known) is type(method)), None)
    return repr(method) if name is None else name + "-whitened" * getattr(method, "whiten", False)
