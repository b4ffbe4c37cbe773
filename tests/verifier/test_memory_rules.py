"""Origins, addresses, cooperative copies, TMA and MMA operands."""

import numpy as np
import pytest
from twins import accepted, floats, halves, refused

import ctm_py as ctm
import cute_py as cute


def test_write_to_a_read_only_argument():
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, out: cute.TensorMut, wrong: ctm.Const):
        (a if wrong else out).pointer[ctm.thread.index()] = 1.0  # refused

    refused(kernel, floats(), floats(), saying="`a` is read-only")


def test_memory_space_of_a_barrier():
    @ctm.kernel(block=1)
    def kernel(out: cute.TensorMut, wrong: ctm.Const):
        ctm.Mbarrier(out.pointer if wrong else ctm.allocate_shared(ctm.Uint64, 1)).init(1)  # refused

    refused(kernel, np.zeros(1, np.uint64), saying="mbarrier.init needs a pointer to shared memory")


def test_element_type_of_a_tma_copy():
    @ctm.kernel(block=32)
    def kernel(out: cute.TensorMut, wrong: ctm.Const):
        tile = cute.shared_tensor(ctm.Float16 if wrong else ctm.Float32, 64)
        cute.tma_store(tile, out.local_tile(64, 0))  # refused

    refused(kernel, floats(), saying="TMA cannot convert between Float32 and Float16")


@pytest.mark.parametrize("space", ["shared", "global"])
def test_misaligned_element(space):
    @ctm.kernel(block=32)
    def kernel(out: cute.TensorMut, wrong: ctm.Const):
        start = ctm.allocate_shared(ctm.Uint8, 256) if space == "shared" else out.pointer
        place = start + ctm.thread.index() * 2 + ctm.thread.index() * (4 if wrong else 2)
        place.recast(ctm.Float32)[0] = 1.0  # refused

    refused(kernel, np.zeros(256, np.uint8), saying="thread 1 reaches a Float32 at byte 6 of")


def test_index_beyond_shared_memory():
    @ctm.kernel(block=64)
    def kernel(wrong: ctm.Const):
        sums = cute.shared_tensor(ctm.Float32, 32)
        if wrong or ctm.thread.index() < 32:
            sums[ctm.thread.index()] = 1.0  # refused

    refused(kernel, saying="thread 32 reaches element 32 of `sums`, which has 32")


def test_index_before_shared_memory():
    @ctm.kernel(block=64)
    def kernel(out: cute.TensorMut, wrong: ctm.Const):
        line = cute.shared_tensor(ctm.Float32, 64)
        tid = ctm.thread.index()
        if wrong or tid > 0:
            out[tid] = line[tid - 1]  # refused

    refused(kernel, floats(), saying="thread 0 reaches element -1 of `line`")


def test_stage_beyond_the_ring():
    @ctm.kernel(block=32)
    def kernel(wrong: ctm.Const):
        ring = cute.shared_tensor(ctm.Float32, (4, 32, 3))
        for stage in range(4 if wrong else 3):
            ring[:, ctm.thread.index(), stage].store(0.0)  # refused

    refused(kernel, saying="thread 0 reaches element 387 of `ring`, which has 384")


def test_barrier_beyond_its_array():
    @ctm.kernel(block=32)
    def kernel(wrong: ctm.Const):
        full = ctm.Mbarrier.allocate(4)
        if ctm.thread.index() < (5 if wrong else 4):
            full[ctm.thread.index()].init(1)  # refused

    refused(kernel, saying="thread 4 reaches element 4 of `full`, which has 4")


def test_view_larger_than_its_registers():
    @ctm.kernel(block=32)
    def kernel(wrong: ctm.Const):
        held = ctm.allocate_registers(ctm.Float32, 8)
        cute.make_tensor(held, cute.Layout(4, 3 if wrong else 2)).store(0.0)  # refused

    refused(kernel, saying="reaches element 9 of `held`, which has 8")


def test_indices_that_arguments_bound_pass():
    @ctm.kernel(block=64)
    def kernel(n: ctm.Int32):
        sums, tid = cute.shared_tensor(ctm.Float32, 32), ctm.thread.index()
        if tid < n:
            sums[tid] = 1.0
        for index in range(tid, n, 64):
            sums[index] = 2.0
        for step in range(n):
            if step >= n - 2:
                sums[step - 2] = 3.0

    accepted(kernel, 32)


def test_cooperative_copy_by_some_of_its_threads():
    @ctm.kernel(block=128)
    def kernel(a: cute.Tensor, wrong: ctm.Const):
        tile = cute.shared_tensor(a.dtype, 512)
        if ctm.warp.index() == 3:
            cute.cooperative_copy(a.local_tile(512, 0), tile, None if wrong else 32)  # refused

    refused(kernel, floats(512), saying="shared by 128 threads, but the part of threads 0 to 95 is not copied")


def test_each_warp_gives_the_blocks_copy_its_own_tile():
    @ctm.kernel(block=64)
    def kernel(a: cute.Tensor, wrong: ctm.Const):
        tiles, warp = cute.shared_tensor(a.dtype, (256, 2)), ctm.warp.index()
        copy = cute.TiledCopy(64 if wrong else 32, 4)
        copy.copy(a.local_tile(256, warp), tiles[:, warp])  # refused

    refused(kernel, floats(512), saying="but the part of threads 32 to 63 is not copied")


@pytest.mark.parametrize("asynchronous", [False, True])
def test_cooperative_copy_to_a_tile_that_overlaps_itself(asynchronous):
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, wrong: ctm.Const):
        tile = cute.shared_tensor(a.dtype, cute.Layout((8, 16), (12 if wrong else 20, 1)))
        cute.cooperative_copy(a.local_tile((8, 16), (0, 0)), tile, asynchronous=asynchronous)  # refused

    refused(kernel, floats(16, 16), saying="this copy writes one element of `tile` twice: the indices")


def test_thread_value_layout_with_two_owners():
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, wrong: ctm.Const):
        copy = cute.TiledCopy(32, 4)
        copy.holders = cute.Layout((32, 4), (2 if wrong else 4, 1))
        copy.copy(a.local_tile(128, 0), cute.shared_tensor(a.dtype, 128))  # refused

    refused(kernel, floats(), saying="cell 2 belongs both to thread 1's value 0 and to thread 0's value 2")


def test_ldmatrix_rows_that_are_not_aligned():
    @ctm.kernel(block=32)
    def kernel(wrong: ctm.Const):
        tile = cute.shared_tensor(ctm.Float16, cute.Layout((16, 16), (20 if wrong else 24, 1)))
        cute.load_matrix(tile, cute.MmaSyncAtom(ctm.Float16).a_layout, ctm.thread.index())  # refused

    refused(kernel, saying="ldmatrix cannot move")


def test_ldmatrix_beyond_its_tile():
    @ctm.kernel(block=64)
    def kernel(wrong: ctm.Const):
        tiles = cute.shared_tensor(ctm.Float16, cute.Layout((16, 16, 2), (16, 1, 256)))
        tile = tiles[:, :, ctm.warp.index() + wrong]
        cute.load_matrix(tile, cute.MmaSyncAtom(ctm.Float16).a_layout, ctm.warp.lane())  # refused

    refused(kernel, saying="thread 32 reaches element 519 of `tiles`, which has 512")


def test_two_warps_store_the_same_matrix():
    @ctm.kernel(block=64)
    def kernel(wrong: ctm.Const):
        tiles = cute.shared_tensor(ctm.Float16, cute.Layout((16, 16, 2), (16, 1, 256)))
        tile, holders = tiles[:, :, 0 if wrong else ctm.warp.index()], cute.MmaSyncAtom(ctm.Float16).a_layout
        cute.store_matrix(tile, ctm.Float16(ctm.thread.index()), holders, ctm.warp.lane())  # refused

    refused(kernel, saying="in this stmatrix, threads 0 and 32 both write the row at element 0 of `tiles`")


def loaded(a, tile, coord):
    full = ctm.Mbarrier.allocate()
    if ctm.thread.index() == 0:
        full.init(1)
        full.arrive(expect_bytes=tile.size * 4)
    ctm.block.sync()
    cute.tma_load(a.local_tile(tile.shape, coord), tile, full)  # refused
    full.wait(0)


def test_tma_load_to_a_tile_that_overlaps_itself():
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, wrong: ctm.Const):
        loaded(a, cute.shared_tensor(a.dtype, cute.Layout((2, 64), (32 if wrong else 96, 1))), (0, 0))

    refused(kernel, floats(8, 64), saying="this TMA load writes the element 32 of its tile in `shared` twice")


def test_each_lane_names_its_own_tma_tile():
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, wrong: ctm.Const):
        loaded(a, cute.shared_tensor(a.dtype, 64), ctm.thread.index() if wrong else ctm.block.index())

    refused(kernel, floats(), saying="a warp issues this TMA once, but threads 1 to 31 name other tiles")


def wgmma_operands(b_layout=None):
    mma = cute.TiledMma(cute.WgmmaAtom(ctm.Float16, 64))
    layout = cute.operand_layout(ctm.Float16, (64, 64))
    stages = cute.shared_tensor(ctm.Float16, cute.staged_layout(layout, 4))
    return mma, stages, cute.shared_tensor(ctm.Float16, b_layout or layout)


def test_wgmma_operand_that_no_descriptor_fits():
    @ctm.kernel(block=128)
    def kernel(wrong: ctm.Const):
        mma, stages, b = wgmma_operands(cute.Layout((64, 64), (64, 1)) if wrong else None)
        mma.multiply(mma.accumulator((64, 64)), stages[:, :, 0], b)  # refused

    refused(kernel, saying="the tensor cores cannot read a tile laid out as")


def test_each_warp_names_its_own_wgmma_operand():
    @ctm.kernel(block=128)
    def kernel(wrong: ctm.Const):
        mma, stages, b = wgmma_operands()
        a = stages[:, :, (ctm.warp if wrong else ctm.warpgroup).index()]
        mma.multiply(mma.accumulator((64, 64)), a, b)  # refused

    refused(kernel, saying="a warpgroup issues this wgmma once, but threads 32 to 127 name other tiles")


def test_operands_in_the_wrong_order():
    @ctm.kernel(block=32)
    def kernel(x: cute.Tensor, wrong: ctm.Const):
        mma = cute.TiledMma(cute.MmaSyncAtom(x.dtype))
        a, b = mma.load_a(x.local_tile((16, 16), (0, 0))), mma.load_b(x.local_tile((8, 16), (0, 0)))
        cute.gemm(mma, mma.accumulator((16, 8)), *((b, a) if wrong else (a, b)))  # refused

    refused(kernel, halves(16, 16), saying="which is not this MMA's partition")
