"""One native call that confirms that a lane's tensors lie as they did, and finds its gradients.

It uses torch's stable C interface, and two C++ functions that have no twin there. Where those go
by other names, as on Windows, or the release is untested, every step takes slower checks in Python.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thalweg.backends.torch.internals import IS_TESTED, LIBRARY, implementation
from thalweg.kernels.memory import address, function_address
from thalweg.kernels.native.layout import OBJECT_HEADER, may_borrow
from thalweg.kernels.native.tiers import Routines
from thalweg.kernels.records import TENSOR_GETTERS, Pin, Slot, TensorBindings

ROUTINES = Routines("kernels.native.routines.bind_tensors", bind=1, release=1)
_SYMBOLS = {name: f"aoti_torch_{name}" for name in TENSOR_GETTERS.split()} | {
    "grad": "_ZNK3c1010TensorImpl4gradEv",
    "is_neg": "_ZN2at6native6is_negERKNS_6TensorE",
}


def can_bind(param: Tensor) -> bool:
    """Whether this torch has the functions, and keeps a tensor at the head of its Python object."""
    if not (IS_TESTED and may_borrow() and all(hasattr(LIBRARY, s) for s in _SYMBOLS.values())):
        return False
    return ctypes.c_ssize_t.from_address(id(param) + OBJECT_HEADER).value == implementation(param)


class TensorBinder:
    """For real, dense parameters of one dtype and device. The caller keeps them and the `entries`
    alive, and calls `bind` only while every tensor that those had at the `keys` is alive too.

    `cells` is the table's column for the gradients. `ROUTINES` must have been compiled.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        entries: Sequence[dict[str, Any]],
        keys: Sequence[str],
        gradient_dtype: str,
        cells: NDArray[np.int64],
    ) -> None:
        pins = [Pin(0, 0, id(param), param.data_ptr()) for param in params]
        pins += [Pin(id(e), id(k), id(e[k]), e[k].data_ptr()) for e in entries for k in keys]
        axes = [np.array([*zip(p.shape, p.stride(), strict=True)], np.int64) for p in params]
        slots = [
            Slot(id(p), address(cells[row:]), p.ndim, address(axes[row]), p.numel())
            for row, p in enumerate(params)
        ]
        self._slots, self._pins = (Slot * len(slots))(*slots), (Pin * len(pins))(*pins)
        device = params[0].device
        record = TensorBindings(
            **{field: function_address(getattr(LIBRARY, name)) for field, name in _SYMBOLS.items()},
            dict_item=function_address(ctypes.pythonapi.PyDict_GetItem),
            payload=OBJECT_HEADER,
            strided=_code("layout_strided"),
            dtype=_code(f"dtype_{params[0].dtype}".replace("torch.", "")),
            gradient_dtype=_code(f"dtype_{gradient_dtype}"),
            gradient_itemsize=getattr(torch, gradient_dtype).itemsize,
            device_type=_code(f"device_type_{device.type}"),
            device_index=params[0].get_device() % 2**32,
            pins=ctypes.addressof(self._pins),
            pin_count=len(pins),
            slots=ctypes.addressof(self._slots),
            slot_count=len(slots),
        )
        self._kept = record, axes, keys
        code = ROUTINES.addresses  # called with the GIL, since they borrow references
        kind, place = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p), ctypes.addressof(record)
        self.bind = functools.partial(kind(code["bind"]), ctypes.c_void_p(place))
        """Gives MISFIT, SAME, or CHANGED if a gradient has moved. `release` must follow."""
        self.release = functools.partial(kind(code["release"]), ctypes.c_void_p(place))

    def follow(self, addresses: Sequence[int]) -> None:
        """Where the parameters are from now on."""
        for pin, data in zip(self._pins, addresses, strict=False):
            pin.data = data

    def expect(self, grads: Sequence[Tensor | None]) -> None:
        """Which parameters are to have a gradient."""
        for slot, grad in zip(self._slots, grads, strict=True):
            slot.has_gradient = grad is not None


def _code(name: str) -> int:
    return int(getattr(LIBRARY, f"aoti_torch_{name}")())
