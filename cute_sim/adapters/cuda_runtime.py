"""The functions of CUDA's runtime that CuTeDSL's compiled host code calls, written in Python."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..arguments import Names
from ..launch import run
from ..parser import parse
from ..session import Session
from ..tensor_maps import TENSOR_MAP_BYTES, from_driver
from .allocations import reachable
from .patching import AdapterError

_LAUNCH_FAILURE = 719
# cudaLaunchConfig_t: grid, block, shared memory, stream, attributes and their number. Then one cudaLaunchAttribute.
_CONFIG, _ATTRIBUTE = struct.Struct("<6IQQQI"), struct.Struct("<I4x3I52x")
_COOPERATIVE, _CLUSTER, _PROGRAMMATIC_SERIALIZATION = 2, 4, 6

failures: list[BaseException] = []  # an exception cannot pass through compiled frames, so it waits here


class Kernel(NamedTuple):
    """`pointers` names the arguments that hold an address, in order."""

    ptx: str
    entry: str
    name: str
    pointers: tuple[str, ...]


def _int(register: int | None) -> int:
    """A 32-bit argument, whose register's upper half is undefined."""
    return (register or 0) & 0xFFFFFFFF


def _read(address: int | None, kind: Any, count: int) -> list[int]:
    return list((kind * count).from_address(address or 0))


def _put(address: int, value: int, kind: Any = ctypes.c_int) -> None:
    kind.from_address(address).value = value


def _as_c(function: Callable[..., None]) -> Any:
    def call(*args: int | None) -> int:
        try:
            function(*args)
        except BaseException as error:
            failures.append(error)
            return _LAUNCH_FAILURE
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * function.__code__.co_argcount)(call)


def _launch(kernel: Kernel, config: int, arguments: int | None) -> None:
    *extents, shared_bytes, _, first, count = _CONFIG.unpack(ctypes.string_at(config, _CONFIG.size))
    listed = _ATTRIBUTE.iter_unpack(ctypes.string_at(first, count * _ATTRIBUTE.size)) if count else ()
    attributes = {number: values for number, *values in listed}
    sizes = [parameter.size for parameter in parse(kernel.ptx, kernel.entry).parameters]
    args = list(map(ctypes.string_at, _read(arguments, ctypes.c_uint64, len(sizes)), sizes))
    # Arguments that are all static have no parameter, so pointers are matched with their names by their order.
    words = {at: int.from_bytes(raw[:8], "little") for at, raw in enumerate(args) if len(raw) >= 8}
    spans = [(array.ctypes.data, array.nbytes) for array in reachable(()).values()]
    found = [at for at, word in words.items() if any(0 <= word - start < size for start, size in spans)]
    names = dict(zip(found, kernel.pointers, strict=True)) if len(found) == len(kernel.pointers) else {}
    is_cooperative = attributes.get(_COOPERATIVE, [0])[0]
    options: dict[str, Any] = {"multiprocessors": math.prod(extents[:3])} if is_cooperative else {}
    run(
        kernel.ptx,
        kernel.entry,
        grid=extents[:3],
        block=extents[3:],
        cluster=attributes.get(_CLUSTER),
        dependent=bool(attributes.get(_PROGRAMMATIC_SERIALIZATION, [0])[0]),
        args=args,
        shared_bytes=shared_bytes,
        memory=reachable((name, words[at]) for at, name in names.items()),
        names=Names(tuple(names.get(at, f"parameter {at}") for at in range(len(args))), kernel=kernel.name),
        **options,
    )


def _encode_tensor_map(
    out: int, kind: int, rank: int, address: int, shape: int, strides: int, box: int, steps: int,
    interleave: int, swizzle: int, promotion: int, fill: int,
) -> None:  # fmt: skip
    rank, wide, narrow = _int(rank), ctypes.c_uint64, ctypes.c_uint32
    axes = (
        _read(shape, wide, rank),
        _read(strides, wide, rank - 1),
        _read(box, narrow, rank),
        _read(steps, narrow, rank),
    )
    fields = from_driver(address or 0, _int(kind), *axes, _int(interleave), _int(swizzle), _int(fill))
    ctypes.memmove(out, fields.encode(), TENSOR_MAP_BYTES)


def _initialise_once(state: int, initialise: int, load: int) -> None:
    if not ctypes.c_void_p.from_address(state).value:
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(initialise)(state)
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(load)(state, 0)


def functions(session: Session, kernels: Mapping[str, Kernel]) -> dict[str, Any]:
    """C functions by their symbols, for a module with these kernels. The caller keeps them alive."""
    entries = list(kernels)

    def get_kernel(out: int, library: int, name: int) -> None:
        entry = ctypes.string_at(name).decode()
        if entry not in kernels:
            raise AdapterError(f"CuTeDSL left no PTX for the kernel {entry}")
        _put(out, entries.index(entry) + 1, ctypes.c_void_p)

    def get_attribute(out: int, which: int) -> None:
        major, minor = divmod(session.capability, 10)
        shared = session.shared_bytes
        known = {16: session.multiprocessors, 75: major, 76: minor, 81: shared + 1024, 97: shared, 111: 1024}
        if _int(which) not in known:
            raise AdapterError(f"the host code asks for the device's attribute {_int(which)}, which cute-sim lacks")
        _put(out, known[_int(which)])

    table: dict[str, Callable[..., None]] = {
        "_cudaLibraryLoadData": lambda out: _put(out, 1, ctypes.c_void_p),
        "_cudaLibraryGetKernel": get_kernel,
        "_cudaGetDevice": lambda out: _put(out, 0),
        "_cudaDeviceGetAttribute": get_attribute,
        "_cuKernelGetAttribute": lambda out: _put(out, 0),
        "_cudaFuncSetAttribute": lambda: None,
        "_cudaKernelSetAttributeForDevice": lambda: None,
        "_cudaOccupancyMaxActiveBlocksPerMultiprocessor": lambda out: _put(out, 1),
        "_cudaLaunchKernelEx": lambda config, handle, args: _launch(kernels[entries[handle - 1]], config, args),
        "_cuTensorMapEncodeTiled": _encode_tensor_map,
        "cuda_dialect_init_library_once": _initialise_once,
    }
    return {symbol: _as_c(function) for symbol, function in table.items()}
