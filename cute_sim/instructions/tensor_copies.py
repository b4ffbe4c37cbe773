"""TMA's loads, stores and reductions."""

from __future__ import annotations

from ..decoding import SHARED_SPACES, Decoder, instruction
from ..errors import Fault, unsupported
from ..machine import Machine, Step
from ..threads import Group
from .atomics import OPERATIONS, Function
from .boxes import Box, box_of, rows_of, unit_bytes
from .bulk_copies import (
    ON_MBARRIER,
    UNIT,
    BulkGroups,
    Delivery,
    Units,
    each_store,
    each_thread,
    reduction,
    shared_units,
)
from .map_edits import TensorMaps

_REDUCIBLE = ("f16", "bf16", "f32", "f64", "s32", "u32", "s64", "u64")
_LOAD_MODES, _STORE_MODES = ("tile", "tile::gather4", "im2col"), ("tile", "tile::scatter4", "im2col_no_offs")


def _store_target(machine: Machine, box: Box, coordinates: list[int], thread: int) -> Units:
    """A store clips whole units only, so it writes on past a row that ends within one."""
    fields, window = box.fields, box.window
    if unit_bytes(fields) < UNIT:
        raise unsupported(f"a TMA store of the padded type {fields.type}")
    if min(coordinates) < 0:
        what = f"stores a box at {tuple(coordinates[::-1])} of `{window.name}`, which is negative"
        raise Fault("out-of-bounds", what, thread)
    if machine.check and (box.lengths % UNIT).any():
        columns, per_unit = fields.shape[0], 8 * UNIT // fields.bits
        what = (
            f"stores rows of {columns} columns to `{window.name}`, but TMA writes up to column {columns | per_unit - 1}"
        )
        raise Fault("out-of-bounds", what, thread, remedy=f"TMA stores need rows that are a multiple of {UNIT} bytes.")
    if not window.array.flags.writeable:
        raise Fault("out-of-bounds", f"writes `{window.name}`, which is read-only", thread)
    return Units(window.region, box.offsets[box.lengths > 0])


def _combiner(operation: str, element: str) -> Function:
    name = "f32" if "f32" in element else element
    if name not in _REDUCIBLE or (name[0] not in "us" and operation not in ("add", "min", "max")):
        raise unsupported(f"a TMA `{operation}` on {element}")
    return reduction(operation, name)


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor_copy(decoder: Decoder) -> Step:
    machine, (rank,) = decoder.machine, decoder.number(r"([1-5])d")
    stores = decoder.need("global", *SHARED_SPACES) == "global"
    decoder.need(*SHARED_SPACES if stores else ("global",))
    decoder.need("bulk_group" if stores else ON_MBARRIER)
    decoder.ignore(("L2::cache_hint",))
    mode = decoder.take(*_STORE_MODES if stores else _LOAD_MODES) or "tile"
    operation = decoder.need(*OPERATIONS) if "reduce" in decoder.name else ""
    tensor, tile = decoder.operands[not stores], decoder.shared_address(decoder.operands[stores])
    map_address, read = decoder.address(tensor, True), decoder.gather(tensor.coordinates, "s32")
    rest = list(decoder.operands[2:])
    offsets = decoder.gather(rest.pop(1) if mode == "im2col" else (0,) * (rank - 2), "u16")
    delivery = None if stores else Delivery(decoder, rest)
    if len(tensor.coordinates) != (5 if mode.endswith("4") else rank):
        raise unsupported(f"`{decoder.statement.opcode}` with {len(tensor.coordinates)} coordinates")

    def issue(thread: int, one: Group) -> None:
        (fields, window), coordinates = machine.unit(TensorMaps).find(one, map_address(one)), read(one)[0].tolist()
        if rank != len(fields.shape):
            what = f"gives {rank} coordinates for `{window.name}`, of rank {len(fields.shape)}"
            raise Fault("out-of-bounds", what, thread)
        rows = rows_of(mode, fields, coordinates, offsets(one)[0].tolist(), thread)
        box = box_of(fields, window, coordinates[0], rows, int(tile(one)[0]), thread)
        if delivery is not None:
            delivery.start(thread, box.addresses, box.pieces(), box.fetch, unit_bytes=unit_bytes(fields))
            return
        source = shared_units(machine, thread, box.addresses[box.lengths > 0], False)
        target = _store_target(machine, box, coordinates, thread)
        machine.unit(BulkGroups).start(thread, source, target, _combiner(operation, fields.type) if operation else None)

    return (each_store if stores and not operation else each_thread)(decoder, issue)
