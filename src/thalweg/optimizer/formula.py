"""The two passes of a step, traced for one rule and one kind of array."""

from collections.abc import Sequence
from types import SimpleNamespace

from thalweg.ops import TRACING, Real
from thalweg.optimizer import decision
from thalweg.program import encoding
from thalweg.program.rounding import HALVES, rounded, uniform
from thalweg.program.trace import Column, Program, Tracer
from thalweg.rules.base import Rule, Scalar
from thalweg.rules.options import toward

AVERAGE, STAMPS, STEP = "average", "average_stamps", "step"
_RESERVED = frozenset({AVERAGE, STAMPS, STEP})


class Formula:
    """The first pass reads the gradient, for its largest element and its norm. The second clips
    it, applies the rule and averages the result, in place.

    `settings` names the coefficients. The parameters, column ".x", are of `stored_dtype`;
    the gradient is column ".g". Half precision is computed in float32.
    """

    def __init__(
        self,
        rule: Rule,
        settings: Sequence[str],
        stored_dtype: str,
        *,
        gradient_dtype: str | None = None,
        maximize: bool = False,
    ) -> None:
        self.rule, self.settings, self._maximize = rule, settings, maximize
        self.dtype = "float32" if stored_dtype in HALVES else stored_dtype
        self.initial = dict(rule.initial_state())
        if taken := _RESERVED & self.initial.keys():
            raise ValueError(f"{type(rule).__name__} cannot name a piece of state {min(taken)!r}")
        self.scalars = {STEP: 0.0} | {k: v for k, v in self.initial.items() if type(v) is Scalar}
        """The first value of each number that an array carries from step to step."""
        state_dtype = rule.state_dtype or self.dtype
        self.arrays = {name: state_dtype for name in self.initial if name not in self.scalars}
        """The dtype of each array of state."""
        if rule.average is not None:
            self.arrays[AVERAGE] = self.dtype
        self.block_scales = {k: k + encoding.SCALE for k, v in self.arrays.items() if v == "int8"}
        """For each array in 8 bits, the name of its scales."""
        self.columns = [
            Column(".x", stored_dtype),
            Column(".g", gradient_dtype or stored_dtype, packed=True),
            *(Column(*item) for item in self.arrays.items()),
            *(Column(name, "float32", per_block=True) for name in self.block_scales.values()),
        ]
        self.limit = decision.limit(self.dtype == state_dtype == "float64")
        self.scales = rule.max_grad_norm is not None
        """Whether the gradient's squares are summed, and it is multiplied by ".clip"."""

    def measure(self) -> Program:
        """Its totals are the sum of squares, if the step `scales`, and then the largest element."""
        return self._trace_measure(Tracer(self.dtype, self.columns, self.settings))

    def update(self, rounds: bool = True) -> Program:
        """Unless it `rounds`, the caller must round or encode what is stored in few bits."""
        tracer = Tracer(self.dtype, self.columns, self.settings, tuple(self.scalars))
        delta, stores, carries = self._trace_rule(tracer, rounds)
        sums, peaks = self._trace_outcome(tracer, delta, stores)
        for i, (name, dtype, *_) in enumerate(self.columns):
            if rounds and dtype in HALVES and name in stores:
                x = tracer.lift(stores[name])
                stores[name] = rounded(tracer, x, dtype, tracer.position(), carries[STEP], i)
            elif rounds and dtype == "int8":
                noise = uniform(tracer, tracer.position(), carries[STEP], i)
                coded = encoding.encoded(tracer, tracer.lift(stores[name]), noise)
                stores[name], stores[self.block_scales[name]] = coded
        return tracer.program(stores, carries, sums, peaks)

    def _trace_measure(self, tracer: Tracer, more_peaks: Sequence[Real] = ()) -> Program:
        g, sums = tracer.load(".g"), []
        if self.scales:
            scaled = g * tracer.setting(".norm_unit")
            sums.append(scaled * scaled)
        return tracer.program(sums=sums, peaks=[g, *more_peaks])

    def _trace_rule(
        self, tracer: Tracer, decodes: bool
    ) -> tuple[Real, dict[str, Real], dict[str, Real]]:
        """The change to the parameter, the new arrays of state, and the new scalars."""
        rule, name = self.rule, type(self.rule).__name__
        x, g, t = tracer.load(".x"), tracer.load(".g"), tracer.carried(STEP) + 1
        if self.scales:
            g = g * tracer.setting(".clip")
        s = SimpleNamespace()
        keys = [*self.initial, *[AVERAGE] * rule.moves_average]
        for key in keys:
            setattr(s, key, tracer.load(key) if key in self.arrays else tracer.carried(key))
        for key, scale in self.block_scales.items() if decodes else ():
            setattr(s, key, encoding.decoded(tracer, tracer.load(key), tracer.load(scale)))
        with TRACING.set(tracer):
            delta = rule.update(x, -g if self._maximize else g, s, rule.named(t, tracer.setting))
        if not tracer.depends(delta, tracer.setting("lr")):
            raise TypeError(f"{name}.update must return the change to x, with h.lr as its rate")
        if unknown := vars(s).keys() - keys:
            raise TypeError(f"{name}.update sets s.{min(unknown)}, which initial_state lacks")
        stores = {key: value for key, value in vars(s).items() if key in self.arrays}
        return delta, stores, {**vars(s), STEP: t}

    def _trace_outcome(
        self, tracer: Tracer, delta: Real, stores: dict[str, Real]
    ) -> tuple[Sequence[Real], Sequence[Real]]:
        """Store the new parameter and its average. Returns the sums and peaks of the update."""
        stores[".x"] = x = tracer.load(".x") + delta
        if AVERAGE in self.arrays and AVERAGE not in stores:
            stores[AVERAGE] = self._trace_average(tracer, x)
        return (), ()

    def _trace_average(self, tracer: Tracer, x: Real) -> Real:
        return toward(tracer.load(AVERAGE), x, tracer.setting(".share"))


def has_phases(rule: Rule) -> bool:
    """Whether it calls functions of whole arrays."""
    if (found := vars(rule).get("_has_phases")) is None:  # a rule never changes
        formula = Formula(rule, (*rule.hyperparameters(), ".clip", ".share"), "float64")
        found = vars(rule)["_has_phases"] = bool(formula.update(rounds=False).functions)
    return bool(found)
