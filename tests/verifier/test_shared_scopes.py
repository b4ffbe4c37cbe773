"""Scopes reuse shared memory, and each hazard of that is made safe, refused or reported."""

import numpy as np
import pytest
from twins import floats, halves, refused

import ctm_py as ctm
import cute_py as cute
from cute_sim import SimulationError

F32, KB = ctm.Float32, 1024


def mirrored(value, size=16 * KB):
    with cute.shared_scope():
        scratch = cute.shared_tensor(F32, size)
        scratch[ctm.thread.index()] = value
        ctm.block.sync()
        return scratch[127 - ctm.thread.index()]


def test_scopes_share_bytes_in_loops_and_branches_and_nest(run):
    @ctm.kernel(block=128)
    def kernel(x: cute.TensorMut, n: ctm.Int32):
        value = mirrored(mirrored(x[ctm.thread.index_1d()]) + 1)
        for trip in range(n):
            with cute.shared_scope():
                outer = ctm.allocate_shared(F32, 128)
                outer[ctm.thread.index()] = value
                if trip == 1:
                    continue
                if trip == 3:
                    break
                value = mirrored(value, 8 * KB) + outer[ctm.thread.index()]
        x[ctm.thread.index_1d()] = value

    x = np.arange(256, dtype=np.float32)
    first = x.reshape(2, 128) + 1
    run(kernel, x, 9, grid=2)
    np.testing.assert_array_equal(x, 2 * (first + first[:, ::-1]).ravel())
    assert kernel.compile(x, 9, arch="sm_90a").manifest.shared_bytes == 64 * KB


def test_copies_in_flight_and_mbarriers_are_made_safe(run):
    @ctm.kernel(block=128)
    def kernel(x: cute.Tensor, y: cute.TensorMut):
        source, first, second = x.local_tile(128, 0), y.local_tile(128, 0), y.local_tile(128, 1)
        with cute.shared_scope():
            cute.cooperative_copy(source, cute.shared_tensor(F32, 128), asynchronous=True)
        with cute.shared_scope():
            leaving = cute.shared_tensor(F32, 128)
            leaving[ctm.thread.index()] = 7
            ctm.fence.async_shared()
            ctm.block.sync()
            if ctm.warp.index() == 0:
                cute.bulk_store(leaving, first)
        second[ctm.thread.index()] = mirrored(1, 128)
        with cute.shared_scope():
            arriving, full = cute.shared_tensor(F32, 128), ctm.Mbarrier.allocate(name="full")
            if ctm.thread.index() == 0:
                full.init(1)
                full.arrive(expect_bytes=512)
            ctm.block.sync()
            if ctm.warp.index() == 0:
                cute.bulk_load(source, arriving, full)
            full.wait(0)
            second[ctm.thread.index()] += arriving[ctm.thread.index()]
        mirrored(0, 256)

    x, y = np.arange(128, dtype=np.float32), floats()
    run(kernel, x, y, grid=1, arch="sm_90a")
    np.testing.assert_array_equal(y, [*[7] * 128, *x + 1])
    places = {item["name"]: item for item in kernel.compile(x, y, arch="sm_90a").manifest.shared}
    assert all(item["start"] >= places["full"]["start"] + 8 for name, item in places.items() if name != "full")


def test_use_after_the_scope():
    @ctm.kernel(block=128)
    def kernel(x: cute.TensorMut, wrong: ctm.Const):
        with cute.shared_scope():
            scratch = cute.shared_tensor(F32, 128)
            scratch[ctm.thread.index()] = 1
            value = scratch[ctm.thread.index()]
        x[ctm.thread.index()] = scratch.local_tile(1, ctm.thread.index())[0] if wrong else value  # refused

    refused(kernel, floats(), saying="this uses `scratch` after the end of its scope")


def test_a_scope_of_one_warp_role():
    @ctm.kernel(block=256)
    def kernel(wrong: ctm.Const):
        if ctm.warpgroup.index() == 0 or not wrong:
            with cute.shared_scope():  # refused
                cute.shared_tensor(F32, 256)[ctm.thread.index()] = 1

    refused(kernel, saying="a scope of shared memory needs the whole block, but threads 128 to 255")


def test_wgmma_in_flight():
    @ctm.kernel(block=128)
    def kernel(a: cute.Tensor, wrong: ctm.Const):
        mma = cute.TiledMma(cute.WgmmaAtom(a.dtype, 64))
        with cute.shared_scope():
            tile = cute.shared_tensor(a.dtype, cute.operand_layout(a.dtype, (64, 64)))
            mma.multiply(mma.accumulator((64, 64), initial=0), tile, tile)  # refused
            mma.wait(1 if wrong else 0)

    refused(kernel, halves(64, 64), saying="this wgmma may still be using `tile`")


def test_a_load_in_flight():
    @ctm.kernel(block=32)
    def kernel(x: cute.Tensor, wrong: ctm.Const):
        full = ctm.Mbarrier.allocate()
        if ctm.thread.index() == 0:
            full.init(1)
            full.arrive(expect_bytes=512)
        with cute.shared_scope():
            tile = cute.shared_tensor(F32, 128)
            cute.bulk_load(x.local_tile(128, 0), tile, full)  # refused
            if not wrong:
                full.wait(0)

    refused(kernel, floats(), saying="this copy may still be using `tile`")


@ctm.kernel(block=32, cluster=2)
def swapping(x: cute.TensorMut, wrong: ctm.Const):
    value = x[ctm.thread.index_1d()]
    for spans_cluster in (True, True, not wrong):
        with cute.shared_scope(cluster=spans_cluster):
            inbox = cute.shared_tensor(F32, 32)
            ctm.cluster.store(inbox, ctm.thread.index(), value, ctm.cluster.rank() ^ 1)  # refused
            ctm.cluster.sync()
            value = inbox[ctm.thread.index()]
    x[ctm.thread.index_1d()] = value


def test_other_blocks_reach_in(run):
    refused(swapping, floats(), saying="Pass cluster=True to the scope at")
    x = np.arange(128, dtype=np.float32)
    run(swapping, x, False, grid=4, arch="sm_90a")
    np.testing.assert_array_equal(x, np.arange(128) ^ 32)


@pytest.mark.parametrize(("writes", "kind"), [(False, "uninitialized"), (True, "race")])
def test_reports_name_the_scope_that_is_open(backend, writes, kind):
    @ctm.kernel(block=128)
    def kernel(x: cute.TensorMut):
        value = mirrored(1, 128)
        with cute.shared_scope():
            second = cute.shared_tensor(F32, 128)
            if writes:
                second[ctm.thread.index()] = value
            x[ctm.thread.index()] = second[127 - ctm.thread.index()]

    with pytest.raises(SimulationError, match="`second`") as caught:
        kernel.launch(floats(), grid=1, backend=backend, simulator={"seed": 1})
    assert caught.value.kind == kind
