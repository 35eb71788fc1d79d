"""Check torch's tensors and take the addresses of their gradients, through its C interface.

After a backward pass they are out of cache, and Python takes four microseconds for each. A handle
is the address of a word that points to a tensor.
"""

import ctypes

from thalweg.kernels.native.routines.machine import ask, call, words
from thalweg.kernels.records import CHANGED, MISFIT, SAME, Pin, Slot, TensorBindings

__all__ = ["bind", "release"]

_bindings, _pin, _slot = TensorBindings.from_address, Pin.from_address, Slot.from_address
_PIN_SIZE, _SLOT_SIZE = ctypes.sizeof(Pin), ctypes.sizeof(Slot)
_ANSWER, _HELD = TensorBindings.answer.offset, Slot.held.offset


def _get(address: int, getter: int, handle: int) -> int:
    """A getter writes 8 to 64 bits, and nothing if it fails."""
    _bindings(address).answer = 0
    call(getter, handle, address + _ANSWER)
    return _bindings(address).answer


def _fits(address: int, handle: int, dtype: int, place: int) -> bool:
    api, slot = _bindings(address), _slot(place)
    if _get(address, api.get_layout, handle) != api.strided:
        return False
    if _get(address, api.get_dtype, handle) != dtype or ask(api.is_neg, handle) & 1:
        return False
    if _get(address, api.get_device_type, handle) != api.device_type:
        return False
    if _get(address, api.get_device_index, handle) != api.device_index:
        return False
    if _get(address, api.get_dim, handle) != slot.ndim:
        return False
    sizes, strides = _get(address, api.get_sizes, handle), _get(address, api.get_strides, handle)
    for axis in range(slot.ndim):
        length, stride = words(slot.axes)[2 * axis], words(slot.axes)[2 * axis + 1]
        if words(sizes)[axis] != length or (length > 1 and words(strides)[axis] != stride):
            return False
    return True


def bind(address: int) -> int:
    """Hold each gradient, and write its address into its cell."""
    api, outcome = _bindings(address), SAME
    for i in range(api.pin_count):
        pin = _pin(api.pins + i * _PIN_SIZE)
        if pin.owner and ask(api.dict_item, pin.owner, pin.key) != pin.tensor:
            return MISFIT
        if _get(address, api.get_data_ptr, pin.tensor + api.payload) != pin.data:
            return MISFIT
    for i in range(api.slot_count):
        place = api.slots + i * _SLOT_SIZE
        slot = _slot(place)
        param = slot.param + api.payload
        if not _fits(address, param, api.dtype, place):
            return MISFIT
        grad = ask(api.grad, words(param)[0])
        if _get(address, api.is_defined, grad) != slot.has_gradient:
            return MISFIT
        if slot.has_gradient:
            if not _fits(address, grad, api.gradient_dtype, place):
                return MISFIT
            data, before = _get(address, api.get_data_ptr, grad), words(slot.cell)[0]
            end = (_get(address, api.get_storage_offset, grad) + slot.count) * api.gradient_itemsize
            if slot.count and not (data and end <= _get(address, api.get_storage_size, grad)):
                return MISFIT
            call(api.new_tensor_handle, grad, place + _HELD)
            if data != before:
                words(slot.cell)[0], outcome = data, CHANGED
    return outcome


def release(address: int) -> int:
    api = _bindings(address)
    for i in range(api.slot_count):
        slot = _slot(api.slots + i * _SLOT_SIZE)
        if slot.held:
            call(api.delete_tensor_object, slot.held)
            slot.held = 0
    return 0
