"""For annotations: what a host program gives a launch, and what the intrinsics take for memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol, SupportsIndex, SupportsInt, TypeAlias, TypedDict, TypeVar

from cute_ir import Target
from cute_ir.ir.memory import Pointer
from cute_ir.types.dtypes import DType


class _DLPackArray(Protocol):
    @property
    def __dlpack__(self) -> object: ...


class _HostArray(Protocol):
    @property
    def __array_interface__(self) -> object: ...


class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> object: ...


class _View(Protocol):
    """`ArrayView`, whose module imports this one."""

    def byte_range(self) -> tuple[int, int]: ...


Array: TypeAlias = _DLPackArray | _HostArray | _CudaArray | _View
"""An array of NumPy, torch, JAX, CuPy or any framework with DLPack or an array interface, or an `ArrayView`."""

ArrayT = TypeVar("ArrayT", bound=Array)
"""For a function that returns the kind of array that it is given."""


class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class _CupyStream(Protocol):
    @property
    def ptr(self) -> int: ...


class _CudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


Stream: TypeAlias = _TorchStream | _CupyStream | _CudaStream | SupportsInt
"""A CUDA stream of any framework, or its handle."""

Dimensions: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
"""The one to three extents of a grid, a cluster or a block."""


class LaunchOptions(TypedDict, total=False):
    """What every launch and library function takes, for `**options: Unpack[LaunchOptions]`."""

    arch: str | Target | None
    backend: str | None
    device: str | None
    debug: bool
    stream: Stream | None
    simulator: Mapping[str, object] | None


class TensorLike(Protocol):
    """A kernel's tensor: a `cute.Tensor` or a `DisjointSlice`."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


Memory: TypeAlias = Pointer | TensorLike
