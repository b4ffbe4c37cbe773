"""Sequences that are packed end to end, with offsets that only the GPU knows.

A small kernel first lists their tiles, those of long sequences first, so that the work ends on short ones. Then one
load tells a CTA all about its ticket. The host knows only how long the list can get, and the rest is spare:

    offsets 0 10 310 310, and 320 tokens in tiles of 128

    slot       0 1 2   3   4                                       5 on
    sequence   1 1 1   0   3, the padding after the last offset   spare
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import ctm_py as ctm
import cute_py as cute
from cute_py import host

from .tickets import in_bands

TensorT = TypeVar("TensorT", bound=cute.Tensor)

_THREADS = 512
_MOST_TICKETS = 1 << 30


class Span(NamedTuple):
    start: ctm.Index
    length: ctm.Index

    def of(self, tensor: TensorT) -> TensorT:
        """Of (1, heads, tokens, ...). Tiles clip at the end of the result, so that no neighbour's NaN can get in."""
        # TMA has no axis to spare for the batch, unless that is known to be 1.
        alone: Any = cute.make_tensor(tensor.pointer, cute.Layout((1, *tensor.shape[1:]), (0, *tensor.stride[1:])))
        own: TensorT = alone.narrow(2, self.start, self.length)
        return own


class Sequence(NamedTuple):
    number: ctm.Index
    queries: Span
    keys: Span


class Slot(NamedTuple):
    """What a ticket stands for. `tile` counts within the sequence, and is negative beyond the last ticket."""

    tile: ctm.Index
    head: ctm.Index
    number: ctm.Index
    first_query: ctm.Index
    queries: ctm.Index
    first_key: ctm.Index
    keys: ctm.Index

    @property
    def sequence(self) -> Sequence:
        return Sequence(self.number, Span(self.first_query, self.queries), Span(self.first_key, self.keys))


class _Entry(NamedTuple):
    """All the slots of a sequence hold the same."""

    first_slot: ctm.Index
    tiles: ctm.Index
    heads_together: ctm.Index
    number: ctm.Index
    first_query: ctm.Index
    queries: ctm.Index
    first_key: ctm.Index
    keys: ctm.Index


@dataclass(frozen=True)
class Offsets:
    """A kernel's argument: where each sequence's queries and keys start and the last one's end, and all the tokens."""

    queries: cute.Tensor
    keys: cute.Tensor
    query_tokens: ctm.Int32
    key_tokens: ctm.Int32

    @staticmethod
    def on_host(*views_and_tokens: Any) -> Offsets:
        return Offsets(*views_and_tokens)

    def state_contract(self) -> None:
        ctm.require_tensor(self.keys, shape=self.queries.shape)

    @staticmethod
    def check_offset(name: str, offsets: cute.Tensor, tokens: ctm.Index, at: ctm.Index) -> None:
        is_in_order = offsets[at] == 0 if at == 0 else offsets[at - 1] <= offsets[at] <= tokens
        assert is_in_order, f"`cu_seqlens_{name}` must start at 0, never fall, and end within the tokens"

    def check(self, at: ctm.Index) -> None:
        self.check_offset("q", self.queries, self.query_tokens, at)
        self.check_offset("k", self.keys, self.key_tokens, at)

    def sequence(self, number: ctm.Index, by_key: bool) -> Sequence:
        """The last is the padding: queries that have no keys or, `by_key`, keys that have no queries."""
        last = self.queries.size - 1

        def span(offsets: cute.Tensor, tokens: ctm.Index, has_padding: bool) -> Span:
            start, stop = (ctm.Int32(offsets[at]) for at in (number, min(number + 1, last)))
            return Span(start, (ctm.where(number == last, tokens, stop) if has_padding else stop) - start)

        return Sequence(
            number, span(self.queries, self.query_tokens, not by_key), span(self.keys, self.key_tokens, by_key)
        )


@dataclass(frozen=True)
class Packing:
    """A kernel's argument: a list of tiles of queries or of keys. The first row of `table` counts tickets."""

    table: cute.TensorMut

    @staticmethod
    def empty(tokens: int, offsets: Offsets, rows: int) -> Packing:
        """On the host, for `list_tiles` to fill. Its last slot stays spare."""
        view: Any = offsets.queries
        table: Any = host.scratch((tokens // rows + view.size + 2, len(_Entry._fields)), ctm.Int32, view)
        return Packing(table)

    def producer(self) -> cute.Role:
        """Hopper's."""
        return cute.Role(1, 24)

    def pipeline(self, stages: int, consumers: cute.TiledMma, **tiles: Any) -> cute.TmaPipeline | cute.CpAsyncPipeline:
        """For that producer to fill."""
        return cute.TmaPipeline(stages, consumers, **tiles)

    def problem_type(self) -> Any:
        """None, or for a packing whose keys lie elsewhere, a subclass of `PackedProblem` that fetches them."""

    @property
    def counter(self) -> cute.TensorMut:
        return self.table[0, :]

    @property
    def slots(self) -> ctm.Index:
        return ctm.Int32(self.table.shape[0]) - 1

    def entry(self, slot: ctm.Index) -> cute.TensorMut:
        size = len(_Entry._fields)
        return self.table.require_multiple(size)[slot + 1, :].local_tile(size, 0)

    def tickets(self, heads: ctm.Index) -> ctm.Index:
        """The most that there can be."""
        ctm.require(ctm.Int64(self.slots) * heads <= _MOST_TICKETS, f"there are over {_MOST_TICKETS} tiles")
        count: ctm.Index = (self.slots - 1) * heads
        return count

    def slot(self, ticket: ctm.Index, heads: ctm.Index, last_first: bool) -> Slot:
        """For a whole warp. Under a causal mask, the last tile of queries takes longest, and the first of keys."""
        numbers = self.entry(min(ticket // max(heads, 1), self.slots - 1)).load()
        first, tiles, together, *sequence = (max(ctm.warp.uniform(number), 0) for number in numbers)
        head, tile = in_bands(ticket - first * heads, heads, tiles, min(together, heads))
        return Slot(ctm.where(tiles == 0, -1, tiles - 1 - tile if last_first else tile), head, *sequence)


def _list(offsets: Offsets, packing: Packing, rows: int, by_key: bool, wave: ctm.Index) -> None:
    """A counting sort by the bit length of the tokens that a tile goes through."""
    starts, thread = cute.shared_tensor(ctm.Int32, ctm.warp.SIZE), ctm.thread.index()
    numbers = ctm.runtime_range(thread, ctm.Int32(offsets.queries.size), _THREADS, unroll=1)

    def take_slots(number: ctm.Index) -> _Entry:
        _, queries, keys = offsets.sequence(number, by_key)
        own, other = (keys, queries) if by_key else (queries, keys)
        tiles, bucket = cute.ceil_div(own.length, rows), ctm.warp.SIZE - 1 - ctm.Int32(other.length).bit_length()
        first = ctm.atomic.add(starts, bucket, tiles)
        return _Entry(first, tiles, max(wave // max(tiles, 1), 1), number, *queries, *keys)

    if thread < ctm.warp.SIZE:
        starts[thread] = 0
    for number in numbers:
        offsets.check(number)
    ctm.block.sync()
    for number in numbers:
        take_slots(number)
    ctm.block.sync()
    if thread < ctm.warp.SIZE:
        starts[thread] = cute.warp_scan(starts[thread], exclusive=True)
    ctm.block.sync()
    for number in numbers:
        entry = take_slots(number)
        for slot in ctm.runtime_range(entry.first_slot, entry.first_slot + entry.tiles, unroll=1):
            packing.entry(slot).store(cute.Fragment(map(ctm.Int32, entry)))
    ctm.block.sync()
    for slot in ctm.runtime_range(starts[ctm.warp.SIZE - 1] + thread, packing.slots, _THREADS, unroll=1):
        packing.entry(slot).store(0)
    if thread == 0:
        packing.counter[0] = 0


@ctm.kernel(block=_THREADS)
def list_tiles(offsets: Offsets, queries: Packing, keys: Packing | None, rows: ctm.Const[int], wave: ctm.Int32) -> None:
    """Checks the offsets, and lists tiles of so many `rows`. The heads that go together have about `wave` tiles."""
    offsets.state_contract()
    ctm.launch_with(grid=1 if keys is None else 2)
    cute.follow_previous_kernel()
    if keys is not None and ctm.block.index() == 1:
        _list(offsets, keys, rows, True, wave)
    else:
        _list(offsets, queries, rows, False, wave)
