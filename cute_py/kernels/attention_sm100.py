"""The attention of sm_100a: one warp loads, one multiplies, and each thread of the warpgroups weighs one query's row.

Scores, weights and sums all live in tensor memory. A tile of scores is free again as soon as it is in registers, so
the next scores and the last product with V both run during a softmax.
"""

from __future__ import annotations

import operator
from typing import Any

import ctm_py as ctm
import cute_py as cute

from .attention_problem import AttentionConfig, AttentionProblem, Work
from .attention_softmax import Scoring, correct
from .overlap import start_with_barriers_ready

ROWS, STORED_COLUMNS = 128, 64  # of a warpgroup


class _RowPerThread:
    """Thread t holds all of row t, so a row's reduction needs no other thread."""

    def per_row(self, rows: int, value: Any) -> cute.Fragment:
        return cute.full(1, value)

    def coordinates(self, shape: tuple[int, int]) -> tuple[cute.Fragment, ...]:
        return cute.full(1, ctm.thread.index()), cute.Fragment(ctm.static_range(shape[1]))

    def reduce_rows(self, values: cute.Fragment, function: Any = operator.add, *, partial: bool = False) -> Any:
        return cute.full(1, values.reduce(function))


@ctm.kernel
def blackwell_attention(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    out: cute.TensorMut,
    scoring: Scoring,
    lse: cute.TensorMut | None = None,
    size: ctm.Const[int] = 128,
    config: ctm.Const[AttentionConfig] = AttentionConfig((256, 64), stages=4),
) -> None:
    """out = softmax(scores of q and k) @ v, for head sizes of up to `size`."""
    (rows, columns), dtype = config.tile, q.dtype
    config.check(rows=(128, 256))
    load_warp = rows // ctm.warp.SIZE
    problem = AttentionProblem(q, k, v, out, lse, scoring, size, config)
    ctm.launch_with(block=rows + 2 * ctm.warp.SIZE, grid=problem.grid)
    qk = cute.Tcgen05Mma(cute.Tcgen05Atom(dtype, ROWS, columns))
    pv = cute.Tcgen05Mma(cute.Tcgen05Atom(dtype, ROWS, size, a_in_tmem=True))

    tmem = ctm.TmemGuard()
    queries = cute.TmaMmaPipeline(tmem, 1, q=qk.a_tile((rows, size)))
    keys = cute.TmaMmaPipeline(tmem, config.stages, k=qk.b_tile((columns, size)))
    values = cute.TmaMmaPipeline(tmem, config.stages, v=pv.b_tile((size, columns), contiguous=0))
    sums = cute.AccumulatorPipeline(tmem, 1, pv.accumulator_tile((rows, size)), threads=rows)
    products = cute.AccumulatorPipeline(tmem, 1, qk.accumulator_tile(config.tile), threads=rows)
    weights = cute.OperandPipeline(tmem, 1, pv.a_tile(config.tile), threads=rows)
    stores = cute.TmaStorePipeline(dtype, cute.operand_layout(dtype, (ROWS, STORED_COLUMNS)), 1, rows // ROWS)
    start_with_barriers_ready()

    def load() -> None:
        for work in problem:
            with queries.fill() as stage:
                queries.load(problem.q_tile(work), stage.q)
            for key_tile in work.key_tiles():
                with keys.fill() as stage:
                    keys.load(problem.k_tile(work, key_tile), stage.k)
                with values.fill() as stage:
                    values.load(problem.v_tile(work, key_tile).T, stage.v)
        for pipeline in (queries, keys, values):
            pipeline.drain()

    def start_scores(query: cute.Tensor) -> None:
        with products.fill() as tile:
            qk.gemm(tile, query, keys.wait().k, accumulate=False)
        keys.release()

    def multiply(work: Work) -> None:
        query = queries.wait().q
        start_scores(query)
        with sums.fill() as tile:
            for key_tile in work.key_tiles():
                if key_tile > work.first_key_tile:
                    start_scores(query)
                else:
                    queries.release()
                pv.gemm(tile, weights.wait(), values.wait().v, accumulate=key_tile < work.last_key_tile)
                weights.release()
                values.release()

    def own_rows(tile: Any, width: int) -> Any:
        return tile.local_tile((ROWS, width), (ctm.warpgroup.index(), 0))

    def weigh_and_store(work: Work) -> None:
        softmax = problem.softmax(_RowPerThread())
        for key_tile in work.key_tiles():
            raw = own_rows(products.wait(), columns).load()
            products.release()
            new_weights, correction = softmax.weigh_settled(*problem.scores(softmax.holder, raw, work, key_tile))
            with weights.fill() as tile:  # the last product with V has finished, so the sums are at rest
                own_rows(tile, columns).store(new_weights)
                if key_tile < work.last_key_tile:
                    correct(own_rows(sums.ring[:, :, 0], size), correction)
        factor = problem.finish(softmax, work, leads_rows=True)
        for piece in pv.pieces(own_rows(sums.wait(), size), STORED_COLUMNS, "32x32b"):
            with stores.send(piece.of(own_rows(problem.out_tile(work), size))) as buffer:
                piece.store(piece.registers.load() * factor, buffer)
        sums.release()

    if ctm.warp.index() < load_warp:
        for work in problem:
            weigh_and_store(work)
        stores.drain()
    elif ctm.warp.index() == load_warp:
        load()
    else:
        for work in problem:
            multiply(work)
    tmem.free()
