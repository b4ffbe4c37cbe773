"""The visits that use each allocation of mbarriers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..instructions import Action
from ..ir.core import Op, walk
from ..ir.memory import Origin, Pointer
from .facts import Fact, Mask, known
from .paths import Visit
from .signals import BULK_LOADS, Use, use_of
from .walker import Run, once_per_run

_BARRIER_BYTES = 8


@dataclass(eq=False)
class Barriers:
    """One allocation of mbarriers. It `escapes` if something that the verifier does not know may signal it."""

    origin: Origin
    escapes: bool
    pipeline: Any
    uses: dict[Visit, Use] = field(default_factory=dict)

    def visits(self, *actions: Action) -> list[Visit]:
        return [visit for visit, use in self.uses.items() if use.action in actions]

    def offset(self, visit: Visit) -> Fact:
        return visit[self.uses[visit].barrier]

    def offsets(self, visit: Visit) -> list[int]:
        """Those that the visit's threads use, if they are known."""
        offset = self.offset(visit)
        if offset.number is not None:
            return [offset.number]
        values = offset.among(visit.threads)
        return [] if values is None else sorted(set(values.tolist()))

    def amount(self, visit: Visit) -> Fact:
        amount = self.uses[visit].amount
        return known(np.int64(amount)) if type(amount) is int else visit[amount]

    def count(self, offset: int | None) -> int | None:
        """The arrivals that end a phase of that barrier, or with None of each one."""
        inits = [v for v in self.visits(Action.INIT) if offset is None or np.any(self.offset(v).may_equal(offset))]
        counts = {self.amount(visit).number for visit in inits}
        return counts.pop() if len(counts) == 1 else None

    def name(self, offset: int | None = None) -> str:
        if self.pipeline:
            return f"the pipeline `{self.pipeline}`"
        indexed = offset is not None and self.origin.size_bytes != _BARRIER_BYTES
        return f"the mbarrier `{self.origin}{f'[{(offset or 0) // _BARRIER_BYTES}]' * indexed}`"

    def arriving_in(self, visit: Visit, rank: int) -> Mask:
        """The visit's threads, of any block, that may signal this block's barrier."""
        target = self.uses[visit].rank
        if target is None:
            return visit.threads & (np.arange(len(visit.threads)) == rank)[:, None]
        return visit.threads & visit[target].may_equal(rank)


def _escaping(ops: list[Op]) -> set[Origin]:
    understood = {operand.id for op in ops if use_of(op) for operand in op.operands}
    escaping: set[Origin] = set()
    for op in ops:
        if op.name not in ("advance", "alias", "set", *BULK_LOADS):
            if op.name != "address" or op.results[0].id not in understood:
                escaping.update(value.origin for value in op.operands if isinstance(value, Pointer))
    return escaping


@once_per_run
def barriers_of(run: Run) -> list[Barriers]:
    uses = {visit: use for visit in run.visits if (use := use_of(visit.op))}
    ops = list(walk(run.module.body)) if uses else []
    escaping = _escaping(ops)
    pipelines = (op.attrs["pipeline"] for op in ops if op.name == "pipeline")
    owners = {origin: pipeline for pipeline in pipelines for origin in pipeline.barriers}
    found: dict[Origin, Barriers] = {}
    for visit, use in uses.items():
        origin = use.barrier.origin
        if origin not in found:
            found[origin] = Barriers(origin, origin in escaping, owners.get(origin))
        found[origin].uses[visit] = use
    return list(found.values())
