"""Hopper's attention backward for heads of over 128, whose one gradient fills a warpgroup's registers.

So each of dq, dk and dv has a pass of its own, eight products in all. One warp loads, and each of two warpgroups has 64
of the CTA's tokens. The pass for dv needs no dP, and so has room for longer steps.
"""

from __future__ import annotations

import ctm_py as ctm
import cute_py as cute

from .gradients import PASS_ROWS, STATISTICS, Operands, Pass, Statistics
from .packing import Packing
from .softmax import Scoring

_WARPGROUPS = 2


@ctm.kernel
def hopper_wide_attention_backward(
    operands: Operands,
    statistics: cute.Tensor,
    scoring: Scoring,
    gradient: cute.TensorMut,
    of: ctm.Const[str],
    head_dim: ctm.Const[int],
    packing: Packing | None = None,
) -> None:
    """`gradient` is that `of` "q", "k" or "v"."""
    dtype, (columns, stages) = operands.q.dtype, (64, 2) if of == "v" else (32, 3)
    first = cute.TiledMma(cute.WgmmaAtom(dtype, columns), groups=(_WARPGROUPS, 1))
    second = cute.TiledMma(cute.WgmmaAtom(dtype, head_dim, a_in_registers=True), groups=(_WARPGROUPS, 1))
    roles = cute.WarpRoles(consumer=first.threads // ctm.warp.SIZE, producer=cute.Role(1, 24))
    work = Pass(operands, statistics, scoring, head_dim, (PASS_ROWS, columns), of != "q", packing, width=head_dim)
    if work.is_idle:
        return

    problem, sweep, names = work.problem, work.sweep, "x" if of == "v" else "xy"
    held = cute.TmaPipeline(1, first, **dict.fromkeys(names, first.a_tile((PASS_ROWS, head_dim))))
    tiles = dict.fromkeys("xy", first.b_tile((columns, head_dim)))
    if work.by_key:
        tiles["statistics"] = ctm.Float32, cute.Layout((columns, STATISTICS))
    loads = cute.TmaPipeline(stages, first.threads if work.by_key else first, **tiles)
    cute.publish_barriers()
    cute.follow_previous_kernel()

    def produce() -> None:
        with held.fill() as stage:
            for name, source in zip(names, work.held(sweep.first), strict=False):
                held.load(source, stage[name])
        for step in sweep:
            with loads.fill() as stage:
                for name, source in zip("xy", work.streamed(step), strict=True):
                    loads.load(source, stage[name])
                if work.by_key:
                    loads.load_bulk(problem.statistics(step), stage.statistics)
        loads.drain()
        held.drain()

    def spread(vector: cute.Tensor) -> cute.Fragment:
        return (first.partition_columns if work.by_key else first.partition_rows)(vector).load()

    def with_deltas(tile: cute.Tensor) -> tuple[Statistics, cute.Fragment]:
        own = Statistics(tile, spread)
        return own, own.deltas()

    def consume() -> None:
        acc = second.accumulator((PASS_ROWS, head_dim), initial=0)
        of_rows = None if work.by_key else with_deltas(problem.statistics(sweep.first))
        own = held.wait()
        for step in sweep:
            stage = loads.wait()
            products = [first.accumulator((PASS_ROWS, columns)) for _ in names]
            for name, product in zip(names, products, strict=True):
                first.multiply(product, own[name], stage[name], accumulate=False)
            per_query, deltas = of_rows or with_deltas(stage.statistics)
            first.wait(pending=len(names) - 1)
            probabilities, weights = problem.probabilities(first, products[0].load(), per_query, step, work.by_key)
            if of == "v":
                second.multiply(acc, probabilities, stage.y.T)
            else:
                first.wait()
                second.multiply(acc, weights * (products[1].load() - deltas), stage.x.T)
            second.wait()
            loads.release()

        first.sync()  # the first tile is free, and holds its gradient on the way out
        second.store_c(acc.load() * (1.0 if of == "v" else scoring.scale), own.x)
        ctm.fence.async_shared()
        first.sync()
        if ctm.warp.index() == 0:
            cute.tma_store(own.x, work.result(gradient, sweep.first))
            ctm.tma.commit_stores()
            ctm.tma.wait_stores(0, reads_only=True)
        held.release()

    roles.run(consumer=consume, producer=produce)
