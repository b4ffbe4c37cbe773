"""What each op does to a barrier, read from its PTX."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core import Op
from ..memory import Pointer, Space
from .facts import WARP
from .paths import Visit
from .walker import Run, once_per_run

BULK_LOADS = ("tma_load", "bulk_load")  # a warp issues one of these once


class Action(enum.Enum):
    INIT = enum.auto()
    ARRIVE = enum.auto()
    WAIT = enum.auto()
    BRING = enum.auto()  # a copy that counts its bytes on the barrier
    TOUCH = enum.auto()  # any other use that changes no count


class Sync(enum.Enum):
    """The ways in which threads may learn of each other's progress, besides mbarriers."""

    WARP = enum.auto()
    BLOCK = enum.auto()
    CLUSTER = enum.auto()
    NAMED = enum.auto()
    OTHER = enum.auto()


class Use(NamedTuple):
    """An op on an mbarrier. `amount` is an init's count, a wait's parity, or bytes; `rank` names another block."""

    action: Action
    barrier: Pointer
    amount: Any = None
    rank: Any = None


# An instruction's name: the action, and the positions of the barrier, the amount and the rank among its operands.
_USES: dict[str, tuple[Action, int, int | None, int | None]] = {
    "mbarrier.init": (Action.INIT, 0, 1, None),
    "mbarrier.arrive": (Action.ARRIVE, 0, None, None),
    "mbarrier.arrive.expect_tx": (Action.ARRIVE, 0, 1, None),
    "mbarrier.arrive.shared::cluster": (Action.ARRIVE, 0, None, 1),
    "mbarrier.try_wait": (Action.WAIT, 0, 1, None),
    "mbarrier.test_wait": (Action.WAIT, 0, 1, None),
    "tcgen05.commit": (Action.ARRIVE, 0, None, None),
    "cp.async.mbarrier.arrive": (Action.TOUCH, 0, None, None),
    "st.async": (Action.BRING, 1, None, 2),
}
_SYNCS = {
    Sync.WARP: r"bar\.warp",
    Sync.BLOCK: r"bar\.sync 0;|bar\.red",
    Sync.CLUSTER: r"barrier\.cluster\.wait",
    Sync.NAMED: r"^bar\.(sync|arrive) \$0, \$1;$",
    Sync.OTHER: r"\bbar(rier)?\.(?!cluster)|\batom\.|\.(acquire|relaxed|volatile)\.|mbarrier\.(try|test|init)",
}


def pointer_behind(address: Any) -> Pointer | None:
    op = address.op
    behind = op.operands[0] if op is not None and op.name == "address" else None
    return behind if isinstance(behind, Pointer) and behind.space is Space.SHARED else None


def use_of(op: Op) -> Use | None:
    if op.name in BULK_LOADS:
        return Use(Action.BRING, op.operands[2], op.attrs["atom"].total_bytes)
    instruction = op.attrs.get("instruction")
    if instruction is None or instruction.name not in _USES or not op.operands or "multicast" in instruction.ptx:
        return None
    action, *positions = _USES[instruction.name]
    address, amount, rank = (None if at is None else op.operands[at] for at in positions)
    barrier = pointer_behind(address)
    if instruction.name == "st.async":
        amount = sum(value.bits for value in op.operands[3:]) // 8
    return None if barrier is None else Use(Action.TOUCH if op.results else action, barrier, amount, rank)


@functools.lru_cache(maxsize=1024)
def _sync_in(ptx: str) -> Sync | None:
    return next((sync for sync, pattern in _SYNCS.items() if re.search(pattern, ptx)), None)


def sync_of(op: Op) -> Sync | None:
    return _sync_in(op.attrs["instruction"].ptx) if op.name == "instruction" and not use_of(op) else None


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
