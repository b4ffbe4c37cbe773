"""An operation of a whole warp, warpgroup, block or cluster must be reached by all of it."""

import pytest
from twins import accepted, floats, halves, refused

import ctm_py as ctm
import cute_py as cute

WARP_OPERATIONS = {
    "shfl.sync": lambda: ctm.warp.shuffle_xor(ctm.thread.index(), 1),
    "vote.sync": lambda: ctm.warp.any(ctm.thread.index() > 3),
    "elect.sync": ctm.warp.elect,
    "bar.warp.sync": ctm.warp.sync,
    "bar.sync": lambda: ctm.block.NamedBarrier(1, 32).sync(),
}


@pytest.mark.parametrize("name", WARP_OPERATIONS)
def test_warp_operation_in_half_a_warp(name):
    @ctm.kernel(block=64)
    def kernel(wrong: ctm.Const):
        if ctm.thread.index() < (16 if wrong else 32):
            WARP_OPERATIONS[name]()

    kernel.trace(wrong=False, arch="sm_90a")
    with pytest.raises(ctm.KernelError, match=f"{name} needs the whole warp, but threads 16 to 31 cannot get here"):
        kernel.trace(wrong=True, arch="sm_90a")


def test_block_barrier_under_a_thread_condition():
    @ctm.kernel(block=128)
    def kernel(out: cute.TensorMut, wrong: ctm.Const):
        if (ctm.thread.index() if wrong else ctm.block.index()) < 64:
            ctm.block.sync()  # refused
        out[ctm.thread.index()] = 1

    refused(kernel, floats(), saying="bar.sync needs the whole block, but threads 64 to 127 cannot get here")


def test_condition_on_the_second_axis():
    @ctm.kernel(block=(16, 4))
    def kernel(wrong: ctm.Const):
        if ctm.thread.index(1) < (1 if wrong else 2):
            ctm.warp.sync()  # refused

    refused(kernel, saying="threads 16 to 31 cannot get here")


def test_condition_that_a_shuffle_made_uniform():
    @ctm.kernel(block=64)
    def kernel(wrong: ctm.Const):
        third = ctm.thread.index() // 48
        if (third if wrong else ctm.warp.uniform(third)) == 0:
            ctm.warp.sync()  # refused

    refused(kernel, saying="threads 48 to 63 cannot get here")


def test_tma_load_in_an_elected_lane():
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, wrong: ctm.Const):
        tile, full = cute.shared_tensor(a.dtype, 64), ctm.Mbarrier.allocate()
        if ctm.warp.elect():
            full.init(1)
            full.arrive(expect_bytes=256)
        ctm.block.sync()
        if not wrong or ctm.warp.elect():
            cute.tma_load(a.local_tile(64, 0), tile, full)  # refused
        full.wait(0)

    refused(kernel, floats(), saying="a TMA load needs the whole warp, but threads 1 to 31 cannot get here")


@pytest.mark.parametrize("join", ["and", "&", "where"])
def test_condition_that_is_known_only_in_part(join):
    @ctm.kernel(block=32)
    def kernel(n: ctm.Int32, wrong: ctm.Const):
        low = ctm.thread.index() < (16 if wrong else 32)
        if (n > 0 and low) if join == "and" else (n > 0) & low if join == "&" else ctm.where(low, n > 0, False):
            ctm.warp.sync()  # refused

    refused(kernel, 1, saying="threads 16 to 31 cannot get here")


def test_split_for_one_value_of_an_argument():
    @ctm.kernel(block=64)
    def kernel(everyone: ctm.Bool, wrong: ctm.Const):
        if everyone or ctm.thread.index() < (32 if wrong else 64):
            ctm.block.sync()  # refused

    refused(kernel, True, saying="This happens when `everyone` is false.")


def test_shuffle_after_some_lanes_return():
    @ctm.kernel(block=64)
    def kernel(out: cute.TensorMut, wrong: ctm.Const):
        if ctm.thread.index() >= (40 if wrong else 32):
            return
        out[ctm.thread.index()] = ctm.warp.shuffle_xor(out[0], 16)  # refused

    refused(kernel, floats(), saying="needs the whole warp, but threads 40 to 63 will have returned")


def test_threads_that_leave_a_helper_still_block_a_barrier_but_exited_ones_do_not():
    def first_warp_only():
        if ctm.thread.index() >= 32:
            return
        ctm.block.sync()  # refused

    @ctm.kernel(block=64)
    def kernel(out: cute.TensorMut, wrong: ctm.Const):
        first_warp_only()
        if wrong:
            out[ctm.thread.index()] = 1

    refused(kernel, floats(), saying="threads 32 to 63 cannot get here")


@pytest.mark.parametrize("jump", ["break", "continue"])
def test_barrier_after_a_jump_in_a_loop(jump):
    @ctm.kernel(block=64)
    def kernel(out: cute.TensorMut, n: ctm.Int32, wrong: ctm.Const):
        for _ in range(n):
            if (ctm.thread.index() if wrong else ctm.block.index()) == 5:
                if jump == "break":
                    break
                continue
            ctm.block.sync()  # refused
        out[0] = 1

    refused(kernel, floats(), 4, saying="but thread 5 cannot get here")


def test_barrier_in_a_loop_whose_last_trip_is_ragged():
    @ctm.kernel(block=64)
    def kernel(out: cute.TensorMut, wrong: ctm.Const):
        for index in range(ctm.thread.index(), 160 if wrong else 192, 64):
            out[index] = 1
            ctm.block.sync()  # refused
        out[0] = 2

    refused(kernel, floats(), saying="threads 32 to 63 cannot get here")


def test_barrier_inside_a_tree_reduction():
    @ctm.kernel(block=128)
    def kernel(out: cute.TensorMut, wrong: ctm.Const):
        tid, stride = ctm.thread.index(), ctm.Int32(128)
        for _ in range(7):
            stride //= 2
            if tid < stride:
                out[tid] += out[tid + stride]
                if wrong:
                    ctm.block.sync()  # refused
            ctm.block.sync()

    refused(kernel, floats(), saying="threads 64 to 127 cannot get here")


def test_warpgroup_operation_in_some_of_its_warps():
    @ctm.kernel(block=256)
    def kernel(wrong: ctm.Const):
        if ctm.warp.index() >= (1 if wrong else 4):
            ctm.warpgroup.mma_fence()  # refused

    refused(kernel, saying="wgmma.fence needs the whole warpgroup, but threads 0 to 31 cannot get here")


def test_matrix_instruction_in_a_ragged_block():
    @ctm.kernel
    def kernel(out: cute.TensorMut, wrong: ctm.Const):
        ctm.launch_with(block=48 if wrong else 64)
        mma = cute.TiledMma(cute.MmaSyncAtom(out.dtype))
        a, b = (cute.register_tensor(out.dtype, (count, 1, 1)) for count in (8, 4))
        cute.gemm(mma, mma.accumulator((16, 8)), a, b)  # refused

    refused(kernel, halves(8), saying="mma.sync needs the whole warp, but the block has only 48 threads")


def test_cluster_barrier_in_one_block():
    @ctm.kernel(block=32, cluster=2)
    def kernel(out: cute.TensorMut, wrong: ctm.Const):
        if ctm.cluster.rank() == 0:
            ctm.block.sync()
            ctm.cluster.sync()  # refused
        elif not wrong:
            ctm.cluster.sync()
        ctm.cluster.sync()
        out[0] = 1

    refused(kernel, floats(), saying="needs the whole cluster, but threads 0 to 31 of block 1 cannot get here")


def test_conditions_that_arguments_decide_are_left_to_the_simulator():
    @ctm.kernel(block=64)
    def kernel(out: cute.TensorMut, n: ctm.Int32):
        tid = ctm.thread.index()
        if tid < n:
            ctm.block.sync()
            if tid < 48:
                ctm.warp.sync()
        for _ in range(tid, n, 64):
            ctm.block.sync()
        if out[tid] > 0:
            ctm.warp.sync()
        if tid < 16:
            out[tid] = ctm.warp.shuffle_xor(out[tid], 1, mask=0xFFFF)

    accepted(kernel, floats(), 64)


def test_named_barrier_with_too_few_threads():
    @ctm.kernel(block=128)
    def kernel(wrong: ctm.Const):
        handover = ctm.block.NamedBarrier(3, 96)
        if ctm.warp.index() < 2:
            handover.sync()  # refused
        elif ctm.warp.index() == 2 and not wrong:
            handover.arrive()

    refused(kernel, saying="the named barrier 3 waits for 96 threads, but only 64 ever reach it")


def test_named_barrier_with_too_many_threads():
    @ctm.kernel(block=128)
    def kernel(wrong: ctm.Const):
        ctm.block.NamedBarrier(1 if wrong else 1 + ctm.thread.index() // 64, 64).sync()  # refused

    refused(kernel, saying="the named barrier 1 counts 64 threads, but 128 reach it together")


def test_named_barrier_that_does_not_exist():
    @ctm.kernel(block=128)
    def kernel(wrong: ctm.Const):
        ctm.block.NamedBarrier((13 if wrong else 12) + ctm.warp.index(), 32).sync()  # refused

    refused(kernel, saying="a block has the named barriers 0 to 15, not 16")


def test_warpgroups_that_take_turns_may_share_a_named_barrier():
    @ctm.kernel(block=256)
    def kernel(n: ctm.Int32):
        group = ctm.warpgroup.index()
        if group == 1:
            ctm.block.NamedBarrier(1, 256).arrive()
        for _ in range(n):
            ctm.block.NamedBarrier(1 + group, 256).sync()
            ctm.block.NamedBarrier(3, 128).sync()
            ctm.block.NamedBarrier(2 - group, 256).arrive()

    accepted(kernel, 4)
