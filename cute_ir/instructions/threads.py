"""Coordinates, warp-level exchange and control of a thread's resources."""

from __future__ import annotations

from ..dtypes import Bool, Int32, Uint32
from ..targets import EVERYWHERE, SINCE_SM90, SPECIFIC_SINCE_SM90
from .declaration import Collective, Effects, Instruction


def special_register(name: str) -> Instruction:
    targets = SINCE_SM90 if "cluster" in name else EVERYWHERE
    return Instruction(f"%{name}", f"mov.u32 $0, %{name};", (Int32,), (), targets, Effects.PURE)


def shuffle(mode: str) -> Instruction:
    """Over the whole warp. `mode` is idx, bfly, up or down."""
    ptx = f"shfl.sync.{mode}.b32 $0, $1, $2, {0 if mode == 'up' else 31}, -1;"
    return Instruction("shfl.sync", ptx, (Uint32,), (Uint32, Int32), EVERYWHERE, Effects.ORDERED, Collective.WARP)


def set_max_registers(direction: str, count: int) -> Instruction:
    ptx = f"setmaxnreg.{direction}.sync.aligned.u32 {count};"
    return Instruction("setmaxnreg", ptx, targets=SPECIFIC_SINCE_SM90, collective=Collective.WARPGROUP)


ELECT = Instruction("elect.sync", "elect.sync _|$0, -1;", (Bool,), (), SINCE_SM90, Effects.ORDERED, Collective.WARP)
TRAP_UNLESS = Instruction("trap", "@!$0 trap;", (), (Bool,), effects=Effects.ORDERED)
