"""The kernel before a backward pass, which finds each query's `Statistics`.

An `lse` of 10⁹ is rounded by up to 32, so exp(score - lse) says nothing of a row that a finite mask covers whole. Where
`lse` is large, this kernel goes through the row's keys again, and keeps its largest score apart from the rest:

    scores        lse in f32   peak   log_sum
    1 1           1.69         0      2.44
    -10⁹ -10⁹     -10⁹         -10⁹   1
"""

from __future__ import annotations

import math

import ctm_py as ctm
import cute_py as cute

from .gradients import PASS_ROWS, GradientProblem, Operands, Order, Step, Sweep
from .packing import Packing
from .softmax import LOG2_E, LOWEST, Scoring

_THREADS, _KEYS = 256, 32
_LARGE = 512.0  # the rounding of a smaller `lse` moves a probability by less than f16's own
_AGREEMENT = 2.0**-19  # relative, between an `lse` that is given and one that is found


def _write_deltas(problem: GradientProblem, out: cute.Tensor, step: Step, deltas: cute.TensorMut) -> None:
    """Each query's d_out · out."""
    width = cute.vector_size(out.dtype)
    lanes = problem.head_dim // width
    first, lane = divmod(ctm.thread.index(), lanes)
    rows = [first + offset for offset in ctm.static_range(0, PASS_ROWS, _THREADS // lanes)]

    def load(tensor: cute.Tensor, row: ctm.Index) -> cute.Fragment:
        vector = problem.of_queries(tensor.require_multiple(width), step).local_tile((1, width), (row, lane))
        return vector.load(vector.in_bounds()).to(ctm.Float32)

    parts = [sum(load(out, row) * load(problem.operands.d_out, row)) for row in rows]  # all loads before any store
    for row, part in zip(rows, parts, strict=True):
        delta = cute.warp_reduce(part, width=lanes)
        if lane == 0:
            deltas[row] = delta


def _find_peaks(problem: GradientProblem, sweep: Sweep) -> tuple[ctm.Float32, ctm.Float32]:
    """Of the thread's row: the largest of `problem.scores`, and the sum of exp(score - that). For the whole block."""
    operands, exp2, factor = problem.operands, ctm.math.fast.exp2, problem.unit * LOG2_E
    mma = cute.TiledMma(cute.MmaSyncAtom(operands.q.dtype), groups=(_THREADS // ctm.warp.SIZE, 1))
    queries = cute.shared_tensor(*mma.a_tile((PASS_ROWS, problem.head_dim)))
    keys = cute.shared_tensor(*mma.b_tile((_KEYS, problem.head_dim)))
    found = cute.shared_tensor(ctm.Float32, (PASS_ROWS, 2))

    cute.cooperative_copy(problem.of_queries(operands.q, sweep.first), queries, asynchronous=True)
    peak, total = mma.per_row(PASS_ROWS, LOWEST), mma.per_row(PASS_ROWS, 0.0)
    for step in sweep:
        cute.cooperative_copy(problem.of_keys(operands.k, step), keys, asynchronous=True)
        cute.cp_async_commit_group()
        cute.cp_async_wait_group()
        ctm.block.sync()
        products = mma.accumulator(problem.tile)
        mma.multiply(products, queries, keys, accumulate=False)
        ctm.block.sync()
        scores = problem.masked(mma, problem.scores(mma, products.load(), step, False)[0], step, by_key=False)
        higher = ctm.math.fmax(peak, mma.reduce_rows(scores, ctm.math.fmax))
        total = total * exp2((peak - higher) * factor) + mma.reduce_rows(exp2((scores - higher) * factor), partial=True)
        peak = higher

    total = mma.reduce_rows(total)
    if mma.leads_rows():
        mma.partition_rows(found[:, 0]).store(peak)
        mma.partition_rows(found[:, 1]).store(total)
    ctm.block.sync()
    row = ctm.thread.index() % PASS_ROWS
    return found[row, 0].to(ctm.Float32), found[row, 1].to(ctm.Float32)


def _log_add(a: ctm.Float32, b: ctm.Float32) -> ctm.Float32:
    """In base 2."""
    return ctm.Float32(max(a, b) + ctm.math.fast.log2(1 + ctm.math.fast.exp2(-abs(a - b))))


@ctm.kernel
def prepare_backward(
    operands: Operands,
    statistics: cute.TensorMut,
    scoring: Scoring,
    out: cute.Tensor,
    lse: cute.Tensor,
    d_lse: cute.Tensor | None,
    sink_terms: cute.TensorMut | None,
    counters: cute.TensorMut | None,
    sums: cute.TensorMut | None,
    head_dim: ctm.Const[int],
    packing: Packing | None = None,
) -> None:
    """Writes `statistics`, and each query's term of its sink's gradient.

    It also clears the vector `counters`, and `sums`, which is (batch, heads, padded queries × `head_dim`).
    """
    ctm.require_tensor(out, shape=operands.d_out.shape)
    for per_query in (lse, d_lse, sink_terms):
        if per_query is not None:
            ctm.require_tensor(per_query, shape=out.shape[:3])
    order = Order(GradientProblem(operands, statistics, scoring, head_dim, (PASS_ROWS, _KEYS)), packing, by_key=False)
    is_light = scoring.modify is None and head_dim <= 128
    ctm.launch_with(grid=order.count, block=_THREADS, min_resident_blocks=3 if is_light else 1)
    deltas = cute.shared_tensor(ctm.Float32, PASS_ROWS)
    cute.follow_previous_kernel()
    if counters is not None:
        for index in range(ctm.thread.index_1d(), counters.size, ctm.grid.size() * _THREADS):
            counters[index] = 0
    place = order.at(ctm.block.index())
    if place.tile < 0:
        return

    problem, sweep = order.sweep(place)
    step, row = sweep.first, ctm.thread.index()
    query = step.query_tile * PASS_ROWS + row
    at, is_query = (step.batch, step.head, problem.first_query + query), (row < PASS_ROWS) & (query < problem.queries)
    given = lse[at].to(ctm.Float32) if is_query else ctm.Float32(-math.inf)
    _write_deltas(problem, out, step, deltas)
    if sums is not None:
        own = sums[step.batch, step.head, :].local_tile(PASS_ROWS * head_dim, problem.padded_tile(step))
        cute.TiledCopy(_THREADS, 4).partition(own).store(0.0)

    sink, is_large = scoring.sink(step.head), _LARGE <= abs(given) < math.inf
    peak, log_sum = ctm.Float32(0), ctm.math.maximum(given * LOG2_E, LOWEST)
    sink_exponent = 0.0 if sink is None else (sink - given) * LOG2_E
    if ctm.block.count(is_large) > 0 and sweep.count > 0:
        highest, total = _find_peaks(problem, sweep)
        found, gap = ctm.math.fast.log2(total), ctm.Float32(0)
        if sink is not None:
            gap = ctm.Float32(min(ctm.math.fma(-highest, problem.unit, sink) * LOG2_E, -LOWEST))
            found = _log_add(found, gap)
        # A higher `lse` is that of more keys than these, as in ring attention, and stands.
        if is_large and given - ctm.math.fma(highest, problem.unit, found / LOG2_E) <= abs(given) * _AGREEMENT:
            peak, log_sum, sink_exponent = highest, found, gap - found

    if row < PASS_ROWS:
        is_empty, delta = given == -math.inf, ctm.where(problem.keys > 0, deltas[row], 0.0)
        if d_lse is not None and is_query:
            delta -= d_lse[at]
        own = problem.statistics_in(statistics, step)
        own[row, 0] = ctm.where(is_empty, math.inf, log_sum)
        own[row, 1] = ctm.where(is_empty, 0.0, delta)
        own[row, 2] = peak
        if sink_terms is not None and is_query:
            sink_terms[at] = ctm.where(is_empty, 0.0, -ctm.math.fast.exp2(sink_exponent) * delta)


@ctm.kernel(block=1024)
def sum_sink_terms(terms: cute.Tensor, d_sinks: cute.TensorMut) -> None:
    """Over the batches and the queries, in a fixed order."""
    ctm.require_tensor(d_sinks, shape=terms.shape[1:2])
    ctm.launch_with(grid=d_sinks.size)
    cute.follow_previous_kernel()
    own, total = terms[:, ctm.block.index(), :].T, ctm.Float32(0)
    for index in ctm.runtime_range(ctm.thread.index(), own.size, ctm.block.size(), unroll=4):
        total += own[index]
    total = cute.block_reduce(total)
    if ctm.thread.index() == 0:
        d_sinks[ctm.block.index()] = total.to(d_sinks.dtype)
