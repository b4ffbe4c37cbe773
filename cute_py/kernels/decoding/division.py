"""An even division of a batch's keys among a fixed number of workers, by lengths that only the GPU knows.

The sequences' tiles stand in one line, each sequence behind a gap that counts the cost of starting it, and every worker
takes an equal stretch of the line. The part of one sequence in a stretch is a segment. With a gap of 1:

    line      . a a . b b b b b b b b . c . d d d
    worker    0 0 0 0 0 0 1 1 1 1 1 1 2 2 2 2 2 2

Only b is split, and needs a merge. A worker has at most two segments that are not whole, its first and its last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import ctm_py as ctm
import cute_py as cute

_LONGEST_LINE = 1 << 30


class Segment(NamedTuple):
    """The tiles from `first` to before `stop`, counted from the first of the `tiles` that its sequence sees.

    The worker's stretch is `stretch` long, and has `room` left after the sequence.
    """

    batch: ctm.Index
    length: ctm.Index
    tiles: ctm.Index
    first: ctm.Index
    stop: ctm.Index
    room: ctm.Index
    stretch: ctm.Index

    @property
    def exists(self) -> ctm.Condition:
        return self.first < self.stop

    @property
    def is_whole(self) -> ctm.Condition:
        return self.stop - self.first == self.tiles

    @property
    def later_workers(self) -> ctm.Index:
        """How many have the rest of the sequence."""
        count: ctm.Index = cute.ceil_div(max(-self.room, 0), max(self.stretch, 1))
        return count


class EvenDivision:
    """`for segment in division` is a worker's, for whole warps after the wait for the previous kernel.

    `tiles_of(length)` is at least 1, and at most `most_tiles`. Lengths are clamped to `capacity`, and not checked.
    No stretch has fewer than `fewest_tiles`, so a small batch leaves workers idle.
    """

    def __init__(
        self,
        lengths: cute.Tensor,
        capacity: ctm.Index,
        tiles_of: Callable[[ctm.Index], ctm.Index],
        most_tiles: ctm.Index,
        worker: ctm.Index,
        workers: ctm.Index,
        gap: int,
        fewest_tiles: int,
    ) -> None:
        ctm.require(lengths.size > 0, "there must be a sequence")
        ctm.require(
            ctm.Int64(lengths.size) * (most_tiles + gap) + ctm.Int64(workers) * (fewest_tiles + gap) <= _LONGEST_LINE,
            f"the rows of `page_table` may hold up to {_LONGEST_LINE} tiles of keys in all",
        )
        self.lengths, self.capacity, self.tiles_of = lengths, capacity, tiles_of
        self.batches, self.worker, self.workers = ctm.on_host(ctm.Int32(lengths.size)), ctm.Int32(worker), workers
        self.gap, self.fewest_tiles = gap, fewest_tiles

    def _length(self, batch: ctm.Index) -> ctm.Int32:
        return ctm.Int32(min(max(self.lengths[min(batch, self.batches - 1)], 0), self.capacity))

    def _cost(self, batch: ctm.Index) -> ctm.Int32:
        return ctm.Int32(ctm.where(batch < self.batches, self.tiles_of(self._length(batch)) + self.gap, 0))

    def _segment(self, batch: ctm.Index, room: ctm.Index, stretch: ctm.Index) -> Segment:
        """Of a sequence whose gap starts `room` before the end of the stretch."""
        length, room = ctm.warp.uniform(self._length(batch)), room - self.gap
        tiles = ctm.Int32(self.tiles_of(length))
        stop = ctm.where(batch < self.batches, min(tiles, room), 0)
        return Segment(batch, length, tiles, max(room - stretch, 0), stop, room - tiles, stretch)

    def first(self) -> Segment:
        """It may not exist, as that `after` the last does not.

        Each lane adds up a run of sequences. The run in which the stretch starts is then searched 32 at a time.
        """
        lane, run = ctm.warp.lane(), cute.ceil_div(self.batches, ctm.warp.SIZE)
        own = ctm.Int32(0)
        for step in ctm.runtime_range(run, unroll=4):
            own += self._cost(lane * run + step)
        ends, total = cute.warp_scan(own, with_total=True)
        stretch = max(cute.ceil_div(total, max(ctm.Int32(self.workers), 1)), self.fewest_tiles + self.gap)
        start = self.worker * stretch
        passed, position = _passed(ends, own, start)
        batch, passed = min(passed * run, self.batches), ctm.Int32(ctm.warp.SIZE * (run > 1))
        while (passed == ctm.warp.SIZE) & (batch < self.batches):
            own = self._cost(batch + lane)
            passed, position = _passed(position + cute.warp_scan(own), own, start)
            batch += passed
        return self._segment(*map(ctm.warp.uniform, (batch, start + stretch - position, stretch)))

    def has_more(self, segment: Segment) -> ctm.Condition:
        """Whether the one `after` it exists, with no load."""
        return (segment.batch + 1 < self.batches) & (segment.room > self.gap)

    def after(self, segment: Segment) -> Segment:
        return self._segment(segment.batch + 1, segment.room, segment.stretch)

    def starting_at(self, segment: Segment) -> Iterator[Segment]:
        while segment.exists:
            yield segment
            segment = self.after(segment)

    def __iter__(self) -> Iterator[Segment]:
        return self.starting_at(self.first())


def _passed(ends: ctm.Scalar, sizes: ctm.Scalar, point: ctm.Index) -> tuple[ctm.Int32, ctm.Int32]:
    """Each lane has a piece of the line. How many end at or before the point, and where the next one starts."""
    count = ctm.Int32(ctm.warp.ballot(ends <= point).bit_count())
    starts = ctm.where(count == ctm.warp.SIZE, ends, ends - sizes)
    return count, ctm.Int32(ctm.warp.shuffle(starts, min(count, ctm.warp.SIZE - 1)))
