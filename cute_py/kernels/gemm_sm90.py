"""Hopper's GEMM: persistent and warp-specialised, with TMA in and out and wgmma between."""

from __future__ import annotations

from typing import Any

import ctm_py as ctm
import cute_py as cute

from .gemm_epilogue import Epilogue
from .gemm_problem import WGMMA_ROWS, Fusion, GemmConfig, GemmProblem
from .overlap import start_with_barriers_ready

REGISTERS = {2: (40, 232), 3: (32, 160)}  # of a producer's and a consumer's thread, by the number of consumers


@ctm.kernel
def hopper_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.TensorMut,
    *inputs: cute.Tensor,
    gate: cute.Tensor | None = None,
    fusion: ctm.Const[Fusion] = Fusion(),
    config: ctm.Const[GemmConfig] = GemmConfig(),
) -> None:
    """c = a @ b, through the fusion. One warp loads, and up to three warpgroups multiply and store.

    A wgmma has 64 rows and nearly any width, so a tile of another height is multiplied as cᵀ = bᵀ @ aᵀ.
    """
    swapped = config.tile[0] % WGMMA_ROWS != 0
    mma_m, mma_n = config.tile[1::-1] if swapped else config.tile[:2]
    consumers = 2 if mma_m == 256 else max(mma_m // WGMMA_ROWS, 1)
    mma = cute.TiledMma(cute.WgmmaAtom(a.dtype, mma_n), groups=(consumers, 1))
    problem = GemmProblem(a, [b] if gate is None else [b, gate], c, config)
    blocks = config.cluster[0] * config.cluster[1]
    ctm.launch_with(block=mma.threads + ctm.warpgroup.SIZE, cluster=blocks, grid=problem.tiles.grid())

    epilogue = Epilogue(c, fusion, inputs, config, WGMMA_ROWS, warpgroups=consumers, swapped=swapped)
    stages = problem.stages(epilogue.shared_bytes)
    if stages < 2 or consumers > 3:
        raise ctm.KernelError(f"this GEMM needs 2 stages or more and tiles of up to 256 rows, not {stages} and {mma_m}")
    loads = cute.TmaPipeline(stages, mma, **problem.stage_tiles())
    start_with_barriers_ready(next_starts_early=not config.split_k and not problem.needs_cached_operands())

    def b_tiles_of(stage: Any) -> list[cute.TensorMut]:
        return [stage.b] if gate is None else [stage.b, stage.gate]

    def produce() -> None:
        sharers = cute.Multicast.along(config.cluster, 1), cute.Multicast.along(config.cluster, 0)
        for tile in problem.tiles:
            for step in ctm.runtime_range(problem.steps, unroll=1):
                with loads.fill() as stage:
                    for side, source, destination in problem.strips(tile, step, stage):
                        loads.load(source, destination, sharers[side])
        loads.drain()

    def start_step(sums: list[cute.TensorMut], accumulate: Any) -> None:
        stage = loads.wait()
        ctm.warpgroup.mma_fence()
        for product, b_tile in zip(sums, b_tiles_of(stage), strict=True):
            left, right = (b_tile, stage.a) if swapped else (stage.a, b_tile)
            cute.gemm(mma, product, mma.partition_a(left), mma.partition_b(right), accumulate)
        ctm.warpgroup.mma_commit()

    def multiply(sums: list[cute.TensorMut]) -> None:
        """Leaves the last step in flight."""
        for step in ctm.runtime_range(problem.steps, unroll=1):
            start_step(sums, accumulate=step > 0)
            ctm.warpgroup.mma_wait(pending=1)
            if step > 0:
                loads.release()

    def multiply_with_promotion(sums: list[cute.TensorMut]) -> None:
        for product in sums:
            product.store(0)
        for _ in ctm.runtime_range(problem.steps, unroll=1):
            partial = [mma.accumulator((mma_m, mma_n)) for _ in sums]
            start_step(partial, accumulate=False)
            ctm.warpgroup.mma_wait()
            loads.release()
            for product, part in zip(sums, partial, strict=True):
                product.store(product.load() + part.load())

    def pieces_of(product: cute.Tensor) -> list[cute.Piece]:
        if swapped:
            return [piece.T for piece in mma.pieces(product, epilogue.rows)]
        return mma.pieces(product, epilogue.columns)

    def consume(tile: tuple[Any, ...]) -> None:
        sums = [mma.accumulator((mma_m, mma_n)) for _ in problem.bs]
        pieces = [pieces_of(product) for product in sums]
        (multiply_with_promotion if config.promote else multiply)(sums)
        fetched = epilogue.read_early(pieces[0], tile)
        if not config.promote:
            ctm.warpgroup.mma_wait()
            loads.release()
        for early, *twins in zip(fetched, *pieces, strict=True):
            epilogue.write(twins[0], [piece.registers.load() for piece in twins], tile, early)

    if ctm.warpgroup.index() == consumers:
        if consumers > 1:
            ctm.warpgroup.shrink_registers(REGISTERS[consumers][0])
        if ctm.warp.index() % 4 == 0:
            produce()
    else:
        if consumers > 1:
            ctm.warpgroup.grow_registers(REGISTERS[consumers][1])
        for tile in problem.tiles:
            consume(tile)
        epilogue.finish()
