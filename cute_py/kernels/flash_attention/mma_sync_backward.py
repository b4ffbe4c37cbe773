"""The attention backward by mma.sync, in two passes. Each warp has 16 of the CTA's keys, or of its queries."""

from __future__ import annotations

import ctm_py as ctm
import cute_py as cute

from .gradients import Operands, Pass, Statistics, Step
from .learned_inputs import InputGradients
from .packing import Packing
from .softmax import Scoring

ROWS, COLUMNS = 128, 32  # of a tile of scores, or half as many where shared memory has no room for them
_WIDEST = 128  # of a gradient in registers


@ctm.kernel
def mma_sync_attention_backward(
    operands: Operands,
    statistics: cute.Tensor,
    scoring: Scoring,
    dx: cute.TensorMut | None,
    dv: cute.TensorMut | None,
    head_dim: ctm.Const[int],
    packing: Packing | None = None,
    input_sums: tuple[cute.TensorMut | None, ...] = (),
) -> None:
    """`dx` is dk if there is a `dv`, and else dq. Without either, it adds to the `input_sums` of `InputGradients`."""
    fits = 2 * (ROWS + 2 * COLUMNS) * head_dim * 2 < ctm.target().max_shared_bytes  # pairs of tiles, in two stages
    rows, columns = (ROWS, COLUMNS) if fits else (ROWS // 2, COLUMNS // 2)
    mma = cute.TiledMma(cute.MmaSyncAtom(operands.q.dtype), groups=(rows // 16, 1))
    ctm.launch_with(block=mma.threads, min_resident_blocks=1)
    work = Pass(
        operands,
        statistics,
        scoring,
        head_dim,
        (rows, columns),
        dv is not None,
        packing,
        head_dim if dx is None else _WIDEST,
    )
    learned = InputGradients(scoring, input_sums)
    if work.is_idle:
        return
    held = [cute.shared_tensor(*mma.a_tile((rows, head_dim))) for _ in "xy"]
    loads = cute.CpAsyncPipeline(2, mma, x=mma.b_tile((columns, head_dim)), y=mma.b_tile((columns, head_dim)))
    cute.follow_previous_kernel()

    def load(step: Step) -> None:
        with loads.fill() as stage:
            for source, tile in zip(work.streamed(step), (stage.x, stage.y), strict=True):
                loads.load(source, tile)

    sweep, partition = work.sweep, mma.partition_columns if work.by_key else mma.partition_rows
    for source, tile in zip(work.held(sweep.first), held, strict=True):
        cute.cooperative_copy(source, tile, asynchronous=True)
    cute.cp_async_commit_group()
    cute.cp_async_wait_group()
    ctm.block.sync()

    step = sweep.first
    if sweep.count > 0:
        load(step)
    acc_x, acc_v = (mma.accumulator((rows, work.width), initial=0) for _ in "xv")
    for number in ctm.runtime_range(sweep.count, unroll=1):
        if number + 1 < sweep.count:
            load(sweep.after(step))
        own = Statistics(work.problem.statistics(step), lambda vector: partition(vector).load())
        deltas = own.deltas()
        stage = loads.wait()
        scores, d_probabilities = (mma.accumulator((rows, columns)) for _ in "sp")
        mma.multiply(scores, held[0], stage.x, accumulate=False)
        mma.multiply(d_probabilities, held[1], stage.y, accumulate=False)
        probabilities, weights = work.problem.probabilities(mma, scores.load(), own, step, work.by_key)
        if dx is None:
            d_scores = cute.where(probabilities == 0, 0.0, probabilities * (d_probabilities.load() - deltas))
            learned.add(d_scores, scores.load(), *work.problem.indices(mma, step, work.by_key))
        else:
            mma.multiply(acc_x, weights * (d_probabilities.load() - deltas), work.own_columns(stage.x).T)
        if dv is not None:
            mma.multiply(acc_v, probabilities, work.own_columns(stage.y).T)
        loads.release()
        step = sweep.after(step)

    if dx is None:
        return learned.finish()

    # By way of shared memory, so that the stores are whole rows.
    buffers = [tile.local_tile((rows, work.width), (0, 0)) for tile in held]
    ctm.block.sync()
    mma.store_c(acc_x.load() * scoring.scale, buffers[0])
    if dv is not None:
        mma.store_c(acc_v.load(), buffers[1])
    ctm.block.sync()
    for tile, gradient in zip(buffers, (dx, dv), strict=True):
        if gradient is not None:
            cute.cooperative_copy(tile, work.result(gradient, sweep.first))
