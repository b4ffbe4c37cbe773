"""Packed sequences, as a problem for the kernels of `attention`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import ctm_py as ctm
import cute_py as cute

from .packing import Packing, Slot
from .problem import AttentionProblem, TensorT, Work
from .softmax import LOG2_E, KeyMask
from .tickets import TicketQueue


class PackedProblem(AttentionProblem):
    """The tensors are one batch, of which each work sees only its own sequence.

    With `followers`, the threads that go through the work besides the warp that leads, CTAs are persistent and draw
    tickets. Otherwise each has one ticket, and the GPU's own scheduler balances them.
    """

    def __init__(self, packing: Packing, *arguments: Any, followers: int = 0) -> None:
        self.packing, self.queue = packing, TicketQueue(packing.counter, followers, Slot) if followers else None
        super().__init__(*arguments)

    def _schedule(self, batches: ctm.Index) -> None:
        tickets = self.packing.tickets(self.heads)
        ctm.launch_with(grid=tickets if self.queue is None else min(tickets, ctm.resident_blocks()))

    def _slot(self, ticket: ctm.Index) -> Slot:
        return self.packing.slot(ticket, self.heads, last_first=True)

    def _work_in(self, slot: Slot) -> Work:
        rows, columns = self.config.tile
        key_tiles = KeyMask(self.scoring, slot.queries, slot.keys).key_tiles(slot.tile * rows, rows, columns)
        return Work(0, slot.head, slot.head // max(self.group, 1), slot.tile, *key_tiles, slot.sequence)

    def stand_in(self) -> Work:
        """It has no tokens, so it loads zeros and stores nothing."""
        return self._work_in(Slot(*[ctm.Int32(0)] * len(Slot._fields)))

    def lead(self) -> Iterator[Work]:
        assert self.queue is not None
        yield from map(self._work_in, self.queue.draw(self._slot))

    def __iter__(self) -> Iterator[Work]:
        if self.queue is not None:
            yield from map(self._work_in, self.queue.follow())
        elif (slot := self._slot(ctm.block.index())).tile >= 0:
            yield self._work_in(slot._replace(tile=max(slot.tile, 0)))

    by_lanes = __iter__

    def mask_of(self, work: Work) -> KeyMask:
        assert work.sequence is not None
        return KeyMask(self.scoring, work.sequence.queries.length, work.sequence.keys.length)

    def _own(self, tensor: TensorT, work: Work, of_keys: bool) -> TensorT:
        assert work.sequence is not None
        return (work.sequence.keys if of_keys else work.sequence.queries).of(tensor)

    def _modified(self, qk: cute.Fragment, work: Work, *places: cute.Fragment) -> tuple[cute.Fragment, ctm.Number]:
        assert work.sequence is not None
        if self.scoring.modify is not None and work.sequence.keys.length == 0:  # it has no index to give the function
            return qk, LOG2_E
        return self.scoring.in_base_two(qk, work.sequence.number, work.head, *places)


def problem_of(packing: Packing | None, *arguments: Any, followers: int = 0) -> AttentionProblem:
    if packing is None:
        return AttentionProblem(*arguments)
    kind: type[PackedProblem] = packing.problem_type() or PackedProblem
    return kind(packing, *arguments, followers=followers)
