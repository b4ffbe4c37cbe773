"""Fences, and release and acquire through a location in memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..clocks import (
    ASYNC_GLOBAL,
    ASYNC_SHARED,
    FENCED_FAR,
    FENCED_NEAR,
    ORDER,
    TMEM_READY,
    TMEM_SENT,
    UNACQUIRED,
    VISIBLE,
)
from ..decoding import SCOPES, Decoder, do_nothing, instruction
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


class Flags(Unit):
    """What has been released through each location: to everyone, and to each block."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.rows: dict[Region, dict[int, dict[int | None, Array]]] = {}

    def block_exited(self, slot: int) -> None:
        for locations in self.rows.values():
            for rows in locations.values():
                rows.pop(slot, None)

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
            if scope != "cta":
                # Once this cluster has gone, its own column stands for all its threads.
                first = slot - slot % threads.cluster_size
                ours = row[:, threads.of_slot(first, threads.cluster_size)].max(axis=1)
                row[:, clocks.span + threads.serial[ids[part][0]]] = ours
                far = row.copy() if strong else _limited_to(row, FENCED_FAR)
                far[UNACQUIRED], far[VISIBLE] = far[ORDER], 0
                rows[None] = clocks.join(rows.get(None), far)

    def acquire(self, region: Region, offsets: Array, ids: Array, semantics: str, scope: str) -> None:
        clocks, threads, locations = self.machine.clocks, self.machine.threads, self.rows.get(region)
        if not locations:
            return
        for key, part in split_by(offsets * threads.slots + threads.slot[ids]):
            offset, slot = divmod(key, threads.slots)
            for audience in (slot,) if scope == "cta" else (slot, None):
                if (row := locations.get(offset, {}).get(audience)) is not None:
                    clocks.learn(ids[part], row)
        if semantics in _ACQUIRES and scope != "cta":
            clocks.promote(ids, UNACQUIRED, (VISIBLE,))


def _promotion(decoder: Decoder, source: int, targets: Sequence[int]) -> Step:
    return lambda group: decoder.machine.clocks.promote(group.ids, source, targets)


@instruction("fence", "membar")
def _fence(decoder: Decoder) -> Step:
    semantics, wide = decoder.take(*_RELEASES, "acquire") or "acq_rel", decoder.need(*SCOPES, "gl") != "cta"
    decoder.take("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    machine = decoder.machine

    def step(group: Group) -> None:
        if semantics in _ACQUIRES and wide:
            machine.clocks.promote(group.ids, UNACQUIRED, (VISIBLE,))
        if semantics in _RELEASES:
            machine.clocks.promote(group.ids, ORDER, (FENCED_NEAR, FENCED_FAR) if wide else (FENCED_NEAR,))
            if wide:
                machine.unit(Mbarriers).publish(group.ids)

    return step


@instruction("fence.mbarrier_init.release.cluster")
def _fence_mbarrier_init(decoder: Decoder) -> Step:
    return lambda group: decoder.machine.unit(Mbarriers).publish(group.ids)


@instruction("fence.proxy.async")
def _proxy_fence(decoder: Decoder) -> Step:
    space = decoder.take("global", "shared::cta", "shared::cluster")
    return _promotion(decoder, ORDER, _PROXY_PLANES.get(space, (ASYNC_SHARED,)))


@instruction("fence.proxy.tensormap::generic")
def _tensor_map_fence(decoder: Decoder) -> Step:
    """No instruction that changes a tensor map is modelled, so there is nothing to order."""
    decoder.need("acquire", "release")
    decoder.need(*SCOPES)
    return do_nothing


@instruction("tcgen05.fence::before_thread_sync")
def _before_thread_sync(decoder: Decoder) -> Step:
    return _promotion(decoder, ORDER, (TMEM_SENT,))


@instruction("tcgen05.fence::after_thread_sync")
def _after_thread_sync(decoder: Decoder) -> Step:
    return _promotion(decoder, TMEM_SENT, (TMEM_READY,))
