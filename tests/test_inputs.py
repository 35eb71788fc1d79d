"""Bounds and numbers, in the forms that people have them in."""

from decimal import Decimal
from fractions import Fraction

import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import sympy
import torch
from problems import bowl, value_only

import thalweg as tw
import thalweg.jax
import thalweg.scipy
import thalweg.torch

PAIRS = [(4, 7), (0.5, 9)]
FORMS = {
    "a DataFrame": pd.DataFrame(PAIRS),
    "a DataFrame with labels": pd.DataFrame(PAIRS, ["a", "b"], ["low", "high"]),
    "a Series of pairs": pd.Series(PAIRS, ["a", "b"]),
    "a dict": dict(enumerate(PAIRS)),
    "a dict in another order": {1: PAIRS[1], 0: PAIRS[0]},
    "a generator": lambda: zip([4, 0.5], [7, 9], strict=True),
    "one-element arrays": [(np.array([low]), np.array([high])) for low, high in PAIRS],
    "some one-element arrays": [(np.array([4]), None), (0.5, np.array([9.0]))],
    "fractions": [(Fraction(4), Decimal(7)), (sympy.Rational(1, 2), None)],
    "a tuple of lists that has one reading": tuple(map(list, PAIRS)),
}
THROUGH = {
    "minimize": lambda bounds: tw.minimize(bowl, [5, 5], jac=True, bounds=bounds).x,
    "Adam": lambda bounds: tw.minimize(bowl, [5, 5], tw.Adam(1), jac=True, bounds=bounds).x,
    "jax": lambda bounds: (
        thalweg.jax.minimize(lambda w: (w - 3) @ (w - 3) + 9 * w[1], jnp.ones(2), bounds=bounds).x
    ),
    "scipy": lambda bounds: (
        scipy.optimize.minimize(
            bowl, [5, 5], method=thalweg.scipy.lbfgsb, jac=True, bounds=bounds
        ).x
    ),
}
front_ends = pytest.mark.parametrize("solve", THROUGH.values(), ids=THROUGH)


@front_ends
@pytest.mark.parametrize("bounds", FORMS.values(), ids=FORMS)
def test_forms_of_bounds(solve, bounds):
    assert solve(bounds() if callable(bounds) else bounds).tolist() == [4, 0.5]


@front_ends
@pytest.mark.parametrize("bounds", [[(4, 7)], np.array([[4, 7]]), (np.array([4]), np.array([7]))])
def test_a_lone_pair_serves_every_variable(solve, bounds):
    if solve is THROUGH["scipy"] and isinstance(bounds, tuple):
        bounds = [bounds]
    assert solve(bounds).tolist() == [4, 4]


def test_a_dict_of_bounds_may_leave_variables_out():
    assert THROUGH["minimize"]({1: (0.5, None)}) == pytest.approx([3, 0.5])


@front_ends
@pytest.mark.parametrize("form", [list, tuple, np.array])
def test_lower_and_upper_bounds_that_look_like_pairs_are_refused(solve, form):
    with pytest.raises(
        ValueError, match=r"\[\(0, 0\), \(10, 10\)\].*Bounds\(\[0, 0\], \[10, 10\]\)"
    ):
        solve(form(([0, 0], [10, 10])))


@pytest.mark.parametrize("bounds", [([0, 1], [5, 10]), [[0, 0], [5, 10]], ([0, 1], [None, 9])])
def test_so_are_others_that_have_two_readings(bounds):
    with pytest.raises(ValueError, match="two ways"):
        THROUGH["minimize"](bounds)
    pairs = THROUGH["minimize"](list(map(tuple, bounds)))
    assert THROUGH["scipy"](bounds) == pytest.approx(pairs)


@pytest.mark.parametrize(
    ("bounds", "match"),
    [
        ({"lower": 0, "upper": 1}, "from 0 to 1, not 'lower'"),
        ({1: (0, 1), 2: (0, 1)}, "not 2"),
        ({0, 10}, "must be two numbers"),
        (np.ma.masked_equal([[0, 1], [0, 2]], 2), "hold NaN"),
        ([("0", "1"), (None, 2)], "real numbers"),
    ],
)
def test_bounds_that_cannot_be_read(bounds, match):
    with pytest.raises((ValueError, TypeError), match=match):
        THROUGH["minimize"](bounds)


KINDS = [Fraction, Decimal, mpmath.mpf, sympy.Float, np.array]


@pytest.mark.parametrize("kind", KINDS)
def test_any_kind_of_real_number_serves(kind):
    def fun(x):
        value, gradient = bowl(x)
        return kind(float(value)), list(map(kind, gradient.tolist()))

    def record(run):
        run.record(half=kind(0.5))

    for method, plain in ((tw.LBFGS(),) * 2, (tw.SGD(kind(0.125)), tw.SGD(0.125))):
        result = tw.minimize(fun, [kind(0.5), 1], method, jac=True, callback=record)
        assert np.array_equal(result.x, tw.minimize(bowl, [0.5, 1], plain, jac=True).x)
        assert result.history["half"][0] == 0.5
    assert tw.minimize(value_only(fun), [0, 0]).x == pytest.approx([3, -1])
    tw.Optimizer(x := np.zeros(2), tw.SGD(1)).step([kind(0.5), kind(2.0)])
    assert x.tolist() == [-0.5, -2]


@pytest.mark.parametrize("kind", KINDS)
def test_a_torch_closure_may_return_one(kind):
    optimizer = thalweg.torch.LBFGS([x := torch.zeros(2, requires_grad=True)])

    def closure():
        optimizer.zero_grad()
        (loss := (x - 2).square().sum()).backward()
        return kind(loss.item())

    optimizer.step(closure)
    assert x.tolist() == pytest.approx([2, 2])


@pytest.mark.parametrize("value", [sympy.Symbol("a"), sympy.I, mpmath.mpc(1, 1), None, "1"])
def test_what_is_no_real_number_is_refused(value):
    with pytest.raises(TypeError, match="must return a real number"):
        tw.minimize(lambda _: value, [0])


def test_what_is_masked_is_not_finite():
    def fun(x):  # masked below 0, where a zero would look like the minimum
        return (x - np.ma.log(x)).sum()

    assert tw.minimize(fun, [30.0]).x == pytest.approx([1])
    assert tw.minimize(fun, [-1.0]).reason == "non_finite"
    partly = np.ma.array([1.0, 2.0], mask=[False, True])
    assert tw.minimize(lambda _: (1.0, partly), [0, 0], jac=True).reason == "non_finite"
    with pytest.raises(ValueError, match=r"x0\[1\] is nan"):
        tw.minimize(fun, partly)
    for gradient in (partly, ([0, 1], partly)):
        with pytest.raises(FloatingPointError, match="NaN"):
            tw.Optimizer(
                np.zeros(3)[: 2 + (gradient is not partly)], tw.SGD(nonfinite="raise")
            ).step(gradient)
    with pytest.raises(ValueError, match="lr must be"):
        tw.Adam(np.ma.masked)
