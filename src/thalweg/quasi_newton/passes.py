"""Every pass that the quasi-Newton methods make over their vectors, as traced programs.

Sums are taken in float64 whatever the vectors hold. Columns are named after the fields of `State`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.box import is_held, projected
from thalweg.kernels import choice
from thalweg.kernels.chain import BuiltChain, Loops, Step
from thalweg.kernels.memory import address
from thalweg.kernels.records import LINK_SCRATCH
from thalweg.ops import Real, clip, minimum, where
from thalweg.program.trace import Column, Program, Tracer
from thalweg.quasi_newton.frame import PRODUCTS, SETTINGS, State, layout

_REGISTERS = {name: getattr(State, name).offset for name, *_ in State._fields_}
_OF_EACH_PAIR = "history", "weights", "products"


class VectorKind(NamedTuple):
    """All that the passes depend on. A memory of 0 gets only those along a line."""

    dtype: str
    box: str
    """Whether there are bounds: "none", "uniform" ones, or a pair for "each" variable."""
    memory: int
    is_scaled: bool = False
    """Whether the history is that of the variables over their `width`."""


class Passes:
    """The chains for one kind of run. `of` makes each set once."""

    def __init__(self, kind: VectorKind, loops: Loops, home: int = 0) -> None:
        self.kind, self._bounded, self.loops = kind, kind.box != "none", loops
        # No chain is longer than one with a link for each pair and two more.
        self.layout = layout(kind.memory, self._bounded, (kind.memory + 2) * LINK_SCRATCH)
        self._chains = chains = self._build()
        self._totals = max(chain.totals for chain in chains.values())
        known = {name: chain.address for name, chain in chains.items()}
        known |= {"memory": kind.memory, "itemsize": np.dtype(kind.dtype).itemsize, "newest": -1}
        known |= {"block_size": loops.block_size, "home": home}
        offsets = {name: 8 * place.start for name, place in self.layout.items()}
        self._head = np.frombuffer(bytes(State(**known, **offsets)), np.int64)
        self._is_offset = np.frombuffer(bytes(State(**dict.fromkeys(offsets, 1))), np.int64)

    def _build(self) -> dict[str, Any]:
        steps = {
            "place": [self._step(self._place(), "move")],
            "measure": [self._step(self._measure(), "trial_slope")],
            **(self._for_history() if self.kind.memory else {}),
            **(self._for_box() if self._bounded else {}),
        }
        return {name: BuiltChain(links, self.loops) for name, links in steps.items()}

    def new_frame(self, size: int) -> tuple[NDArray[np.float64], int]:
        """A block for vectors of `size` elements, complete but for them, and its address."""
        partials = (size // self.loops.block_size + 1) * self._totals
        block = np.zeros(self.layout["partials"].start + partials, np.int64)
        start = address(block)
        block[: len(self._head)] = self._head + start * self._is_offset
        State.from_address(start).size = size
        return block.view(float), start

    def take_over(self, state: State) -> None:
        """A frame that another kind made, which differs only in whether it is scaled."""
        state.block_size = self.loops.block_size
        for name, chain in self._chains.items():
            setattr(state, name, chain.address)

    @staticmethod
    @functools.cache
    def of(kind: VectorKind) -> Passes:
        native = choice.natively(lambda: Passes(kind, Loops.native()))
        return native or Passes(kind, Loops.plain())

    @functools.cache  # noqa: B019 (each set is kept anyway; a cached_property would hold a lock)
    def retreat(self) -> tuple[BuiltChain, BuiltChain]:
        """Between them, these stop the step from the Cauchy point at the first bound that it meets.

        The first leaves the inverse of the share of it that fits, which the second takes as `step`.
        """

        def legs(t: Tracer) -> tuple[Real, Real]:
            descent = self._scaled(t, self._scaled(t, t.load("g")))
            to_cauchy = self._inside(t, -t.setting("cauchy_time") * descent)
            return to_cauchy, where(t.load("fixed"), 0, self._scaled(t, t.load("d")) - to_cauchy)

        first, second = (self._tracer("x g d fixed width", sides=True) for _ in range(2))
        to_cauchy, onward = legs(first)
        measure = first.program(
            peaks=[self._inverse_reach(first, first.load("x") + to_cauchy, onward)]
        )
        to_cauchy, onward = legs(second)
        d = self._inside(second, to_cauchy + second.setting("step") * onward)
        shorten = second.program({"d": d}, sums=[second.load("g") * d])
        return (
            BuiltChain([*self._sum_of_history(), self._step(measure, "reach")], self.loops),
            BuiltChain([self._step(shorten, "slope")], self.loops),
        )

    def _for_history(self) -> dict[str, list[Step]]:
        dots = self._for_each_pair(self._dots(in_box=False))
        return {
            "learn": [self._step(self._pair()), *dots],
            "review": dots,
            "combine": [*self._sum_of_history(), self._step(self._finish(), "slope")],
        }

    def _for_box(self) -> dict[str, list[Step]]:
        rates = self._step(self._rates(), "free_square")
        dots = self._for_each_pair(self._dots(in_box=True))
        return {
            "reach_chain": [self._step(self._reach())],
            "rates": [rates],
            "learn_in_box": [self._step(self._pair()), rates, *dots],
            "review_in_box": [rates, *dots],
        }

    def _reach(self) -> Program:
        """The inverse of the longest step along d that stays in the box."""
        t = self._tracer("x d", sides=True)
        return t.program(peaks=[self._inverse_reach(t, t.load("x"), t.load("d"))])

    def _place(self) -> Program:
        t = self._tracer("x d trial copy", sides=True, dtype=self.kind.dtype)
        x = t.load("x") + t.setting("step") * t.load("d")
        x = clip(x, *self._sides(t)) if self._bounded else x
        return t.program({"trial": x, "copy": x}, peaks=[x - t.load("x")])

    def _measure(self) -> Program:
        t = self._tracer("trial trial_g d", sides=True)
        g = t.load("trial_g")
        if not self._bounded:
            return t.program(sums=[g * t.load("d"), 0], peaks=[g])
        point = t.load("trial"), g, *self._sides(t)
        return t.program(sums=[g * t.load("d"), is_held(*point)], peaks=[projected(*point)])

    def _pair(self) -> Program:
        t = self._tracer("x g trial trial_g s y width")
        s, y = t.load("x") - t.load("trial"), t.load("g") - t.load("trial_g")
        s = s / t.load("width") if self.kind.is_scaled else s
        return t.program({"s": s, "y": t.setting("y_scale") * self._scaled(t, y)})

    def _dots(self, in_box: bool) -> Program:
        # In a box, d holds the projected gradient here.
        t = self._tracer("d s y fixed old_s old_y" if in_box else "g s y old_s old_y width")
        factors = [
            t.load("d") if in_box else self._scaled(t, t.load("g")),
            t.load("s"),
            t.load("y"),
        ]
        if in_box:
            parts = [t.load("fixed") * v for v in factors[1:]]
            factors[1:] = factors[1] - parts[0], factors[2] - parts[1], *parts
        return t.program(sums=[v * t.load(old) for v in factors for old in ("old_s", "old_y")])

    def _rates(self) -> Program:
        """How soon each variable meets a bound down the gradient: 1 / time, and ∞ if it is held."""
        t = self._tracer("x g d trial width", sides=True)
        g, held = t.load("g"), is_held(t.load("x"), t.load("g"), *self._sides(t))
        free = where(held, 0, self._scaled(t, g))
        rate = minimum(
            self._inverse_reach(t, t.load("x"), -self._scaled(t, free)),
            float(np.finfo(self.kind.dtype).max) / 2,
        )
        stores = {"d": free, "trial": where(held, math.inf, rate)}
        return t.program(stores, sums=[free * free], peaks=[rate])

    def _sum_of_history(self) -> list[Step]:
        start = self._tracer("g d width")
        add = self._tracer("d old_s old_y", settings=("of_s", "of_y"))
        terms = add.setting("of_s") * add.load("old_s") + add.setting("of_y") * add.load("old_y")
        return [
            self._step(
                start.program({"d": -start.setting("scale") * self._scaled(start, start.load("g"))})
            ),
            *self._for_each_pair(add.program({"d": add.load("d") + terms})),
        ]

    def _finish(self) -> Program:
        t = self._tracer("x g d fixed width" if self._bounded else "g d width", sides=True)
        g, d = t.load("g"), self._scaled(t, t.load("d"))
        if not self._bounded:
            return t.program({"d": d} if self.kind.is_scaled else {}, sums=[g * d, 0])
        to_bound = where(g > 0, -math.inf, where(g < 0, math.inf, 0))
        inside = self._inside(t, where(t.load("fixed"), to_bound, d))
        return t.program({"d": inside}, sums=[g * inside, inside != d])

    def _scaled(self, t: Tracer, v: Real) -> Real:
        return v * t.load("width") if self.kind.is_scaled else v

    def _inside(self, t: Tracer, d: Real) -> Real:
        """A step cut at the bounds, or a hair beyond, so that clipping lands exactly on them."""
        stretch = 1 + 4 * float(np.finfo(self.kind.dtype).eps)
        return clip(d, *((side - t.load("x")) * stretch for side in self._sides(t)))

    def _inverse_reach(self, t: Tracer, x: Real, d: Real) -> Real:
        """The inverse of the step along d, from x, at which a variable meets a bound."""
        room = where(d < 0, *self._sides(t)) - x
        return where(d == 0, 0, abs(d / room))

    def _sides(self, t: Tracer) -> tuple[Real, Real]:
        if self.kind.box == "uniform":
            return t.setting("low"), t.setting("high")
        return t.load("lower"), t.load("upper")

    def _tracer(
        self,
        names: str,
        sides: bool = False,
        dtype: str = "float64",
        settings: Sequence[str] = SETTINGS,
    ) -> Tracer:
        names += " lower upper" if sides and self.kind.box == "each" else ""
        columns = [
            Column(name, "int8" if name == "fixed" else self.kind.dtype, cold="old_" in name)
            for name in names.split()
            if name != "width" or self.kind.is_scaled
        ]
        return Tracer(dtype, columns, settings)

    def _step(self, program: Program, totals: str = "reach") -> Step:
        return Step(program, _REGISTERS, _REGISTERS[SETTINGS[0]], _REGISTERS[totals])

    def _for_each_pair(self, program: Program) -> list[Step]:
        pairs, weights, products = (8 * self.layout[n].start for n in _OF_EACH_PAIR)
        return [
            Step(
                program,
                _REGISTERS | {"old_s": pairs + 16 * j, "old_y": pairs + 16 * j + 8},
                settings=weights + 16 * j,
                totals=products + 8 * PRODUCTS * j,
                rank=j,
            )
            for j in range(self.kind.memory)
        ]
