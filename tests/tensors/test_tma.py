"""TMA and bulk copies."""

import ml_dtypes
import numpy as np
import pytest

import ctm_py as ctm
import cute_layout as cl
import cute_py as cute
from cute_sim import SimulationError


def numbered(shape, dtype, order="C"):
    return (np.arange(np.prod(shape)) % 101 + 1).reshape(shape).astype(dtype, order=order)


def row_major(*shape):
    return cl.make_ordered_layout(shape, tuple(reversed(range(len(shape)))))


def loaded(dtype, layout, start):
    """A tile in shared memory, once `start(tile, barrier)` has filled it."""
    tile, barrier = cute.shared_tensor(dtype, layout), ctm.Mbarrier.allocate()
    if ctm.thread.index() == 0:
        barrier.init(1)
        ctm.fence.mbarrier_init()
    ctm.cluster.sync()
    if ctm.warp.elect():
        barrier.arrive(expect_bytes=tile.size * dtype.bits // 8)
    start(tile, barrier)
    barrier.wait(0)
    return tile


def finish_stores():
    ctm.tma.commit_stores()
    ctm.tma.wait_stores()


@ctm.kernel(block=32)
def round_trip(x: cute.Tensor, y: cute.TensorMut, seen: cute.TensorMut, layout: ctm.Const, at: ctm.Const):
    shape = cl.product_each(layout.shape)
    tile = loaded(x.dtype, layout, lambda tile, barrier: cute.tma_load(x.local_tile(shape, at), tile, barrier))
    cute.cooperative_copy(tile, seen.local_tile(shape, (0,) * seen.rank))
    cute.tma_store(tile, y.local_tile(shape, at))
    finish_stores()


CASES = {
    "rank 1": ((100,), np.float32, "C", row_major(64), (1,)),
    "rank 1, several boxes": ((1000,), np.float16, "C", row_major(576), (1,)),
    "rank 2, swizzled": ((20, 200), np.float16, "C", cute.operand_layout(np.float16, (16, 128)), (1, 1)),
    "rank 2, column-major": ((24, 9), np.float32, "F", cute.operand_layout(np.float32, (16, 8), 0), (1, 1)),
    "rank 2, 264 rows": ((260, 32), np.int8, "C", cute.operand_layout(np.int8, (264, 32)), (0, 0)),
    "rank 3": ((3, 5, 24), ml_dtypes.bfloat16, "C", row_major(2, 4, 16), (1, 1, 1)),
    "rank 4": ((3, 3, 3, 6), np.float64, "C", row_major(2, 1, 2, 4), (1, 2, 0, 1)),
    "rank 5": ((3, 2, 3, 3, 8), np.int32, "C", row_major(2, 2, 2, 2, 4), (1, 0, 1, 0, 1)),
}


@pytest.mark.parametrize("case", CASES)
def test_tma_loads_zeros_beyond_the_edge_and_stores_nothing_there(run, case):
    shape, dtype, order, layout, at = CASES[case]
    x, tile = numbered(shape, dtype, order), cl.product_each(layout.shape)
    y, seen = np.zeros_like(x), np.ones(tile, dtype, order)
    run(round_trip, x, y, seen, layout, at, grid=1)
    part = tuple(slice(index * extent, (index + 1) * extent) for index, extent in zip(at, tile, strict=True))
    expected = np.zeros_like(x)
    expected[part] = x[part]
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(seen, np.pad(x[part], [(0, a - b) for a, b in zip(tile, x[part].shape, strict=True)]))


@ctm.kernel(block=32, cluster=4)
def shared_rows(x: cute.Tensor, y: cute.TensorMut, mode: ctm.Const):
    which = cute.idx2crd(ctm.cluster.rank(), (2, 2))[1 - mode]
    source, peers = x.local_tile((16, 64), (which, 0)), cute.Multicast.along((2, 2), mode)
    layout = cute.operand_layout(x.dtype, (16, 64))
    tile = loaded(x.dtype, layout, lambda tile, barrier: cute.tma_load(source, tile, barrier, peers))
    cute.tma_store(tile, y[ctm.block.index(), None, None].local_tile((16, 64), (0, 0)))
    finish_stores()
    ctm.cluster.sync()


@pytest.mark.parametrize(("mode", "tiles"), [(0, [0, 0, 1, 1]), (1, [0, 1, 0, 1])])
def test_multicast_gives_each_peer_the_whole_tile(run, mode, tiles):
    x, y = numbered((32, 64), np.float16), np.zeros((4, 16, 64), np.float16)
    run(shared_rows, x, y, mode, grid=4, arch="sm_90a")
    np.testing.assert_array_equal(y, x.reshape(2, 16, 64)[tiles])


@ctm.kernel(block=32)
def combined(x: cute.Tensor, y: cute.TensorMut, reduce: ctm.Const, bulk: ctm.Const):
    load, store = (cute.bulk_load, cute.bulk_store) if bulk else (cute.tma_load, cute.tma_store)
    source = x[ctm.block.index(), None, None].local_tile((4, 16), (0, 0))
    tile = loaded(x.dtype, row_major(4, 16), lambda tile, barrier: load(source, tile, barrier))
    store(tile, y.local_tile((4, 16), (0, 0)), reduce)
    finish_stores()


@pytest.mark.parametrize("bulk", [False, True], ids=["TMA", "bulk"])
@pytest.mark.parametrize(
    ("reduce", "dtype", "reference"),
    [
        ("add", np.float32, np.add),
        ("add", np.float16, np.add),
        ("min", np.int32, np.minimum),
        ("max", ml_dtypes.bfloat16, np.maximum),
        ("xor", np.uint32, np.bitwise_xor),
    ],
)
def test_stores_of_several_blocks_reduce(run, reduce, dtype, reference, bulk):
    x, y = (numbered((3, 4, 16), np.int32) - 50).astype(dtype), np.full((4, 16), 5, dtype)
    expected = reference(reference.reduce(x), y)
    run(combined, x, y, reduce, bulk, grid=3)
    np.testing.assert_array_equal(y, expected)


@ctm.kernel(block=32)
def padded_rows(x: cute.Tensor, y: cute.TensorMut, row: ctm.Int32):
    source = x.local_tile((4, 8), (row, 0))
    tile = loaded(x.dtype, cute.Layout((4, 8), (12, 1)), lambda tile, barrier: cute.bulk_load(source, tile, barrier))
    cute.bulk_store(tile, y.local_tile((4, 8), (0, 0)))
    finish_stores()


def test_a_bulk_copy_goes_run_by_run(run):
    x, y = numbered((8, 16), np.float32), np.zeros((4, 8), np.float32)
    run(padded_rows, x, y, 1, grid=1)
    np.testing.assert_array_equal(y, x[4:, :8])


@ctm.kernel(block=1)
def prefetched(x: cute.Tensor, y: cute.TensorMut, tile: ctm.Int32):
    part = x[1, :].local_tile(21, tile)
    cute.bulk_prefetch(part)
    y.local_tile(21, 0).store(part.load())


def test_a_bulk_prefetch_takes_any_alignment_and_traps_outside_its_row(run):
    x, y = numbered((2, 45), np.float32), np.zeros(21, np.float32)
    run(prefetched, x, y, 1, grid=1)
    np.testing.assert_array_equal(y, x[1, 21:42])
    assert "UBLKPF.L2" in prefetched.compile(x, y, 1, arch="sm_90a").sass
    with pytest.raises(SimulationError, match=r"(?s)trap.*bulk_prefetch"):
        prefetched.launch(x, y, 2, grid=1, arch="sm_90a", device="sim")


def test_a_bulk_copy_that_overhangs_traps():
    with pytest.raises(SimulationError) as caught:
        padded_rows.launch(numbered((7, 8), np.float32), np.zeros((4, 8), np.float32), 1, grid=1)
    assert caught.value.kind == "trap"
