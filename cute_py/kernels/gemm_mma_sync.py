"""The GEMM of sm_120a and of sm_80 to sm_89: persistent, with a warpgroup that loads and eight warps that multiply.

Tiles come by TMA, or before sm_90 by cp.async. From shared memory they go by ldmatrix to mma.sync.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ctm_py as ctm
import cute_py as cute

from .gemm_epilogue import Epilogue
from .gemm_problem import Fusion, GemmConfig, GemmProblem
from .overlap import start_with_barriers_ready

WARP_GRIDS = ((4, 2), (2, 4), (8, 1), (1, 8))
LOADER_REGISTERS, MULTIPLIER_REGISTERS = 40, 232


def warp_grid(rows: int, columns: int, products: int) -> tuple[int, int]:
    """The arrangement of the warps over a tile in which each reads the least of shared memory."""
    fitting = [grid for grid in WARP_GRIDS if rows % (16 * grid[0]) == 0 and columns % (8 * grid[1]) == 0]
    if not fitting:
        raise ctm.KernelError(f"eight warps of 16 × 8 each do not divide a tile of {rows} × {columns}")
    return min(fitting, key=lambda grid: rows // grid[0] + products * columns // grid[1])


def check_stages(stages: int, config: GemmConfig) -> int:
    if stages < 1:
        raise ctm.KernelError(
            f"no stage of a {config.tile} tile fits the shared memory of {ctm.target()}", remedy="Take a smaller tile."
        )
    return stages


def multiply_stages(
    loads: Any,
    steps: Any,
    slices_of: Callable[[Any], Iterator[Sequence[cute.TensorMut]]],
    multiply: Callable[..., None],
) -> None:
    """Each slice of K is on its way to registers while the one before it is multiplied, across stages too."""

    def take_stage(previous: Sequence[cute.TensorMut]) -> Sequence[cute.TensorMut]:
        for operands in slices_of(loads.wait()):
            if previous:
                multiply(*previous)
            previous = operands
        loads.release()
        return previous

    held = take_stage(())
    for _ in ctm.runtime_range(steps - 1, unroll=1):
        for latest, registers in zip(take_stage(held), held, strict=True):
            cute.copy(latest, registers)
    multiply(*held)


def divide_work(mma: cute.TiledMma, by_tma: bool, load: Callable[[], None], compute: Callable[[], None]) -> None:
    """TMA needs one warp and few registers, so its warpgroup hands the rest over where the target allows."""
    moves_registers = by_tma and bool(ctm.target().suffix)
    if ctm.warpgroup.index() == mma.threads // ctm.warpgroup.SIZE:
        if moves_registers:
            ctm.warpgroup.shrink_registers(LOADER_REGISTERS)
        if not by_tma or ctm.warp.index() % 4 == 0:
            load()
    else:
        if moves_registers:
            ctm.warpgroup.grow_registers(MULTIPLIER_REGISTERS)
        compute()


def store_tile(epilogue: Epilogue, mma: cute.TiledMma, sums: Sequence[cute.Tensor], tile: tuple[Any, ...]) -> None:
    pieces = [mma.pieces(product, epilogue.columns) for product in sums]
    for early, *twins in zip(epilogue.read_early(pieces[0], tile), *pieces, strict=True):
        epilogue.write(twins[0], [piece.registers.load() for piece in twins], tile, early)


@ctm.kernel
def mma_sync_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.TensorMut,
    *inputs: cute.Tensor,
    gate: cute.Tensor | None = None,
    fusion: ctm.Const[Fusion] = Fusion(),
    config: ctm.Const[GemmConfig] = GemmConfig((128, 128, 32), (1, 1)),
) -> None:
    """c = a @ b, through the fusion."""
    tile_m, tile_n, tile_k = config.tile
    by_tma, blocks = ctm.target().number >= 90 and not config.cp_async, config.cluster[0] * config.cluster[1]
    if blocks > 1 and not by_tma:
        raise ctm.KernelError("blocks that load by cp.async share nothing", remedy="Use cluster=(1, 1).")
    problem = GemmProblem(a, [b] if gate is None else [b, gate], c, config)
    mma = cute.TiledMma(cute.MmaSyncAtom(a.dtype), warp_grid(tile_m, tile_n, len(problem.bs)))
    if tile_k % mma.atom.shape_mnk[2]:
        raise ctm.KernelError(f"a tile's K must be a multiple of {mma.atom.shape_mnk[2]}, not {tile_k}")
    ctm.require(a.shape[-1] > 0, "K must not be 0")
    ctm.launch_with(block=mma.threads + ctm.warpgroup.SIZE, cluster=blocks, grid=problem.tiles.grid())

    epilogue = Epilogue(c, fusion, inputs, config, rows=16 * mma.groups[0], writers=mma, by_tma=by_tma)
    stages, tiles = check_stages(problem.stages(epilogue.shared_bytes), config), problem.stage_tiles()
    loads: Any = (
        cute.TmaPipeline(stages, mma, **tiles)
        if by_tma
        else cute.CpAsyncPipeline(stages, mma, ctm.warpgroup.SIZE, **tiles)
    )
    b_names = list(tiles)[1:]
    start_with_barriers_ready()

    def load() -> None:
        shares = blocks > 1 and ctm.target().number < 120  # sm_12x multicasts only through a function call
        same_rows, same_columns = ([cute.Multicast.along(config.cluster, mode)] if shares else [] for mode in (1, 0))
        for tile in problem.tiles:
            for step in ctm.runtime_range(problem.steps, unroll=1):
                with loads.fill() as stage:
                    loads.load(problem.a_tile(tile, step), stage.a, *same_rows)
                    for name, source in zip(b_names, problem.b_tiles(tile, step), strict=True):
                        loads.load(source, getattr(stage, name), *same_columns)
        loads.drain()

    def slices_of(stage: Any) -> Iterator[list[cute.TensorMut]]:
        depth = mma.atom.shape_mnk[2]
        return (
            [
                mma.load_a(stage.a.local_tile((tile_m, depth), (0, k))),
                *(mma.load_b(getattr(stage, name).local_tile((tile_n, depth), (0, k))) for name in b_names),
            ]
            for k in ctm.static_range(tile_k // depth)
        )

    def multiply(sums: list[cute.TensorMut], a_slice: cute.Tensor, *b_slices: cute.Tensor) -> None:
        for product, b_slice in zip(sums, b_slices, strict=True):
            if config.promote:
                part = mma.accumulator((tile_m, tile_n))
                cute.gemm(mma, part, a_slice, b_slice, accumulate=False)
                product.store(product.load() + part.load())
            else:
                cute.gemm(mma, product, a_slice, b_slice)

    def compute() -> None:
        for tile in problem.tiles:
            sums = [mma.accumulator((tile_m, tile_n), initial=0) for _ in b_names]
            multiply_stages(loads, problem.steps, slices_of, functools.partial(multiply, sums))
            store_tile(epilogue, mma, sums, tile)
        epilogue.finish()

    divide_work(mma, by_tma, load, compute)
