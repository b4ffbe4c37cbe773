"""Fences, and release and acquire through a location in memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..checks.clocks import (
    ASYNC_GLOBAL,
    ASYNC_SHARED,
    FENCED_FAR,
    FENCED_GPU,
    FENCED_NEAR,
    ORDER,
    TMEM_READY,
    TMEM_SENT,
    UNACQUIRED,
    UNACQUIRED_GPU,
    VISIBLE,
    Clocks,
)
from ..decoding import SCOPES, Decoder, instruction
from ..machine import Machine, Step, Unit
from ..memory import Region
from ..program import Array
from ..threads import Group, split_by
from .mbarriers import Mbarriers

_PROXY_PLANES = {"": (ASYNC_SHARED, ASYNC_GLOBAL), "global": (ASYNC_GLOBAL,)}
_RELEASES, _ACQUIRES = ("release", "acq_rel", "sc"), ("acquire", "acq_rel", "sc")


def _limited_to(row: Array, plane: int) -> Array:
    """Of all that a row knows, the part that is also in `plane`."""
    return np.asarray(np.minimum(row, row[plane]))


def _unacquired(row: Array, strong: bool, fenced: int, plane: int) -> Array:
    """What a release tells another block: all that it knows, or with a relaxed write all that a fence has released."""
    told = row.copy() if strong else _limited_to(row, fenced)
    told[[VISIBLE, UNACQUIRED]] = 0
    told[plane] = told[ORDER]
    return told


def _acquire(clocks: Clocks, ids: Array, scope: str) -> None:
    if scope != "cta":
        clocks.promote(ids, UNACQUIRED, (VISIBLE,))
    if scope == "gpu" and clocks.has_cluster_scope:
        clocks.promote(ids, UNACQUIRED_GPU, (VISIBLE,))


class Flags(Unit):
    """What has been released through each location: to each block by its slot, to each cluster, and to everyone."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.rows: dict[Region, dict[int, dict[int | range | None, Array]]] = {}

    def block_exited(self, slot: int) -> None:
        cluster = self._cluster(slot)
        gone = (slot,) if self.machine.threads.alive_in_slot[cluster.start : cluster.stop].any() else (slot, cluster)
        for locations in self.rows.values():
            for rows in locations.values():
                for audience in gone:
                    rows.pop(audience, None)

    def _cluster(self, slot: int) -> range:
        size = self.machine.threads.cluster_size
        return range(slot - slot % size, slot - slot % size + size)

    def release(self, region: Region, offsets: Array, ids: Array, semantics: str, scope: str) -> None:
        clocks, threads, strong = self.machine.clocks, self.machine.threads, semantics in _RELEASES
        if not (self.machine.check and clocks.grid_wide):
            return
        if not strong:
            fenced = (clocks.table[:, FENCED_NEAR].max(axis=1)[clocks.view[ids]] > 0) | (
                clocks.own[FENCED_NEAR, ids] > 0
            )
            offsets, ids = offsets[fenced], ids[fenced]
        for key, part in split_by(offsets * threads.slots + threads.slot[ids]):
            offset, slot = divmod(key, threads.slots)
            row, rows = clocks.snapshot(ids[part]), self.rows.setdefault(region, {}).setdefault(offset, {})
            rows[slot] = clocks.join(rows.get(slot), row if strong else _limited_to(row, FENCED_NEAR))
            if scope != "cta" and clocks.has_cluster_scope:
                cluster = self._cluster(slot)
                rows[cluster] = clocks.join(rows.get(cluster), _unacquired(row, strong, FENCED_FAR, UNACQUIRED))
            if scope == "gpu":
                # Once this cluster has gone, its own column stands for all its threads.
                first = slot - slot % threads.cluster_size
                ours = row[:, threads.of_slot(first, threads.cluster_size)].max(axis=1)
                row[:, clocks.span + threads.serial[ids[part][0]]] = ours
                far = _unacquired(row, strong, clocks.plane(FENCED_GPU), clocks.plane(UNACQUIRED_GPU))
                rows[None] = clocks.join(rows.get(None), far)

    def acquire(self, region: Region, offsets: Array, ids: Array, semantics: str, scope: str) -> None:
        clocks, threads, locations = self.machine.clocks, self.machine.threads, self.rows.get(region)
        if not locations:
            return
        for key, part in split_by(offsets * threads.slots + threads.slot[ids]):
            offset, slot = divmod(key, threads.slots)
            for audience in (slot, self._cluster(slot), None)[: 1 + SCOPES.index(scope)]:
                if (row := locations.get(offset, {}).get(audience)) is not None:
                    clocks.learn(ids[part], row)
        if semantics in _ACQUIRES:
            _acquire(clocks, ids, scope)


def _promotion(decoder: Decoder, source: int, targets: Sequence[int]) -> Step:
    return lambda group: decoder.machine.clocks.promote(group.ids, source, targets)


@instruction("fence", "membar")
def _fence(decoder: Decoder) -> Step:
    machine, clocks = decoder.machine, decoder.machine.clocks
    semantics, scope = decoder.take(*_RELEASES, "acquire") or "acq_rel", clocks.scope(decoder.need(*SCOPES, "gl"))
    decoder.take("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    planes = (FENCED_NEAR, FENCED_FAR, clocks.plane(FENCED_GPU))[: 1 + SCOPES.index(scope)]

    def step(group: Group) -> None:
        if semantics in _ACQUIRES:
            _acquire(clocks, group.ids, scope)
        if semantics in _RELEASES:
            clocks.promote(group.ids, ORDER, sorted(set(planes)))
            if scope != "cta":
                machine.unit(Mbarriers).publish(group.ids)

    return step


@instruction("fence.mbarrier_init.release.cluster")
def _fence_mbarrier_init(decoder: Decoder) -> Step:
    return lambda group: decoder.machine.unit(Mbarriers).publish(group.ids)


@instruction("fence.proxy.async")
def _proxy_fence(decoder: Decoder) -> Step:
    space = decoder.take("global", "shared::cta", "shared::cluster")
    return _promotion(decoder, ORDER, _PROXY_PLANES.get(space, (ASYNC_SHARED,)))


@instruction("fence.proxy.async::generic")
def _one_way_proxy_fence(decoder: Decoder) -> Step:
    """The release and the acquire each count as the whole fence, for shared memory."""
    decoder.need("release", "acquire")
    decoder.need("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    decoder.need("cluster")
    return _promotion(decoder, ORDER, (ASYNC_SHARED,))


@instruction("tcgen05.fence::before_thread_sync")
def _before_thread_sync(decoder: Decoder) -> Step:
    return _promotion(decoder, ORDER, (TMEM_SENT,))


@instruction("tcgen05.fence::after_thread_sync")
def _after_thread_sync(decoder: Decoder) -> Step:
    return _promotion(decoder, TMEM_SENT, (TMEM_READY,))
