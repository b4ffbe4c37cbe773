"""Hopper's attention: one warp loads by TMA, and two or three warpgroups take turns at the tensor cores.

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
    config: ctm.Const[AttentionConfig] = AttentionConfig(),
) -> None:
    """out = softmax(scores of q and k) @ v, for head sizes of up to `size`."""
    (rows, columns), dtype = config.tile, q.dtype
    config.check(rows=(64, 128, 192), clusters=(1, 2))
    consumers = rows // ROWS
    groups = (consumers, 1)
    readers = cute.TiledMma(cute.WgmmaAtom(dtype, columns), groups)
    qk = cute.TiledMma(cute.WgmmaAtom(dtype, columns, a_in_registers=config.q_in_registers), groups)
    pv = cute.TiledMma(cute.WgmmaAtom(dtype, size, a_in_registers=True), groups)
    problem = AttentionProblem(q, k, v, out, lse, scoring, size, config)
    ctm.launch_with(block=qk.threads + ctm.warpgroup.SIZE, cluster=config.cluster, grid=problem.grid)

    q_tile, kv_tile = ((dtype, cute.operand_layout(dtype, (count, size))) for count in config.tile)
    queries = cute.TmaPipeline(1 if config.q_in_registers else 2, qk, q=q_tile)
    keys = cute.TmaPipeline(config.stages, readers, k=kv_tile)
    values = cute.TmaPipeline(config.stages, readers, v=kv_tile)
    stores = cute.TmaStorePipeline(dtype, cute.operand_layout(dtype, (ROWS, size)), 1, consumers)
    start_with_barriers_ready()

    def produce() -> None:
        """V runs one step behind K. The steps before the first and after the last get tiles that do not count."""
        shared = cute.Multicast.along((config.cluster,), 0)
        behind = problem.work_at(0), 0

        def load(place: tuple[Work, Any]) -> None:
            with keys.fill() as stage:
                keys.load(problem.k_tile(*place), stage.k, shared)
            with values.fill() as stage:
                values.load(problem.v_tile(*behind), stage.v, shared)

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

        def step(query: cute.Tensor, softmax: OnlineSoftmax, work: Work, key_tile: Any) -> cute.Fragment:
            nonlocal key
            products = qk.accumulator(config.tile)
            with turns:
                qk.multiply(products, query, key, accumulate=False)
                pv.multiply(sums, weights, values.wait().v.T, has_sums)
            qk.wait(pending=1)
            keys.release()
            new_weights, correction = problem.weigh(softmax, products.load(), work, key_tile)
            key = keys.wait().k  # ptxas would lift the next wait above the softmax, but it cannot pass this one
            pv.wait()
            values.release()
            weights.store(pv.as_a(new_weights).load())
            return correction

        started, last_work, last_softmax = False, problem.work_at(0), OnlineSoftmax(qk, rows, config.slack)
        for work in problem:
            query, softmax = queries.wait().q, OnlineSoftmax(qk, rows, config.slack)
            if config.q_in_registers:
                query = qk.load_a(query)
                queries.release()
            step(query, softmax, work, work.last_key_tile)
            if started:
                store(sums, last_softmax, last_work)
            has_sums = False
            for key_tile in work.key_tiles(skip=1):
                correct(sums, step(query, softmax, work, key_tile))
                has_sums = True
            if not config.q_in_registers:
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
