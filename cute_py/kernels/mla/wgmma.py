"""Hopper's MLA. An accumulator of 64 × 512 fills half of an SM's registers, so two CTAs' worth cannot ping-pong.

Here the two products do. One warpgroup keeps Q in registers, multiplies the scores and takes their softmax, and two
others each add the product with half of V. A tile's probabilities are handed on only when the next tile's scores have
been started, so that the tensor cores have work during every softmax:

    tensor cores   scores 1   values 0    scores 2   values 1
    softmax                   1                      2

With Q in registers, shared memory has room for the three tiles of keys that this needs. Q arrives through the same
stages, and a tile's probabilities take the place of its RoPE columns, which are no part of V. No registers are left
for a producer, so one of the warps that add values refills each stage, in the time of the next scores.
"""

from __future__ import annotations

import itertools

import ctm_py as ctm
import cute_py as cute

from ..decoding.pages import PageRows, Run
from ..flash_attention.softmax import correct
from .problem import KEY_DIM, ROPE_DIM, VALUE_DIM, MlaConfig, MlaProblem, Operands

ROWS = KEYS = 64
_STAGES = 3
_BOX = 8  # the rows of a TMA box
_VECTOR = 8  # elements of 16 bytes
_CHUNKS = KEY_DIM // ROPE_DIM  # of a row, each as wide as the swizzle
_DEPTH = 16  # of a wgmma
_STEPS = KEY_DIM // _DEPTH
_STEPS_IN_REGISTERS = 31  # of Q: the most that fit, and the fewest that leave room for the rest in shared memory


def _stage_layout(dtype: ctm.DType) -> cute.ComposedLayout:
    """Each 8 keys lie together, so that they are one TMA box, whatever the page size."""
    eight = cute.operand_layout(dtype, (8, KEY_DIM))
    plain = cute.Layout(((8, KEYS // 8), (ROPE_DIM, _CHUNKS)), ((ROPE_DIM, 8 * KEY_DIM), (1, 8 * ROPE_DIM)))
    return cute.ComposedLayout(eight.inner, 0, plain)


def _in_chunks(tensor: cute.Tensor) -> cute.Tensor:
    """With its last axis as two, which a box can then span."""
    shape, strides = (*tensor.shape[:-1], _CHUNKS, ROPE_DIM), (*tensor.stride[:-1], ROPE_DIM, 1)
    return cute.make_tensor(tensor.pointer, cute.Layout(shape, strides))


def _box_rows(matrix: cute.Tensor, rows: int, index: ctm.Index) -> cute.Tensor:
    """Of a matrix in chunks, as (rows, 576)."""
    return matrix.local_tile((rows, _CHUNKS, ROPE_DIM), (index, 0, 0)).select(0, 2, 1).group_modes(1, 3)


def _steps(tile: cute.TensorMut, start: ctm.Index, count: int = 1) -> cute.TensorMut:
    """The columns of so many wgmmas. They are whole chunks, or lie within one."""
    return tile.domain_offset((0, start * _DEPTH)).compose((KEYS, count * _DEPTH))


def _latent(tile: cute.TensorMut) -> cute.TensorMut:
    return tile.local_tile((KEYS, VALUE_DIM), (0, 0))


def _rope(tile: cute.TensorMut) -> cute.TensorMut:
    return tile.local_tile((KEYS, ROPE_DIM), (0, _CHUNKS - 1))


class Loader:
    """One warp's walk through a worker's tiles, ahead of their use: each segment's Q, and then its keys."""

    def __init__(self, problem: MlaProblem, cache: PageRows, loads: cute.TmaPipeline) -> None:
        self.problem, self.cache, self.loads = problem, cache, loads
        self.multicast = cute.Multicast.along((ctm.cluster.size(),), 0)
        self.segment = problem.division.first()
        self.key_tile = self.segment.first - 1  # which stands for Q
        self.looked_up = Run(*[ctm.Int32(0)] * 3)

    def load_next(self) -> None:
        problem, cache, loads, segment = self.problem, self.cache, self.loads, self.segment
        if not segment.exists:
            return
        with loads.fill() as stage:
            runs = stage.tile.local_tile((cache.run, KEY_DIM), (None, 0))
            if self.key_tile < segment.first:
                queries = _in_chunks(problem.operands.q)[segment.batch, :, :, :]
                boxes, count = stage.tile.local_tile((_BOX, KEY_DIM), (None, 0)), ROWS // _BOX
                for box in ctm.runtime_range(count, unroll=1):  # or each one's row would hold a register throughout
                    rows = _box_rows(queries, _BOX, problem.row_tile * count + box)
                    loads.load(rows, boxes[:, :, box], evict_first=True)
            else:
                for number, keys in cache.runs(self.looked_up, KEYS):
                    loads.load(_box_rows(keys, cache.run, 0), runs[:, :, number], self.multicast, evict_first=True)
        self.key_tile += 1
        if self.key_tile == segment.stop:
            problem.record(segment, ctm.warp.lane() == 0)
            self.segment = problem.division.after(segment)
            self.key_tile = self.segment.first - 1
        else:
            pages = problem.operands.page_table[segment.batch, :]
            self.looked_up = cache.look_up(pages, (0, segment.length), self.key_tile, KEYS)
            if problem.config.prefetch:
                for _, keys in cache.runs(self.looked_up, KEYS):
                    cute.tma_prefetch(_box_rows(keys, cache.run, 0), runs[:, :, 0], self.multicast)


@ctm.kernel
def hopper_mla(operands: Operands, run: ctm.Const[int], config: ctm.Const[MlaConfig]) -> None:
    """The page size is a multiple of `run`. Lengths and pages are clamped, and left to the merge to check."""
    dtype = operands.q.dtype
    ctm.launch_with(cluster=2 if config.multicast else 1)
    roles = cute.WarpRoles(values=cute.Role(8, 160), scores=4)
    pv = cute.TiledMma(cute.WgmmaAtom(dtype, VALUE_DIM // 2), groups=(1, 2))
    qk = cute.TiledMma(cute.WgmmaAtom(dtype, KEYS, a_in_registers=True), first_thread=roles.first_thread("scores"))
    qk_shared = cute.TiledMma(cute.WgmmaAtom(dtype, KEYS), first_thread=qk.first_thread)
    problem, cache = MlaProblem(operands, (ROWS, KEYS), config), PageRows(_in_chunks(operands.cache), run)

    loads = cute.TmaPipeline(_STAGES, pv.threads + qk.threads, tile=(dtype, _stage_layout(dtype)))
    q_rest = cute.shared_tensor(*qk_shared.a_tile((ROWS, KEY_DIM - _STEPS_IN_REGISTERS * _DEPTH)))
    factors = cute.ThreadPipeline(_STAGES, qk, pv, rows=(ctm.Float32, cute.Layout(ROWS)))
    cute.publish_barriers()
    cute.follow_previous_kernel()

    def take_queries() -> cute.Tensor:
        tile = loads.wait().tile
        skipped, per_row = _STEPS_IN_REGISTERS * _DEPTH // _VECTOR, q_rest.size // ROWS // _VECTOR
        # A cooperative copy's addresses would be hoisted out of the loop over segments, and spilled.
        for vector in ctm.runtime_range(qk.thread(), ROWS * per_row, qk.threads, unroll=1):
            row, column = divmod(vector, per_row)
            cute.copy(tile[row, :].local_tile(_VECTOR, skipped + column), q_rest[row, :].local_tile(_VECTOR, column))
        held = qk.load_a(_latent(tile))
        loads.release()  # it has the proxy fence for `q_rest` too
        qk.sync()
        return held

    def start_scores(queries: cute.Tensor, keys: cute.TensorMut) -> cute.TensorMut:
        """Part of the way through, it hands on the tile before."""
        products, per_chunk = qk.accumulator((ROWS, KEYS)), ROPE_DIM // _DEPTH
        handoff, last_held = config.handoff * per_chunk, _STEPS_IN_REGISTERS // per_chunk * per_chunk
        cuts = sorted({0, handoff, last_held, _STEPS_IN_REGISTERS, last_held + per_chunk, _STEPS})
        ctm.warpgroup.mma_fence()
        for start, stop in itertools.pairwise(cuts):
            if start == handoff:
                factors.commit()
            if start < _STEPS_IN_REGISTERS:
                mma, query = qk, queries.domain_offset((0, 0, start)).compose((None, None, stop - start))
            else:
                mma, query = qk_shared, qk_shared.partition_a(_steps(q_rest, start - _STEPS_IN_REGISTERS, stop - start))
            cute.gemm(mma, products, query, mma.partition_b(_steps(keys, start, stop - start)), accumulate=start > 0)
        ctm.warpgroup.mma_commit()
        return products

    def scores() -> None:
        """A segment's factors are an empty stage, each tile's corrections, and the normalizers."""
        for segment in problem.division:
            queries, softmax = take_queries(), problem.softmax(qk, ROWS)
            factors.acquire()
            for key_tile in ctm.runtime_range(segment.first, segment.stop, unroll=1):
                keys = loads.wait().tile
                products, handed = start_scores(queries, keys), factors.acquire().rows
                qk.wait()
                qk.sync()  # every warp has read the RoPE columns
                probabilities, correction = problem.weigh(softmax, products.load(), segment, key_tile)
                qk.store_c(probabilities, _rope(keys))
                qk.partition_rows(handed).store(correction, qk.leads_rows())
                loads.release()  # it has the proxy fence for the probabilities too
            factors.commit()
            with factors.fill() as stage:
                qk.partition_rows(stage.rows).store(problem.finish(softmax, segment, qk.leads_rows()), qk.leads_rows())

    def next_factors() -> cute.Fragment:
        rows: cute.Fragment = pv.partition_rows(factors.wait().rows).load()
        factors.release()
        return rows

    def values() -> None:
        loader, is_loader = Loader(problem, cache, loads), ctm.warp.index() == 0
        first = loader.segment

        def refill() -> None:
            loads.release()
            if is_loader:
                loader.load_next()

        def pass_queries(exist: ctm.Condition) -> None:
            if exist:
                loads.wait()
                refill()

        if is_loader:
            problem.start_records(ctm.warp.lane() == 0)
            for _ in ctm.runtime_range(_STAGES, unroll=1):
                loader.load_next()
        pass_queries(first.exists)
        for segment in problem.division.starting_at(first):
            factors.wait()
            factors.release()
            acc = pv.accumulator((ROWS, VALUE_DIM), initial=0)
            for _ in ctm.runtime_range(segment.first, segment.stop, unroll=1):
                keys = loads.wait().tile
                correct(acc, next_factors())
                pv.multiply(acc, _rope(keys), _latent(keys).T)
                pv.wait()
                refill()
            pass_queries(problem.division.has_more(segment))  # first, so that the stores hold up no load
            problem.store(pv, acc.load() * next_factors(), segment, VALUE_DIM, 0)
        if is_loader:
            loads.drain()

    roles.run(scores=scores, values=values)
