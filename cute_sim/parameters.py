"""Puts a launch's arguments, and the module's own variables, into memory."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .arguments import TensorMap
from .decoding import literal
from .machine import Machine
from .program import Address, Array, Variable
from .tensor_maps import TENSOR_MAP_BYTES


def _allocate(machine: Machine, name: str, content: bytes, size: int, writable: bool = False) -> int:
    storage = np.zeros(size + 256, np.uint8)
    array = storage[-storage.ctypes.data % 256 :][:size]
    array[: len(content)] = np.frombuffer(content, np.uint8)
    array.flags.writeable = writable
    return machine.memory.map_arrays([(name, array)])[0].address


def _scalar_bytes(value: Any, parameter: Variable, name: str) -> bytes:
    size, is_float = parameter.size, parameter.type[0] == "f"
    if isinstance(value, bytes):
        if len(value) != size:
            raise TypeError(f"the parameter `{name}` has {size} bytes, but got {len(value)}")
        return value
    if isinstance(value, numbers.Integral | np.bool_) and not is_float:
        if not -(1 << 8 * size - 1) <= int(value) < 1 << 8 * size:
            raise ValueError(f"{value} does not fit the parameter `{name}`, which has {8 * size} bits")
        return (int(value) % (1 << 8 * size)).to_bytes(size, "little")
    if isinstance(value, np.generic) and value.itemsize == size and not is_float:
        return value.tobytes()
    if size not in (2, 4, 8) or parameter.type[0] in "us" or not isinstance(value, numbers.Real | np.generic):
        raise TypeError(f"the {parameter.type} parameter `{name}` cannot take {value!r}")
    return np.array(value, f"f{size}").tobytes()


def _initial_bytes(machine: Machine, variable: Variable) -> bytes:
    def resolved(item: Any) -> Any:
        if isinstance(item, Address):
            return resolved(item.base) + item.offset
        return machine.memory.addresses[item] if isinstance(item, Variable) else item

    return b"".join(literal(resolved(item), variable.type).tobytes() for item in variable.initial)


def bind(machine: Machine, args: Sequence[Any], names: Sequence[str], reachable: Mapping[str, Array]) -> None:
    program, memory = machine.program, machine.memory
    if len(args) != len(program.parameters):
        raise ValueError(f"the kernel has {len(program.parameters)} parameters, but got {len(args)} arguments")
    names = [*names, *(parameter.name for parameter in program.parameters[len(names) :])]
    arrays = {
        position: (names[position], value.array if isinstance(value, TensorMap) else value)
        for position, value in enumerate(args)
        if isinstance(value, TensorMap | np.ndarray)
    }
    mapped = memory.map_arrays([*arrays.values(), *reachable.items()])
    windows = dict(zip(arrays, mapped, strict=False))
    memory.admit_host_addresses(mapped[len(arrays) :])
    for position, (parameter, value) in enumerate(zip(program.parameters, args, strict=True)):
        name, sizes = names[position], (8, TENSOR_MAP_BYTES) if isinstance(value, TensorMap) else (8,)
        if position not in windows:
            content = _scalar_bytes(value, parameter, name)
        elif parameter.size not in sizes:
            raise TypeError(f"the parameter `{name}` of {parameter.size} bytes cannot take a {type(value).__name__}")
        elif isinstance(value, TensorMap):
            content = value.encode(windows[position].address)
            if parameter.size == 8:
                content = _allocate(machine, name, content, TENSOR_MAP_BYTES).to_bytes(8, "little")
        else:
            content = windows[position].address.to_bytes(8, "little")
        memory.addresses[parameter] = _allocate(machine, name, content, parameter.size)
    for variable in program.variables:
        if variable.space in ("global", "const"):
            content, writable = _initial_bytes(machine, variable), variable.space == "global"
            memory.addresses[variable] = _allocate(machine, variable.name, content, variable.size, writable)


def bind_grid_workspace(machine: Machine, cooperative: bool) -> None:
    """The driver passes its address in two registers: a word for its size, and then the barrier's counter."""
    address = _allocate(machine, "the grid's barrier", b"", 8, writable=True) if cooperative else 0
    machine.threads.specials |= {"%envreg1": address >> 32, "%envreg2": address & 0xFFFF_FFFF}
