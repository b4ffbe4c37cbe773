"""Hopper's attention: one warp loads by TMA, and up to three warpgroups ping-pong on the tensor cores.

While it has them, a warpgroup starts this step's scores and the last step's product with V. Its softmax then runs
beside that product and the others' MMAs. The steps run on from one tile of queries into the next, so nothing drains.
"""

from __future__ import annotations

from collections.abc import Callable

import ctm_py as ctm
import cute_py as cute

from .problem import AttentionConfig, AttentionProblem, Work
from .softmax import OnlineSoftmax, Scoring, correct

Weigh = Callable[[cute.Fragment, ctm.Number], tuple[cute.Fragment, cute.Fragment]]


@ctm.kernel
def hopper_attention(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    out: cute.TensorMut,
    scoring: Scoring,
    lse: cute.TensorMut | None = None,
    head_dim: ctm.Const[int] = 128,
    config: ctm.Const[AttentionConfig] = AttentionConfig((128, 96)),
) -> None:
    """out = softmax(scores of q and k) @ v, for heads of up to `head_dim`."""
    (rows, columns), dtype = config.tile, q.dtype
    config.check(rows=(64, 128, 192))
    warpgroups = rows // 64
    qk = cute.TiledMma(cute.WgmmaAtom(dtype, columns), groups=(warpgroups, 1))
    pv = cute.TiledMma(cute.WgmmaAtom(dtype, head_dim, a_in_registers=True), groups=(warpgroups, 1))
    problem = AttentionProblem(q, k, v, out, lse, scoring, head_dim, config)
    roles = cute.WarpRoles(consumer=qk.threads // ctm.warp.SIZE, producer=cute.Role(1, registers=24))

    queries = cute.TmaPipeline(2, qk, q=qk.a_tile((rows, head_dim)))
    keys = cute.TmaPipeline(config.stages, qk, k=qk.b_tile((columns, head_dim)))
    values = cute.TmaPipeline(config.stages, qk, v=pv.b_tile((head_dim, columns), contiguous=0))
    stores = cute.TmaStorePipeline(dtype, cute.operand_layout(dtype, (rows // warpgroups, head_dim)), 1, warpgroups)
    cute.publish_barriers()
    cute.follow_previous_kernel()

    def produce() -> None:
        """V runs one step behind K. The steps before the first and after the last get tiles that do not count."""
        behind: tuple[Work, ctm.Index] = problem.work_at(0), 0

        def load(place: tuple[Work, ctm.Index]) -> None:
            with keys.fill() as stage:
                keys.load(problem.k_tile(*place), stage.k)
            with values.fill() as stage:
                values.load(problem.v_tile(*behind).T, stage.v)

        for work in problem:
            with queries.fill() as stage:
                queries.load(problem.q_tile(work), stage.q)
            for key_tile in work.key_tiles():
                load((work, key_tile))
                behind = work, key_tile
        load(behind)
        for pipeline in (queries, keys, values):
            pipeline.drain()

    def store(acc: cute.TensorMut, softmax: OnlineSoftmax, work: Work) -> None:
        factors = problem.finish(softmax, work, pv.leads_rows())
        (subtile,) = pv.subtiles(acc, head_dim)
        with stores.send(subtile.of(problem.out_tile(work))) as buffer:
            subtile.store(acc.load() * factors, buffer)

    def consume() -> None:
        ping_pong = cute.PingPong(warpgroups)
        acc, accumulate = pv.accumulator((rows, head_dim), initial=0), False
        probabilities = pv.as_a(qk.accumulator(config.tile, initial=0).load())
        key = keys.wait().k

        def step(query: cute.Tensor, weigh: Weigh, work: Work, key_tile: ctm.Index) -> cute.Fragment:
            """Adds the last step's probabilities times V to `acc`, and returns the correction that this one needs."""
            nonlocal key
            scores = qk.accumulator(config.tile)
            with ping_pong:
                qk.multiply(scores, query, key, accumulate=False)
                pv.multiply(acc, probabilities, values.wait().v, accumulate)
            qk.wait(pending=1)
            keys.release()
            latest, correction = weigh(*problem.scores(qk, scores.load(), work, key_tile))
            key = keys.wait().k  # ptxas would lift the next wait above the softmax, but it cannot pass this one
            pv.wait()
            values.release()
            probabilities.store(pv.as_a(latest).load())
            return correction

        started, last_work, last = False, problem.work_at(0), problem.softmax(qk)
        for work in problem:
            query, softmax = queries.wait().q, problem.softmax(qk)
            step(query, softmax.weigh_first, work, work.last_key_tile)  # it completes the accumulator of the last work
            if started:
                store(acc, last, last_work)
            accumulate = False
            for key_tile in work.key_tiles(skip=1):
                correct(acc, step(query, softmax.weigh_settled, work, key_tile))
                accumulate = True
            queries.release()
            started, last_work, last.row_max, last.row_sum = True, work, softmax.row_max, softmax.row_sum
        ping_pong.finish()
        keys.release()
        pv.multiply(acc, probabilities, values.wait().v, accumulate)
        pv.wait()
        values.release()
        store(acc, last, last_work)
        stores.drain()

    roles.run(producer=produce, consumer=consume)
