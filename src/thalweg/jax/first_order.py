"""A pickled state of a rule names its class by this path."""

from thalweg.backends.jax.step import RuleState

__all__ = ["RuleState"]
