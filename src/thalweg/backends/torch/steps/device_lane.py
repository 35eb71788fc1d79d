"""A lane whose table, counts and kernels are on a GPU."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thalweg.backends.torch.groups import GroupSettings
from thalweg.backends.torch.steps.table_lane import TableLane
from thalweg.backends.torch.steps.transfers import Mirror
from thalweg.kernels.triton import listing, passes
from thalweg.optimizer.formula import Formula
from thalweg.rules.options import TINY

LAUNCH = {"num_warps": 4, "enable_fp_fusion": False}
"""Fused multiplications would round otherwise than the CPU does, and memory is the limit anyway."""

_MOST_MEASURING_PROGRAMS = 4096


def setting_names(tuning: GroupSettings) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*passes.DECIDED, *tuning.coefficients.names)))


class DeviceLane(TableLane):
    """Its plan supplies `settings`, the group's row of them on the device."""

    settings: Tensor

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.visits_rows = False

    def measure(self, partials: Tensor, load: Tensor) -> None:
        """`partials` has a row for each of `programs`."""
        if self.programs:
            clips = self.tuning.rule.max_grad_norm is not None
            inputs = self.mirror.tensor, self._blocks, len(self._blocks)
            passes.measure[(self.programs,)](
                *inputs, partials, load, self.limit, TINY["float64"], clips, self._loop, **LAUNCH
            )

    def _formula(self) -> Formula:
        formula = super()._formula()
        formula.settings, formula.scales = setting_names(self.tuning), True
        return formula

    def _compile(self) -> NDArray[np.float64]:
        program, device, rows = self.formula.update(), self.kind.device, len(self.params)
        self._once, self._loop = listing.once(program), listing.loop(program)
        self.mirror = Mirror(self.table.words, device)
        counts = -(-np.array(self.table.sizes) // passes.BLOCK.value)
        owners = np.repeat(np.arange(rows), counts)
        places = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        self._blocks = torch.tensor(np.stack([owners, places], 1), dtype=torch.int32, device=device)
        self.programs = min(len(owners), _MOST_MEASURING_PROGRAMS)
        terms = len(program.shared_terms())
        self._shared = torch.zeros(rows, terms, dtype=torch.float64, device=device)
        return np.zeros((rows, len(program.carried)))

    def _scalars(self) -> Tensor:
        self._carried = torch.tensor(self.carried, device=self.kind.device)
        return self._carried

    def _share(self) -> Tensor:
        return self.settings[passes.DECIDED.index(".share")]

    def _table_changed(self) -> None:
        self.mirror.is_stale = True

    def _launch(self) -> None:
        table, rows, shared = self.mirror.tensor, len(self.params), self._shared
        grid = (-(-rows // passes.ROWS.value),)
        passes.prepare[grid](
            table, rows, self.settings, self._carried, shared, self._once, **LAUNCH
        )
        if self.programs:
            grid = (len(self._blocks),)
            passes.update[grid](table, self._blocks, self.settings, shared, self._loop, **LAUNCH)
