"""The quickest ways to a framework's allocator and current stream, for calls that are replayed."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cute_ir.types.dtypes import DType

from .arrays import made_current, stream_handle
from .torch_tensors import torch_dtype

Allocator = Callable[[tuple[int, ...], tuple[int, ...], Any], Any]  # of a shape, its row-major strides and a type
Run = Callable[[Sequence[Any], int | None], Any]  # of a call's arguments, and a stream unless that is the current one


def torch_allocator(like: Any, dtype: DType) -> tuple[Allocator, Any]:
    """With the type as it takes it. That of torch.compile is private, and takes a third of the time of `empty`."""
    torch, device = sys.modules["torch"], like.device
    on_current = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None) if like.is_cuda else None

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        if on_current and torch._C._cuda_getDevice() == device.index:
            return on_current(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    is_only_device = on_current and torch.cuda.device_count() == 1
    return on_current if is_only_device else allocate, torch_dtype(dtype.numpy.name)  # type: ignore[return-value]


def cupy_allocator(like: Any, dtype: DType) -> tuple[Allocator, Any]:
    cupy, ordinal = sys.modules["cupy"], like.device.id

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        if cupy.cuda.runtime.getDevice() == ordinal:
            return cupy.ndarray(shape, dtype)
        with cupy.cuda.Device(ordinal):
            return cupy.ndarray(shape, dtype)

    return allocate, dtype.numpy


@functools.cache
def version_raiser() -> Callable[[Sequence[Any]], None]:
    """What tells autograd that tensors were written. Tensors made in inference mode have no version."""
    increment: Callable[[Any], None] = sys.modules["torch"]._C._increment_version

    def one_by_one(tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            if not tensor.is_inference():
                increment(tensor)

    try:
        increment(())
    except (TypeError, RuntimeError):  # torch 2.4 takes one tensor
        return one_by_one
    return increment


@functools.lru_cache(maxsize=256)
def _torch_stream(handle: int, device: int) -> tuple[int, int, int]:
    cuda = sys.modules["torch"].cuda
    stream = cuda.ExternalStream(handle, device) if handle else cuda.default_stream(device)
    return stream.stream_id, stream.device_index, stream.device_type


def run_on_stream(run: Run, given: Sequence[Any], stream: Any, like: Any) -> Any:
    """With the stream current in the framework of `like`, whose allocator must know where new arrays are used."""
    handle, torch = stream_handle(stream), sys.modules.get("torch")
    if torch and isinstance(like, torch.Tensor) and like.is_cuda:
        native, device = torch._C, like.get_device()
        if native._cuda_getCurrentRawStream(device) == handle:
            return run(given, handle)
        if native._cuda_getDevice() == device:  # as `torch.cuda.stream`, in a tenth of its time
            previous = native._cuda_getCurrentStream(device)
            native._cuda_setStream(*_torch_stream(handle, device))
            try:
                return run(given, handle)
            finally:
                native._cuda_setStream(*previous)
    cupy = sys.modules.get("cupy")
    if cupy and type(like) is cupy.ndarray and type(stream) is cupy.cuda.Stream:
        if stream.device_id == like.device.id == cupy.cuda.runtime.getDevice():
            with stream:
                return run(given, handle)
    with made_current(stream, [like]):
        return run(given, handle)
