"""The CUDA driver: devices, their primary contexts, and errors as exceptions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from cute_ir import Target

from ..errors import LaunchError

_FIRST_DRIVER_VERSION = 12000
_SIMULATE_INSTEAD = 'Host arrays run in the simulator when `device="gpu"` is left out.'


@functools.cache
def cuda() -> Any:
    """cuda-python's driver bindings, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise LaunchError(f"running on a GPU needs `pip install cuda-bindings`. {_SIMULATE_INSTEAD}") from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise LaunchError(f"no NVIDIA driver is installed, for CUDA 12 or 13. {_SIMULATE_INSTEAD}") from None
    if status:
        raise LaunchError(f"the NVIDIA driver found no usable GPU ({status.name}). {_SIMULATE_INSTEAD}")
    return driver


def call(function: str, *arguments: Any) -> Any:
    """What the driver function returns beside its status."""
    status, *results = getattr(cuda(), function)(*arguments)
    if status:
        raise failure(function, status)
    return results[0] if len(results) == 1 else results


def address_of(function: str) -> int:
    """Of a function of the driver, for callers to whom the bindings are too slow."""
    return int(call("cuGetProcAddress", function.encode(), _FIRST_DRIVER_VERSION, 0)[0])


def failure(function: str, status: Any) -> LaunchError:
    return LaunchError(f"{function} failed with {status.name}: {cuda().cuGetErrorString(status)[1].decode()}")


@contextlib.contextmanager
def owned(make: str, destroy: str, *arguments: Any) -> Iterator[Any]:
    """A handle from one driver function, given back to another."""
    handle = call(make, *arguments)
    try:
        yield handle
    finally:
        getattr(cuda(), destroy)(handle)


class Device:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = call("cuDeviceGet", ordinal)
        self.context = call("cuDevicePrimaryCtxRetain", self.handle)
        self.name: str = call("cuDeviceGetName", 256, self.handle).partition(b"\0")[0].decode()
        self.multiprocessors = self.attribute("MULTIPROCESSOR_COUNT")
        number = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")
        target = Target.of_card(number)
        if target is None:
            remedy = "Upgrade cute-py" if number > 70 else "It needs sm_70 or newer"
            raise LaunchError(f"the {self.name} is sm_{number}, which runs no target of cute-py. {remedy}.")
        self.chip = Target(number)  # `target` is an older chip's if this one is not listed
        self.target: Target = target

    def attribute(self, name: str) -> int:
        return int(
            call("cuDeviceGetAttribute", getattr(cuda().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self.handle)
        )

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            cuda().cuCtxPopCurrent()


@functools.cache
def device(ordinal: int) -> Device:
    return Device(ordinal)


def default_device() -> Device:
    """The device of this thread's context, or the first."""
    status, handle = cuda().cuCtxGetDevice()
    return device(0 if status else int(handle))


def device_of_address(address: int) -> int:
    if not address:
        return default_device().ordinal
    return int(call("cuPointerGetAttribute", cuda().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address))


def gpu_target() -> str | None:
    """The target of this machine's GPU, such as "sm_90a", or None if there is none."""
    try:
        return default_device().target.name
    except LaunchError:
        return None
