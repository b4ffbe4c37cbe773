"""Operands and options lie in the ranges that the instructions and the backends take."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import cute_layout as cl

from ..errors import KernelError
from ..instructions import Action, Sync
from ..ir.core import Module, Op, walk
from ..ir.memory import Space
from .facts import WARP
from .paths import Visit, describe, proven
from .signals import BULK_LOADS, sync_of, use_of
from .walker import Run

LARGEST_COUNT = (1 << 20) - 1
MOST_LOCAL_BYTES = 512 * 1024
_AMONG_LANES = ("shfl.sync", "vote.sync", "bar.warp.sync")


def _unroll_fault(op: Op) -> str | None:
    unroll = op.attrs["unroll"]
    is_valid = unroll is None or (type(unroll) is int and 0 < unroll < 1 << 31)
    return None if is_valid else f"`unroll` is a positive compile-time count, not {unroll!r}"


def _view_fault(op: Op) -> str | None:
    layout = op.results[0].layout
    if any(isinstance(stride, cl.ScaledBasis) for stride in cl.leaves(layout.stride)):
        return f"a tensor in memory needs integer strides, but {layout} gives coordinates"
    return None


def _allocation_fault(op: Op) -> str | None:
    origin = op.results[0].origin
    if origin.space is Space.REGISTER and origin.size_bytes > MOST_LOCAL_BYTES:
        return f"`{origin}` takes {origin.size_bytes} bytes, but a thread has at most {MOST_LOCAL_BYTES} of its own"
    return None


def _accumulator_fault(op: Op) -> str | None:
    layout = op.operands[0].layout
    if cl.is_static(layout) and not (distinct := cl.is_injective(layout)):
        return f"each value of an accumulator needs a register of its own, but {distinct}"
    return None


def _pending_fault(op: Op) -> str | None:
    match = re.search(r"wait_group\S* (-\d+);", op.attrs["instruction"].ptx) if op.name == "instruction" else None
    pending = int(match[1]) if match else op.attrs.get("pending", 0)
    return f"the groups left pending are 0 or more, not {pending}" if pending < 0 else None


def _barrier_fault(op: Op) -> str | None:
    barrier = op.operands[2]
    if barrier.space is not Space.SHARED:
        return f"an mbarrier lies in shared memory, but `{barrier.origin}` is {barrier.space}"
    return None


_FAULTS: dict[str, Callable[[Op], str | None]] = {
    "loop": _unroll_fault,
    "view": _view_fault,
    "allocate": _allocation_fault,
    "gemm": _accumulator_fault,
    "wgmma_wait": _pending_fault,
    "instruction": _pending_fault,
    **dict.fromkeys(BULK_LOADS, _barrier_fault),
}


def check_options(module: Module) -> None:
    for op in walk(module.body):
        if op.name in _FAULTS and (fault := _FAULTS[op.name](op)):
            raise KernelError(fault, op.source)


def _ranges(op: Op, blocks: int) -> Iterator[tuple[Any, range, str]]:
    """Operands, each with the values that it may have and a message for any other."""
    use, instruction = use_of(op), op.attrs.get("instruction")
    if use and use.action is Action.INIT:
        yield use.amount, range(1, LARGEST_COUNT + 1), f"an mbarrier counts 1 to {LARGEST_COUNT} arrivals, not {{}}"
    elif use and use.action is Action.ARRIVE and use.amount is not None:
        yield use.amount, range(LARGEST_COUNT + 1), f"an mbarrier expects 0 to {LARGEST_COUNT} bytes, not {{}}"
    elif op.name in ("tma_load", "bulk_load") and op.attrs["atom"].multicast:
        yield op.operands[-1], range(1, 1 << blocks), f"the mask {{:#b}} does not name blocks of a cluster of {blocks}"
    elif op.name == "bulk_load" and op.attrs["atom"].remote:
        yield op.operands[-1], range(blocks), f"a cluster of {blocks} has no block of rank {{}}"
    elif sync_of(op) is Sync.NAMED:
        yield op.operands[1], range(WARP, 1025, WARP), "a named barrier counts whole warps, not {} threads"
    if instruction and instruction.rank is not None:
        yield op.operands[instruction.rank], range(blocks), f"a cluster of {blocks} has no block of rank {{}}"


def _lane_mask(op: Op) -> Any:
    instruction = op.attrs.get("instruction")
    return op.operands[-1] if instruction and instruction.name in _AMONG_LANES and not instruction.collective else None


def watch(op: Op) -> Sequence[Any] | None:
    if op.name not in ("instruction", "tma_load"):
        return None
    mask = _lane_mask(op)
    return [value for value, _, _ in _ranges(op, 1)] or (None if mask is None else [mask])


def _range_fault(visit: Visit) -> str | None:
    for value, allowed, message in _ranges(visit.op, len(visit.threads)):
        fact = visit[value]
        if fact.known is not False and (fact.number is None or fact.number not in allowed):
            values = np.int64(fact.values)
            wrong = fact.known & ((values < allowed.start) | (values >= allowed.stop) | (values % allowed.step != 0))
            if visit.fails(wrong):
                return message.format(int(np.broadcast_to(values, visit.threads.shape)[visit.threads & wrong][0]))
    return None


def _mask_fault(visit: Visit) -> str | None:
    if (mask := _lane_mask(visit.op)) is None:
        return None
    lanes = np.arange(visit.threads.shape[1]) % WARP
    unnamed = visit[mask].known & (np.int64(visit[mask].values) >> lanes & 1 == 0)
    if visit.fails(unnamed):
        return f"the mask of this {visit.op.attrs['instruction']} leaves out {describe(visit.threads & unnamed)}"
    return None


def check_operands(run: Run) -> None:
    def fault(visit: Visit) -> str | None:
        return _range_fault(visit) or _mask_fault(visit)

    for visit in proven((visit for visit in run.visits if visit.op.name in ("instruction", "tma_load")), fault):
        raise KernelError(str(fault(visit)), visit.op.source)
