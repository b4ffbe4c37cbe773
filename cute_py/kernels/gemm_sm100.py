"""The GEMM of sm_100a: persistent, with one warp that loads, one that multiplies, and a warpgroup that stores.

The sums live in tensor memory. Where two tiles of them fit, one is stored while the next is multiplied.
"""

from __future__ import annotations

from typing import Any

import ctm_py as ctm
import cute_py as cute

from .gemm_epilogue import Epilogue
from .gemm_problem import Fusion, GemmConfig, GemmProblem
from .overlap import start_with_barriers_ready

TARGETS = ("sm_100a", "sm_100f", "sm_103a", "sm_103f", "sm_107a", "sm_107f", "sm_110a", "sm_110f")
LOAD_WARP, MMA_WARP, WARPS = 4, 5, 6
WIDEST_MMA, MOST_STAGES, BARRIER_BYTES = 256, 8, 256


def tile_mma(config: GemmConfig, dtype: Any, **atom_options: Any) -> cute.Tcgen05Mma:
    """The MMA that covers a block's tile, or a pair's two, with the fewest instructions."""
    tile_m, tile_n, _ = config.tile
    blocks = 2 if config.pair and config.cluster[0] % 2 == 0 and tile_m >= 128 else 1
    n = tile_n // cute.ceil_div(tile_n, WIDEST_MMA)
    return cute.Tcgen05Mma(cute.Tcgen05Atom(dtype, min(tile_m, 128) * blocks, n, blocks=blocks, **atom_options))


def multicasts(config: GemmConfig, mma: cute.Tcgen05Mma) -> tuple[cute.Multicast, cute.Multicast]:
    """The blocks that want the same tile of A, and those that want the same share of B."""
    (rows, columns), blocks = config.cluster, mma.blocks
    return cute.Multicast.along(config.cluster, 1), cute.Multicast.along((blocks, rows // blocks, columns), 1)


def stages_that_fit(tiles: dict[str, tuple[Any, Any]], epilogue: Epilogue) -> int:
    stage_bytes = sum(layout.size() * dtype.bits // 8 for dtype, layout in tiles.values())
    room = ctm.target().max_shared_bytes - epilogue.shared_bytes - BARRIER_BYTES
    return max(min(int(room // stage_bytes), MOST_STAGES), 1)


def accumulators(tmem: ctm.TmemGuard, tile: tuple[Any, Any], spare_columns: int = 0) -> cute.AccumulatorPipeline:
    """Two tiles of sums if they fit, or else one."""
    buffers = 2 if 2 * cute.tmem_columns(*tile) + spare_columns <= tmem.free_columns else 1
    sums = cute.AccumulatorPipeline(tmem, buffers, tile)
    return sums


def store_tiles(problem: GemmProblem, mma: cute.Tcgen05Mma, sums: cute.AccumulatorPipeline, epilogue: Epilogue) -> None:
    """The first warpgroup's work. A tile of `sums` holds the products with each B side by side."""
    for tile in problem.tiles:
        products = sums.wait().local_tile(epilogue.tile_shape, (0, None))
        pieces = [mma.pieces(products[:, :, i], epilogue.columns) for i in ctm.static_range(products.shape[2])]
        for twins in zip(*pieces, strict=True):
            values = [piece.registers.load() for piece in twins]
            if twins[0] is pieces[0][-1]:
                sums.release()
            epilogue.write(twins[0], values, tile)
    epilogue.finish()


@ctm.kernel
def blackwell_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.TensorMut,
    *inputs: cute.Tensor,
    gate: cute.Tensor | None = None,
    fusion: ctm.Const[Fusion] = Fusion(),
    config: ctm.Const[GemmConfig] = GemmConfig(),
) -> None:
    """c = a @ b, through the fusion."""
    tile_m, tile_n, tile_k = config.tile
    problem = GemmProblem(a, [b] if gate is None else [b, gate], c, config)
    ctm.launch_with(
        block=WARPS * ctm.warp.SIZE, cluster=config.cluster[0] * config.cluster[1], grid=problem.tiles.grid()
    )
    mma = tile_mma(config, a.dtype)
    b_names, width = ("b", "gate")[: len(problem.bs)], tile_n * len(problem.bs)
    tiles = {"a": mma.a_tile((tile_m, tile_k), cute.contiguous_mode(problem.a_tile((0, 0, 0), 0)))}
    for name, b_tile in zip(b_names, problem.b_tiles((0, 0, 0), 0), strict=True):
        tiles[name] = mma.b_tile((tile_n, tile_k), cute.contiguous_mode(b_tile))

    tmem = ctm.TmemGuard(mma.blocks)
    epilogue = Epilogue(c, fusion, inputs, config, rows=mma.rows, warpgroups=1)
    loads = cute.TmaMmaPipeline(tmem, config.stages or stages_that_fit(tiles, epilogue), **tiles)
    sums = accumulators(tmem, mma.accumulator_tile((tile_m, width)))
    start_with_barriers_ready()

    def load() -> None:
        same_a, same_b = multicasts(config, mma)
        for tile in problem.tiles:
            for step in ctm.runtime_range(problem.steps, unroll=1):
                with loads.fill() as stage:
                    loads.load(problem.a_tile(tile, step), stage.a, same_a)
                    for name, source in zip(b_names, problem.b_tiles(tile, step), strict=True):
                        loads.load(mma.share_of_b(source), getattr(stage, name), same_b)
        loads.drain()

    def multiply() -> None:
        for _ in problem.tiles:
            with sums.fill() as products:
                for step in ctm.runtime_range(problem.steps, unroll=1):
                    stage = loads.wait()
                    for index, name in enumerate(b_names):
                        product = products.local_tile((tile_m, tile_n), (0, index))
                        mma.gemm(product, stage.a, getattr(stage, name), accumulate=step > 0)
                    loads.release()

    if ctm.warp.index() == LOAD_WARP:
        load()
    elif ctm.warp.index() != MMA_WARP:
        store_tiles(problem, mma, sums, epilogue)
    elif mma.is_leader():
        multiply()
    tmem.free()
