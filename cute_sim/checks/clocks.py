"""Happens-before, as vector clocks.

Time counts memory instructions. Every agent has a column: each thread, and each stream of asynchronous work, such as
a warpgroup's MMAs or the copies that signal one mbarrier. A row says, for each column, up to what time that agent's
accesses are known. If thread 0 stores at time 5, fences at 6 and meets thread 1 at a barrier at 7, thread 1's row is

                 thread 0   thread 1
    ORDER            7          7       finished, so their bytes may be overwritten
    VISIBLE          7          7       may be read
    ASYNC_SHARED     6          0       behind a proxy fence, so TMA and MMA may follow them

Threads that synchronise together share one row, so a barrier costs a row and not a matrix. What a thread knows of
itself is kept apart, in `own`. A fence copies one plane into another.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..errors import unsupported
from ..program import Array, Program
from ..threads import Threads, split_by

ORDER, VISIBLE, ASYNC_SHARED, ASYNC_GLOBAL = range(4)
FENCED_NEAR, FENCED_FAR = 4, 5  # released by a fence, to the block and beyond it
UNACQUIRED = 6  # released by another block; visible after an acquire wider than the block
TMEM_SENT, TMEM_READY = 7, 8  # behind tcgen05.fence::before_thread_sync, and behind ::after_thread_sync too
MAP_SENT, MAP_READY = 9, 10  # behind a release to the tensor maps' proxy, and behind its acquire too
FENCED_GPU, UNACQUIRED_GPU = 11, 12  # as FENCED_FAR and UNACQUIRED, where those reach only as far as the cluster
# Planes that only some kernels need. The others get by with the plane that is named here.
_STAND_INS = {MAP_SENT: ASYNC_GLOBAL, MAP_READY: ASYNC_GLOBAL, FENCED_GPU: FENCED_FAR, UNACQUIRED_GPU: UNACQUIRED}
COMPLETED = (ORDER, VISIBLE, ASYNC_SHARED, ASYNC_GLOBAL)

# An epoch names one access: its time, its cluster's number in the grid, and its column.
COLUMN_BITS, TIME_SHIFT = 17, 37
COLUMN_MASK, AGENT_MASK = (1 << COLUMN_BITS) - 1, (1 << TIME_SHIFT) - 1
MAX_CLUSTERS = 1 << (TIME_SHIFT - COLUMN_BITS)
_FOREVER = np.iinfo(np.int32).max


def serial_of(epochs: Any) -> Any:
    return (epochs & AGENT_MASK) >> COLUMN_BITS


class Clocks:
    """Rows span one cluster, or with `grid_wide` all resident threads and one column for each cluster of the grid."""

    def __init__(self, threads: Threads, grid_wide: bool, program: Program) -> None:
        self.planes = MAP_READY + 1 if program.uses("tensormap", "fence.proxy.tensormap") else MAP_SENT
        scoped = grid_wide and program.has_modifier(("fence", "ld", "st", "atom", "red"), {"cluster"})
        self.has_cluster_scope = scoped and threads.cluster_size > 1
        if self.has_cluster_scope:
            self.planes = UNACQUIRED_GPU + 1
        self.threads, self.grid_wide = threads, grid_wide
        self.span = threads.count if grid_wide else threads.cluster_size * threads.stride
        self.column = threads.ids % self.span
        self.agent = np.zeros(threads.count, np.int64)
        self.used = self.span + threads.cluster_count * grid_wide
        self.retired = np.zeros(threads.cluster_count, np.bool_)
        self.streams: dict[Hashable, int] = {}
        self.table: Array = np.zeros((16, self.planes, self.used), np.int32)
        self.free = list(range(1, len(self.table)))
        self.view = np.zeros(threads.count, np.int64)
        self.own = np.zeros((self.planes, threads.count), np.int32)
        self.own[[ORDER, VISIBLE]] = _FOREVER
        self.now = 1
        self.statement_at = [0, 0]
        self.issuer_at: dict[int, int] = {}

    def plane(self, wanted: int) -> int:
        return wanted if wanted < self.planes else _STAND_INS[wanted]

    def scope(self, name: str) -> str:
        """cta, cluster or gpu: the narrowest scope that holds the same threads."""
        return {"sys": "gpu", "gl": "gpu", "cluster": "cluster" if self.threads.cluster_size > 1 else "cta"}.get(
            name, name
        )

    def start(self, ids: Array) -> None:
        self.tick(0)
        self.view[ids] = 0
        self.agent[ids] = self.threads.serial[ids] << COLUMN_BITS | self.column[ids]

    def tick(self, pc: int) -> int:
        self.now += 1
        self.statement_at.append(pc)
        return self.now

    def epochs(self, ids: Array) -> Array:
        return self.agent[ids] | self.now << TIME_SHIFT

    def stream(self, key: Hashable) -> int:
        """The column of a stream of asynchronous work."""
        if key not in self.streams:
            if self.used >= COLUMN_MASK:
                raise unsupported(f"more than {COLUMN_MASK} threads, blocks and copies that synchronise")
            if self.used == self.table.shape[2]:
                self.table = np.pad(self.table, ((0, 0), (0, 0), (0, 32 + len(self.streams))))
            self.streams[key] = self.used
            self.used += 1
        return self.streams[key]

    def stream_of(self, kind: str, thread: int) -> int:
        return self.stream((kind, int(self.column[thread])))

    def stream_epoch(self, column: int, issuer: int) -> int:
        self.issuer_at[self.now] = issuer
        return self.now << TIME_SHIFT | int(self.threads.serial[issuer]) << COLUMN_BITS | column

    def knows(self, plane: int, ids: Array | int, epochs: Array) -> Array:
        """Whether each thread is ordered after each access. The epoch 0, for no access, is always known."""
        times, columns, serials = epochs >> TIME_SHIFT, epochs & COLUMN_MASK, serial_of(epochs)
        if self.grid_wide:
            columns = np.where(self.retired[serials], self.span + serials, columns)
        known: Array = self.table[self.view[ids], plane, columns] >= times
        if not self.grid_wide:
            known &= (serials == self.threads.serial[ids]) | (times == 0)
        if not known.all():
            known |= (epochs & AGENT_MASK == self.agent[ids]) & (self.own[plane, ids] >= times)
        return known

    def representatives(self, ids: Array) -> tuple[int, ...]:
        """One thread for each distinct row."""
        views = self.view[ids]
        if (views == views[0]).all():
            return (int(ids[0]),)
        return tuple(ids[np.unique(views, return_index=True)[1]].tolist())

    def fit(self, row: Array) -> Array:
        missing = self.table.shape[2] - row.shape[1]
        return np.pad(row, ((0, 0), (0, missing))) if missing else row

    def join(self, first: Array | None, second: Array) -> Array:
        return second if first is None else np.maximum(self.fit(first), self.fit(second))

    def snapshot(self, ids: Array) -> Array:
        """All that these threads know, their own accesses included."""
        views = set(self.view[ids].tolist())
        row: Array = self.table[views.pop()].copy()
        for view in views:
            np.maximum(row, self.table[view], out=row)
        at: Any = ids
        columns: Any = self.column[ids]
        if columns[-1] - columns[0] + 1 == len(ids):
            columns, at = slice(columns[0], columns[-1] + 1), slice(ids[0], ids[-1] + 1)
        row[:, columns] = np.maximum(row[:, columns], np.minimum(self.own[:, at], self.now))
        return row

    def order_only(self, ids: Array) -> Array:
        """A snapshot that orders these threads' accesses, and publishes none of their writes."""
        row = self.snapshot(ids)
        row[[VISIBLE, FENCED_NEAR]] = 0
        return row

    def completion(self, column: int, time: int, planes: Sequence[int] = COMPLETED, row: Array | None = None) -> Array:
        """A row which says that a stream's work is done up to `time`."""
        row = np.zeros(self.table.shape[1:], np.int32) if row is None else self.fit(row)
        row[planes, column] = time
        return row

    def learn(self, ids: Array, row: Array) -> None:
        row = self.fit(row)
        for view, part in split_by(self.view[ids]):
            self._assign(ids[part], np.maximum(self.table[view], row))

    def promote(self, ids: Array, source: int, targets: Sequence[int]) -> None:
        """A fence: what these threads know in one plane, they now know in the others."""
        for target in targets:
            self.own[target, ids] = np.maximum(self.own[target, ids], np.minimum(self.own[source, ids], self.now))
        for view, part in split_by(self.view[ids]):
            row = self.table[view]
            if any((row[source] > row[target]).any() for target in targets):
                row = row.copy()
                row[targets, :] = np.maximum(row[targets, :], row[source])
                self._assign(ids[part], row)

    def _assign(self, ids: Array, row: Array) -> None:
        if not self.free:
            unused = np.ones(len(self.table), np.bool_)
            unused[self.view] = unused[0] = False
            self.free = np.flatnonzero(unused).tolist()
            if 2 * len(self.free) < len(self.table):
                self.free += range(len(self.table), 2 * len(self.table))
                self.table = np.concatenate([self.table, np.zeros_like(self.table)])
        view = self.view[ids] = self.free.pop()
        self.table[view] = row
