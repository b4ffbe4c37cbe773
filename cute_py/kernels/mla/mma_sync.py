"""MLA by mma.sync, for every target since sm_80 and any page size. Four warps share each 16 rows.

Each of the four keeps a quarter of Q's columns in registers, and multiplies that part of the scores. They add the parts
up through shared memory and all take the same softmax. Each then adds the product with a quarter of V's columns.
"""

from __future__ import annotations

import ctm_py as ctm
import cute_py as cute

from ..decoding.cache import VECTOR, TensorT
from ..decoding.division import Segment
from ..flash_attention.softmax import correct
from .problem import KEY_DIM, VALUE_DIM, MlaConfig, MlaProblem, Operands

WARP_ROWS, KEYS = 16, 32
_WARPS = 4  # that share rows
_DEPTH = 16  # of an MMA
_LANES_OF_KEY = 8
_MOST_STAGES = 4


def _vectors_of(key: TensorT, lane: ctm.Index) -> TensorT:
    return key.local_tile(KEY_DIM, 0).reshape((VECTOR, _LANES_OF_KEY, KEY_DIM // VECTOR // _LANES_OF_KEY))[:, lane, :]


@ctm.kernel
def mma_sync_mla(operands: Operands, rows: ctm.Const[int], config: ctm.Const[MlaConfig]) -> None:
    """A CTA has 16 or 32 `rows`. Lengths and pages are clamped, and left to the merge to check."""
    cache, dtype, teams, width = operands.cache, operands.q.dtype, rows // WARP_ROWS, VALUE_DIM // _WARPS
    threads = teams * _WARPS * ctm.warp.SIZE
    ctm.launch_with(block=threads, min_resident_blocks=1)
    mma = cute.TiledMma(cute.MmaSyncAtom(dtype), groups=(teams, 1))
    problem, quarter = MlaProblem(operands, (rows, KEYS), config), ctm.warp.index() // teams
    vectors = WARP_ROWS * KEYS // ctm.warp.SIZE // 4  # of a thread's scores
    exchange = cute.shared_tensor(ctm.Float32, cute.Layout((4, mma.threads, vectors, _WARPS)))
    tile = mma.b_tile((KEYS, KEY_DIM))
    stages = cute.stages_that_fit(tile, most=_MOST_STAGES)
    ring = cute.shared_tensor(dtype, cute.staged_layout(tile[1], stages))
    cute.follow_previous_kernel()

    def start_loading(segment: Segment, step: ctm.Index) -> None:
        """Keys beyond the end arrive as zeros."""
        if segment.first + step < segment.stop:
            first, lane = divmod(ctm.thread.index(), _LANES_OF_KEY)
            for part in ctm.static_range(KEYS * _LANES_OF_KEY // threads):
                row = first + part * (threads // _LANES_OF_KEY)
                key, page = (segment.first + step) * KEYS + row, operands.page_table.dtype(-1)
                entry, slot = divmod(max(key, 0), max(ctm.Int32(cache.shape[1]), 1))
                if key < segment.length:
                    page = operands.page_table[segment.batch, entry]
                exists = (page >= 0) & (page < cache.shape[0])
                source, destination = cache[ctm.where(exists, page, 0), slot, :], ring[row, :, step % stages]
                cute.copy_async(_vectors_of(source, lane), _vectors_of(destination, lane), exists, clip=False)
        cute.cp_async_commit_group()

    def own_steps(tile: cute.Tensor, height: int) -> list[cute.Tensor]:
        """This warp's columns of Q or K, an MMA's at a time."""
        steps = ctm.static_range(KEY_DIM // _DEPTH // _WARPS)
        return [tile.local_tile((height, _DEPTH), (0, step * _WARPS + quarter)) for step in steps]

    def summed(part: cute.Fragment) -> cute.Fragment:
        """In the same order in all four warps."""
        member = ctm.thread.index() % mma.threads
        exchange[:, member, :, quarter].store(part.reshape((4, vectors)))
        ctm.block.sync()
        first, *others = (exchange[:, member, :, other].load() for other in ctm.static_range(_WARPS))
        return sum(others, first).reshape(part.shape)

    problem.start_records(ctm.thread.index() == 0)
    for segment in problem.division:
        for step in ctm.runtime_range(stages - 1, unroll=1):
            start_loading(segment, step)
        problem.record(segment, ctm.thread.index() == 0)
        queries = [mma.load_a(columns) for columns in own_steps(problem.q_tile(segment), rows)]
        softmax, acc = problem.softmax(mma, rows), mma.accumulator((rows, width), initial=0)
        for step in ctm.runtime_range(segment.stop - segment.first, unroll=1):
            cute.cp_async_wait_group(stages - 2)
            ctm.block.sync()
            start_loading(segment, step + stages - 1)
            keys, products = ring[:, :, step % stages], mma.accumulator((rows, KEYS), initial=0)
            for query, columns in zip(queries, own_steps(keys, KEYS), strict=True):
                mma.multiply(products, query, columns)
            probabilities, correction = problem.weigh(softmax, summed(products.load()), segment, segment.first + step)
            correct(acc, correction)
            mma.multiply(acc, probabilities, keys.local_tile((KEYS, width), (0, quarter)).T)
        factors = problem.finish(softmax, segment, mma.leads_rows() & (quarter == 0))
        problem.store(mma, acc.load() * factors, segment, width, quarter)
        ctm.block.sync()
