"""One fit's block of memory, and the generator that carries its requests to the objective."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from thalweg import snapshot
from thalweg.asking import Asking, JacobianRequest, ResidualRequest
from thalweg.box import Box
from thalweg.fitting import frame
from thalweg.fitting.frame import DIFFERENCES, HEAD, JACOBIAN, READY, ROWS, START, TRIAL, Fit
from thalweg.kernels.memory import Vector, address
from thalweg.kernels.native.tiers import Routines
from thalweg.loading import LOADING

if TYPE_CHECKING:
    from thalweg.fitting.pattern import Pattern

ROUTINES = Routines("fitting.routines.marquardt", advance=1, invert=3, lay_out=3)
POOL_ROUTINES = Routines("fitting.routines.pool", serve=2, turn=1)

_STATE = {name: name for name in frame.STATE.split()}
_VECTORS = {
    "origin": frame.ORIGIN,
    "scale": frame.SCALE,
    "pressed": frame.PRESSED,
    "ahead": frame.AHEAD,
    "behind": frame.BEHIND,
    "column_error": frame.ERROR,
    "bold": frame.BOLD,
    "length": frame.LENGTH,
    "extent": frame.EXTENT,
    "measured_norm": frame.MEASURED_NORM,
}


class Derivatives(NamedTuple):
    """Where a fit's Jacobians come from, and the precision of its residuals."""

    eps: float
    are_given: bool
    are_central: bool = False
    pattern: Pattern | None = None


class Machine:
    """`vectors` has the rows that `frame` names."""

    def __init__(
        self,
        x: Vector,
        residuals: Vector,
        box: Box | None,
        derivatives: Derivatives,
        is_strict: bool = False,
    ) -> None:
        size, rows = x.size, residuals.size
        is_tiny = frame.is_tiny(size, rows) and derivatives.pattern is None
        self._block = block = np.zeros(frame.words_for(size, rows * is_tiny))
        self._address = start = address(block)
        routines = (is_tiny and ROUTINES.compiled()) or ROUTINES.interpreted()
        routines.lay_out(start, size, rows)
        self._routines, self.fit = routines, Fit.from_address(start)
        fit, end = self.fit, HEAD + ROWS * size
        fit.eps, fit.has_jacobian, fit.is_central = derivatives[:3]
        fit.is_strict, fit.is_single = is_strict, x.itemsize == 4
        fit.is_checked = derivatives.are_given or derivatives.pattern is not None
        self.vectors = v = block[HEAD:end].reshape(ROWS, size)
        v[frame.X] = x
        v[frame.LOWER], v[frame.UPPER] = (box.lower, box.upper) if box else (-np.inf, np.inf)
        self._remote = None
        if is_tiny:
            self._points = block[end : end + 2 * size * size].reshape(-1, size)
            self._answers = block[-2 * size * rows :].reshape(-1, rows)
            self._answers[0] = residuals
        else:
            with LOADING:
                from thalweg.fitting.remote import Remote

            self._remote = Remote(v, residuals, derivatives.pattern)
            fit.remote = id(self._remote)

    def run(self) -> Asking[None]:
        """Until a point has been judged: the start, a new one, or the same one again."""
        advance, start, fit, remote = self._routines.advance, self._address, self.fit, self._remote
        while (request := advance(start)) != READY:
            if request == JACOBIAN:
                self._take_jacobian((yield JacobianRequest(self.vectors[frame.X].copy())))
            elif remote is None:
                count = fit.count
                yield ResidualRequest(self._points[:count].copy(), self._answers, request == TRIAL)
            elif request == DIFFERENCES:
                yield from remote.differences()
            else:
                point, out = self.vectors[frame.POINT, None].copy(), np.empty((1, fit.rows))
                yield ResidualRequest(point, out, True)
                remote.trial = out[0]

    @property
    def jacobian(self) -> Any:
        """At the point that was last judged."""
        if self._remote:
            return self._remote.jacobian
        return self._part(self.fit.columns, self.fit.size, self.fit.rows).T

    def triangle(self) -> Any:
        """The R of that Jacobian's QR factorisation, with its columns scaled to length 1."""
        if self._remote:
            return self._remote.model.triangle()
        return self._part(self.fit.factor, self.fit.size, self.fit.size).T

    def covariance(self, by_scatter: bool) -> Any:
        """Of a tiny fit whose free variables are all determined; or else None."""
        if self._remote:
            return None
        out = np.empty((self.fit.size,) * 2)
        return out if self._routines.invert(self._address, address(out), int(by_scatter)) else None

    def snapshot(self) -> snapshot.Snapshot:
        """Of a point that has been judged. It holds no Jacobian, which is asked for again."""
        vectors = {key: self.vectors[row].copy() for key, row in _VECTORS.items()}
        return snapshot.take(self.fit, _STATE) | vectors

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Into a new machine at the saved point, whose first `run` comes to the saved state."""
        snapshot.put_back(self.fit, _STATE, saved, signed="")
        for key, row in _VECTORS.items():
            snapshot.fill(self.vectors[row], saved[key], key)
        self.fit.request, self.fit.is_replay = START, 1

    def _take_jacobian(self, jacobian: Any) -> None:
        if self._remote:
            self._remote.jacobian = jacobian
        else:
            is_dense = isinstance(jacobian, np.ndarray)
            self.jacobian[:] = jacobian if is_dense else jacobian @ np.eye(self.fit.size)

    def _part(self, at: int, rows: int, columns: int) -> Any:
        first = (at - self._address) // 8
        return self._block[first : first + rows * columns].reshape(rows, columns)
