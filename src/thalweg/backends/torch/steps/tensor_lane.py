"""Lanes that step with torch's own operations, on any device."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thalweg.backends.torch import tensors
from thalweg.backends.torch.groups import STEPS
from thalweg.backends.torch.internals import foreach
from thalweg.backends.torch.steps.blocks import Decoded
from thalweg.backends.torch.steps.foreach import run
from thalweg.backends.torch.steps.lane import Lane, coalesced
from thalweg.backends.torch.steps.pieces import PIECE, STACK_ON_A_CPU, Widened, bundles, pieces
from thalweg.backends.torch.steps.whole import TensorWhole
from thalweg.backends.torch.tensors import has_values, local, local_gradient, reals
from thalweg.program.interpret import compute, evaluate

_LARGE = 1 << 13


class TensorLane(Lane):
    """`_foreach` operations, over all the parameters that have taken the same number of steps."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._dtype = getattr(torch, self.formula.dtype)
        self._pinned = self._places()
        self._grads: dict[int, Tensor] = {}
        self._visited: dict[int, Tensor] = {}

    def _prepare(self) -> NDArray[Any]:
        """Other libraries move all state to the device, which may have no float64."""
        self._program = self.formula.update(rounds=False)
        dtype = np.float64 if tensors.has_float64(self.kind.device) else np.float32
        return np.zeros((len(self.params), len(self.formula.scalars)), dtype)

    def take(self) -> bool:
        if self._lost or self._places() != self._pinned:
            return False
        for row, grad in enumerate(map(local_gradient, self.params)):
            if grad is not None and grad.layout != torch.strided:
                if self.visits_rows and not self.rows_coast:
                    self._visited[row], grad = coalesced(grad)
                else:
                    grad = grad.to_dense()
            if grad is not None:
                self._grads[row] = reals(grad.resolve_conj())
        return True

    @torch.no_grad()
    def measure(self) -> tuple[float, float]:
        """The gradient's sum of squares, if it is clipped, and its largest element."""
        grads = [grad for grad in self._grads.values() if grad.numel() and has_values(grad)]
        if not grads:
            return 0.0, 0.0
        norms = _largest_of_each(grads)
        if self.formula.scales:
            if (unit := self.tuning.coefficients[".norm_unit"]) != 1:
                grads = [grad.to(self._dtype) * unit for grad in grads]
            wide = torch.promote_types(self._dtype, grads[0].dtype)
            norms += foreach("norm")(grads, 2, dtype=wide)
        largest, lengths = np.split(np.array(torch.stack(norms).tolist()), [len(grads)])
        with np.errstate(over="ignore"):
            return float(lengths @ lengths), float(largest.max())

    def update(self) -> None:
        cohorts: dict[tuple[float, ...], list[int]] = {}
        for row, carried in enumerate(self.carried.tolist()):
            if row in self._grads:
                cohorts.setdefault(tuple(carried), []).append(row)
            if row not in self._grads or row in self._visited:
                self._average_the_rest(row, self._visited.get(row))
        for carried, rows in cohorts.items():
            sources: Any = {"setting": self.tuning.coefficients.array, "carried": np.array(carried)}
            with np.errstate(all="ignore"):
                shared = evaluate(self._program, partial(compute, np), np.float64, sources)
            self._step(rows, shared)
            self.carried[rows] = [shared[i] for i in self._program.carries]

    def release(self) -> None:
        self._grads, self._visited = {}, {}

    @torch.no_grad()
    def _step(self, rows: list[int], shared: dict[int, Any]) -> None:
        columns = range(2 + len(self.array_keys))
        wholes = [[self._whole(row, i) for i in columns] for row in rows]
        members = [
            [t if i == 1 else self._part(row, t) for i, t in enumerate(own)]
            for row, own in zip(rows, wholes, strict=True)
        ]
        if self.scale_keys or self._program.functions:  # which need each parameter entire
            sizes = [self.params[row].numel() for row in rows]
            for which in bundles(
                sizes, STACK_ON_A_CPU if self.kind.device.type == "cpu" else PIECE
            ):
                piece = list(map(list, zip(*members[which], strict=True)))
                self._step_piece(piece, shared, rows[which])
        else:
            for piece in pieces(members):
                self._step_piece(piece, shared, [])
        for row, own, member in zip(rows, wholes, members, strict=True):
            for i, _ in self._program.stores if row in self._visited else ():
                own[i][tuple(self._visited[row])] = member[i]

    def _step_piece(
        self, piece: list[list[Tensor]], shared: dict[int, Any], rows: list[int]
    ) -> None:
        program, step = self._program, int(self.tuning.group[STEPS])
        entries, copies = [self.entries[row] for row in rows], dict[int, Widened | Decoded]()
        for i, own in enumerate(piece):
            if key := self.scale_keys.get(i):
                copies[i] = Decoded(own, [local(entry[key]) for entry in entries], self._dtype)
            elif own[0].dtype != self._dtype:
                copies[i] = Widened(own, self._dtype)
        columns = [copies[i].views if i in copies else own for i, own in enumerate(piece)]
        if program.functions:
            whole = TensorWhole([self.params[row] for row in rows], entries, self._dtype)
            run(program, shared, columns, whole.call)
            whole.slots.store()
        else:
            run(program, shared, columns)
        for i in copies.keys() & dict(program.stores):
            copies[i].store(step, i)

    def _whole(self, row: int, column: int) -> Tensor:
        if column == 1:
            return self._grads[row]
        tensor = self.entries[row][self.array_keys[column - 2]] if column else self.params[row]
        return reals(local(tensor))

    def _part(self, row: int, whole: Tensor) -> Tensor:
        return whole[tuple(self._visited[row])] if row in self._visited else whole

    def _places(self) -> list[Any]:
        places = [t.data_ptr() if type(t) is Tensor else id(t) for t in self._state()]
        return [*places, *((p.dtype, p.device, p.shape) for p in self.params)]


def _largest_of_each(grads: list[Tensor]) -> list[Tensor]:
    """On a CPU, torch finds both extremes of a large tensor ten times faster than this norm."""
    if not grads[0].is_cpu or max(map(Tensor.numel, grads)) < _LARGE:
        return list(foreach("norm")(grads, torch.inf))
    return [most.maximum(-least) for least, most in map(torch.aminmax, grads)]


class DifferentiableLane(TensorLane):
    """One operation at a time, out of place, so that autograd can follow the step."""

    def _step(self, rows: list[int], shared: dict[int, Any]) -> None:
        def number(value: Any) -> Tensor:
            return torch.as_tensor(value, dtype=precision, device="cpu").reshape(())

        precision = torch.float64 if tensors.has_float64(self.kind.device) else torch.float32
        program, tuning = self._program, self.tuning
        settings = [number(tuning.given(name)) for name in program.settings]
        for row in rows:
            wholes = [self._whole(row, column) for column in range(len(program.columns))]
            loads = [tensor.to(self._dtype, copy=True) for tensor in wholes]
            carried = list(map(number, self.carried[row].tolist()))
            sources = {"setting": settings, "carried": carried, "load": loads}
            values = evaluate(program, partial(compute, _Smooth()), number, sources)
            for column, i in program.stores:
                wholes[column].copy_(values[i])


class _Smooth:
    """torch, but for a root whose slope at zero is zero, so that a zero gradient gives no NaN."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def sqrt(self, x: Tensor) -> Tensor:
        return torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt())
