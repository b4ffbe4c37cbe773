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

REGISTERS = {2: (24, 240), 3: (32, 160), 4: (24, 112)}  # of a producer's and a consumer's thread, by the number of consumers
ROWS, STORED_COLUMNS = 64, 64  # of a warpgroup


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
    stores = cute.TmaStorePipeline(dtype, cute.operand_layout(dtype, (ROWS, STORED_COLUMNS)), size // STORED_COLUMNS, consumers)
    start_with_barriers_ready()

    def produce() -> None:
        shared = cute.Multicast.along((config.cluster,), 0)
        behind, behind_tile = problem.work_at(0), 0  # the very first step has no weights yet, so any values will do

        def load_values() -> None:
            with values.fill() as stage:
                values.load(problem.v_tile(behind, behind_tile), stage.v, shared)

        for work in problem:
            with queries.fill() as stage:
                queries.load(problem.q_tile(work), stage.q)
            for key_tile in work.key_tiles():
                with keys.fill() as stage:
                    keys.load(problem.k_tile(work, key_tile), stage.k, shared)
                load_values()
                behind, behind_tile = work, key_tile
        load_values()
        for pipeline in (queries, keys, values):
            pipeline.drain()

    def consume() -> None:
        turns = cute.WarpgroupTurns(1 if "n" in config.x else consumers)
        sums = pv.accumulator((rows, size), initial=0)
        weights = pv.as_a(qk.accumulator(config.tile, initial=0).load())

        def fix(correction: Any) -> None:
            if "a" in config.x:
                sums.store(sums.load() * correction)
            else:
                correct(sums, correction)

        def step(query: cute.Tensor, softmax: OnlineSoftmax, work: Work, key_tile: Any) -> tuple[Any, Any]:
            products, key = qk.accumulator(config.tile), keys.wait().k
            with turns:
                qk.multiply(products, query, key, accumulate=False)
                if "l" in config.x:
                    fix(pending)
                pv.multiply(sums, weights, values.wait().v.T)
            qk.wait(pending=1)
            keys.release()
            new_weights, correction = problem.weigh(softmax, products.load(), work, key_tile)
            products.store(new_weights)
            pv.wait()
            values.release()
            return products.load(), correction

        def store(softmax: OnlineSoftmax, work: Work) -> None:
            sums.store(sums.load() * problem.finish(softmax, work, pv.leads_rows()))
            for piece in pv.pieces(sums, STORED_COLUMNS):
                with stores.send(piece.of(problem.out_tile(work))) as buffer:
                    piece.store(piece.registers.load(), buffer)

        pending = qk.per_row(rows, 1.0)
        started, last_work, last_softmax = False, problem.work_at(0), OnlineSoftmax(qk, rows, config.slack)
        for work in problem:
            query, softmax = queries.wait().q, OnlineSoftmax(qk, rows, config.slack)
            if config.q_in_registers:
                query = qk.load_a(query)
                queries.release()
            new_weights, _ = step(query, softmax, work, work.last_key_tile)
            weights.store(pv.as_a(new_weights).load())
            if started:
                store(last_softmax, last_work)
            sums.store(0)
            pending = qk.per_row(rows, 1.0)
            for key_tile in work.key_tiles(skip=1):
                new_weights, pending = step(query, softmax, work, key_tile)
                weights.store(pv.as_a(new_weights).load())
                if "l" not in config.x:
                    fix(pending)
            if not config.q_in_registers:
                queries.release()
            started, last_work, last_softmax.shift, last_softmax.total = True, work, softmax.shift, softmax.total
        turns.finish()
        if "l" in config.x:
            fix(pending)
        pv.multiply(sums, weights, values.wait().v.T)
        pv.wait()
        values.release()
        store(last_softmax, last_work)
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
