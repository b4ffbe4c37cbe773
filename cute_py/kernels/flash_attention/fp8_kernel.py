"""fp8 attention by wgmma or mma.sync: one warp loads by TMA, and two warpgroups take 64 queries each.

A warpgroup starts this step's scores and the last step's product with V together, and finds its largest scores. Its
exponentials then run beside the other's MMAs.

Hopper's fp8 adder cuts every term to 13 bits below the largest, so a long sum of values would stop growing. There each
step's product with V starts from zero, and joins the accumulator in the fma that also corrects that.
"""

from __future__ import annotations

import ctm_py as ctm
import cute_py as cute

from .fp8_problem import Fp8Problem, Fp8Scales
from .fp8_values import GROUP
from .problem import AttentionConfig, Work
from .softmax import Scoring, correct

WIDEST_VALUES = 128  # the registers hold no wider accumulator twice


@ctm.kernel
def fp8_attention(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    out: cute.TensorMut,
    scoring: Scoring,
    lse: cute.TensorMut | None = None,
    head_dim: ctm.Const[int] = 128,
    config: ctm.Const[AttentionConfig] = AttentionConfig((128, 128), slack=0),
    value_dim: ctm.Const[int | None] = None,
    *,
    scales: Fp8Scales,
    mma: ctm.Const[cute.MmaKind] = "wgmma",
) -> None:
    """out = softmax(scores of q and k) @ v, where `v` is as `transpose_values` leaves it."""
    value_dim, is_wgmma = value_dim or head_dim, mma == "wgmma"
    (rows, columns), dtype = config.tile, q.dtype
    config.check(rows=(64, 128, 192) if is_wgmma else (64, 128))
    if is_wgmma:
        qk = cute.TiledMma(cute.WgmmaAtom(dtype, columns), groups=(rows // 64, 1))
        pv = cute.TiledMma(cute.WgmmaAtom(dtype, value_dim, a_in_registers=True), groups=(rows // 64, 1))
    else:
        qk = pv = cute.TiledMma(cute.MmaSyncAtom(dtype), groups=(rows // 16, 1))
    roles = cute.WarpRoles(consumer=qk.threads // ctm.warp.SIZE, producer=cute.Role(1, 24))
    ctm.require(v.shape[3] >= k.shape[2] and v.shape[3] % GROUP == 0, "`v` must have whole groups of all the keys")
    as_given = cute.make_tensor(
        v.pointer, cute.Layout((*v.shape[:2], k.shape[2], v.shape[2]), v.select(0, 1, 3, 2).stride)
    )
    problem = Fp8Problem(scales, q, k, as_given, out, lse, scoring, head_dim, config, value_dim)

    queries = cute.TmaPipeline(2 if is_wgmma else 1, qk, q=qk.a_tile((rows, head_dim)))
    keys = cute.TmaPipeline(config.stages, qk, k=qk.b_tile((columns, head_dim)))
    values = cute.TmaPipeline(config.stages, qk, v=pv.b_tile((value_dim, columns)))
    stored = (64, value_dim) if is_wgmma else (rows, 64)
    stores = cute.TmaStorePipeline(out.dtype, cute.operand_layout(out.dtype, stored), 1, writers=pv)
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
                    values.load(
                        v[work.batch, work.kv_head, :, :].local_tile((value_dim, columns), (0, key_tile)), stage.v
                    )
        for pipeline in (queries, keys, values):
            pipeline.drain()

    def attend(work: Work, ping_pong: cute.PingPong) -> None:
        query, softmax, qk_scale = queries.wait().q, problem.softmax(qk), problem.qk_scale(work)
        acc, products = pv.accumulator((rows, value_dim), initial=0), qk.accumulator(config.tile)
        partial = pv.accumulator((rows, value_dim)) if is_wgmma else acc

        def start_values(value: cute.Tensor) -> None:
            if not is_wgmma:
                correct(acc, owed)
            pv.multiply(partial, probabilities, value, accumulate=not is_wgmma)

        def finish_values() -> None:
            pv.wait()
            values.release()
            if is_wgmma:
                acc.store(ctm.math.fma(acc.load(), owed, partial.load()))

        def take_scores(key_tile: ctm.Index) -> tuple[cute.Fragment, ctm.Number]:
            keys.release()
            return problem.scores(qk, products.load(), work, key_tile, qk_scale)

        key = keys.wait().k
        with ping_pong:
            qk.multiply(products, query, key, accumulate=False)
        qk.wait()
        first, owed = softmax.weigh_first(*take_scores(work.last_key_tile))
        probabilities = pv.as_a(first, permuted=True)
        for key_tile in work.key_tiles(skip=1):
            key, value = keys.wait().k, values.wait().v
            with ping_pong:
                qk.multiply(products, query, key, accumulate=False)
                start_values(value)
            qk.wait(pending=1)
            scores, factor = take_scores(key_tile)
            # Its branch also keeps ptxas from putting the search for the largest scores after the next wait.
            shifted, correction = softmax.shifted(scores, factor, softmax.own_largest(scores))
            finish_values()  # before the exponentials, so that they can be packed as they come
            probabilities.store(pv.as_a(softmax.exponentiate(shifted, correction), permuted=True).load())
            owed = correction
        queries.release()
        start_values(values.wait().v)
        factors = problem.finish(softmax, work, pv.leads_rows())
        finish_values()
        acc.store(acc.load() * factors)
        for subtile in pv.subtiles(acc, stored[1]):
            with stores.send(subtile.of(problem.out_tile(work))) as buffer:
                subtile.store(subtile.values(), buffer)

    def consume() -> None:
        ping_pong = cute.PingPong(rows // 64 if is_wgmma else 1)
        for work in problem:
            attend(work, ping_pong)
        ping_pong.finish()
        stores.drain()

    roles.run(producer=produce, consumer=consume)
