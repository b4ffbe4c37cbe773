"""Sequences that are packed end to end, with offsets that only the GPU knows.

Sequence s gets the slots from `offsets[s] // rows + s` on, which are enough for its tiles. So the host can size the
grid, and a CTA finds its sequence by bisection. With tiles of 128:

    offsets   0     300   300   310
    slots     0-2   3     4     5, for the tokens after the last offset
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import ctm_py as ctm
import cute_py as cute

TensorT = TypeVar("TensorT", bound=cute.Tensor)
_THREADS = 128


class Span(NamedTuple):
    start: ctm.Index
    length: ctm.Int32

    def of(self, tensor: TensorT, axis: int = 2) -> TensorT:
        """Tiles clip at the end of the result, so that no neighbour's NaN can get in."""
        return tensor.narrow(axis, self.start, self.length)


class Slot(NamedTuple):
    """`tile` counts within the sequence, and is beyond its end in a spare slot."""

    queries: Span
    keys: Span
    head: ctm.Index
    tile: ctm.Index


@dataclass(frozen=True)
class Packing:
    """A kernel's argument: where each sequence's queries and keys start, and where the last one's end."""

    queries: cute.Tensor
    keys: cute.Tensor

    def slot(self, tokens: ctm.Index, heads: ctm.Index, rows: int, by_key: bool = False) -> Slot:
        """This CTA's tile of the `tokens` queries, or keys. It waits for the previous kernel."""
        own, other = (self.keys, self.queries) if by_key else (self.queries, self.keys)
        cute.follow_previous_kernel()
        slot, head = divmod(ctm.block.index(0), max(heads, 1))
        last = ctm.Int32(own.size) - 1
        sequence, stop = ctm.Int32(0), last + 1
        while sequence + 1 < stop:
            middle = (sequence + stop) // 2
            is_reached = ctm.Int32(own[middle]) // rows + middle <= slot
            sequence, stop = ctm.where(is_reached, middle, sequence), ctm.where(is_reached, stop, middle)

        def span(offsets: cute.Tensor, is_own: bool) -> Span:
            start, end = (max(ctm.Int32(offsets[at]), 0) for at in (sequence, min(sequence + 1, last)))
            end = ctm.where(sequence == last, tokens, end) if is_own else end
            return Span(ctm.warp.uniform(start), ctm.Int32(max(ctm.warp.uniform(end - start), 0)))

        mine, theirs = span(own, True), span(other, False)
        tile = max(ctm.warp.uniform(slot - sequence) - mine.start // rows, 0)
        return Slot(theirs, mine, head, tile) if by_key else Slot(mine, theirs, head, tile)

    def ctas(self, tokens: ctm.Index, heads: ctm.Index, rows: int) -> ctm.Index:
        count: ctm.Index = (tokens // rows + self.queries.size) * heads
        return count


@ctm.kernel(block=_THREADS)
def check_offsets(packing: Packing, queries: ctm.Int64, keys: ctm.Int64) -> None:
    """A kernel of its own, since a message would slow the others."""
    ctm.require_tensor(packing.keys, shape=packing.queries.shape)
    ctm.launch_with(grid=cute.ceil_div(packing.queries.size, _THREADS))
    cute.follow_previous_kernel()
    at = ctm.thread.index_1d()
    for name, offsets, tokens in (("cu_seqlens_q", packing.queries, queries), ("cu_seqlens_k", packing.keys, keys)):
        if at < offsets.size:
            is_in_order = offsets[at] == 0 if at == 0 else offsets[at - 1] <= offsets[at] <= tokens
            assert is_in_order, f"`{name}` must start at 0, never fall, and end within the tokens"
