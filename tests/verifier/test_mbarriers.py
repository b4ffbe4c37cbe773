"""Bare mbarriers: init, publication, arrivals and bytes."""

import pytest
from twins import accepted, floats, refused

import ctm_py as ctm
import cute_py as cute


def ready_barrier(arrivals, count=1):
    barrier = ctm.Mbarrier.allocate(count, "full")
    if ctm.thread.index() < count:
        barrier[ctm.thread.index()].init(arrivals)
        ctm.fence.mbarrier_init()
    ctm.cluster.sync()
    return barrier


def test_never_initialised():
    @ctm.kernel(block=32)
    def kernel(wrong: ctm.Const):
        done = ctm.Mbarrier.allocate()
        if ctm.thread.index() == (32 if wrong else 0):
            done.init(32)
        ctm.block.sync()
        done.arrive()  # refused

    refused(kernel, saying="the mbarrier `done` is used, but never initialised")


def test_one_of_an_array_is_never_initialised():
    @ctm.kernel(block=32)
    def kernel(wrong: ctm.Const):
        done = ctm.Mbarrier.allocate(3)
        if ctm.thread.index() == 0:
            for stage in range(2 if wrong else 3):
                done[stage].init(32)
        ctm.block.sync()
        for stage in range(3):
            done[stage].arrive()  # refused

    refused(kernel, saying="the mbarrier `done[2]` is used, but never initialised")


def test_initialised_in_one_block_of_the_cluster():
    @ctm.kernel(block=32, cluster=2)
    def kernel(wrong: ctm.Const):
        done = ctm.Mbarrier.allocate()
        if ctm.thread.index() + wrong * ctm.cluster.rank() == 0:
            done.init(32)
        ctm.cluster.sync()
        done.arrive()  # refused

    refused(kernel, saying="never initialised")


def test_used_before_its_init():
    @ctm.kernel(block=32)
    def kernel(wrong: ctm.Const):
        done = ctm.Mbarrier.allocate()
        if wrong:
            done.arrive()  # refused
        if ctm.thread.index() == 0:
            done.init(32)
        ctm.block.sync()
        done.arrive()

    refused(kernel, saying="the mbarrier `done` is used before its init at")


@pytest.mark.parametrize("too_little", [lambda: None, ctm.warp.sync])
def test_init_is_not_published(too_little):
    @ctm.kernel(block=64)
    def kernel(wrong: ctm.Const):
        done = ctm.Mbarrier.allocate()
        ctm.block.sync()
        if ctm.thread.index() == 0:
            done.init(64)
        (too_little if wrong else ctm.block.sync)()
        done.arrive()  # refused

    refused(kernel, saying="to 63 with no block barrier since its init")


def test_remote_arrival_needs_a_cluster_barrier():
    @ctm.kernel(block=32, cluster=2)
    def kernel(wrong: ctm.Const):
        done = ctm.Mbarrier.allocate()
        if ctm.thread.index() == 0:
            done.init(32)
            ctm.fence.mbarrier_init()
        (ctm.block if wrong else ctm.cluster).sync()
        done.arrive_in_block(1 - ctm.cluster.rank())  # refused
        done.wait(0)

    refused(kernel, saying="with no cluster barrier since its init")


def test_other_ways_to_publish_an_init():
    @ctm.kernel(block=64)
    def kernel():
        late, own = ctm.Mbarrier.allocate(), ctm.Mbarrier.allocate()
        if ctm.warp.index() == 0:
            ctm.block.NamedBarrier(1, 64).sync()
            late.arrive()
        else:
            if ctm.warp.elect():
                late.init(32)
                own.init(32)
            ctm.warp.sync()
            own.arrive()
            ctm.block.NamedBarrier(1, 64).arrive()
            late.wait(0)

    accepted(kernel)


def test_every_thread_arrives_where_one_should():
    @ctm.kernel(block=128)
    def kernel(wrong: ctm.Const):
        full = ready_barrier(1)
        if wrong or ctm.thread.index() == 0:
            full.arrive()  # refused
        full.wait(0)

    refused(kernel, saying="the mbarrier `full` counts 1 arrival per phase, but gets 128 at once here")


def test_each_warp_elects_a_lane():
    @ctm.kernel(block=128)
    def kernel(n: ctm.Int32, wrong: ctm.Const):
        full = ready_barrier(1 if wrong else 4, count=2)
        for step in range(n):
            if ctm.warp.elect():
                full[step % 2].arrive()  # refused
            full[step % 2].wait(step // 2 % 2)

    refused(kernel, 4, saying="counts 1 arrival per phase, but gets 4 at once here")


def test_too_few_arrive_before_they_wait():
    @ctm.kernel(block=128)
    def kernel(n: ctm.Int32, wrong: ctm.Const):
        full = ready_barrier(128 if wrong else 4)
        for step in range(n):
            if ctm.warp.elect():
                full.arrive()
            full.wait(step % 2)  # refused

    refused(kernel, 4, saying="this waits for ever: the mbarrier `full` counts 128 arrivals, but gets at most 4")


def test_too_few_arrive_from_the_cluster():
    @ctm.kernel(block=32, cluster=4)
    def kernel(wrong: ctm.Const):
        full = ready_barrier(4)
        if ctm.thread.index() < (3 if wrong else 4):
            full.arrive_in_block(ctm.thread.index())
        full.wait(0)  # refused

    refused(kernel, saying="counts 4 arrivals, but gets at most 0")


def test_arrivals_may_come_in_turns_or_from_a_loop():
    @ctm.kernel(block=96)
    def kernel(n: ctm.Int32):
        gathered, turn, done = ready_barrier(100), ready_barrier(32, count=2), ready_barrier(32)
        warp = ctm.warp.index()
        if warp == 2:
            gathered.wait(0)
            for which in range(2):
                turn[which].arrive()
                done.wait(which)
        else:
            if ctm.thread.index() == 0:
                for _ in range(n):
                    gathered.arrive()
            turn[warp].wait(0)
            done.arrive()

    accepted(kernel, 100)


@pytest.mark.parametrize(("promised", "outcome"), [(1024, "wait for ever"), (256, "read before the data is there")])
def test_bytes_promised_against_bytes_copied(promised, outcome):
    @ctm.kernel(block=64)
    def kernel(a: cute.Tensor, b: cute.Tensor, n: ctm.Int32, wrong: ctm.Const):
        full, tiles = ready_barrier(1), cute.shared_tensor(a.dtype, (64, 2))
        for step in range(n):
            if ctm.thread.index() == 0:
                full.arrive(expect_bytes=promised if wrong else 512)
            if ctm.warp.index() == 0:
                cute.tma_load(a.local_tile(64, step), tiles[:, 0], full)
            else:
                cute.tma_load(b.local_tile(64, step), tiles[:, 1], full)  # refused
            full.wait(step % 2)

    cause = f"the mbarrier `full` expects {promised} bytes per phase, but its copies bring 512"
    error = refused(kernel, floats(), floats(), 4, saying=cause)
    assert error.remedy == f"`a` brings 256 and `b` brings 256. Consumers would {outcome}."


def test_every_warp_issues_the_load():
    @ctm.kernel(block=128)
    def kernel(a: cute.Tensor, wrong: ctm.Const):
        full, tile = ready_barrier(1), cute.shared_tensor(a.dtype, 64)
        if ctm.thread.index() == 0:
            full.arrive(expect_bytes=256)
        if wrong or ctm.warp.index() == 0:
            cute.tma_load(a.local_tile(64, 0), tile, full)  # refused
        full.wait(0)

    refused(kernel, floats(), saying="expects 256 bytes per phase, but its copies bring 1024")


def test_bytes_go_to_the_neighbouring_barrier():
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, wrong: ctm.Const):
        full, tile = ready_barrier(1, count=2), cute.shared_tensor(a.dtype, 64)
        if ctm.warp.elect():
            full[0].arrive(expect_bytes=256)  # refused
        cute.tma_load(a.local_tile(64, 0), tile, full[int(wrong)])
        full[0].wait(0)

    refused(kernel, floats(), saying="the mbarrier `full[0]` expects 256 bytes per phase, but its copies bring 0")


def test_bytes_of_asynchronous_stores():
    @ctm.kernel(block=32, cluster=2)
    def kernel(wrong: ctm.Const):
        full, inbox = ready_barrier(1), cute.shared_tensor(ctm.Float32, 32)
        if ctm.warp.elect():
            full.arrive(expect_bytes=4 if wrong else 128)
        ctm.cluster.store_async(inbox, ctm.thread.index(), 1.0, 1 - ctm.cluster.rank(), full)  # refused
        full.wait(0)

    refused(kernel, saying="expects 4 bytes per phase, but its copies bring 128")


def test_bytes_may_be_promised_in_one_place_and_brought_in_a_loop():
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, n: ctm.Int32, two: ctm.Bool):
        full, other, tiles = ready_barrier(1), ready_barrier(1), cute.shared_tensor(a.dtype, (64, 6))
        if ctm.warp.elect():
            full.arrive(expect_bytes=1024)
            other.arrive(expect_bytes=512 if two else 256)
        for step in range(n):
            cute.tma_load(a.local_tile(64, step), tiles[:, step], full)
        cute.tma_load(a.local_tile(64, 0), tiles[:, 4], other)
        if two:
            cute.tma_load(a.local_tile(64, 0), tiles[:, 5], other)
        full.wait(0)
        other.wait(0)

    accepted(kernel, floats(), 4, True)


def test_bytes_of_a_bulk_load():
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, wrong: ctm.Const):
        full, tile = ready_barrier(1), cute.shared_tensor(a.dtype, 64)
        if ctm.warp.elect():
            full.arrive(expect_bytes=64 if wrong else 256)
        cute.bulk_load(a.local_tile(64, 0), tile, full)  # refused
        full.wait(0)

    refused(kernel, floats(), saying="expects 64 bytes per phase, but its copies bring 256")


def test_inline_ptx_may_do_what_the_verifier_cannot_see():
    @ctm.kernel(block=64, cluster=2)
    def kernel():
        by_hand, full = ctm.Mbarrier.allocate(), ready_barrier(64)
        if ctm.thread.index() == 0:
            ctm.inline_ptx("mbarrier.init.shared.b64 [$0], 64;", by_hand.pointer)
        ctm.inline_ptx("barrier.cluster.arrive;")
        ctm.cluster.wait()
        by_hand.arrive()
        ctm.inline_ptx("mbarrier.arrive.shared.b64 _, [$0];", full.pointer)
        full.wait(0)

    accepted(kernel)
