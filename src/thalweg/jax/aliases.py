"""optax's first-order optimizers: their names, signatures and names for the state.

Each also takes `max_grad_norm`, `average`, `state_dtype` and `nonfinite`. Any number may be a
schedule, or be traced.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from optax import GradientTransformationExtraArgs as Transformation

from thalweg import rules
from thalweg.backends.jax.step import FirstOrder
from thalweg.program.rounding import HALVES
from thalweg.rules import Rule, variants
from thalweg.rules.base import NORM
from thalweg.settings import DECAY, FINITE, NON_NEGATIVE

type Number = Any
"""A number, an array of one, or a schedule."""

_MOMENTS = {"m": "mu", "v": "nu", "u": "nu", "v_max": "nu_max", "velocity": "trace"}
_NAMES = {"lr": "learning_rate", "betas[0]": "b1", "betas[1]": "b2", "alpha": "decay"}
_STAND_INS = {"threshold": 5.0}


class Options(TypedDict, total=False):
    max_grad_norm: Number
    average: Number
    state_dtype: Any
    nonfinite: str


def _with_options[Alias: Callable[..., Transformation]](alias: Alias) -> Alias:
    """Spell the options out in the signature, which `optax.inject_hyperparams` reads.

    That casts every number to the parameters' type. In half precision, 0.999 would be 1, and 1e-8
    would be 0, so a number that is a default as so rounded stands for that default.
    """
    signature, kind = inspect.signature(alias), inspect.Parameter.KEYWORD_ONLY
    options = [
        inspect.Parameter(n, kind, default=getattr(Rule, n)) for n in Options.__annotations__
    ]
    own = list(signature.parameters.values())[:-1]
    defaults = {each.name: each.default for each in own if isinstance(each.default, float)}

    @functools.wraps(alias)
    def restoring(*given: Any, **named: Any) -> Transformation:
        for name in named.keys() & defaults.keys():
            if isinstance(value := named[name], jax.Array) and value.dtype.name in HALVES:
                is_default = value == jnp.asarray(defaults[name], value.dtype)
                named[name] = jnp.where(is_default, defaults[name], value.astype(jnp.float32))
        return alias(*given, **named)

    restoring.__signature__ = signature.replace(parameters=own + options)  # type: ignore[attr-defined]
    return restoring  # type: ignore[return-value]


def _build(
    kind: type[Rule],
    settings: Mapping[str, Any],
    names: Mapping[str, str] = _MOMENTS,
    starts: Mapping[str, Any] = {},
    dtypes: Mapping[str, Any] = {},
    mask: Any = None,
) -> Transformation:
    """The rule gets a stand-in for the rate, which may be negative, and for all but plain numbers.
    That is not zero, so that its state is the same whether a number is traced or not."""
    values: dict[str, Any] = {}
    ranges = {key: allowed for key, (_, allowed) in kind().hyperparameters().items()}
    ranges |= {"lr": FINITE, "max_grad_norm": NORM.allowed, "average": DECAY}

    def plain(key: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(plain(f"{key}[{i}]", item) for i, item in enumerate(value))
        if key not in ranges or value is None or isinstance(value, str):
            return value
        if not (callable(value) or isinstance(value, jax.core.Tracer)):
            value = jnp.asarray(value) if np.ndim(value) else value
            for each in (np.min(value), np.max(value)) if np.ndim(value) else (value,):
                ranges[key](_NAMES.get(key, key), each)
        if not (key == "lr" or callable(value) or isinstance(value, jax.Array)):
            return value
        values[key] = value
        return _STAND_INS.get(key, 0.5)

    rule = kind(**{key: plain(key, value) for key, value in settings.items()})
    for name, start in starts.items():
        if not isinstance(start, jax.core.Tracer):
            NON_NEGATIVE(f"the first value of {names.get(name, name)}", start)
    made = FirstOrder(rule, values, starts, names, dtypes, mask)
    return Transformation(made.init, made.update)


@_with_options
def sgd(
    learning_rate: Number,
    momentum: Number = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    **options: Unpack[Options],
) -> Transformation:
    """Gradient descent: b ← momentum · b + g, and a step of −rate · b."""
    momentum = 0.0 if momentum is None else momentum
    nesterov = nesterov and not (isinstance(momentum, int | float) and momentum == 0)
    settings = dict(lr=learning_rate, momentum=momentum, nesterov=nesterov, **options)
    return _build(rules.SGD, settings, {"v": "trace"}, dtypes={"v": accumulator_dtype})


@_with_options
def adamw(
    learning_rate: Number,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: Any = None,
    weight_decay: Number = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Transformation:
    """Adam with decoupled weight decay, on the leaves where `mask` is true."""
    settings = dict(lr=learning_rate, betas=(b1, b2), eps=eps, eps_root=eps_root, **options)
    settings.update(weight_decay=weight_decay, nesterov=nesterov)
    return _build(variants.OptaxAdam, settings, dtypes={"m": mu_dtype}, mask=mask)


@_with_options
def adam(
    learning_rate: Number,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Transformation:
    """A step of −rate · m̂ / (√(v̂ + eps_root) + eps)."""
    return adamw(learning_rate, b1, b2, eps, eps_root, mu_dtype, 0.0, nesterov=nesterov, **options)


@_with_options
def nadam(
    learning_rate: Number,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    **options: Unpack[Options],
) -> Transformation:
    """Adam with Nesterov's momentum, which is constant here, unlike in `thalweg.NAdam`."""
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, **options)


@_with_options
def amsgrad(
    learning_rate: Number,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    **options: Unpack[Options],
) -> Transformation:
    """Adam that divides by the largest v̂ so far."""
    settings = dict(lr=learning_rate, betas=(b1, b2), eps=eps, eps_root=eps_root, **options)
    settings.update(corrects_m=bias_correction_mu, bias_correction=bias_correction_nu)
    settings.update(amsgrad=True, weight_decay=0.0)
    return _build(variants.OptaxAdam, settings, dtypes={"m": mu_dtype})


@_with_options
def adamax(
    learning_rate: Number,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    **options: Unpack[Options],
) -> Transformation:
    """Adam with the infinity norm."""
    return _build(rules.Adamax, dict(lr=learning_rate, betas=(b1, b2), eps=eps, **options))


@_with_options
def radam(
    learning_rate: Number,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    threshold: Number = 5.0,
    *,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Transformation:
    """Adam with the variance of its early steps rectified."""
    settings = dict(lr=learning_rate, betas=(b1, b2), eps=eps, eps_root=eps_root, **options)
    settings.update(threshold=threshold, nesterov=nesterov, weight_decay=0.0)
    return _build(variants.OptaxRAdam, settings)


@_with_options
def adagrad(
    learning_rate: Number,
    initial_accumulator_value: Number = 0.1,
    eps: Number = 1e-7,
    **options: Unpack[Options],
) -> Transformation:
    """A step of −rate · g / √(s + eps), where s is the sum of all squares."""
    settings, starts = (
        dict(lr=learning_rate, eps=eps, **options),
        {"sum": initial_accumulator_value},
    )
    return _build(variants.OptaxAdagrad, settings, {"sum": "sum_of_squares"}, starts)


@_with_options
def rmsprop(
    learning_rate: Number,
    decay: Number = 0.9,
    eps: Number = 1e-8,
    initial_scale: Number = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Number = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    **options: Unpack[Options],
) -> Transformation:
    """A step of −rate · g / √(v + eps), where v is a moving average of squares."""
    settings = dict(lr=learning_rate, alpha=decay, eps=eps, eps_in_sqrt=eps_in_sqrt, **options)
    settings.update(centered=centered, nesterov=nesterov, bias_correction=bias_correction)
    settings.update(momentum=0.0 if momentum is None else momentum)
    return _build(variants.OptaxRMSprop, settings, starts={"v": initial_scale})


@_with_options
def adadelta(
    learning_rate: Number = None,
    rho: Number = 0.9,
    eps: Number = 1e-6,
    weight_decay: Number = 0.0,
    weight_decay_mask: Any = None,
    **options: Unpack[Options],
) -> Transformation:
    """Scales the gradient by the ratio of recent steps to recent gradients."""
    rate = -1.0 if learning_rate is None else learning_rate  # for a later link to scale
    settings = dict(lr=rate, rho=rho, eps=eps, weight_decay=weight_decay, **options)
    return _build(rules.Adadelta, settings, {"v": "e_g", "u": "e_x"}, mask=weight_decay_mask)


@_with_options
def lion(
    learning_rate: Number,
    b1: Number = 0.9,
    b2: Number = 0.99,
    mu_dtype: Any = None,
    weight_decay: Number = 1e-3,
    mask: Any = None,
    **options: Unpack[Options],
) -> Transformation:
    """Steps of one size, by the sign of a mix of gradient and momentum."""
    settings = dict(lr=learning_rate, betas=(b1, b2), weight_decay=weight_decay, **options)
    return _build(rules.Lion, settings, dtypes={"m": mu_dtype}, mask=mask)
