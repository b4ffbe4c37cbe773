"""Hopper's attention backward, in one pass of five products. A CTA holds 128 keys, and the queries stream by.

Each of two warpgroups has 64 keys as the rows of its scores, so P and dS feed dv and dk straight from registers. Only
dq needs all the keys' dS, through shared memory. It runs one step late, so that neither warpgroup waits for the other,
and one's exponentials run beside the other's MMAs.

Every CTA of a head has a share of each tile of dq. Two more warps add the shares up in global memory, in f32. With
`turns` they do so in the order of the keys, so the bits are the same in every run.
"""

from __future__ import annotations

import ctm_py as ctm
import cute_py as cute

from .gradients import GradientProblem, KeySweep, Operands, Step, place_of, tile_of
from .softmax import Scoring

KEYS, WARPGROUPS = 128, 2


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

    def share_in(
        self, sums: cute.TensorMut, batch: ctm.Index, head: ctm.Index, tile: ctm.Index, group: ctm.Index
    ) -> cute.TensorMut:
        """`sums` is (batch, heads, all the shares of a head)."""
        return sums[batch, head, :].local_tile(self.share, tile * WARPGROUPS + group)


def _draw_ticket(counters: cute.TensorMut) -> ctm.Index:
    """CTAs in the order in which they start. One that waits only for lower tickets waits only for CTAs that run."""
    ticket = cute.shared_tensor(ctm.Int32, 1)
    if ctm.thread.index() == 0:
        ticket[0] = ctm.atomic.add(counters, counters.size - 1, 1)
    ctm.block.sync()
    return max(ctm.warp.uniform(ticket[0]), 0)


def _sweep_of(problem: GradientProblem, ticket: ctm.Index, together: ctm.Index) -> KeySweep:
    """So many heads go `together`, key tile by key tile: the longest sweeps come first, and share the L2 cache."""
    band, place = divmod(ticket, max(together * problem.key_tiles, 1))
    tile, member = divmod(place, max(min(together, problem.batches * problem.kv_heads - band * together), 1))
    batch, kv_head = divmod(band * together + member, max(problem.kv_heads, 1))
    return KeySweep(problem, batch, kv_head, tile)


@ctm.kernel
def hopper_attention_backward(
    operands: Operands,
    scoring: Scoring,
    dq_sums: cute.TensorMut,
    dk: cute.TensorMut,
    dv: cute.TensorMut,
    turns: cute.TensorMut | None,
    heads_together: ctm.Int32,
    head_dim: ctm.Const[int],
    queries: ctm.Const[int],
    stages: ctm.Const[int],
) -> None:
    """`dq_sums` starts as zeros. So do `turns`: a counter for each share of dq, and a last one for the tickets."""
    dtype = operands.q.dtype
    problem = GradientProblem(operands, scoring, head_dim, (queries, KEYS))
    ctm.launch_with(grid=problem.batches * problem.kv_heads * problem.key_tiles)
    kq = cute.TiledMma(cute.WgmmaAtom(dtype, queries), groups=(WARPGROUPS, 1))
    dkv = cute.TiledMma(cute.WgmmaAtom(dtype, head_dim, a_in_registers=True), groups=(WARPGROUPS, 1))
    dq = QueryGradient(dtype, queries, head_dim)
    roles = cute.WarpRoles(
        consumer=kq.threads // ctm.warp.SIZE, adder=cute.Role(WARPGROUPS, 24), producer=cute.Role(1, 24)
    )

    key_tile, query_tile = kq.a_tile((KEYS, head_dim)), kq.b_tile((queries, head_dim))
    vector = ctm.Float32, cute.Layout(queries)
    keys = cute.TmaPipeline(1, kq, k=key_tile, v=key_tile)
    d_scores = cute.HandoffPipeline(2, kq, dq.mma, tile=kq.b_tile((queries, KEYS)))
    shares = cute.HandoffPipeline(
        WARPGROUPS, ctm.warpgroup.SIZE, ctm.warp.SIZE, dq=(ctm.Float32, cute.Layout(dq.share))
    )
    loads = cute.TmaPipeline(stages, kq.threads, q=query_tile, d_out=query_tile, log_sums=vector, deltas=vector)
    cute.publish_barriers()
    cute.follow_previous_kernel()
    sweep = _sweep_of(problem, ctm.block.index() if turns is None else _draw_ticket(turns), heads_together)

    def produce() -> None:
        with keys.fill() as stage:
            keys.load(problem.of_keys(operands.k, sweep.first), stage.k)
            keys.load(problem.of_keys(operands.v, sweep.first), stage.v)
        for step in sweep:
            with loads.fill() as stage:
                loads.load(problem.of_queries(operands.q, step), stage.q)
                loads.load(problem.of_queries(operands.d_out, step), stage.d_out)
                for source, tile in zip(problem.statistics(step), (stage.log_sums, stage.deltas), strict=True):
                    loads.load_bulk(source, tile)
        loads.drain()
        keys.drain()

    def add() -> None:
        group = ctm.warp.index() % WARPGROUPS
        shares.skip(group)
        for step in sweep:
            if turns is not None:
                tile = (step.batch * problem.heads + step.head) * problem.query_tiles + step.query_tile
                turn = cute.Turn(turns, tile * WARPGROUPS + group)
                turn.wait(step.key_tile - problem.mask.start(step.query_tile * queries) // KEYS)
            total = dq.share_in(dq_sums, step.batch, step.head, step.query_tile, group)
            cute.bulk_store(shares.wait().dq, total, reduce="add")
            ctm.tma.commit_stores()
            ctm.tma.wait_stores(0, reads_only=True)
            shares.release()
            shares.skip(WARPGROUPS - 1)
            if turns is not None:
                turn.pass_on()

    def send(share: cute.Tensor) -> None:
        """Once its product has finished."""
        d_scores.release()
        with shares.fill() as stage:
            part = dq.own_part(stage.dq)
            part.store(share.load().reshape(part.shape))
        shares.skip_fills(WARPGROUPS - 1)

    def consume() -> None:
        acc_k, acc_v = (dkv.accumulator((KEYS, head_dim)) for _ in "kv")
        shares.skip_fills(ctm.warpgroup.index())
        held = keys.wait()

        def multiply(step: Step, is_first: bool) -> None:
            stage = loads.wait()
            scores, d_probabilities = (kq.accumulator((KEYS, queries)) for _ in "sp")
            kq.multiply(scores, held.k, stage.q, accumulate=False)
            kq.multiply(d_probabilities, held.v, stage.d_out, accumulate=False)
            log_sums = kq.partition_columns(stage.log_sums).load()
            kq.wait(pending=1)
            probabilities, weights = problem.probabilities(kq, scores.load(), log_sums, step, by_key=True)
            deltas = kq.partition_columns(stage.deltas).load()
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

        kq.sync()  # k and v are free, and hold their gradients on the way out
        dkv.store_c(acc_k.load() * scoring.scale, held.k)
        dkv.store_c(acc_v.load(), held.v)
        ctm.fence.async_shared()
        kq.sync()
        if ctm.warp.index() == 0:
            cute.tma_store(held.k, problem.of_keys(dk, sweep.first))
            cute.tma_store(held.v, problem.of_keys(dv, sweep.first))
            ctm.tma.commit_stores()
            ctm.tma.wait_stores(0, reads_only=True)
        keys.release()

    roles.run(consumer=consume, adder=add, producer=produce)


@ctm.kernel(block=WARPGROUPS * ctm.warpgroup.SIZE)
def finish_dq(
    sums: cute.TensorMut, dq: cute.TensorMut, scale: ctm.Float32, head_dim: ctm.Const[int], queries: ctm.Const[int]
) -> None:
    """Scales and rounds the sums of one tile, and puts them in their places."""
    product, tiles = QueryGradient(dq.dtype, queries, head_dim), cute.ceil_div(dq.shape[2], queries)
    ctm.launch_with(grid=dq.shape[0] * dq.shape[1] * tiles)
    buffer = cute.shared_tensor(*product.mma.b_tile((queries, head_dim)))
    cute.follow_previous_kernel()
    batch, head, tile = place_of(ctm.block.index(), dq.shape[1], tiles)
    values = product.own_part(product.share_in(sums, batch, head, tile, ctm.warpgroup.index())).load() * scale
    values = values.reshape(product.mma.accumulator(product.shape).shape)
    product.mma.store_c(values, buffer.T if product.is_transposed else buffer)
    ctm.block.sync()
    cute.cooperative_copy(buffer, tile_of(dq.require_multiple(8), batch, head, (queries, head_dim), tile))
