"""Branches, exits and hints."""

from __future__ import annotations

from typing import Any

from ..decoding import Decoder, do_nothing, instruction
from ..errors import Fault, unsupported
from ..machine import Step
from ..program import Label
from ..threads import Group, split_by


def _jump(decoder: Decoder, label: Any) -> Step:
    if not isinstance(label, Label):
        raise unsupported(f"a branch to {label}, which is no label here")
    machine, pc, target = decoder.machine, decoder.pc, label.pc

    def leave(group: Group) -> bool:
        machine.last_statement[group.at] = pc
        machine.exit(group.ids)
        return True

    def jump(group: Group) -> bool:
        machine.resume(target, group)
        return True

    return leave if machine.flow.is_exit(target) else jump


@instruction("bra")
def _branch(decoder: Decoder) -> Step:
    decoder.flag("uni")
    return _jump(decoder, decoder.operands[0])


@instruction("brx.idx")
def _indexed_branch(decoder: Decoder) -> Step:
    decoder.flag("uni")
    index = decoder.source(decoder.operands[0], "u32")
    jumps = [_jump(decoder, label) for label in decoder.operands[1].targets]

    def step(group: Group) -> bool:
        for choice, part in split_by(index[group.at]):
            if choice >= len(jumps):
                raise Fault("out-of-bounds", f"takes entry {choice} of {len(jumps)}", int(group.ids[part][0]))
            jumps[choice](Group(group.ids[part]))
        return True

    return step


@instruction("ret", "exit")
def _exit(decoder: Decoder) -> Step:
    decoder.flag("uni")
    machine, pc = decoder.machine, decoder.pc

    def step(group: Group) -> bool:
        if not machine.flow.is_join[pc]:
            machine.last_statement[group.at] = max(pc - 1, 0)
        machine.exit(group.ids)
        return True

    return step


@instruction("trap", "brkpt")
def _trap(decoder: Decoder) -> Step:
    def step(group: Group) -> None:
        raise Fault("trap", "traps: a run-time check on this line has failed", int(group.ids[0]))

    return step


@instruction("nanosleep.u32")
def _pause(decoder: Decoder) -> Step:
    """A spinning thread yields where it polls."""
    return do_nothing


@instruction("prefetch", "prefetchu", "cp.async.bulk.prefetch")
def _prefetch(decoder: Decoder) -> Step:
    decoder.ignore(("global", "local", "const", "param", "tensormap", "tensor", "tile", "L1", "L2", "L2::cache_hint"))
    decoder.ignore(("L2::evict_last", "L2::evict_normal", "im2col", "tile::gather4"))
    decoder.number(r"(\d)d")
    return do_nothing


@instruction("createpolicy")
def _cache_policy(decoder: Decoder) -> Step:
    decoder.ignore([modifier for modifier in decoder.modifiers if modifier.startswith("L2")])
    decoder.take("fractional", "range", "cvt")
    decoder.operands = (decoder.operands[0], 0)
    return decoder.compute(lambda zero: zero, decoder.need("b64"), ["b64"])


@instruction("setmaxnreg")
def _set_max_registers(decoder: Decoder) -> Step:
    """The warps of a warpgroup may come to it at different statements, and a block may end in part of a warpgroup."""
    decoder.need("inc", "dec")
    decoder.need("u32")
    return decoder.aligned(do_nothing)
