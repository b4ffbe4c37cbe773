"""Coordinates, warp-level exchange and control of a thread's resources."""

from __future__ import annotations

from dataclasses import replace

from ..ir.spaces import Space
from ..targets import EVERYWHERE, SINCE_SM80, SINCE_SM90, SM100_FAMILY, SPECIFIC_SINCE_SM90
from ..types.dtypes import Bool, DType, Int32, Int64, Uint32, Uint64
from .declaration import Collective, Effects, Instruction, ptx_type


def special_register(name: str) -> Instruction:
    targets = SINCE_SM90 if "cluster" in name else EVERYWHERE
    return Instruction(f"%{name}", f"mov.u32 $0, %{name};", (Int32,), (), targets, Effects.PURE)


def _among_lanes(name: str, ptx: str, result: DType, operands: tuple[DType, ...], masked: bool) -> Instruction:
    """For the whole warp, or if `masked` for the lanes that one more operand names."""
    members = f"${len(operands) + 1}" if masked else "-1"
    collective = None if masked else Collective.WARP
    operands += (Uint32,) * masked
    return Instruction(name, f"{ptx}, {members};", (result,), operands, EVERYWHERE, Effects.ORDERED, collective)


def shuffle(mode: str, width: int = 32, masked: bool = False) -> Instruction:
    """Within each run of `width` lanes. `mode` is idx, bfly, up or down."""
    segments = 32 - width << 8 | (0 if mode == "up" else 31)
    return _among_lanes("shfl.sync", f"shfl.sync.{mode}.b32 $0, $1, $2, {segments}", Uint32, (Uint32, Int32), masked)


def vote(mode: str, masked: bool = False) -> Instruction:
    """`mode` is any, all or ballot."""
    form, result = ("b32", Uint32) if mode == "ballot" else ("pred", Bool)
    return _among_lanes("vote.sync", f"vote.sync.{mode}.{form} $0, $1", result, (Bool,), masked)


def redux(operation: str, dtype: DType, masked: bool = False) -> Instruction:
    """`operation` is add, min, max, and, or or xor."""
    form = "b32" if operation in ("and", "or", "xor") else ptx_type(dtype)
    plain = _among_lanes("redux.sync", f"redux.sync.{operation}.{form} $0, $1", dtype, (dtype,), masked)
    return (
        replace(plain, name="redux.sync.f32", targets=SM100_FAMILY)
        if dtype.is_float
        else replace(plain, targets=SINCE_SM80)
    )


def match(mode: str, dtype: DType, masked: bool = False) -> Instruction:
    """`mode` is any or all. The result is a mask of lanes, which for all is empty unless they agree."""
    return _among_lanes("match.sync", f"match.{mode}.sync.b{dtype.bits} $0, $1", Uint32, (dtype,), masked)


def set_max_registers(direction: str, count: int) -> Instruction:
    ptx = f"setmaxnreg.{direction}.sync.aligned.u32 {count};"
    return Instruction("setmaxnreg", ptx, targets=SPECIFIC_SINCE_SM90, collective=Collective.WARPGROUP)


ELECT = Instruction("elect.sync", "elect.sync _|$0, -1;", (Bool,), (), SINCE_SM90, Effects.ORDERED, Collective.WARP)
WARP_MINIMUM = redux("min", Uint32)
ACTIVE_MASK = Instruction("activemask", "activemask.b32 $0;", (Uint32,), effects=Effects.ORDERED)
SM_NUMBER = Instruction("%smid", "mov.u32 $0, %smid;", (Int32,), effects=Effects.ORDERED)  # preemption may change it
# Their effect on memory keeps the accesses that they time between them.
CYCLES = Instruction("%clock64", "mov.u64 $0, %clock64;", (Int64,))
NANOSECONDS = Instruction("%globaltimer", "mov.u64 $0, %globaltimer;", (Int64,))
STORE_IF = Instruction("st", "@$2 st.global.b64 [$0], $1;", (), (Space.GLOBAL, Uint64, Bool))
TRAP_UNLESS = Instruction("trap", "@!$0 trap;", (), (Bool,), effects=Effects.ORDERED)
WAIT_FOR_PREVIOUS_GRID = Instruction("griddepcontrol", "griddepcontrol.wait;", targets=SINCE_SM90)
LAUNCH_DEPENDENTS = Instruction("griddepcontrol", "griddepcontrol.launch_dependents;", targets=SINCE_SM90)
