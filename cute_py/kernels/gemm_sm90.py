"""Hopper's GEMM: persistent and warp-specialised, with TMA in and out and wgmma between."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ctm_py as ctm
import cute_py as cute


@dataclass(frozen=True)
class HopperConfig:
    tile: tuple[int, int, int] = (128, 256, 64)
    cluster: tuple[int, int] = (2, 1)
    stages: int = 4
    band: int = 16


@ctm.kernel
def hopper_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.TensorMut,
    epilogue: ctm.Const[Callable[[Any], Any] | None] = None,
    config: ctm.Const[HopperConfig] = HopperConfig(),
) -> None:
    """c = epilogue(a @ b)."""
    (rows, depth), columns = a.shape, b.shape[1]
    padding = -columns % (128 // c.dtype.bits)  # TMA stores whole units of 16 bytes
    fits = b.shape[0] == depth and c.shape[0] == rows and c.shape[1] == columns + padding
    ctm.require(fits, "the shapes do not fit c = a @ b, with c's rows padded to a multiple of 16 bytes")
    b = b.T
    tile_m, tile_n, tile_k = config.tile
    mma = cute.TiledMma(cute.WgmmaAtom(a.dtype, tile_n), groups=(2, 1))
    tiles = cute.PersistentTiles(c.shape, (tile_m, tile_n), config.cluster, config.band)
    ctm.launch_with(
        block=mma.threads + ctm.warpgroup.SIZE, cluster=config.cluster[0] * config.cluster[1], grid=tiles.grid
    )

    a_layout = cute.operand_layout(a.dtype, (tile_m, tile_k), cute.contiguous_mode(a))
    b_layout = cute.operand_layout(b.dtype, (tile_n, tile_k), cute.contiguous_mode(b))
    piece_columns = min(tile_n, 1024 // c.dtype.bits)
    loads = cute.TmaPipeline(config.stages, mma, a=(a.dtype, a_layout), b=(b.dtype, b_layout))
    stores = cute.TmaStorePipeline(c.dtype, cute.operand_layout(c.dtype, (64, piece_columns)), warpgroups=2)
    steps = cute.ceil_div(depth, tile_k)
    ctm.cluster.sync()

    def produce() -> None:
        same_rows, same_columns = cute.Multicast.along(config.cluster, 1), cute.Multicast.along(config.cluster, 0)
        for m, n in tiles:
            for k in ctm.runtime_range(steps, unroll=1):
                with loads.fill() as stage:
                    loads.load(a.local_tile((tile_m, tile_k), (m, k)), stage.a, same_rows)
                    loads.load(b.local_tile((tile_n, tile_k), (n, k)), stage.b, same_columns)
        loads.drain()

    def multiply() -> cute.TensorMut:
        sums = mma.accumulator((tile_m, tile_n))
        for k in ctm.runtime_range(steps, unroll=1):
            stage = loads.wait()
            ctm.warpgroup.mma_fence()
            cute.gemm(mma, sums, mma.partition_a(stage.a), mma.partition_b(stage.b), accumulate=k > 0)
            ctm.warpgroup.mma_commit()
            ctm.warpgroup.mma_wait(pending=1)  # this step stays in flight while the last one's stage is refilled
            if k > 0:
                loads.release()
        ctm.warpgroup.mma_wait()
        loads.release()
        return sums

    def finish(sums: cute.TensorMut, c_tile: cute.TensorMut) -> None:
        for piece in mma.pieces(sums, piece_columns):
            values = piece.registers.load()
            with stores.send(piece.of(c_tile)) as buffer:
                piece.store(values.map(epilogue) if epilogue else values, buffer)

    if ctm.warpgroup.index() == 2:
        ctm.warpgroup.shrink_registers(40)
        if ctm.warp.index() % 4 == 0:
            produce()
    else:
        ctm.warpgroup.grow_registers(232)
        for m, n in tiles:
            finish(multiply(), c.local_tile((tile_m, tile_n), (m, n)))
        stores.drain()
