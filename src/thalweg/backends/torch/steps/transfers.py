"""Small copies between the host and a device, for which neither waits."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def is_capturing(device: torch.device) -> bool:
    """Whether work is being recorded into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Mirror:
    """A device's copy of an array. Set `is_stale` when the array changes."""

    def __init__(self, array: NDArray[Any], device: torch.device) -> None:
        self._source = torch.from_numpy(array)
        self.tensor = torch.empty_like(self._source, device=device)
        self.is_stale = True
        self._captured: list[Tensor] = []

    def send(self, capturing: bool) -> None:
        """A graph sends its own contents at each replay, so after one, nothing is assumed."""
        if self.is_stale or capturing or self._captured:
            # A snapshot, since the device may be steps behind. torch frees it once it is read.
            staged = self._source.pin_memory() if self.tensor.is_cuda else self._source
            self.tensor.copy_(staged, non_blocking=True)
            self.is_stale = False
            if capturing:
                self._captured.append(staged)


class Watch:
    """The host's view of a few integers on a device, as they were a step or more ago."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.tensor = torch.zeros(size, dtype=torch.int64, device=device)
        self._landing = torch.zeros(
            size, dtype=torch.int64, device="cpu", pin_memory=self.tensor.is_cuda
        )
        self._event = torch.Event(device) if self.tensor.is_cuda else None
        self._is_under_way = False

    def ask(self) -> None:
        if not self._is_under_way:
            self._landing.copy_(self.tensor, non_blocking=True)
            self._is_under_way = True
            if self._event is not None:
                self._event.record(torch.accelerator.current_stream(self.tensor.device))

    def arrived(self) -> list[int] | None:
        """What was asked for, if it has come."""
        if not self._is_under_way or (self._event is not None and not self._event.query()):
            return None
        self._is_under_way = False
        return self._landing.tolist()
