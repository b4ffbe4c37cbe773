"""What each op does to a barrier."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..instructions import Action, Instruction, Sync
from ..ir.core import Op
from ..ir.memory import Pointer, Space
from .facts import WARP
from .paths import Visit
from .walker import Run, once_per_run

BULK_LOADS = ("tma_load", "bulk_load")  # a warp issues one of these once


class Use(NamedTuple):
    """An op on an mbarrier. `amount` is an init's count, a wait's parity, or bytes; `rank` names another block."""

    action: Action
    barrier: Pointer
    amount: Any = None
    rank: Any = None


def pointer_behind(address: Any) -> Pointer | None:
    op = address.op
    behind = op.operands[0] if op is not None and op.name == "address" else None
    return behind if isinstance(behind, Pointer) and behind.space is Space.SHARED else None


def use_of(op: Op) -> Use | None:
    if op.name in BULK_LOADS:
        atom = op.attrs["atom"]
        return Use(
            Action.BRING, op.operands[2], atom.total_bytes, op.operands[3] if getattr(atom, "remote", False) else None
        )
    instruction = op.attrs.get("instruction")
    if instruction is None or instruction.signal is None:
        return None
    action, at, amount_at, size_bytes = instruction.signal
    amount = size_bytes if amount_at is None else op.operands[amount_at]
    barrier, rank = pointer_behind(op.operands[at]), None if instruction.rank is None else op.operands[instruction.rank]
    return None if barrier is None else Use(action, barrier, amount, rank)


def sync_of(op: Op) -> Sync | None:
    if op.name != "instruction" or use_of(op):
        return None
    instruction: Instruction = op.attrs["instruction"]
    return instruction.sync or (Sync.OTHER if instruction.may_synchronise else None)


def watch(op: Op) -> Sequence[Any] | None:
    if use := use_of(op):
        return [value for value in use[1:] if value is not None and type(value) is not int]
    sync = sync_of(op)
    return None if sync is None else op.operands if sync is Sync.NAMED else ()


@once_per_run
def cohorts(run: Run) -> dict[Visit, Any]:
    """For each visit, a number for each thread. Threads with the same number have waited for the same things.

    Others may well be taking turns, as two warpgroups do that share one piece of code.
    """
    history = np.zeros(run.exists.shape, np.int64)
    warp = np.arange(history.shape[1]) // WARP
    found = {}
    for visit in run.visits:
        found[visit] = history
        use, sync = use_of(visit.op), sync_of(visit.op)
        if (use and use.action in (Action.WAIT, Action.TOUCH)) or sync in (Sync.NAMED, Sync.OTHER):
            mark: Any = visit.order + 1 + (warp << 20 if sync is Sync.OTHER or not visit.exact else 0)
            for fact in visit.facts.values():
                if fact.varies:
                    mark = mark * 8191 + (np.int64(fact.values) if fact.known is True else warp)
            history = np.where(visit.threads, history * 1000003 + mark, history)
    return found
