"""Rings of shared-memory stages between producers and consumers. Counts, bytes and phases are derived here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ctm_py as ctm
from ctm_py.memory import name_in_source
from cute_ir.atoms import WgmmaAtom
from cute_ir.tensor_ops import PipelineInfo, pipeline_step

from .allocation import shared_tensor
from .mma import TiledMma
from .operands import staged_layout
from .tensor import Tensor, TensorMut
from .tma import Multicast, tma_load, tma_store

__traced__ = True


@dataclass(frozen=True, eq=False)
class Cursor:
    """A position in a ring, and the parity of the laps before it."""

    stages: int
    index: Any = 0
    lap: Any = 0

    def next(self) -> Cursor:
        wraps = self.index == self.stages - 1
        return Cursor(self.stages, ctm.where(wraps, 0, self.index + 1), self.lap ^ wraps)


def _check_stages(stages: int) -> None:
    if type(stages) is not int or stages < 1:
        raise ctm.KernelError(f"a pipeline has a compile-time number of stages, at least 1, not {stages!r}")


def _stage_of(ring: TensorMut, *index: Any) -> TensorMut:
    return ring.slice((None,) * (ring.rank - len(index)) + index)


class Stage:
    """One stage's tiles, as attributes named as the pipeline's are."""

    def __init__(self, rings: dict[str, TensorMut], index: Any) -> None:
        for name, ring in rings.items():
            setattr(self, name, _stage_of(ring, index))

    def __getattr__(self, name: str) -> TensorMut:
        raise AttributeError(f"the pipeline has no tile `{name}`")


class _Filling:
    def __init__(self, pipeline: TmaPipeline) -> None:
        self.pipeline = pipeline

    def __enter__(self) -> Stage:
        return self.pipeline.acquire()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is None:
            self.pipeline.commit()


class TmaPipeline:
    """One warp fills stages by TMA, and `consumers` read them: a `TiledMma`, or a number of threads in whole warps.

    Each keyword names a tile of a stage, as (dtype, layout). In a cluster, a stage is refilled only when the consumers
    of every block have released it, so loads may be multicast. Every thread of the cluster must reach the constructor,
    and then `ctm.cluster.sync()`.
    """

    def __init__(self, stages: int, consumers: TiledMma | int, **tiles: tuple[Any, Any]) -> None:
        _check_stages(stages)
        name = name_in_source("pipeline")
        self.rings: dict[str, TensorMut] = {}
        stage_bytes = 0
        for label, (dtype, layout) in tiles.items():
            self.rings[label] = shared_tensor(dtype, staged_layout(layout, stages), name=f"{name}.{label}")
            stage_bytes += self.rings[label].size * self.rings[label].dtype.bits // (8 * stages)
        self.info = PipelineInfo(name, stages, stage_bytes)
        self.full = ctm.Mbarrier.allocate(stages, f"{name}.full")
        self.empty = ctm.Mbarrier.allocate(stages, f"{name}.empty")
        self.filling = self.reading = self.releasing = Cursor(stages)

        # One thread's wait retires its whole warpgroup's wgmma reads. Ordinary reads are vouched for warp by warp.
        self.read_by_wgmma = (
            isinstance(consumers, TiledMma)
            and isinstance(consumers.atom, WgmmaAtom)
            and not consumers.atom.a_in_registers
        )
        self.team = ctm.warpgroup.SIZE if self.read_by_wgmma else ctm.warp.SIZE
        threads = consumers.threads if isinstance(consumers, TiledMma) else consumers
        if threads < 1 or threads % self.team:
            raise ctm.KernelError(f"a pipeline's consumers are whole warps, not {threads} threads")
        pipeline_step(self.info, "init")
        if ctm.thread.index() == 0:
            for stage in ctm.static_range(stages):
                self.full[stage].init(1)
                self.empty[stage].init(threads // self.team * ctm.cluster.size())
            ctm.fence.mbarrier_init()

    def fill(self) -> _Filling:
        """`with pipeline.fill() as stage:` acquires a stage, and commits it at the end of the block."""
        return _Filling(self)

    def acquire(self) -> Stage:
        """Waits until the next stage is free. The producer's whole warp calls it."""
        self.empty[self.filling.index].wait(self.filling.lap ^ 1)
        if ctm.warp.elect():
            self.full[self.filling.index].arrive(expect_bytes=self.info.stage_bytes)
        pipeline_step(self.info, "acquire")
        return Stage(self.rings, self.filling.index)

    def load(self, source: Tensor, destination: TensorMut, multicast: Multicast | None = None) -> None:
        """Starts loading a tile into the acquired stage."""
        tma_load(source, destination, self.full[self.filling.index], multicast)

    def commit(self) -> None:
        pipeline_step(self.info, "commit")
        self.filling = self.filling.next()

    def drain(self) -> None:
        """The producer's last step. It keeps the block alive until no other block will signal it again."""
        for _ in range(self.info.stages):
            self.empty[self.filling.index].wait(self.filling.lap ^ 1)
            self.filling = self.filling.next()

    def wait(self) -> Stage:
        """Waits until the next stage is full."""
        pipeline_step(self.info, "wait")
        self.full[self.reading.index].wait(self.reading.lap)
        stage = Stage(self.rings, self.reading.index)
        self.reading = self.reading.next()
        return stage

    def release(self) -> None:
        """Frees the oldest stage that was waited for. Every consumer calls it, once its reads have finished."""
        pipeline_step(self.info, "release")
        if not self.read_by_wgmma:
            ctm.fence.async_shared()
            ctm.warp.sync()
        member = ctm.thread.index() % self.team
        if member < ctm.cluster.size():
            if ctm.cluster.size() == 1:
                self.empty[self.releasing.index].arrive()
            else:
                self.empty[self.releasing.index].arrive_in_block(member)
        self.releasing = self.releasing.next()


class _Sending:
    def __init__(self, pipeline: TmaStorePipeline, destination: TensorMut) -> None:
        self.pipeline, self.destination = pipeline, destination

    def __enter__(self) -> TensorMut:
        return self.pipeline.acquire()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is None:
            self.pipeline.commit(self.destination)


class TmaStorePipeline:
    """Buffers that a warpgroup fills and TMA stores. Each of `warpgroups` neighbouring warpgroups has its own."""

    def __init__(self, dtype: Any, layout: Any, stages: int = 2, warpgroups: int = 1) -> None:
        _check_stages(stages)
        self.ring = shared_tensor(dtype, staged_layout(layout, stages, warpgroups), name=name_in_source("stores"))
        self.filling = Cursor(stages)
        self.group = ctm.warpgroup.index() % warpgroups
        self.issues = ctm.warp.index() % 4 == 0

    def send(self, destination: TensorMut) -> _Sending:
        """`with pipeline.send(tile) as buffer:` gives a free buffer, and stores it to `tile` at the end of the block."""
        return _Sending(self, destination)

    def acquire(self) -> TensorMut:
        if self.issues:
            ctm.tma.wait_stores(self.filling.stages - 1, reads_only=True)
        ctm.warpgroup.sync()
        return _stage_of(self.ring, self.filling.index, self.group)

    def commit(self, destination: TensorMut) -> None:
        ctm.fence.async_shared()
        ctm.warpgroup.sync()
        if self.issues:
            tma_store(_stage_of(self.ring, self.filling.index, self.group), destination)
            ctm.tma.commit_stores()
        self.filling = self.filling.next()

    def drain(self) -> None:
        """The warpgroup's last step. It keeps the buffers alive until TMA has read them."""
        if self.issues:
            ctm.tma.wait_stores(0, reads_only=True)
