"""Hopper's attention: one warp loads by TMA, and up to three warpgroups take turns at the tensor cores.

In its turn, a warpgroup starts this step's scores and the last step's product with V. Its softmax then runs beside
that product and the others' turns. The steps run on from one tile of queries into the next, so nothing drains between.
"""

from __future__ import annotations

from typing import Any

import ctm_py as ctm
import cute_py as cute

from .attention_problem import AttentionConfig, AttentionProblem, Work
from .attention_softmax import OnlineSoftmax, Scoring, correct
from .overlap import start_with_barriers_ready

REGISTERS = {2: (24, 240), 3: (32, 160)}  # of a producer's and a consumer's thread, by the number of consumers
ROWS = 64  # of a warpgroup


@ctm.kernel
def hopper_attention(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    out: cute.TensorMut,
    scoring: Scoring,
    lse: cute.TensorMut | None = None,
    size: ctm.Const[int] = 128,
    config: ctm.Const[AttentionConfig] = AttentionConfig((128, 96)),
) -> None:
    """out = softmax(scores of q and k) @ v, for head sizes of up to `size`."""
    (rows, columns), dtype = config.tile, q.dtype
    config.check(rows=(64, 128, 192))
    consumers = rows // ROWS
    qk = cute.TiledMma(cute.WgmmaAtom(dtype, columns), groups=(consumers, 1))
    pv = cute.TiledMma(cute.WgmmaAtom(dtype, size, a_in_registers=True), groups=(consumers, 1))
    problem = AttentionProblem(q, k, v, out, lse, scoring, size, config)
    ctm.launch_with(block=qk.threads + ctm.warpgroup.SIZE, grid=problem.grid)

    q_tile, kv_tile = ((dtype, cute.operand_layout(dtype, (count, size))) for count in config.tile)
    queries = cute.TmaPipeline(2, qk, q=q_tile)
    keys = cute.TmaPipeline(config.stages, qk, k=kv_tile)
    values = cute.TmaPipeline(config.stages, qk, v=kv_tile)
    stores = cute.TmaStorePipeline(dtype, cute.operand_layout(dtype, (ROWS, size)), 1, consumers)
    start_with_barriers_ready()

    def produce() -> None:
        """V runs one step behind K. The steps before the first and after the last get tiles that do not count."""
        behind = problem.work_at(0), 0

        def load(place: tuple[Work, Any]) -> None:
            with keys.fill() as stage:
                keys.load(problem.k_tile(*place), stage.k)
            with values.fill() as stage:
                values.load(problem.v_tile(*behind), stage.v)

        for work in problem:
            with queries.fill() as stage:
                queries.load(problem.q_tile(work), stage.q)
            for key_tile in work.key_tiles():
                load((work, key_tile))
                behind = work, key_tile
        load(behind)
        for pipeline in (queries, keys, values):
            pipeline.drain()

    def store(sums: cute.TensorMut, softmax: OnlineSoftmax, work: Work) -> None:
        factors = problem.finish(softmax, work, pv.leads_rows())
        (piece,) = pv.pieces(sums, size)
        with stores.send(piece.of(problem.out_tile(work))) as buffer:
            piece.store(sums.load() * factors, buffer)

    def consume() -> None:
        turns = cute.WarpgroupTurns(consumers)
        sums, has_sums = pv.accumulator((rows, size), initial=0), False
        weights = pv.as_a(qk.accumulator(config.tile, initial=0).load())
        key = keys.wait().k

        def step(query: cute.Tensor, weigh: Any, work: Work, key_tile: Any) -> Any:
            """Adds the last step's weights times V to the sums, and returns the correction that this step asks for."""
            nonlocal key
            products = qk.accumulator(config.tile)
            with turns:
                qk.multiply(products, query, key, accumulate=False)
                pv.multiply(sums, weights, values.wait().v.T, has_sums)
            qk.wait(pending=1)
            keys.release()
            new_weights, correction = weigh(*problem.scores(qk, products.load(), work, key_tile))
            key = keys.wait().k  # ptxas would lift the next wait above the softmax, but it cannot pass this one
            pv.wait()
            values.release()
            weights.store(pv.as_a(new_weights).load())
            return correction

        started, last_work, last_softmax = False, problem.work_at(0), problem.softmax(qk)
        for work in problem:
            query, softmax = queries.wait().q, problem.softmax(qk)
            step(query, softmax.weigh, work, work.last_key_tile)  # it completes the sums of the last work
            if started:
                store(sums, last_softmax, last_work)
            has_sums = False
            for key_tile in work.key_tiles(skip=1):
                correct(sums, step(query, softmax.weigh_settled, work, key_tile))
                has_sums = True
            queries.release()
            started, last_work, last_softmax.shift, last_softmax.total = True, work, softmax.shift, softmax.total
        turns.finish()
        keys.release()
        pv.multiply(sums, weights, values.wait().v.T, has_sums)
        pv.wait()
        values.release()
        store(sums, last_softmax, last_work)
        stores.drain()

    if ctm.warpgroup.index() == consumers:
        if consumers > 1:
            ctm.warpgroup.shrink_registers(REGISTERS[consumers][0])
        if ctm.warp.index() % 4 == 0:
            produce()
    else:
        if consumers > 1:
            ctm.warpgroup.grow_registers(REGISTERS[consumers][1])
        consume()
