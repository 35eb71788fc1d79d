"""Keep the scales of a quasi-Newton model, of its probes and of finite differences in step."""

import math

import numpy as np

from thalweg.kernels.memory import Vector
from thalweg.probes.lines import finite
from thalweg.probes.survey import Finding
from thalweg.quasi_newton import scales
from thalweg.quasi_newton.dense import Dense
from thalweg.quasi_newton.line_search import unit_scale
from thalweg.quasi_newton.space import Space
from thalweg.solver.landscape import Landscape
from thalweg.solver.stationarity import FEW

_UNLIKE = 1e3
"""A ratio between components of the first gradient that casts doubt on the variables' units."""
_GROWTH = 4


class Scaling:
    """It has no state of its own: the scales are the space's."""

    def __init__(self, space: Space, landscape: Landscape) -> None:
        self._space, self._landscape = space, landscape

    def unit_scale(self) -> float:
        """That of a first step of length 1, whatever the scale of the objective."""
        space = self._space
        if not space.grad_norm > 0:
            return 1.0
        g = self._landscape.projected(space.x, space.g) / space.grad_norm
        length = math.sqrt(np.square(g, out=g).sum())
        return float(min(unit_scale(space.grad_norm, length), 1e290))

    def has_odd_units(self, value: float) -> bool:
        """Among many variables, some are bound to have tiny slopes by chance."""
        landscape, x = self._landscape, self._space.x
        g = np.abs(landscape.projected(x, self._space.g)[:: x.size // scales.SAMPLE | 1])
        if not len(g := np.sort(g[g > 0])):
            return False
        if x.size > FEW:
            return bool(g[-1 - len(g) // 10] / _UNLIKE**2 > g[len(g) // 10])
        is_unit_short = g[-1] < abs(value) / _UNLIKE or landscape.eps * np.abs(x).max() > 1e-3
        return bool(is_unit_short or g[-1] / _UNLIKE > g[0])

    def adopt(self, finding: Finding, is_stuck: bool) -> None:
        """Give the model as much of a finding as it can hold."""
        space, inverse = self._space, finding.inverse
        if inverse is None:
            (self.rescale if is_stuck else self.rescale_if_unlike)(finding.curvatures)
            return
        if isinstance(space, Dense):
            if len(unknown := (inverse.diagonal() == 0).nonzero()[0]):
                inverse[unknown, unknown] = finite(space.widths[unknown] ** 2)
            space.assume(inverse)
        else:
            self.rescale(finding.curvatures)
        if finding.step is not None:
            space.aim_along(finding.step)

    def rescale(self, curvatures: Vector) -> None:
        """Start the model afresh, from each variable's curvature or from none."""
        x = self._space.x
        if not curvatures.ndim:
            self._space.restart(self.unit_scale(), np.ones_like(x))
            return
        with np.errstate(all="ignore"):
            widths = scales.filled((curvatures**-0.5).astype(x.dtype, copy=False))
        # Variables that pull the same way overshoot if each goes to its own minimum.
        self._space.restart(x.size**-0.5, widths)

    def rescale_if_unlike(self, curvatures: Vector) -> bool:
        with np.errstate(all="ignore"):
            change = np.atleast_1d(curvatures**-0.5 / self._space.widths)
            change[change == math.inf] = math.nan
            has_outlier = np.fmax.reduce(change) > 1e3 * np.fmin.reduce(change)
            is_unlike = bool(has_outlier or scales.are_unlike(change))
        if is_unlike:
            del change
            self.rescale(curvatures)
        return is_unlike

    def forward_error(self, has_whole_model: bool) -> float:
        """The fall that the bias of forward differences would promise at a minimum."""
        space, differences = self._space, self._landscape.differences
        assert differences is not None
        if not (has_whole_model and space.has_curvature):
            return 1e3 * self._landscape.size * differences.noise
        error, variances = differences.error, space.inverse_hessian().diagonal()
        return float(np.einsum("i,i,i", error, variances, error)) / 2

    def limit_first_trial(self, value: float, stride: float) -> float:
        """Differences across jumps can aim far away, where a simulator may never return. So a
        first trial outgrows the last step's `stride` only so fast; the search can still go further.

        A stride is Σ cᵢ dᵢ² over the variables' curvatures. Returns that of the trial.
        """
        space = self._space
        assert isinstance(space, Dense)
        space.promise()  # which aims
        most = max(abs(value) + self._landscape.gain(value), _GROWTH**2 * stride)
        wanted = self._stride()
        if not 0 < 1.1 * most < wanted < math.inf:
            return wanted
        space.aim_along(space.d * math.sqrt(most / wanted))
        return self._stride()

    def _stride(self) -> float:
        differences, d = self._landscape.differences, self._space.d
        assert differences is not None
        return float(np.einsum("i,i,i", differences.curvatures, d, d))
