"""Attention by mma.sync, for sm_120a and every other target since sm_80. Each warp has whole rows of the scores.

V arrives by cp.async while the scores are multiplied, and the next K during their softmax and the product with V.
"""

from __future__ import annotations

import math

import ctm_py as ctm
import cute_py as cute

from .packed_problem import problem_of
from .packing import Packing
from .problem import AttentionConfig, Copy
from .softmax import Scoring, correct

ROWS = 16  # of an MMA
_TALL = 128  # from so many queries on a warp has two MMAs' rows, which halves its reads of K and V


def _start_loading(source: cute.Tensor, destination: cute.TensorMut) -> None:
    if source.is_full():
        cute.cooperative_copy(source, destination, asynchronous=True, clip=False)
    else:
        cute.cooperative_copy(source, destination, asynchronous=True)
    cute.cp_async_commit_group()


def _finish_loading() -> None:
    """After it, the tile that was last read is free, too."""
    cute.cp_async_wait_group()
    ctm.block.sync()


@ctm.kernel
def mma_sync_attention(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    out: cute.TensorMut,
    scoring: Scoring,
    lse: cute.TensorMut | None = None,
    head_dim: ctm.Const[int] = 128,
    config: ctm.Const[AttentionConfig] = AttentionConfig((128, 32)),
    value_dim: ctm.Const[int | None] = None,
    packing: Packing | None = None,
) -> None:
    """out = softmax(scores of q and k) @ v, for heads of up to `head_dim`, or in v and out `value_dim`."""
    value_dim = value_dim or head_dim
    (rows, columns), dtype = config.tile, q.dtype
    config.check(rows=(16, 32, 64, 128, 256))
    if config.stages != AttentionConfig.stages:
        ctm.warn("`stages` is ignored: the mma.sync attention has one buffer of K and one of V")
    warp_rows = 2 * ROWS if rows >= _TALL else ROWS
    mma = cute.TiledMma(cute.MmaSyncAtom(dtype), groups=(rows // warp_rows, 1))
    acc_registers = warp_rows * value_dim // ctm.warp.SIZE
    resident = max((384 if acc_registers <= 32 else 256) // mma.threads, 1)  # else ptxas may spill for more
    ctm.launch_with(block=mma.threads, min_resident_blocks=resident)
    problem = problem_of(packing, q, k, v, out, lse, scoring, head_dim, config, value_dim)

    queries = cute.shared_tensor(*mma.a_tile((rows, head_dim)))
    keys = cute.shared_tensor(*mma.b_tile((columns, head_dim)))
    values = cute.shared_tensor(*mma.b_tile((columns, value_dim)))
    cute.follow_previous_kernel()

    def in_parts(copy: Copy, source: cute.Tensor, destination: cute.TensorMut) -> None:
        """The addresses of a whole tile of queries would stay in registers, and be spilled."""
        part = math.gcd(rows, columns), source.size // rows
        for index in ctm.runtime_range(rows // part[0], unroll=1):
            copy(source.local_tile(part, (index, 0)), destination.local_tile(part, (index, 0)))

    for work in problem:
        in_parts(_start_loading, problem.q_tile(work), queries)
        problem.load_keys(_start_loading, work, work.last_key_tile, keys)
        _finish_loading()
        query = mma.load_a(queries) if acc_registers <= 64 else queries
        softmax, acc = problem.softmax(mma), mma.accumulator((rows, value_dim), initial=0)
        for key_tile in work.key_tiles():
            problem.load_values(_start_loading, work, key_tile, values)
            scores = mma.accumulator(config.tile)
            mma.multiply(scores, query, keys, accumulate=False)
            _finish_loading()
            if key_tile > work.first_key_tile:
                problem.load_keys(_start_loading, work, key_tile - 1, keys)
            probabilities, correction = softmax.weigh(*problem.scores(mma, scores.load(), work, key_tile))
            correct(acc, correction)
            mma.multiply(acc, mma.as_a(probabilities), values.T)
            _finish_loading()

        # By way of shared memory, so that the stores are whole rows.
        result = queries if value_dim == head_dim else queries.local_tile((rows, value_dim), (0, 0))
        mma.store_c(acc.load() * problem.finish(softmax, work, mma.leads_rows()), result)
        ctm.block.sync()
        in_parts(cute.cooperative_copy, result, problem.out_tile(work))
        ctm.block.sync()
