"""The memory that other frameworks' kernels may reach: each allocation whose address has been asked for."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..program import Array
from ..session import user_frames


class _Layout(NamedTuple):
    """Of a tensor within its storage. All but the shape is in bytes."""

    itemsize: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_storages: weakref.WeakKeyDictionary[Any, _Layout] = weakref.WeakKeyDictionary()
_arrays: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.Tensor)


def expose(value: Any) -> None:
    """Notes a torch tensor or a NumPy array. Anything else is passed over."""
    if isinstance(value, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        _arrays[id(value)] = value
    elif _is_tensor(value):
        with sys.modules["torch"]._C.DisableTorchFunction():
            if value.is_cpu and value.layout == sys.modules["torch"].strided:
                size = value.element_size()
                strides = tuple(stride * size for stride in value.stride())
                layout = _Layout(size, value.storage_offset() * size, tuple(value.shape), strides)
                _storages[value.untyped_storage()] = layout


def _whole(storage: Any, layout: _Layout) -> Array:
    """The storage, in the shape of its tensor if that fills it."""
    size, item = storage.nbytes(), np.dtype(f"V{layout.itemsize}")
    buffer: Any = (ctypes.c_uint8 * size).from_address(storage.data_ptr())
    buffer.owner, data = storage, np.frombuffer(buffer, np.uint8)
    reach = sum((extent - 1) * stride for extent, stride in zip(layout.shape, layout.strides, strict=True))
    if not layout.offset and reach + item.itemsize == size == item.itemsize * np.prod(layout.shape):
        return np.ndarray(layout.shape, item, data, 0, layout.strides)
    return data if size % item.itemsize else data.view(item)


def address_of(value: Any) -> int | None:
    if _is_tensor(value):
        with sys.modules["torch"]._C.DisableTorchFunction():
            return int(value.data_ptr()) if value.layout == sys.modules["torch"].strided and value.is_cpu else None
    return value.ctypes.data if type(value) is np.ndarray else None


def _variables() -> Iterator[tuple[str, int]]:
    """The script's own names for arrays, for those that no parameter of the kernel points to."""
    for frame in user_frames():
        for name, value in list(frame.f_locals.items()):
            items = enumerate(value[:256]) if type(value) in (list, tuple) else ()
            for label, item in ((name, value), *((f"{name}[{index}]", item) for index, item in items)):
                try:
                    address = address_of(item)
                except RuntimeError:  # a tensor with no memory
                    continue
                if address:
                    yield label, address


def reachable(pointers: Iterable[tuple[str, int]]) -> dict[str, Array]:
    """Every live allocation, named after the `pointers` into it, or else after a variable of the script."""
    # Lists of references are taken at once, while other threads may add to the dictionaries.
    storages = [storage for held in _storages.keyrefs() if (storage := held()) is not None and storage.nbytes()]
    arrays = [_whole(storage, _storages[storage]) for storage in storages]
    arrays += [array for held in _arrays.valuerefs() if (array := held()) is not None and array.size]
    named, variables = list(pointers), list(_variables())
    memory: dict[str, Array] = {}
    spans = [(array, *byte_bounds(array)) for array in arrays]
    spans.sort(key=lambda span: not any(span[1] <= at < span[2] for _, at in named))  # parameters keep their names
    for array, low, high in spans:
        inside = [(name, at) for name, at in named if low <= at < high]
        inside = inside or [(name, at) for name, at in variables if low <= at < high][:1]
        at_start = [name for name, at in inside if at == low]
        name = " = ".join(dict.fromkeys(at_start)) or (f"storage of {inside[0][0]}" if inside else "an unnamed array")
        while name in memory:
            name += "'"
        memory[name] = array
    return memory
