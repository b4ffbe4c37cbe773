"""Launches on a GPU, through the driver API."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cute_ir import Target
from cute_ir.types.dtypes import DTYPES, DType

from ...errors import LaunchError
from ...interop.arrays import ArrayView
from ...interop.driver import Device, call, cuda, failure
from ..manifest import Manifest
from .plan import Plan, PointerTo, TensorMapOf, make_plan

_MOST_PLANS = 1024
_TENSOR_MAP_BYTES = 128
_SMALL_TENSOR_BYTES = 128 << 10
_LARGE_TENSOR_BIT = 85
_TENSOR_MAP_TYPES = {
    "f16": "FLOAT16",
    "bf16": "BFLOAT16",
    "f32": "FLOAT32",
    "f64": "FLOAT64",
    "i32": "INT32",
    "i64": "INT64",
}


def tensor_map_type(dtype: DType) -> str:
    return "CU_TENSOR_MAP_DATA_TYPE_" + _TENSOR_MAP_TYPES.get(dtype.short_name, f"UINT{max(dtype.bits, 8)}")


def has_tensor_map_fault(chip: Target) -> bool:
    """On Blackwell the driver marks some maps of under 128 KiB as large, and TMA then faults now and then.

    NVIDIA's remedy is to clear that bit. Drivers after the announced fix are affected too, so their version is ignored.
    """
    return chip.number // 10 in (10, 11, 12)


def _span_bytes(described: TensorMapOf) -> int:
    steps = zip(described.extents, (1, *described.strides), strict=True)
    return (1 + sum((extent - 1) * stride for extent, stride in steps)) * max(described.dtype.bits // 8, 1)


@functools.lru_cache(maxsize=4096)
def _encode(described: TensorMapOf, address: int, device: Device) -> bytes:
    with device.current():
        encoded = bytearray(_encode_in_context(described, address))
    if has_tensor_map_fault(device.chip) and _span_bytes(described) < _SMALL_TENSOR_BYTES:
        encoded[_LARGE_TENSOR_BIT // 8] &= ~(1 << _LARGE_TENSOR_BIT % 8)
    return bytes(encoded)


def _encode_in_context(described: TensorMapOf, address: int) -> bytes:
    api, dtype = cuda(), described.dtype
    # Wider fetches stream from memory faster, but are wasted on rows that straddle them.
    fetch = 128 if any(stride * dtype.bits % 2048 for stride in described.strides) else 256
    encoded = call(
        "cuTensorMapEncodeTiled",
        getattr(api.CUtensorMapDataType, tensor_map_type(dtype)),
        len(described.extents),
        address + described.offset_bytes,
        [api.cuuint64_t(extent) for extent in described.extents],
        [api.cuuint64_t(stride * max(dtype.bits // 8, 1)) for stride in described.strides or (0,)],
        [api.cuuint32_t(extent) for extent in described.box],
        [api.cuuint32_t(1)] * len(described.box),
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(
            api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{described.swizzle}B' if described.swizzle else 'NONE'}"
        ),
        getattr(api.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetch}B"),
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)


class PreparedLaunch:
    """A launch with its parameters packed. Any thread may enqueue it, any number of times."""

    def __init__(self, kernel: LoadedKernel, grid: tuple[int, int, int], parameters: list[bytes]) -> None:
        self._kernel, self._grid = kernel, grid
        self._bytes = ctypes.create_string_buffer(b"".join(parameters))
        starts = itertools.accumulate(map(len, parameters), initial=ctypes.addressof(self._bytes))
        self._pointers = (ctypes.c_void_p * (len(parameters) + 1))(*starts)
        self._address = ctypes.addressof(self._pointers)
        self._on_stream: dict[int, Callable[[], Any]] = {}

    def enqueue(self, stream: int) -> None:
        launch = self._on_stream.get(stream)
        if launch is None:
            config = self._kernel.config(self._grid, stream)
            launch = functools.partial(cuda().cuLaunchKernelEx, config, self._kernel.function, self._address, 0)
            self._on_stream[stream] = launch
        if launch()[0]:
            # Asking for the thread's context every time would cost more than this rare second try.
            with self._kernel.device.current():
                (status,) = launch()
            if status:
                raise failure(f"the launch of {self._kernel.manifest.name}", status)


class LoadedKernel:
    """A kernel on one device."""

    def __init__(self, manifest: Manifest, cubin: bytes, device: Device) -> None:
        if not Target.parse(manifest.arch).runs_on(device.chip):
            raise LaunchError(
                f"{manifest.name} is built for {manifest.arch}, which the {device.name} cannot run. "
                f"Build it for {device.target}, or pass host arrays to simulate it."
            )
        self.manifest, self.device = manifest, device
        with device.current():
            self.function = call("cuModuleGetFunction", call("cuModuleLoadData", cubin), manifest.entry.encode())
            dynamic_limit = cuda().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", self.function, dynamic_limit, manifest.shared_bytes)
        self.config = functools.lru_cache(_MOST_PLANS)(self._make_config)
        self._plans: dict[Any, Plan] = {}

    @functools.cached_property
    def resident_blocks(self) -> int:
        manifest, cluster = self.manifest, math.prod(self.manifest.cluster)
        with self.device.current():
            if cluster == 1:
                threads = math.prod(manifest.block)
                each = call(
                    "cuOccupancyMaxActiveBlocksPerMultiprocessor", self.function, threads, manifest.shared_bytes
                )
                return int(each) * self.device.multiprocessors
            config = self._make_config(manifest.cluster, 0)
            return int(call("cuOccupancyMaxActiveClusters", self.function, config)) * cluster

    def _fact(self, name: str) -> int:
        return self.resident_blocks if name == "resident_blocks" else self.device.multiprocessors

    def _plan(self, arguments: Sequence[Any], grid: Any) -> Plan:
        """With its numbers as bytes."""
        plan = make_plan(self.manifest, arguments, grid, self._fact)
        with np.errstate(over="ignore"):
            parameters = [
                value if isinstance(value, tuple) else DTYPES[item["type"]].numpy.type(value).tobytes()
                for item, value in zip(self.manifest.parameters, plan.parameters, strict=False)
            ]
        return Plan(plan.grid, parameters)

    def _make_config(self, grid: Sequence[int], stream: int) -> Any:
        config = cuda().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self.manifest.block
        config.sharedMemBytes, config.hStream = self.manifest.shared_bytes, stream
        if self.manifest.dependent:  # it may start before the previous kernel of its stream has ended
            early = cuda().CUlaunchAttribute()
            early.id = cuda().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        return config

    def prepare(self, arguments: Sequence[Any], grid: Any) -> PreparedLaunch | None:
        """None for an empty grid."""
        key = (repr(grid), *[(a.address & 15, a[1:6]) if type(a) is ArrayView else repr(a) for a in arguments])
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(arguments, grid)
        if 0 in plan.grid:
            return None
        return PreparedLaunch(self, plan.grid, [self._with_address(item, arguments) for item in plan.parameters])

    def _with_address(self, parameter: bytes | PointerTo | TensorMapOf, arguments: Sequence[Any]) -> bytes:
        if isinstance(parameter, bytes):
            return parameter
        address: int = arguments[parameter.argument].address
        return (
            address.to_bytes(8, "little")
            if isinstance(parameter, PointerTo)
            else _encode(parameter, address, self.device)
        )

    def launch(self, arguments: Sequence[Any], grid: Any, stream: int) -> None:
        if prepared := self.prepare(arguments, grid):
            prepared.enqueue(stream)
