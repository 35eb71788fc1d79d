"""`import thalweg.jax as optax` replaces `import optax`."""

from typing import Any

try:
    import optax
except ModuleNotFoundError as error:
    error.add_note("thalweg.jax needs JAX and optax, which come with the extra thalweg[jax]")
    raise

from thalweg.hosts import lend_modules
from thalweg.jax.aliases import (
    adadelta,
    adagrad,
    adam,
    adamax,
    adamw,
    amsgrad,
    lion,
    nadam,
    radam,
    rmsprop,
    sgd,
)
from thalweg.jax.conversion import from_optax
from thalweg.jax.jaxkan import get_adam, get_lbfgs
from thalweg.jax.least_squares import least_squares
from thalweg.jax.many import least_squares_many, minimize_many
from thalweg.jax.methods import accepted, averaged, lbfgs, wrap
from thalweg.jax.minimize import minimize

__all__ = [
    "accepted",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "amsgrad",
    "averaged",
    "from_optax",
    "get_adam",
    "get_lbfgs",
    "lbfgs",
    "least_squares",
    "least_squares_many",
    "lion",
    "minimize",
    "minimize_many",
    "nadam",
    "radam",
    "rmsprop",
    "sgd",
    "wrap",
]
__all__ += [name for name in dir(optax) if name[0] != "_" and name not in __all__]
lend_modules(optax, __name__)


def __getattr__(name: str) -> Any:
    """All that has no twin here, such as `chain` and `apply_updates`, is optax's own."""
    if name.startswith("_") or not hasattr(optax, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(optax, name)
