"""TMA in tile mode. A box moves as units of 16 bytes, which is also what a swizzle permutes."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ..arguments import TensorMap
from ..decoding import SHARED_SPACES, Decoder, instruction
from ..errors import Fault, unsupported
from ..machine import Machine, Step
from ..memory import Window
from ..parameters import TENSOR_MAP_MARK
from ..program import Array
from ..threads import Group
from .atomics import OPERATIONS
from .bulk_copies import ON_MBARRIER, UNIT, BulkGroups, Delivery, Units, each_thread, reduction, shared_units
from .descriptors import swizzled

_TYPE_NAMES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
_TYPE_NAMES |= {f"{word}{bits}": f"{kind}{bits}" for word, kind in (("int", "s"), ("uint", "u")) for bits in (32, 64)}


class Box(NamedTuple):
    """For each unit of a box: its shared address, its offset in the array's region, and its bytes within the array."""

    addresses: Array
    offsets: Array
    lengths: Array


@functools.lru_cache(maxsize=256)
def _unit_coordinates(box: tuple[int, ...], itemsize: int) -> Array:
    """Each unit's index on the outer axes, and its byte on the last."""
    indices = np.indices((*box[:-1], box[-1] * itemsize // UNIT)).reshape(len(box), -1)
    indices[-1] *= UNIT
    return indices


def _find_map(machine: Machine, thread: int, address: Array) -> tuple[TensorMap, Window]:
    for region, offsets, _ in machine.memory.locate("global", address, np.array([thread]), 64, False):
        number = int(region.load(offsets, 8)[0, 0]) - TENSOR_MAP_MARK
        if 0 <= number < len(machine.tensor_maps):
            return machine.tensor_maps[number]
    raise Fault("out-of-bounds", "gives TMA an address that holds no tensor map", thread)


def _box(tensor_map: TensorMap, window: Window, corner: list[int], start: int, thread: int) -> Box:
    array = tensor_map.array
    if len(corner) != array.ndim:
        raise Fault(
            "out-of-bounds", f"gives {len(corner)} coordinates for `{window.name}`, of rank {array.ndim}", thread
        )
    if start % 128:
        raise Fault("misaligned", "gives TMA a tile in shared memory that is not aligned to 128 bytes", thread)
    if corner[-1] * array.itemsize % UNIT:
        what = f"starts a box at column {corner[-1]} of `{window.name}`, which is not a multiple of {UNIT} bytes"
        raise Fault("misaligned", what, thread)
    local = _unit_coordinates(tuple(tensor_map.box), array.itemsize)
    byte = local[-1] + corner[-1] * array.itemsize
    inside, offsets = byte >= 0, window.origin + byte
    for axis in range(array.ndim - 1):
        index = local[axis] + corner[axis]
        inside &= (index >= 0) & (index < array.shape[axis])
        offsets += index * array.strides[axis]
    lengths = np.clip(array.shape[-1] * array.itemsize - byte, 0, UNIT) * inside
    # A row shorter than the swizzle is padded to it.
    row_bytes = tensor_map.box[-1] * array.itemsize
    rows = np.arange(len(byte)) // (row_bytes // UNIT)
    return Box(
        swizzled(start + rows * max(row_bytes, tensor_map.swizzle) + local[-1], tensor_map.swizzle), offsets, lengths
    )


def _pieces(window: Window, box: Box) -> list[Units]:
    """The bytes of the array that a box covers."""
    pieces = [Units(window.region, box.offsets[box.lengths == UNIT])]
    if (ragged := box.lengths % UNIT > 0).any():
        length = int(box.lengths[ragged][0])
        size = length & -length
        pieces.append(Units(window.region, (box.offsets[ragged, None] + np.arange(0, length, size)).ravel(), size))
    return pieces


def _fetch(window: Window, box: Box) -> Array:
    data, inside = np.zeros((len(box.offsets), UNIT), np.uint8), box.lengths > 0
    data[inside] = window.region.load(box.offsets[inside], 1, UNIT)
    return data * (np.arange(UNIT) < box.lengths[:, None]) if (box.lengths % UNIT).any() else data


def _store_target(machine: Machine, window: Window, box: Box, corner: list[int], thread: int) -> Units:
    """A store clips whole units only, so it writes on past a row that ends within one."""
    if min(corner) < 0:
        raise Fault("out-of-bounds", f"stores a box at {tuple(corner)} of `{window.name}`, which is negative", thread)
    if machine.check and (box.lengths % UNIT).any():
        columns, per_unit = window.array.shape[-1], UNIT // window.array.itemsize
        what = (
            f"stores rows of {columns} columns to `{window.name}`, but TMA writes up to column {columns | per_unit - 1}"
        )
        raise Fault("out-of-bounds", what, thread, remedy=f"TMA stores need rows that are a multiple of {UNIT} bytes.")
    if not window.array.flags.writeable:
        raise Fault("out-of-bounds", f"writes `{window.name}`, which is read-only", thread)
    return Units(window.region, box.offsets[box.lengths > 0])


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor_copy(decoder: Decoder) -> Step:
    machine, (rank,) = decoder.machine, decoder.number(r"([1-5])d")
    stores = decoder.need("global", *SHARED_SPACES) == "global"
    decoder.need(*SHARED_SPACES if stores else ("global",))
    decoder.need("bulk_group" if stores else ON_MBARRIER)
    decoder.ignore(("tile", "L2::cache_hint"))
    operation = decoder.need(*OPERATIONS) if "reduce" in decoder.name else ""
    tensor, tile = decoder.operands[not stores], decoder.shared_address(decoder.operands[stores])
    map_address, coordinates = decoder.address(tensor, True), decoder.gather(tensor.coordinates, "s32")
    delivery = None if stores else Delivery(decoder)
    if len(tensor.coordinates) != rank:
        raise unsupported(f"`{decoder.statement.opcode}` with {len(tensor.coordinates)} coordinates")

    def issue(thread: int, one: Group) -> None:
        tensor_map, window = _find_map(machine, thread, map_address(one))
        corner = coordinates(one)[0, ::-1].tolist()
        box = _box(tensor_map, window, corner, int(tile(one)[0]), thread)
        if delivery is not None:
            delivery.start(thread, box.addresses, _pieces(window, box), functools.partial(_fetch, window, box))
            return
        name = _TYPE_NAMES.get(window.array.dtype.name)
        if operation and (name is None or (name[0] not in "us" and operation not in ("add", "min", "max"))):
            raise unsupported(f"a TMA `{operation}` on {window.array.dtype}")
        source = shared_units(machine, thread, box.addresses[box.lengths > 0], False)
        target = _store_target(machine, window, box, corner, thread)
        machine.unit(BulkGroups).start(
            thread, source, target, reduction(operation, name) if operation and name else None
        )

    return each_thread(decoder, issue)
