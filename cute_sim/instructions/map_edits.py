"""Tensor maps in memory: a kernel's changes to one, and the fences that show them to TMA."""

from __future__ import annotations

import numpy as np

from ..checks.clocks import MAP_READY, MAP_SENT, ORDER
from ..decoding import SCOPES, SHARED_SPACES, Decoder, instruction
from ..errors import Fault, unsupported
from ..machine import Machine, Step, Unit
from ..memory import Window
from ..program import WARP, Array
from ..tensor_maps import SWIZZLES, TENSOR_MAP_BYTES, USED_BYTES, TensorMapFields, decode, replace
from ..threads import Group
from .bulk_copies import each_thread

_OF_AN_AXIS = ("box_dim", "global_dim", "global_stride", "element_stride")
_OF_THE_MAP = (
    "global_address",
    "rank",
    "elemtype",
    "interleave_layout",
    "swizzle_mode",
    "swizzle_atomicity",
    "fill_mode",
)


class TensorMaps(Unit):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.constant: dict[int, tuple[TensorMapFields, Window]] = {}  # by address: those that nothing can change

    def find(self, one: Group, address: Array) -> tuple[TensorMapFields, Window]:
        """The tensor map that a thread gives to TMA, and the array that it points into."""
        machine, thread = self.machine, int(one.ids[0])
        if found := self.constant.get(int(address[0])):
            return found
        ((region, offsets, _),) = machine.memory.locate("global", address, one.ids, USED_BYTES, False)
        machine.races.access("read", region, offsets, USED_BYTES, one.ids, plane=machine.clocks.plane(MAP_READY))
        try:
            fields = decode(region.load(offsets, 1, USED_BYTES).tobytes())
            found = fields, machine.memory.window_at(fields.address, thread)
        except (ValueError, Fault):
            raise Fault("out-of-bounds", "gives TMA an address that holds no tensor map of an array", thread) from None
        if not (region.tracked or region.guard):
            self.constant[int(address[0])] = found
        return found


@instruction("tensormap.replace")
def _replace(decoder: Decoder) -> Step:
    machine, name, space = (
        decoder.machine,
        decoder.need(*_OF_AN_AXIS, *_OF_THE_MAP),
        decoder.take("global", *SHARED_SPACES),
    )
    decoder.ignore(("tile", "b1024"))
    address = decoder.address(decoder.operands[0], not space)
    values = decoder.source(decoder.operands[-1], decoder.need("b32", "b64"))
    axis = decoder.constant(decoder.operands[1]) if name in _OF_AN_AXIS else 0
    if axis > 4 or (name == "swizzle_mode" and decoder.constant(decoder.operands[1]) >= len(SWIZZLES)):
        raise unsupported(f"this `{name}` in a tensor map")

    def issue(thread: int, one: Group) -> None:
        ((region, offsets, _),) = machine.memory.locate(space, address(one), one.ids, USED_BYTES, True)
        if not (name == "global_stride" and axis == 4):  # compilers set five strides, and a map has four
            raw = replace(region.load(offsets, 1, USED_BYTES).tobytes(), name, int(values[thread]), axis)
            machine.races.access("write", region, offsets, USED_BYTES, one.ids)
            region.store(offsets, np.frombuffer(raw, np.uint8)[None])

    step = each_thread(decoder, issue)
    return lambda group: step(decoder.distinct_lanes(group))


@instruction("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release")
def _copy_and_release(decoder: Decoder) -> Step:
    """The warp acts as one."""
    machine, clocks, _ = decoder.machine, decoder.machine.clocks, decoder.need(*SCOPES)
    into, out_of = decoder.address(decoder.operands[0]), decoder.shared_address(decoder.operands[1])
    halves = np.arange(0, TENSOR_MAP_BYTES, USED_BYTES)

    def step(group: Group) -> None:
        for ids in group.ids.reshape(-1, WARP):
            clocks.learn(ids, clocks.snapshot(ids))
            clocks.tick(decoder.pc)
            one, twice = Group(ids[:1]), ids[[0, 0]]
            ((source, starts, _),) = machine.memory.locate("shared", out_of(one) + halves, twice, USED_BYTES, False)
            ((target, ends, _),) = machine.memory.locate("global", into(one) + halves, twice, USED_BYTES, True)
            machine.races.access("read", source, starts[:1], USED_BYTES, one.ids)
            machine.races.store(target, ends, source.load(starts, 1, USED_BYTES), twice)
            clocks.promote(one.ids, ORDER, (MAP_SENT,))
            clocks.learn(ids, clocks.snapshot(one.ids))

    return decoder.aligned(step)


@instruction("fence.proxy.tensormap::generic")
def _fence(decoder: Decoder) -> Step:
    source, target = (ORDER, MAP_SENT) if decoder.need("acquire", "release") == "release" else (MAP_SENT, MAP_READY)
    decoder.need(*SCOPES)
    return lambda group: decoder.machine.clocks.promote(group.ids, source, (target,))
