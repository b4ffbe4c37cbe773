"""The attention of sm_100a: one warp loads, one multiplies, and each softmax thread has one query's row.

Scores, probabilities and the accumulator all live in tensor memory. A tile of scores is free again as soon as it is in
registers, so two warpgroups share one. That leaves room for 128 keys a step, and Q is read once for each step:

    columns   0 to 255           256 to 383   384 to 511
    hold      two accumulators   scores       two tiles of probabilities
"""

from __future__ import annotations

import math
import operator

import ctm_py as ctm
import cute_py as cute

from .fp8_problem import Fp8Problem, Fp8Scales
from .packed_problem import problem_of
from .packing import Packing
from .problem import AttentionConfig, TensorT, Work
from .softmax import Scoring, correct

ROWS, STORED_COLUMNS = 128, 64  # of a warpgroup
_ISSUER_REGISTERS = 40
_CORRECTED_COLUMNS = 128  # at a time, to fit the registers
_PROBABILITY_COLUMNS = 64  # stored at a time, since each store needs a run of free registers


class RowPerThread:
    """Thread t holds all of row t, so a row's reduction needs no other thread."""

    def per_row(self, rows: int, value: float) -> cute.Fragment:
        return cute.full(1, value)

    def coordinates(self, shape: tuple[int, int]) -> tuple[cute.Fragment, ...]:
        return cute.full(1, ctm.thread.index()), cute.Fragment(ctm.static_range(shape[1]))

    def reduce_rows(
        self, values: cute.Fragment, function: cute.Combine = operator.add, *, partial: bool = False
    ) -> cute.Fragment:
        return cute.full(1, values.reduce(function))


def rows_of(tile: TensorT, width: int, group: ctm.Index) -> TensorT:
    return tile.local_tile((ROWS, width), (group, 0))


def store_probabilities(row: cute.Fragment, tile: cute.TensorMut) -> None:
    width = math.gcd(len(row), _PROBABILITY_COLUMNS)
    parts = row.reshape((width, len(row) // width))
    for part in ctm.static_range(len(row) // width):
        tile.local_tile((ROWS, width), (0, part)).store(parts[None, part])


@ctm.kernel
def blackwell_attention(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    out: cute.TensorMut,
    scoring: Scoring,
    lse: cute.TensorMut | None = None,
    head_dim: ctm.Const[int] = 128,
    config: ctm.Const[AttentionConfig] = AttentionConfig((256, 128)),
    value_dim: ctm.Const[int | None] = None,
    packing: Packing | None = None,
    scales: Fp8Scales | None = None,
) -> None:
    """out = softmax(scores of q and k) @ v, for heads of up to `head_dim`, or in v and out `value_dim`."""
    value_dim = value_dim or head_dim
    (rows, columns), dtype = config.tile, q.dtype
    config.check(rows=(128, 256))
    groups, one_warp = rows // ROWS, cute.Role(registers=_ISSUER_REGISTERS)
    roles = cute.WarpRoles(softmax=rows // ctm.warp.SIZE, producer=one_warp, mma=one_warp)
    qk = cute.Tcgen05Mma(cute.Tcgen05Atom(dtype, ROWS, columns))
    pv = cute.Tcgen05Mma(cute.Tcgen05Atom(dtype, ROWS, value_dim, a_in_tmem=True))

    tmem = ctm.TmemGuard()
    queries = cute.TmaMmaPipeline(tmem, 1, q=qk.a_tile((rows, head_dim)))
    keys = cute.TmaMmaPipeline(tmem, config.stages, k=qk.b_tile((columns, head_dim)))
    values = cute.TmaMmaPipeline(tmem, config.stages, v=pv.b_tile((value_dim, columns), contiguous=0))
    acc = cute.AccumulatorPipeline(tmem, 1, pv.accumulator_tile((rows, value_dim)), threads=rows)
    scores = cute.AccumulatorPipeline(tmem, 1, qk.accumulator_tile((ROWS, columns)))
    probabilities = cute.OperandPipeline(tmem, groups, pv.a_tile((ROWS, columns)))
    stores = cute.TmaStorePipeline(out.dtype, cute.operand_layout(out.dtype, (ROWS, STORED_COLUMNS)), 1, groups)
    followers = roles.threads_of("softmax") + roles.threads_of("mma")
    given = q, k, v, out, lse, scoring, head_dim, config, value_dim
    if scales and packing:
        raise ctm.KernelError("packed sequences have 16 bits, and so take no `scales`")
    problem = Fp8Problem(scales, *given) if scales else problem_of(packing, *given, followers=followers)
    cute.publish_barriers()
    cute.follow_previous_kernel()

    def produce() -> None:
        for work in problem.lead():
            with queries.fill() as stage:
                queries.load(problem.q_tile(work), stage.q)
            for key_tile in work.key_tiles():
                with keys.fill() as stage:
                    problem.load_keys(keys.load, work, key_tile, stage.k)
                with values.fill() as stage:
                    problem.load_values(values.load, work, key_tile, stage.v.T)
        for pipeline in (queries, keys, values):
            pipeline.drain()

    def start_scores(query: cute.Tensor, key: cute.Tensor, group: int) -> None:
        with scores.fill() as tile:
            qk.multiply(tile, rows_of(query, head_dim, group), key, accumulate=False)
        if group == groups - 1:
            keys.release()

    def step(tile: cute.TensorMut, query: cute.Tensor | None, accumulate: ctm.Condition) -> None:
        """For each warpgroup: its next scores if there is a `query`, and then its product with V."""
        key, value = None if query is None else keys.wait().k, values.wait().v
        for group in ctm.static_range(groups):
            if query is not None and key is not None:
                start_scores(query, key, group)
            pv.multiply(rows_of(tile, value_dim, group), probabilities.wait(), value, accumulate)
            probabilities.release()
        values.release()

    def multiply(work: Work) -> None:
        query, key, later_tiles = queries.wait().q, keys.wait().k, work.last_key_tile - work.first_key_tile
        for group in ctm.static_range(groups):
            start_scores(query, key, group)
        with acc.fill() as tile:
            for done in ctm.runtime_range(later_tiles, unroll=1):
                step(tile, query, accumulate=done > 0)
            queries.release()
            step(tile, None, accumulate=later_tiles > 0)

    def own_rows(tile: cute.TensorMut, width: int) -> cute.TensorMut:
        return rows_of(tile, width, ctm.warpgroup.index())

    def softmax_and_store(work: Work, ping_pong: cute.PingPong) -> None:
        softmax = problem.softmax(RowPerThread())
        for key_tile in work.key_tiles():
            with ping_pong:  # a barrier cannot tell this warpgroup's scores from its last ones until the other's are in
                ready = scores.wait()
            raw = ready.load()
            scores.release()
            scores.skip(groups - 1)
            latest, correction = softmax.weigh(*problem.scores(softmax.holder, raw, work, key_tile))
            with probabilities.fill() as tile:  # the last product with V has finished, so the accumulator is at rest
                store_probabilities(latest, tile)
                if key_tile < work.last_key_tile:
                    width = min(value_dim, _CORRECTED_COLUMNS)
                    for part in ctm.static_range(value_dim // width):
                        correct(acc.ring[:, :, 0].local_tile((ROWS, width), (ctm.warpgroup.index(), part)), correction)
            probabilities.skip_fills(groups - 1)
        factor = problem.finish(softmax, work, leads_rows=True)
        for subtile in pv.subtiles(own_rows(acc.wait(), value_dim), STORED_COLUMNS, "32x32b"):
            with stores.send(subtile.of(own_rows(problem.out_tile(work), value_dim))) as buffer:
                subtile.store(subtile.values() * factor, buffer)
        acc.release()

    def issue() -> None:
        for work in problem:
            multiply(work)

    def consume() -> None:
        ping_pong = cute.PingPong(groups)
        scores.skip(ping_pong.group)
        probabilities.skip_fills(ping_pong.group)
        for work in problem:
            softmax_and_store(work, ping_pong)
        ping_pong.finish()
        stores.drain()

    roles.run(producer=produce, mma=issue, softmax=consume)
    tmem.free()
