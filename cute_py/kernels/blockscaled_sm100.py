"""The block-scaled GEMM of sm_100a. Scales go by TMA to shared memory, and from there to tensor memory."""

from __future__ import annotations

from typing import Any

import ctm_py as ctm
import cute_py as cute

from .blockscaled_padding import ScalePadding
from .blockscaled_tensor import BlockFormat
from .gemm_epilogue import Epilogue
from .gemm_problem import Fusion, GemmConfig, GemmProblem
from .gemm_sm100 import LOAD_WARP, MMA_WARP, WARPS, accumulators, multicasts, stages_that_fit, store_tiles, tile_mma
from .overlap import start_with_barriers_ready


@ctm.kernel
def blackwell_blockscaled_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    a_scales: cute.Tensor,
    b_scales: cute.Tensor,
    c: cute.TensorMut,
    *inputs: cute.Tensor,
    forms: ctm.Const[tuple[BlockFormat, BlockFormat]],
    fusion: ctm.Const[Fusion] = Fusion(),
    config: ctm.Const[GemmConfig] = GemmConfig((128, 128, 128)),
) -> None:
    """c = a @ b, through the fusion. K counts bytes here, and the scales are in chunks."""
    tile_m, tile_n, tile_k = config.tile
    problem = GemmProblem(a, [b], c, config)
    ctm.launch_with(
        block=WARPS * ctm.warp.SIZE, cluster=config.cluster[0] * config.cluster[1], grid=problem.tiles.grid()
    )
    mma = tile_mma(config, forms[0].element, b_dtype=forms[1].element, scaling=forms[0].scaling)
    count = tile_k * forms[0].per_byte // forms[0].scaling.block
    for chunks, rows in ((a_scales, a.shape[0]), (b_scales, b.shape[1])):
        covered = chunks.shape[0] * 128 >= rows and chunks.shape[1] * 4 * tile_k >= a.shape[1] * count
        ctm.require(covered and c.rank == 2, f"`{chunks.name}` must hold the scales of one whole matrix")
    tiles = {
        "a": mma.a_tile((tile_m, tile_k)),
        "b": mma.b_tile((tile_n, tile_k)),
        "a_scales": (a_scales.dtype, cute.scale_layout((tile_m, count))),
        "b_scales": (b_scales.dtype, cute.scale_layout((tile_n, count))),
    }
    factors = {"a_factors": mma.scales_tile((tile_m, tile_k)), "b_factors": mma.scales_tile((tile_n, tile_k))}
    stage_columns = sum(cute.tmem_columns(*tile) for tile in factors.values())

    tmem = ctm.TmemGuard(mma.blocks)
    epilogue = Epilogue(c, fusion, inputs, config, rows=mma.rows, warpgroups=1)
    sums = accumulators(tmem, mma.accumulator_tile((tile_m, tile_n)), spare_columns=4 * stage_columns)
    stages = config.stages or min(stages_that_fit(tiles, epilogue), tmem.free_columns // stage_columns)
    loads = cute.TmaMmaPipeline(tmem, stages, **tiles)
    loads.add_tmem(**factors)
    padding = ScalePadding(a.shape[1], forms[0], count)
    start_with_barriers_ready()

    def load() -> None:
        same_a, same_b = multicasts(config, mma)
        same_columns = cute.Multicast.along(config.cluster, 0)
        for tile in problem.tiles:
            for step in ctm.runtime_range(problem.steps, unroll=1):
                with loads.fill() as stage:
                    loads.load(problem.a_tile(tile, step), stage.a, same_a)
                    loads.load(mma.share_of_b(*problem.b_tiles(tile, step)), stage.b, same_b)
                    loads.load(cute.scale_tile(a_scales, (tile_m, count), (tile[0], step)), stage.a_scales, same_a)
                    loads.load(
                        cute.scale_tile(b_scales, (tile_n, count), (tile[1], step)), stage.b_scales, same_columns
                    )
        loads.drain()

    def clear_padding(stage: Any) -> None:
        """Only a pair's leader learns that a stage has arrived, so it clears both blocks' scales."""
        tiles = stage.a_scales, stage.b_scales
        if mma.blocks == 1:
            padding.clear(tiles, ctm.warp.SIZE)
            ctm.fence.async_shared()
        else:
            ctm.fence.memory("cluster")
            padding.clear(tiles, ctm.warp.SIZE, ranks=(ctm.cluster.rank(), ctm.cluster.rank() + 1))
            ctm.fence.memory("cluster")
            ctm.fence.async_all()
        ctm.warp.sync()

    def multiply() -> None:
        for _ in problem.tiles:
            with sums.fill() as product:
                for step in ctm.runtime_range(problem.steps, unroll=1):
                    stage = loads.wait()
                    if step == padding.k_tile:
                        clear_padding(stage)
                    mma.copy(stage.a_scales, stage.a_factors)
                    mma.copy(stage.b_scales, stage.b_factors)
                    mma.gemm(product, stage.a, stage.b, accumulate=step > 0, scales=(stage.a_factors, stage.b_factors))
                    loads.release()

    if ctm.warp.index() == LOAD_WARP:
        load()
    elif ctm.warp.index() != MMA_WARP:
        store_tiles(problem, mma, sums, epilogue)
    elif mma.is_leader():
        multiply()
    tmem.free()


def choose_config(rows: int, columns: int) -> GemmConfig:
    return GemmConfig((128, 256 if columns > 128 else 128, 128), (2 if rows > 128 else 1, 1))
