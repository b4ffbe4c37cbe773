"""The block-scaled GEMM of sm_120a. Scales go by TMA to shared memory, and from there to registers."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import ctm_py as ctm
import cute_py as cute
from cute_py.teams import sync_threads

from .blockscaled_padding import ScalePadding
from .blockscaled_tensor import BlockFormat
from .gemm_epilogue import Epilogue
from .gemm_mma_sync import check_stages, divide_work, multiply_stages, store_tile
from .gemm_problem import Fusion, GemmConfig, GemmProblem
from .overlap import start_with_barriers_ready

TARGETS = ("sm_120a", "sm_120f", "sm_121a", "sm_121f")
WARPS = (2, 4)  # a thread's rows are then 32 apart in both operands, so its scales of a chunk are one 16-byte load


@ctm.kernel
def mma_sync_blockscaled_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    a_scales: cute.Tensor,
    b_scales: cute.Tensor,
    c: cute.TensorMut,
    *inputs: cute.Tensor,
    forms: ctm.Const[tuple[BlockFormat, BlockFormat]],
    fusion: ctm.Const[Fusion] = Fusion(),
    config: ctm.Const[GemmConfig] = GemmConfig((128, 128, 128), (1, 1)),
) -> None:
    """c = a @ b, through the fusion. K counts bytes here, and the scales are in chunks."""
    if config.cluster != (1, 1) or config.split_k:
        raise ctm.KernelError(f"on {ctm.target()}, a block-scaled GEMM needs cluster=(1, 1) and the whole of K")
    tile_m, tile_n, tile_k = config.tile
    problem = GemmProblem(a, [b], c, config)
    atom = cute.MmaSyncAtom(forms[0].element, b_dtype=forms[1].element, scaling=forms[0].scaling)
    mma, count = cute.TiledMma(atom, WARPS), tile_k * forms[0].per_byte // forms[0].scaling.block
    ctm.launch_with(block=mma.threads + ctm.warpgroup.SIZE, grid=problem.tiles.grid())

    epilogue = Epilogue(c, fusion, inputs, config, rows=16 * WARPS[0], writers=mma)
    loads = cute.TmaPipeline(
        check_stages(problem.stages(epilogue.shared_bytes, scale_bytes=count), config),
        mma,
        **problem.stage_tiles(),
        a_scales=(a_scales.dtype, cute.scale_layout((tile_m, count))),
        b_scales=(b_scales.dtype, cute.scale_layout((tile_n, count))),
    )
    padding = ScalePadding(a.shape[1], forms[0], count)
    start_with_barriers_ready()

    def load() -> None:
        for tile in problem.tiles:
            for step in ctm.runtime_range(problem.steps, unroll=1):
                with loads.fill() as stage:
                    loads.load(problem.a_tile(tile, step), stage.a)
                    loads.load(problem.b_tiles(tile, step)[0], stage.b)
                    loads.load(cute.scale_tile(a_scales, (tile_m, count), (tile[0], step)), stage.a_scales)
                    loads.load(cute.scale_tile(b_scales, (tile_n, count), (tile[1], step)), stage.b_scales)
        loads.drain()

    k_tile = 0

    def slices_of(stage: Any) -> Iterator[list[cute.TensorMut]]:
        nonlocal k_tile
        if k_tile == padding.k_tile:
            padding.clear((stage.a_scales, stage.b_scales), mma.threads)
            sync_threads(mma.threads)
        k_tile += 1
        a_tile, b_tile = stage.a.recast(atom.dtype), stage.b.recast(atom.b_dtype)
        scales = mma.load_a_scales(stage.a_scales), mma.load_b_scales(stage.b_scales)
        return (
            [
                mma.load_a(a_tile.local_tile((tile_m, atom.k), (0, k))),
                mma.load_b(b_tile.local_tile((tile_n, atom.k), (0, k))),
                *(mma.step_along_k(factors, k) for factors in scales),
            ]
            for k in ctm.static_range(count // atom.scales_per_row)
        )

    def multiply(sums: cute.TensorMut, a_slice: cute.Tensor, b_slice: cute.Tensor, *scales: cute.Tensor) -> None:
        cute.gemm(mma, sums, a_slice, b_slice, scales=scales)

    def compute() -> None:
        nonlocal k_tile
        for tile in problem.tiles:
            sums, k_tile = mma.accumulator((tile_m, tile_n), initial=0), 0
            multiply_stages(loads, problem.steps, slices_of, functools.partial(multiply, sums))
            store_tile(epilogue, mma, [sums], tile)
        epilogue.finish()

    divide_work(mma, True, load, compute)


def choose_config(rows: int, columns: int) -> GemmConfig:
    """Scales come in chunks of 128 rows, and a larger tile would leave room for one stage."""
    return GemmConfig((128, 128, 128), (1, 1))
