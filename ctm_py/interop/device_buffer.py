"""An array in a GPU's memory, for programs that use no framework."""

from __future__ import annotations

import math
import numbers
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cute_ir.errors import KernelError
from cute_ir.types.dtypes import as_dtype
from cute_ir.types.hints import DTypeLike

from ..errors import LaunchError
from . import driver


def _free(device: driver.Device, address: int) -> None:
    """Statuses are dropped, since after a kernel's fault every call fails, and the fault has been reported."""
    api = driver.cuda()
    api.cuCtxPushCurrent(device.context)
    api.cuCtxSynchronize()  # a kernel on any stream may still use it
    api.cuMemFree(address)
    api.cuCtxPopCurrent()


class DeviceBuffer:
    """A row-major array of zeros on a GPU. Kernels and the library take it, and `ctm.empty` makes more like it.

    Making it, copying and freeing it each wait for all of that GPU's work. It is freed with its last reference.
    """

    def __init__(self, shape: int | Sequence[int], dtype: DTypeLike, device: int | None = None) -> None:
        extents = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        if not all(isinstance(extent, numbers.Integral) and extent >= 0 for extent in extents):
            raise LaunchError(f"a DeviceBuffer's shape is integers of at least 0, not {shape!r}")
        try:
            element = as_dtype(dtype)
        except KernelError as error:
            raise LaunchError(f"{error.cause}. {error.remedy}") from None
        self.shape, self.dtype = tuple(map(int, extents)), element.numpy
        self.nbytes: int = math.prod(self.shape) * self.dtype.itemsize
        if self.nbytes >= 1 << 63:
            raise LaunchError(f"a DeviceBuffer of the shape {self.shape} exceeds any GPU's memory")
        self._device = driver.default_device() if device is None else driver.device(device)
        with self._device.current():
            size = max(self.nbytes, 1)  # even an empty one has an address, which tells its device
            self.address = int(driver.call("cuMemAlloc", size))
            weakref.finalize(self, _free, self._device, self.address).atexit = False
            self._between_waits("cuMemsetD8", self.address, 0, size)

    @staticmethod
    def from_host(array: ArrayLike, device: int | None = None) -> DeviceBuffer:
        """A copy of anything that NumPy takes for an array."""
        host = np.asarray(array)
        buffer = DeviceBuffer(host.shape, host.dtype, device)
        buffer.copy_from(host)
        return buffer

    @property
    def device(self) -> int:
        return self._device.ordinal

    def _between_waits(self, function: str, *arguments: int) -> None:
        with self._device.current():
            driver.call("cuCtxSynchronize")
            driver.call(function, *arguments)
            driver.call("cuCtxSynchronize")

    def copy_from(self, array: ArrayLike) -> None:
        """Overwrites it with a host array of the same shape and type."""
        host = np.asarray(array, order="C")
        if (host.shape, host.dtype) != (self.shape, self.dtype):
            raise LaunchError(f"{self!r} cannot take an array of the shape {host.shape} and the type {host.dtype}")
        if self.nbytes:
            self._between_waits("cuMemcpyHtoD", self.address, host.ctypes.data, self.nbytes)

    def to_host(self) -> NDArray[Any]:
        """A new NumPy array with what it holds once the kernels launched so far have ended."""
        host = np.empty(self.shape, self.dtype)
        if self.nbytes:
            self._between_waits("cuMemcpyDtoH", host.ctypes.data, self.address, self.nbytes)
        return host

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": (self.address, False)}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets memory of its own."""
        return DeviceBuffer.from_host, (self.to_host(), self.device)

    def __repr__(self) -> str:
        return f"DeviceBuffer({self.shape}, {self.dtype}, device={self.device})"
