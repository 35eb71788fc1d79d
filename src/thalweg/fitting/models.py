"""The linear algebra of a Jacobian that is dense, sparse or an operator, by LAPACK and SciPy.

Each works on J with its columns scaled to length 1. The normal equations serve only where their
condition, which is the square of J's, leaves enough digits.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
from scipy.linalg import blas, lapack
from scipy.sparse.linalg import LinearOperator, cg, splu

from thalweg.kernels.memory import Vector

_WORST_CONDITION = 1e10
"""Of normal equations that are used."""
_BLOCK = 1 << 20
"""Entries of J that are factored at a time."""
_PROBES = 16


class Model(ABC):
    """`factor` takes the free variables and their damping, for `solve` and `leverage`."""

    norms: Vector
    solve: Callable[[Vector], Vector]

    def __init__(self, jacobian: Any) -> None:
        self.jacobian = jacobian

    @staticmethod
    def of(jacobian: Any) -> Model:
        if isinstance(jacobian, np.ndarray):
            return DenseModel(jacobian)
        return SparseModel(jacobian) if scipy.sparse.issparse(jacobian) else OperatorModel(jacobian)

    @abstractmethod
    def factor(self, free: Vector, damping: Vector) -> None: ...

    @abstractmethod
    def leverage(self) -> float:
        """About the largest eigenvalue of the inverse that `solve` applies."""

    def times(self, step: Vector) -> Vector:
        """J step, for J as it was given."""
        return np.asarray(self.jacobian @ step)

    def pull(self, residuals: Vector) -> Vector:
        """Jᵀ residuals."""
        return np.asarray(self.jacobian.T @ residuals)

    def gram_times(self, step: Vector) -> Vector:
        return self.pull(self.times(step))

    def triangle(self) -> Any:
        """The R of a QR factorisation."""
        rows, size = self.jacobian.shape
        found, height = np.zeros((size, size)), max(_BLOCK // size, size)
        for start in range(0, rows, height):
            found = _stacked(found, self._rows(slice(start, start + height)) * self._units())
        return found

    def _rows(self, which: slice) -> Any:
        return self.jacobian[which]

    def _units(self) -> Vector:
        return np.divide(1, self.norms, out=np.zeros_like(self.norms), where=self.norms > 0)


class DenseModel(Model):
    """It keeps to SciPy's BLAS: NumPy has another, whose idle threads would spin against these."""

    def __init__(self, jacobian: Any) -> None:
        self._is_by_rows = not jacobian.flags.f_contiguous
        super().__init__(np.ascontiguousarray(jacobian) if self._is_by_rows else jacobian)
        self._stored = self.jacobian.T if self._is_by_rows else jacobian
        self._gram = blas.dsyrk(1.0, self._stored, trans=not self._is_by_rows)  # its upper half
        self.norms = np.sqrt(self._gram.diagonal())
        self._gram *= (units := self._units())
        self._gram *= units[:, None]
        self._triangle: Any = None

    def factor(self, free: Vector, damping: Vector) -> None:
        if (root := self._cholesky(free, damping)) is None:
            if self._triangle is None:
                self._triangle = super().triangle()
            root = _stacked(np.diag(np.sqrt(damping)), self._triangle[:, free])
        self._root = root
        self.solve = lambda v: blas.dtrsv(root, blas.dtrsv(root, v, trans=1))

    def leverage(self) -> float:
        return float(np.square(lapack.dtrtri(self._root)[0]).sum())

    def times(self, step: Vector) -> Vector:
        return np.asarray(blas.dgemv(1.0, self._stored, step, trans=self._is_by_rows))

    def pull(self, residuals: Vector) -> Vector:
        return np.asarray(blas.dgemv(1.0, self._stored, residuals, trans=not self._is_by_rows))

    def gram_times(self, step: Vector) -> Vector:
        step, triangle = self.norms * step, self._triangle
        if triangle is None:
            return np.asarray(self.norms * blas.dsymv(1.0, self._gram, step))
        return np.asarray(self.norms * blas.dtrmv(triangle, blas.dtrmv(triangle, step), trans=1))

    def triangle(self) -> Any:
        size = len(self.norms)
        root = self._cholesky(np.arange(size), np.zeros(size))
        return super().triangle() if root is None else root

    def _cholesky(self, free: Vector, damping: Vector) -> Any:
        gram = self._gram if len(free) == len(self._gram) else self._gram[free][:, free]
        matrix = np.array(gram, order="F")
        matrix.flat[:: len(free) + 1] += damping
        root, failure = lapack.dpotrf(matrix, overwrite_a=True)
        is_safe = damping.min() * _WORST_CONDITION > 0.01
        if failure or not (is_safe or lapack.dtrcon(root)[0] ** 2 * _WORST_CONDITION > 1):
            return None
        return root


class SparseModel(Model):
    def __init__(self, jacobian: Any) -> None:
        super().__init__(scipy.sparse.csr_array(jacobian, dtype=float))
        matrix = self.jacobian
        matrix.sum_duplicates()
        self.norms = np.sqrt(np.bincount(matrix.indices, matrix.data**2, matrix.shape[1]))
        self._scaled = (matrix @ scipy.sparse.diags_array(self._units())).tocsc()
        # One row that touches every variable would fill the normal equations.
        self._has_long_rows = (
            np.square(np.diff(matrix.indptr), dtype=float).sum() > 200 * matrix.nnz
        )

    def factor(self, free: Vector, damping: Vector) -> None:
        scaled = self._scaled if len(free) == len(self.norms) else self._scaled[:, free]
        self._size, diagonal = len(free), scipy.sparse.diags_array(damping)
        if not self._has_long_rows:
            try:
                normal = (scaled.T @ scaled + diagonal).tocsc()
                self.solve = splu(normal, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}).solve
                if damping.min() * _WORST_CONDITION > 1 or self.leverage() < _WORST_CONDITION:
                    return
            except RuntimeError:  # it is singular to rounding
                pass
        # The augmented system has J's own condition, at a weight near J's least singular value.
        rows, weight = scaled.shape[0], max(float(np.sqrt(damping.min())), 1e-8)
        blocks = [[weight * scipy.sparse.eye_array(rows), scaled], [scaled.T, diagonal / -weight]]
        factors = splu(scipy.sparse.block_array(blocks, format="csc"))
        self.solve = lambda v: factors.solve(np.r_[np.zeros(rows), v / -weight])[rows:]

    def leverage(self) -> float:
        once = self.solve(np.random.default_rng(0).standard_normal(self._size))
        return float(np.linalg.norm(self.solve(once / np.linalg.norm(once))))

    def _rows(self, which: slice) -> Any:
        return self.jacobian[which].toarray()


class OperatorModel(Model):
    """Its columns' lengths are estimates, and its steps come from conjugate gradients."""

    def __init__(self, jacobian: Any) -> None:
        super().__init__(jacobian)
        rng, rows = np.random.default_rng(0), jacobian.shape[0]
        squares = sum(np.square(jacobian.T @ rng.standard_normal(rows)) for _ in range(_PROBES))
        self.norms, self._has_converged = np.sqrt(squares / _PROBES), True

    def factor(self, free: Vector, damping: Vector) -> None:
        units, whole = self._units()[free], np.zeros(len(self.norms))

        def times(v: Vector) -> Vector:
            whole[free] = units * v
            return np.asarray(units * self.gram_times(whole)[free] + damping * v)

        def solve(v: Vector) -> Vector:
            found, failure = cg(normal, v, rtol=1e-9, maxiter=min(100 + 5 * len(v), 5000))
            self._has_converged = not failure
            return np.asarray(found)

        normal = LinearOperator((len(free),) * 2, times, dtype=float)
        self.solve, self._size = solve, len(free)

    def leverage(self) -> float:
        """Infinite if the iteration cannot resolve J, so that no verdict rests on it."""
        once = self.solve(np.random.default_rng(0).standard_normal(self._size))
        return float(np.linalg.norm(once)) if self._has_converged else np.inf

    def triangle(self) -> Any:
        whole = DenseModel(self.jacobian @ np.eye(len(self.norms)))
        return whole.triangle() * whole.norms * self._units()


def _stacked(triangle: Any, below: Any) -> Any:
    """The R of an upper triangle above another matrix."""
    return lapack.dtpqrt(0, min(32, len(triangle)), triangle, below)[0]
