"""ldmatrix, stmatrix and movmatrix. Eight lanes each name one row of 16 bytes of an 8×8 matrix."""

from __future__ import annotations

import numpy as np

from ..decoding import Decoder, instruction
from ..formats import unpack
from ..machine import Step
from ..program import WARP, Array
from ..threads import Group
from .descriptors import unpad

_PADDED = {"b4x16_p64": 4, "b6x16_p32": 6}


def _element_order(shape: str, count: int, transposed: bool) -> Array:
    """For each lane's elements in turn, their positions among the rows' elements."""
    if shape == "m8n8":
        rows = np.arange(count * 64).reshape(count, 8, 8)
        return (rows.transpose(0, 2, 1) if transposed else rows).reshape(count, WARP, 2).transpose(1, 0, 2).ravel()
    lane, element = np.arange(WARP)[:, None], np.arange(4 * count * (2 if shape == "m16n16" else 1))
    if shape == "m8n16":
        return (element // 4 * 128 + lane * 4 + element % 4).ravel()
    if shape == "m16n16":
        return (element // 8 * 256 + (lane % 4 * 4 + element % 4) * 16 + lane // 4 + element // 4 % 2 * 8).ravel()
    return (element // 4 * 128 + (lane % 4 * 2 + element % 2) * 16 + lane // 4 + element // 2 % 2 * 8).ravel()


@instruction("ldmatrix", "stmatrix")
def _matrix_move(decoder: Decoder) -> Step:
    machine, loads = decoder.machine, decoder.name == "ldmatrix"
    shape, (count,) = decoder.need("m8n8", *(("m16n16", "m8n16") if loads else ("m16n8",))), decoder.number(r"x([124])")
    decoder.take("shared", "shared::cta")
    bits = 16 if decoder.need(*(("b16",) if shape == "m8n8" else ("b8", "b8x16"))) == "b16" else 8
    padded = _PADDED.get(decoder.take(*_PADDED))
    order, rows = _element_order(shape, count, decoder.flag("trans")), count * (16 if shape == "m16n16" else 8)
    address, shared, inverse = decoder.shared_address(decoder.operands[loads]), machine.memory.shared, np.argsort(order)
    read, write = (
        decoder.gather(decoder.operands[not loads], "b32"),
        decoder.scatter(decoder.operands[0], "b32") if loads else None,
    )

    def step(group: Group) -> None:
        machine.races.leniency.gather(machine.clocks.tick(decoder.pc), group.ids)
        ids, warps = group.ids.reshape(-1, WARP)[:, :rows].ravel(), group.size // WARP
        offsets = machine.memory.shared_offsets(address(group).reshape(-1, WARP)[:, :rows].ravel(), ids, 16, 16, False)
        if write is None:
            elements = unpack(read(group), bits).reshape(warps, -1).take(inverse, axis=1)
            machine.races.store(shared, offsets, elements.reshape(len(ids), -1), ids)
            return
        machine.races.access("read", shared, offsets, 16, ids)
        data = shared.load(offsets, 1, 16)
        elements = unpack(unpad(data, padded) if padded else data, bits).reshape(warps, -1).take(order, axis=1)
        write(group.at, elements.reshape(group.size, -1).view(np.uint32))

    return decoder.aligned(step)


@instruction("movmatrix.sync.aligned.m8n8.trans.b16")
def _transpose(decoder: Decoder) -> Step:
    def transpose(words: Array) -> Array:
        return unpack(words, 16).reshape(-1, 8, 8).transpose(0, 2, 1).ravel().view(np.uint32)

    return decoder.aligned(decoder.compute(transpose, "b32", ["b32"]))
