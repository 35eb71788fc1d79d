"""The quasi-Newton methods, as values."""

from thalweg.quasi_newton.line_search import Wolfe
from thalweg.settings import OPEN_FRACTION, SWITCH, Range, Settings, setting

SHORT_MEMORY, MAX_MEMORY = 10, 1000
MAX_DENSE_VARIABLES = 20_000

MEMORY = Range(f"a whole number from 1 to {MAX_MEMORY}", lambda v: 1 <= v <= MAX_MEMORY, True)


class _Searching(Settings):
    c1: float = setting(OPEN_FRACTION, default=Wolfe().c1, kw_only=True)
    c2: float = setting(OPEN_FRACTION, default=Wolfe().c2, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.c1 >= self.c2:
            raise ValueError(f"c1 must be less than c2, but they are {self.c1} and {self.c2}")


class LBFGS(_Searching):
    """Limited-memory BFGS, with or without bounds.

    This is the L-BFGS-B of Byrd, Lu, Nocedal and Zhu (1995), with the projection of Morales and
    Nocedal (2011). `memory` is the number of steps that its model of the curvature rests on. By
    default that is as many as pay: all of them for few variables, and ten for millions.
    `c1` and `c2` are the constants of the Wolfe conditions.
    """

    memory: int | None = setting(MEMORY.or_none, default=None)

    def sized(self, variables: int, bounded: bool) -> LBFGS | BFGS:
        """The method that runs. A dense model costs n² a step, and more with bounds."""
        if self.memory is not None:
            return self
        if variables <= (200 if bounded else 1000):
            return BFGS(c1=self.c1, c2=self.c2)
        return LBFGS(30 if variables <= 30_000 else SHORT_MEMORY, c1=self.c1, c2=self.c2)


class BFGS(_Searching):
    """BFGS with a dense estimate of the inverse Hessian, for up to 20,000 variables.

    `self_scaling` enlarges the whole estimate before an update whenever the last step shows it to
    be too small, which plain updates are slow to mend (Oren and Luenberger, 1974; Al-Baali, 1998).
    """

    self_scaling: bool = setting(SWITCH, default=True)

    def sized(self, variables: int, bounded: bool) -> BFGS:
        return self

    def require_fit(self, variables: int) -> None:
        if variables > MAX_DENSE_VARIABLES:
            raise ValueError(
                f"BFGS would need {8 * variables**2 / 1e9:,.1f} GB for {variables:,} variables, "
                f"and takes at most {MAX_DENSE_VARIABLES:,}; LBFGS needs "
                f"{8 * 30 * variables / 1e6:,.0f} MB"
            )
