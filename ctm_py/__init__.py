"""The kernel language: `@kernel`, scalars, launch contracts, and the GPU's threads, barriers and instructions."""

from cute_ir import KernelError, Target
from cute_ir.arithmetic import select as where
from cute_ir.dtypes import (
    BFloat16,
    Bool,
    Float16,
    Float32,
    Float64,
    Int8,
    Int16,
    Int32,
    Int64,
    Scalar,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    as_dtype,
)
from cute_ir.memory import Pointer

from . import block, cluster, fence, grid, math, thread, tma, warp, warpgroup
from .errors import BundleError, LaunchError
from .kernel import Kernel, kernel
from .launch import launch_with, multiprocessors, on_host, require, resident_blocks, target
from .mbarrier import Mbarrier
from .memory import allocate_registers, allocate_shared
from .runtime.arrays import ArrayView, as_array_view, empty
from .runtime.compiled import CompiledKernel, load
from .runtime.driver import gpu_target
from .runtime.placement import target_for
from .signature import Const
from .tracing.ranges import Range, runtime_range, static_range
from .typing_rules import result_type

__all__ = [
    "ArrayView",
    "BFloat16",
    "Bool",
    "BundleError",
    "CompiledKernel",
    "Const",
    "Float16",
    "Float32",
    "Float64",
    "Int16",
    "Int32",
    "Int64",
    "Int8",
    "Kernel",
    "KernelError",
    "LaunchError",
    "Mbarrier",
    "Pointer",
    "Range",
    "Scalar",
    "Target",
    "Uint16",
    "Uint32",
    "Uint64",
    "Uint8",
    "allocate_registers",
    "allocate_shared",
    "as_array_view",
    "as_dtype",
    "block",
    "cluster",
    "empty",
    "fence",
    "gpu_target",
    "grid",
    "kernel",
    "launch_with",
    "load",
    "math",
    "multiprocessors",
    "on_host",
    "require",
    "resident_blocks",
    "result_type",
    "runtime_range",
    "static_range",
    "target",
    "target_for",
    "thread",
    "tma",
    "warp",
    "warpgroup",
    "where",
]
