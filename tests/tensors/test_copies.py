"""Copies by threads: cooperative, tiled, masked and asynchronous, at any alignment and over ragged edges."""

import re

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from cute_py import Layout


def numbered(shape, dtype, order="C"):
    return (np.arange(np.prod(shape)) % 101 + 1).reshape(shape).astype(dtype, order=order)


def window(shape, dtype, pitch, skip=0):
    """A matrix inside a larger one, whose other elements are 111."""
    whole = np.full((shape[0] + 1, pitch), 111, dtype)
    part = whole[: shape[0], skip : skip + shape[1]]
    part[:] = numbered(shape, dtype)
    return whole, part


def padded(x, shape):
    return np.pad(x, [(0, wanted - extent) for wanted, extent in zip(shape, x.shape, strict=True)])


def finish_async():
    cute.cp_async_commit_group()
    cute.cp_async_wait_group()


@ctm.kernel
def through_shared(x: cute.Tensor, y: cute.TensorMut, layout: ctm.Const, asynchronous: ctm.Const = False):
    tile = cute.shared_tensor(x.dtype, layout)
    shape = tuple(tile[None, 0].size if mode == 0 else tile[0, None].size for mode in (0, 1))
    at = ctm.block.index(0), ctm.block.index(1)
    cute.cooperative_copy(x.local_tile(shape, at), tile, asynchronous=asynchronous)
    finish_async()
    ctm.block.sync()
    cute.cooperative_copy(tile, y.local_tile(shape, at))


@pytest.mark.parametrize("asynchronous", [False, True], ids=["ordinary", "cp.async"])
@pytest.mark.parametrize(("rows", "widest"), [(129, 4), (132, 16)])
def test_a_copy_is_as_wide_as_its_alignment_proves(run, rows, widest, asynchronous):
    x = numbered((rows, 5), np.float32, "F")
    y = np.zeros_like(x)
    run(through_shared, x, y, (64, 4), asynchronous, grid=(3, 2), block=32)
    np.testing.assert_array_equal(y, x)
    ptx = through_shared.compile(x, y, (64, 4), asynchronous, block=32, arch="sm_120a", backend=run.backend).ptx
    assert bool(re.search(r"ld\.global\S*\.(v4\.\w32|v2\.\w64)|cp\.async\.cg", ptx)) == (widest == 16)


@pytest.mark.filterwarnings("ignore:this copy is not asynchronous")
@pytest.mark.parametrize(
    ("dtype", "pitch", "skip", "instruction"),
    [
        (np.float16, 48, 0, "cp.async.cg"),
        (np.int8, 48, 0, "cp.async.cg"),
        (np.float32, 47, 1, "cp.async.ca"),
        (np.float16, 47, 0, "ld.global"),
    ],
)
def test_cp_async_fills_what_overhangs_with_zeros(run, dtype, pitch, skip, instruction):
    _, x = window((13, 37), dtype, pitch, skip)
    y, layout = np.ones((16, 64), dtype), cute.operand_layout(dtype, (16, 64))
    run(through_shared, x, y, layout, True, grid=1, block=64)
    np.testing.assert_array_equal(y, padded(x, y.shape))
    assert instruction in through_shared.compile(x, y, layout, True, block=64, arch="sm_120a", backend=run.backend).ptx


@pytest.mark.parametrize(
    ("threads", "layout"),
    [
        (48, Layout((8, 24), (24, 1))),
        (33, Layout((8, 24), (25, 1))),
        (256, Layout((8, 24))),
        (1, Layout((2, 8), (8, 1))),
    ],
    ids=["48", "33, padded", "more than vectors, transposing", "1"],
)
def test_any_number_of_threads_copies_and_leaves_the_neighbours_alone(run, threads, layout):
    x, (whole, y) = window((7, 21), np.float32, 24)[1] + 1, window((7, 21), np.float32, 28, 4)
    expected = whole.copy()
    expected[:7, 4:25] = x
    run(through_shared, x, y, layout, grid=(4, 3), block=threads)
    np.testing.assert_array_equal(whole, expected)


@ctm.kernel(block=32)
def owners(x: cute.Tensor, y: cute.TensorMut, who: cute.TensorMut, asynchronous: ctm.Const):
    copy = cute.TiledCopy(Layout((4, 8), (8, 1)), (1, 4))
    tile = cute.shared_tensor(x.dtype, Layout((8, 32), (32, 1)))
    copy.copy(x.local_tile((8, 32), (0, 0)), tile, asynchronous=asynchronous, clip=False)
    finish_async()
    copy.partition(y).local_tile((4, 2, 1), (0, 0, 0)).store(copy.partition(tile).load())
    copy.partition(who.local_tile((8, 32), (0, 0))).fill(ctm.thread.index())


@pytest.mark.parametrize("asynchronous", [False, True], ids=["ordinary", "cp.async"])
def test_a_tiled_copy_deals_rectangles_to_threads(run, asynchronous):
    x = numbered((8, 32), np.float32)
    y, who = np.zeros_like(x), np.zeros((8, 32), np.int32)
    run(owners, x, y, who, asynchronous, grid=1)
    np.testing.assert_array_equal(y, x)
    rows, columns = np.indices(who.shape)
    np.testing.assert_array_equal(who, rows % 4 * 8 + columns // 4)


@ctm.kernel(block=4)
def masked(x: cute.Tensor, keep: cute.Tensor, loaded: cute.TensorMut, copied: cute.TensorMut, staged: cute.TensorMut):
    x, keep, loaded, copied, staged = (t.local_tile(16, ctm.thread.index()) for t in (x, keep, loaded, copied, staged))
    mask = keep.load()
    loaded.store(x.load(mask, other=-1))
    cute.copy(x, copied, mask)
    mine = cute.shared_tensor(x.dtype, (16, 4))[None, ctm.thread.index()]
    cute.copy_async(x, mine, mask)
    finish_async()
    cute.copy(mine, staged)


@pytest.mark.filterwarnings("ignore:this copy is not asynchronous")
@pytest.mark.parametrize("dtype", [np.float16, np.int32])
def test_masks_leave_out_any_elements(run, dtype):
    keep = np.array([True] * 16 + [False] * 16 + [True] * 8 + [False] * 8 + [True, False, False, True] * 4)
    x = numbered(64, dtype)
    loaded, copied, staged = (np.full(64, 7, dtype) for _ in range(3))
    run(masked, x, keep, loaded, copied, staged, grid=1)
    for result, other in ((loaded, -1), (copied, 7), (staged, 0)):
        np.testing.assert_array_equal(result, np.where(keep, x, other))


@ctm.kernel(block=32)
def with_halo(x: cute.Tensor, y: cute.TensorMut, shift: ctm.Int32, asynchronous: ctm.Const):
    tile = cute.shared_tensor(x.dtype, Layout((8, 16), (16, 1)))
    cute.cooperative_copy(x.domain_offset((-1, 4 * shift)).local_tile((8, 16), (0, 0)), tile, asynchronous=asynchronous)
    finish_async()
    ctm.block.sync()
    cute.cooperative_copy(tile, y.local_tile((8, 16), (0, 0)))


@pytest.mark.parametrize("asynchronous", [False, True], ids=["ordinary", "cp.async"])
def test_a_tile_may_start_before_its_tensor(run, asynchronous):
    x, y = numbered((6, 8), np.float32), np.ones((8, 16), np.float32)
    run(with_halo, x, y, -1, asynchronous, grid=1)
    np.testing.assert_array_equal(y, np.pad(x, ((1, 1), (4, 4))))


@ctm.kernel(block=32)
def by_matrices(x: cute.Tensor, held: cute.TensorMut, y: cute.TensorMut, major: ctm.Const):
    holders = cute.MmaSyncAtom(x.dtype).a_layout
    shape = 16, holders.size() // 16
    first, second = (cute.shared_tensor(x.dtype, cute.operand_layout(x.dtype, shape, major)) for _ in (0, 1))
    cute.cooperative_copy(x.local_tile(shape, (0, 0)), first)
    ctm.block.sync()
    values = cute.load_matrix(first, holders, ctm.thread.index())
    held[ctm.thread.index(), None].local_tile(len(values), 0).store(values)
    cute.store_matrix(second, values, holders, ctm.thread.index())
    ctm.block.sync()
    cute.cooperative_copy(second, y.local_tile(shape, (0, 0)))


@pytest.mark.parametrize(("dtype", "major"), [(np.float16, 0), (np.float16, 1), (np.int8, 1), (np.float32, 1)])
def test_ldmatrix_and_stmatrix_follow_the_thread_value_layout(run, dtype, major):
    holders = cute.MmaSyncAtom(dtype).a_layout
    x = numbered((16, holders.size() // 16), dtype)
    held, y = np.zeros((32, x.size // 32), dtype), np.zeros_like(x)
    run(by_matrices, x, held, y, major, grid=1)
    expected = [[x.ravel("F")[holders(lane, value)] for value in range(held.shape[1])] for lane in range(32)]
    np.testing.assert_array_equal(held, expected)
    np.testing.assert_array_equal(y, x)


@ctm.kernel(block=4)
def whole_vectors(x: cute.Tensor, y: cute.TensorMut):
    x, y = x.require_multiple(8), y.require_multiple(8)
    cute.cooperative_copy(x.local_tile(64, 0), y.local_tile(64, 0))


def test_an_extent_that_is_a_known_multiple_needs_no_scalar_tail(run):
    x, y = numbered(40, np.float16), np.zeros(48, np.float16)
    run(whole_vectors, x, y, grid=1)
    np.testing.assert_array_equal(y, padded(x, (48,)))
    ptx = whole_vectors.compile(x, y, arch="sm_120a", backend=run.backend).ptx
    assert not re.search(r"(ld|st)\.global\.[a-z]16", ptx)
    with pytest.raises(ctm.LaunchError, match="axis 0 of `x` must be a multiple of 8"):
        run(whole_vectors, x[:39], y, grid=1)


@ctm.kernel(block=8)
def into_fixed_shape(x: cute.Tensor, y: cute.TensorMut, strides: ctm.Const):
    fixed = cute.make_tensor(y.pointer, Layout((3, 5), strides))
    cute.cooperative_copy(x.local_tile((4, 8), (0, 0)), fixed.local_tile((4, 8), (0, 0)))


def test_an_overhang_that_lies_on_the_next_row_is_no_race(run):
    x, y = numbered((4, 8), np.int32), np.zeros(15, np.int32)
    run(into_fixed_shape, x, y, (5, 1), grid=1)
    np.testing.assert_array_equal(y, x[:3, :5].ravel())
    with pytest.raises(ctm.KernelError, match="twice"):
        run(into_fixed_shape, x, y, (0, 1), grid=1)
