"""Hopper's attention backward, in one pass of five products. A CTA holds 128 keys, and the queries stream by.

Each of two warpgroups has 64 keys as the rows of its scores, so P and dS feed dv and dk straight from registers. Only
dq needs all the keys' dS, through shared memory. It runs one step late, so that neither warpgroup waits for the other,
and one's exponentials run beside the other's MMAs.

Every tile of keys has a share of each tile of dq. Two more warps add the shares up in global memory, in f32. `in_turn`,
they do so in the order of the keys, so the bits are the same in every run. CTAs are persistent and draw their keys by
ticket. A turn waits only for lower tickets, and so only for CTAs that run.
"""

from __future__ import annotations

import ctm_py as ctm
import cute_py as cute

from .gradients import STATISTICS, GradientProblem, Operands, Order, Statistics, Step, Sweep
from .packing import Packing
from .softmax import Scoring
from .tickets import TicketQueue

KEYS, WARPGROUPS = 128, 2

_Result = tuple[cute.TensorMut, ctm.Number, cute.TensorMut]  # an accumulator, its factor, and where it goes


class QueryGradient:
    """The product dS @ k, of which each warpgroup has 64 rows. For heads of 128 it is transposed, to allow any tile.

    A warpgroup's share stays in the order of its registers until `finish_dq`, so that it moves in whole vectors.
    """

    def __init__(self, dtype: ctm.DTypeLike, queries: int, head_dim: int) -> None:
        self.is_transposed = head_dim == 64 * WARPGROUPS
        self.shape = (head_dim, queries) if self.is_transposed else (queries, head_dim)
        self.mma = cute.TiledMma(cute.WgmmaAtom(dtype, self.shape[1]), groups=(WARPGROUPS, 1))
        self.share = queries * head_dim // WARPGROUPS

    def start(self, d_scores: cute.Tensor, k: cute.Tensor) -> cute.TensorMut:
        acc = self.mma.accumulator(self.shape)
        a, b = (k.T, d_scores) if self.is_transposed else (d_scores, k.T)
        self.mma.multiply(acc, a, b, accumulate=False)
        return acc

    def own_part(self, share: cute.TensorMut) -> cute.TensorMut:
        return cute.TiledCopy(ctm.warpgroup.SIZE, 4).partition(share)

    def share_in(self, sums: cute.TensorMut, problem: GradientProblem, step: Step, group: ctm.Index) -> cute.TensorMut:
        """`sums` is (batch, heads, all the shares of a head)."""
        return sums[step.batch, step.head, :].local_tile(self.share, problem.padded_tile(step) * WARPGROUPS + group)


@ctm.kernel
def hopper_attention_backward(
    operands: Operands,
    statistics: cute.Tensor,
    scoring: Scoring,
    dq_sums: cute.TensorMut,
    dk: cute.TensorMut,
    dv: cute.TensorMut,
    counters: cute.TensorMut,
    heads_together: ctm.Int32,
    head_dim: ctm.Const[int],
    queries: ctm.Const[int],
    stages: ctm.Const[int],
    in_turn: ctm.Const[bool],
    packing: Packing | None = None,
) -> None:
    """`counters` start as zeros: one for the tickets, and `in_turn` one for each share. Otherwise `dq_sums` do too."""
    dtype = operands.q.dtype
    whole = GradientProblem(operands, statistics, scoring, head_dim, (queries, KEYS))
    order = Order(whole, packing, by_key=True, together=heads_together)
    kq = cute.TiledMma(cute.WgmmaAtom(dtype, queries), groups=(WARPGROUPS, 1))
    dkv = cute.TiledMma(cute.WgmmaAtom(dtype, head_dim, a_in_registers=True), groups=(WARPGROUPS, 1))
    dq = QueryGradient(dtype, queries, head_dim)
    roles = cute.WarpRoles(
        consumer=kq.threads // ctm.warp.SIZE, adder=cute.Role(WARPGROUPS, 24), producer=cute.Role(1, 24)
    )

    key_tile, query_tile = kq.a_tile((KEYS, head_dim)), kq.b_tile((queries, head_dim))
    ctm.launch_with(grid=min(order.count, ctm.resident_blocks()))
    keys = cute.TmaPipeline(1, kq.threads, k=key_tile, v=key_tile)  # by warps, as keys that no query sees take no MMA
    stored = cute.operand_layout(dtype, (KEYS // WARPGROUPS, head_dim))
    stores = cute.TmaStorePipeline(dtype, stored, 1, WARPGROUPS) if head_dim <= 64 else None  # else there is no room
    d_scores = cute.HandoffPipeline(2, kq, dq.mma, tile=kq.b_tile((queries, KEYS)))
    shares = cute.HandoffPipeline(
        WARPGROUPS, ctm.warpgroup.SIZE, ctm.warp.SIZE, dq=(ctm.Float32, cute.Layout(dq.share))
    )
    per_query = ctm.Float32, cute.Layout((queries, STATISTICS))
    loads = cute.TmaPipeline(stages, kq.threads, q=query_tile, d_out=query_tile, statistics=per_query)
    queue = TicketQueue(counters, kq.threads + roles.threads_of("adder"), order.kind)
    cute.publish_barriers()
    cute.follow_previous_kernel()

    def load(problem: GradientProblem, sweep: Sweep) -> None:
        pair = [problem.of_keys(tensor, sweep.first) for tensor in (operands.k, operands.v)]
        for source in pair:  # their buffers are in use until the last gradients have left
            cute.tma_prefetch(source, keys.rings["k"][:, :, 0])
        with keys.fill() as stage:
            keys.load(pair[0], stage.k)
            keys.load(pair[1], stage.v)
        for step in sweep:
            with loads.fill() as stage:
                loads.load(problem.of_queries(operands.q, step), stage.q)
                loads.load(problem.of_queries(operands.d_out, step), stage.d_out)
                loads.load_bulk(problem.statistics(step), stage.statistics)

    def produce() -> None:
        for place in queue.draw(order.at):
            load(*order.sweep(place))
        loads.drain()
        keys.drain()

    def add_share(problem: GradientProblem, step: Step, group: ctm.Index) -> None:
        total, is_first = dq.share_in(dq_sums, problem, step, group), False
        if in_turn:
            tile = (step.batch * problem.heads + step.head) * problem.padded_tiles + problem.padded_tile(step)
            turn = cute.Turn(counters, 1 + tile * WARPGROUPS + group)
            earlier = step.key_tile - problem.mask.start(step.query_tile * queries) // KEYS
            turn.wait(earlier)
            is_first = earlier == 0
        share = shares.wait().dq
        if is_first:
            cute.bulk_store(share, total)
        else:
            cute.bulk_store(share, total, reduce="add")
        ctm.tma.commit_stores()
        ctm.tma.wait_stores(0, reads_only=True)
        shares.release()
        shares.skip(WARPGROUPS - 1)
        if in_turn:
            turn.pass_on()

    def add() -> None:
        group = ctm.warp.index() % WARPGROUPS
        shares.skip(group)
        for problem, sweep in map(order.sweep, queue.follow()):
            for step in sweep:
                add_share(problem, step, group)

    def send(share: cute.Tensor) -> None:
        """Once its product has finished."""
        d_scores.release()
        with shares.fill() as stage:
            part = dq.own_part(stage.dq)
            part.store(share.load().reshape(part.shape))
        shares.skip_fills(WARPGROUPS - 1)

    def store_through(buffers: list[cute.TensorMut], results: list[_Result]) -> None:
        kq.sync()
        for buffer, (acc, factor, _) in zip(buffers, results, strict=True):
            dkv.store_c(acc.load() * factor, buffer)
        ctm.fence.async_shared()
        kq.sync()
        if ctm.warp.index() == 0:
            for buffer, (_, _, destination) in zip(buffers, results, strict=True):
                cute.tma_store(buffer, destination)
            ctm.tma.commit_stores()
            ctm.tma.wait_stores(0, reads_only=True)

    def differentiate(problem: GradientProblem, sweep: Sweep) -> None:
        acc_k, acc_v = (dkv.accumulator((KEYS, head_dim)) for _ in "kv")
        held = keys.wait()

        def multiply(step: Step, is_first: bool) -> None:
            stage = loads.wait()
            scores, d_probabilities = (kq.accumulator((KEYS, queries)) for _ in "sp")
            kq.multiply(scores, held.k, stage.q, accumulate=False)
            kq.multiply(d_probabilities, held.v, stage.d_out, accumulate=False)
            own = Statistics(stage.statistics, lambda vector: kq.partition_columns(vector).load())
            kq.wait(pending=1)
            probabilities, weights = problem.probabilities(kq, scores.load(), own, step, by_key=True)
            deltas = own.deltas()
            kq.wait()
            d_score = (weights * (d_probabilities.load() - deltas)).to(dtype)
            p, ds = dkv.as_a(probabilities), dkv.as_a(d_score)
            dkv.multiply(acc_v, p, stage.d_out.T, accumulate=not is_first)
            with d_scores.fill() as buffer:
                kq.store_c(d_score, buffer.tile.T)
            share = None if is_first else dq.start(d_scores.wait().tile, held.k)
            dkv.multiply(acc_k, ds, stage.q.T, accumulate=not is_first)
            if share is not None:
                dkv.wait(pending=1)
                send(share)
            dkv.wait()
            loads.release()

        if sweep.count > 0:
            step = sweep.first
            multiply(step, is_first=True)
            for _ in ctm.runtime_range(sweep.count - 1, unroll=1):
                step = sweep.after(step)
                multiply(step, is_first=False)
            share = dq.start(d_scores.wait().tile, held.k)
            dq.mma.wait()
            send(share)
        else:
            acc_k.store(0.0)
            acc_v.store(0.0)

        results: list[_Result] = [
            (acc_k, scoring.scale, problem.of_keys(dk, sweep.first)),
            (acc_v, 1.0, problem.of_keys(dv, sweep.first)),
        ]
        if stores is None:
            store_through([held.k, held.v], results)
        keys.release()
        if stores is not None:  # beside the loads of the next keys
            for acc, factor, destination in results:
                (subtile,) = dkv.subtiles(acc, head_dim)
                with stores.send(subtile.of(destination)) as buffer:
                    subtile.store(acc.load() * factor, buffer)

    def consume() -> None:
        shares.skip_fills(ctm.warpgroup.index())
        for place in queue.follow():
            differentiate(*order.sweep(place))
        if stores is not None:
            stores.drain()

    roles.run(consumer=consume, adder=add, producer=produce)


@ctm.kernel(block=WARPGROUPS * ctm.warpgroup.SIZE)
def finish_dq(
    operands: Operands,
    statistics: cute.Tensor,
    scoring: Scoring,
    sums: cute.TensorMut,
    dq: cute.TensorMut,
    head_dim: ctm.Const[int],
    queries: ctm.Const[int],
    packing: Packing | None = None,
) -> None:
    """Scales and rounds the sums of one tile, and puts them in their places. A tile that sees no key has none."""
    product = QueryGradient(dq.dtype, queries, head_dim)
    order = Order(GradientProblem(operands, statistics, scoring, head_dim, (queries, KEYS)), packing, by_key=False)
    ctm.launch_with(grid=order.count)
    buffer = cute.shared_tensor(*product.mma.b_tile((queries, head_dim)))
    cute.follow_previous_kernel()
    place = order.at(order.count - 1 - ctm.block.index())  # the last sums are still in the L2 cache
    if place.tile < 0:
        return
    problem, sweep = order.sweep(place)
    own = product.own_part(product.share_in(sums, problem, sweep.first, ctm.warpgroup.index()))
    values = cute.full(own.shape, 0.0)
    if problem.mask.stop((place.tile + 1) * queries - 1) > 0:
        values = own.load() * scoring.scale
    values = values.reshape(product.mma.accumulator(product.shape).shape)
    product.mma.store_c(values, buffer.T if product.is_transposed else buffer)
    ctm.block.sync()
    cute.cooperative_copy(buffer, problem.of_queries(dq.require_multiple(8), sweep.first))
