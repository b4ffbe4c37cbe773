"""The attention backward of sm_100a, in two passes. One warp loads, one multiplies, and a thread has a row of scores.

The next scores are multiplied while a warpgroup turns these into P and dS. All of them live in tensor memory:

    columns   0 to 127   128 to 255   256 to 383      384 to 511
    hold      dk or dq   dv           scores and dP   two tiles each of dS and of P
"""

from __future__ import annotations

import ctm_py as ctm
import cute_py as cute

from .gradients import Operands, Pass, Statistics
from .packing import Packing
from .softmax import Scoring
from .tcgen05 import ROWS, STORED_COLUMNS, RowPerThread, rows_of


@ctm.kernel
def blackwell_attention_backward(
    operands: Operands,
    statistics: cute.Tensor,
    scoring: Scoring,
    dx: cute.TensorMut,
    dv: cute.TensorMut | None,
    head_dim: ctm.Const[int],
    packing: Packing | None = None,
) -> None:
    """`dx` is dk if there is a `dv`, and else dq."""
    dtype, results = operands.q.dtype, [dx] if dv is None else [dx, dv]
    columns, stages = (64, 4) if head_dim <= 128 else (32, 2)
    roles = cute.WarpRoles(softmax=ROWS // ctm.warp.SIZE, producer=1, mma=1)
    work = Pass(operands, statistics, scoring, head_dim, (ROWS, columns), dv is not None, packing)
    if work.is_idle:
        return
    first = cute.Tcgen05Mma(cute.Tcgen05Atom(dtype, ROWS, columns))
    second = cute.Tcgen05Mma(cute.Tcgen05Atom(dtype, ROWS, work.width, a_in_tmem=True))

    tmem = ctm.TmemGuard()
    held_tile, streamed_tile = first.a_tile((ROWS, head_dim)), first.b_tile((columns, head_dim))
    held = cute.TmaMmaPipeline(tmem, 1, x=held_tile, y=held_tile)
    stores = cute.TmaStorePipeline(dtype, cute.operand_layout(dtype, (ROWS, STORED_COLUMNS)))
    loads = cute.TmaMmaPipeline(tmem, stages, x=streamed_tile, y=streamed_tile)
    # In each, the tiles of a pair lie one below the other.
    acc = cute.AccumulatorPipeline(tmem, 1, second.accumulator_tile((len(results) * ROWS, work.width)))
    products = cute.AccumulatorPipeline(tmem, 1, first.accumulator_tile((2 * ROWS, columns)))
    factors = cute.OperandPipeline(tmem, 2, second.a_tile((len(results) * ROWS, columns)))
    cute.publish_barriers()
    cute.follow_previous_kernel()
    sweep = work.sweep

    def fill(pipeline: cute.TmaMmaPipeline, sources: list[cute.Tensor]) -> None:
        with pipeline.fill() as stage:
            pipeline.load(sources[0], stage.x)
            pipeline.load(sources[1], stage.y)

    def produce() -> None:
        fill(held, work.held(sweep.first))
        for step in sweep:
            fill(loads, work.streamed(step))
        held.drain()
        loads.drain()

    def issue() -> None:
        own = held.wait()

        def start_products() -> tuple[cute.Tensor, cute.Tensor]:
            stage = loads.wait()
            with products.fill() as pair:
                first.multiply(rows_of(pair, columns, 0), own.x, stage.x, accumulate=False)
                first.multiply(rows_of(pair, columns, 1), own.y, stage.y, accumulate=False)
            return stage.x, stage.y

        if sweep.count > 0:
            following = start_products()
            with acc.fill() as sums:
                for number in ctm.runtime_range(sweep.count, unroll=1):
                    streamed = following
                    if number + 1 < sweep.count:
                        following = start_products()
                    pair = factors.wait()
                    for at in ctm.static_range(len(results)):
                        a, b = rows_of(pair, columns, at), work.own_columns(streamed[at]).T
                        second.multiply(rows_of(sums, work.width, at), a, b, accumulate=number > 0)
                    factors.release()
                    loads.release()
        held.release()

    def spread(vector: cute.Tensor) -> cute.Fragment:
        return vector.load() if work.by_key else cute.full(1, vector[ctm.thread.index()])

    def consume() -> None:
        for step in sweep:
            own = Statistics(work.problem.statistics(step), spread)
            pair = products.wait()
            scores, d_probabilities = (rows_of(pair, columns, at).load() for at in (0, 1))
            products.release()
            probabilities, weights = work.problem.probabilities(RowPerThread(), scores, own, step, work.by_key)
            with factors.fill() as pair:
                rows_of(pair, columns, 0).store(weights * (d_probabilities - own.deltas()))
                if work.by_key:
                    rows_of(pair, columns, 1).store(probabilities)
        factors.drain()

        if sweep.count > 0:
            sums = acc.wait()
            for at, result in enumerate(results):
                for subtile in second.subtiles(rows_of(sums, work.width, at), STORED_COLUMNS):
                    with stores.send(subtile.of(work.result(result, sweep.first))) as buffer:
                        subtile.store(subtile.values() * (1.0 if at else scoring.scale), buffer)
            acc.release()
            stores.drain()
        else:
            for result in results:
                zeros = cute.TiledCopy(cute.Layout((16, 8), (8, 1)), (1, 8)).partition(work.result(result, sweep.first))
                zeros.store(0.0, zeros.in_bounds())

    roles.run(producer=produce, mma=issue, softmax=consume)
    tmem.free()
