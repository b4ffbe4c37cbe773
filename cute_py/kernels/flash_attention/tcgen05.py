"""The attention of sm_100a: one warp loads, one multiplies, and each softmax thread has one query's row.

Scores, probabilities and the accumulator all live in tensor memory. A tile of scores is free again as soon as it is in
registers, so the next scores and the last product with V both run during a softmax.
"""

from __future__ import annotations

import operator

import ctm_py as ctm
import cute_py as cute

from .problem import AttentionConfig, AttentionProblem, Work
from .softmax import Scoring, correct

ROWS, STORED_COLUMNS = 128, 64  # of a warpgroup


class _RowPerThread:
    """Thread t holds all of row t, so a row's reduction needs no other thread."""

    def per_row(self, rows: int, value: float) -> cute.Fragment:
        return cute.full(1, value)

    def coordinates(self, shape: tuple[int, int]) -> tuple[cute.Fragment, ...]:
        return cute.full(1, ctm.thread.index()), cute.Fragment(ctm.static_range(shape[1]))

    def reduce_rows(
        self, values: cute.Fragment, function: cute.Combine = operator.add, *, partial: bool = False
    ) -> cute.Fragment:
        return cute.full(1, values.reduce(function))


@ctm.kernel
def blackwell_attention(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    out: cute.TensorMut,
    scoring: Scoring,
    lse: cute.TensorMut | None = None,
    head_dim: ctm.Const[int] = 128,
    config: ctm.Const[AttentionConfig] = AttentionConfig((256, 64), stages=4),
) -> None:
    """out = softmax(scores of q and k) @ v, for heads of up to `head_dim`."""
    (rows, columns), dtype = config.tile, q.dtype
    config.check(rows=(128, 256))
    problem = AttentionProblem(q, k, v, out, lse, scoring, head_dim, config)
    roles = cute.WarpRoles(softmax=rows // ctm.warp.SIZE, producer=1, mma=1)
    qk = cute.Tcgen05Mma(cute.Tcgen05Atom(dtype, ROWS, columns))
    pv = cute.Tcgen05Mma(cute.Tcgen05Atom(dtype, ROWS, head_dim, a_in_tmem=True))

    tmem = ctm.TmemGuard()
    queries = cute.TmaMmaPipeline(tmem, 1, q=qk.a_tile((rows, head_dim)))
    keys = cute.TmaMmaPipeline(tmem, config.stages, k=qk.b_tile((columns, head_dim)))
    values = cute.TmaMmaPipeline(tmem, config.stages, v=pv.b_tile((head_dim, columns), contiguous=0))
    acc = cute.AccumulatorPipeline(tmem, 1, pv.accumulator_tile((rows, head_dim)), threads=rows)
    scores = cute.AccumulatorPipeline(tmem, 1, qk.accumulator_tile(config.tile), threads=rows)
    probabilities = cute.OperandPipeline(tmem, 1, pv.a_tile(config.tile), threads=rows)
    stores = cute.TmaStorePipeline(dtype, cute.operand_layout(dtype, (ROWS, STORED_COLUMNS)), 1, rows // ROWS)
    cute.publish_barriers()
    cute.follow_previous_kernel()

    def produce() -> None:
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
        with scores.fill() as tile:
            qk.multiply(tile, query, keys.wait().k, accumulate=False)
        keys.release()

    def multiply(work: Work) -> None:
        query = queries.wait().q
        start_scores(query)
        with acc.fill() as tile:
            for key_tile in work.key_tiles():
                if key_tile > work.first_key_tile:
                    start_scores(query)
                else:
                    queries.release()
                pv.multiply(tile, probabilities.wait(), values.wait().v, accumulate=key_tile < work.last_key_tile)
                probabilities.release()
                values.release()

    def own_rows(tile: cute.TensorMut, width: int) -> cute.TensorMut:
        return tile.local_tile((ROWS, width), (ctm.warpgroup.index(), 0))

    def softmax_and_store(work: Work) -> None:
        softmax = problem.softmax(_RowPerThread())
        for key_tile in work.key_tiles():
            raw = own_rows(scores.wait(), columns).load()
            scores.release()
            latest, correction = softmax.weigh_settled(*problem.scores(softmax.holder, raw, work, key_tile))
            with probabilities.fill() as tile:  # the last product with V has finished, so the accumulator is at rest
                own_rows(tile, columns).store(latest)
                if key_tile < work.last_key_tile:
                    correct(own_rows(acc.ring[:, :, 0], head_dim), correction)
        factor = problem.finish(softmax, work, leads_rows=True)
        for subtile in pv.subtiles(own_rows(acc.wait(), head_dim), STORED_COLUMNS, "32x32b"):
            with stores.send(subtile.of(own_rows(problem.out_tile(work), head_dim))) as buffer:
                subtile.store(subtile.values() * factor, buffer)
        acc.release()

    def issue() -> None:
        for work in problem:
            multiply(work)

    def consume() -> None:
        for work in problem:
            softmax_and_store(work)
        stores.drain()

    roles.run(producer=produce, mma=issue, softmax=consume)
    tmem.free()
