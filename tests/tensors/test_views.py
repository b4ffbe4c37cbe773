"""Views of tensors with run-time extents, their coordinates, and the checks of debug=True."""

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from cute_py import Layout
from cute_sim import SimulationError

X = np.arange(1, 1 + 7 * 10, dtype=np.int32).reshape(7, 10)
PADDED = np.pad(X, ((0, 9), (0, 6)))
CUBE = np.arange(1, 1 + 3 * 7 * 10, dtype=np.int32).reshape(3, 7, 10)


@ctm.kernel(block=1)
def gather(x: cute.Tensor, values: cute.TensorMut, places: cute.TensorMut, one: ctm.Int32, cut: ctm.Const):
    """Writes a tile's elements, and for each the index that its coordinate has in `x`."""
    tile = cut(x, one)
    values.local_tile(tile.size, 0).store(tile.load(tile.in_bounds()))
    index = 0
    for extent, along in zip(x.shape, tile.coordinates().load(), strict=True):
        index = index * extent + along
    places.local_tile(tile.size, 0).store(index.broadcast_to(tile.shape))
    values[-1] = tile.is_full()


CUTS = {
    "logical_divide": (X, lambda x, i: x.logical_divide((2, 4))[(None, i), (None, i)], X[2:4, 4:8]),
    "zipped_divide": (X, lambda x, i: x.zipped_divide((4, 4)).slice(4 + i), PADDED[4:8, 8:12]),
    "tiled_divide": (X, lambda x, i: x.tiled_divide((2, 8))[None, 2, i], PADDED[4:6, 8:16]),
    "flat_divide": (X, lambda x, i: x.flat_divide((3, 5))[:, :, i, i], X[3:6, 5:10]),
    "a strided tiler": (X, lambda x, i: x.local_tile((Layout(2, 2), 3), (i, i)), X[1:4:2, 3:6]),
    "local_tile": (X, lambda x, i: x.local_tile((4, 4), (i, None))[:, :, i], PADDED[4:8, 4:8]),
    "local_partition": (
        X,
        lambda x, i: x.local_tile((4, 12), (0, 0)).local_partition(Layout((2, 4), (4, 1)), 5 + i),
        PADDED[1:4:2, 2:12:4],
    ),
    "transposed": (X, lambda x, i: x.T.local_tile((4, 2), (2, i)), PADDED.T[8:12, 2:4]),
    "before the start": (X, lambda x, i: x.domain_offset((-i, 1)).local_tile((2, 2), (0, 0)), [[0, 0], X[0, 1:3]]),
    "a matrix of a cube": (CUBE, lambda x, i: x[i, :, :].local_tile((2, 5), (2, 1)), CUBE[1, 4:6, 5:]),
    "grouped modes": (CUBE, lambda x, i: x.local_tile((2, 2, 3), (0, i, i)).group_modes(0, 2), CUBE[:2, 2:4, 3:6]),
    "broadcast": (
        X[:, 0],
        lambda x, i: x.unsqueeze(1).broadcast_to((x.size, 9)).local_tile((4, 3), (i, i)),
        PADDED[4:8, [0, 0, 0]],
    ),
}


@pytest.mark.parametrize("name", CUTS)
def test_a_tile_has_the_right_elements_coordinates_and_bounds(run, name):
    x, cut, expected = CUTS[name]
    expected = np.ravel(expected, "F")
    values, places = np.zeros(expected.size + 1, np.int32), np.zeros(expected.size, np.int32)
    run(gather, x, values, places, 1, cut, grid=1, debug=True)
    np.testing.assert_array_equal(values, [*expected, expected.all()])
    np.testing.assert_array_equal(x.ravel()[places[expected > 0]], expected[expected > 0])


@ctm.kernel(block=8)
def some_rows(x: cute.Tensor, y: cute.TensorMut, start: ctm.Int32, length: ctm.Int32):
    cute.cooperative_copy(x.narrow(0, start, length).local_tile((4, 8), (0, 0)), y.local_tile((4, 8), (0, 0)))


def test_tiles_clip_at_a_narrowed_edge(run):
    for start, length in [(2, 3), (5, 9), (1, 0), (8, 2)]:
        y, rows = np.ones((4, 8), np.int32), X[start : start + length, :8]
        run(some_rows, X, y, start, length, grid=1)
        np.testing.assert_array_equal(y, np.pad(rows, ((0, 4 - len(rows)), (0, 0))))


@ctm.kernel(block=8)
def upper_left(y: cute.TensorMut, rows: ctm.Int32, columns: ctm.Int32):
    mine = y.local_tile((8, 8), (0, 0)).local_partition((4, 2), ctm.thread.index())
    places = cute.identity_tensor((8, 8)).local_partition((4, 2), ctm.thread.index())
    mine.store(1, cute.elem_less(places, (rows, columns)))


def test_an_identity_tensor_makes_a_predicate(run):
    y = np.zeros((8, 8), np.int32)
    run(upper_left, y, 3, 6, grid=1)
    np.testing.assert_array_equal(y, np.pad(np.ones((3, 6)), ((0, 5), (0, 2))))


@ctm.kernel(block=1)
def recasting(x: cute.Tensor, bytes_: cute.TensorMut, words: cute.TensorMut):
    narrow = x.recast(ctm.Uint8)
    for column in range(narrow.shape[1]):
        bytes_[column] = narrow[-1, column]
    tile = cute.shared_tensor(x.dtype, cute.operand_layout(x.dtype, (8, 16)))
    cute.copy(x.local_tile((8, 16), (0, 0)), tile)
    cute.copy(tile[5, :].recast(ctm.Uint64), words[0, :].local_tile(4, 0))
    words[1, :].local_tile(4, 0).store(x[2, :].local_tile(16, 0).load().recast(ctm.Uint64))
    cute.copy(x.recast(ctm.Uint64)[3, :].local_tile(4, 0), words[2, :].local_tile(4, 0))


def test_recast_shows_the_same_bits(run):
    x = np.random.default_rng(0).standard_normal((8, 16)).astype(np.float16)
    bytes_, words = np.zeros(32, np.uint8), np.zeros((3, 4), np.uint64)
    run(recasting, x, bytes_, words, grid=1)
    np.testing.assert_array_equal(bytes_, x[-1].view(np.uint8))
    np.testing.assert_array_equal(words, x.view(np.uint64)[[5, 2, 3]])
    with pytest.raises(ctm.LaunchError, match="multiple of 4"):
        run(recasting, x[:, :15], bytes_, words, grid=1)


@ctm.kernel(block=1)
def computed(x: cute.Tensor, y: cute.TensorMut, function: ctm.Const):
    y.local_tile((4, 6), (0, 0)).store(function(x.local_tile((4, 6), (0, 0)).load()))


def in_registers_again(x):
    registers = cute.in_registers(x)
    registers[1, :] = registers[2, :].load() * 2
    registers[0, -1] = 9
    return registers.load()


def in_numpy_again(x):
    x = x.copy()
    x[1], x[0, -1] = x[2] * 2, 9
    return x


FUNCTIONS = {
    "arithmetic": (lambda x: (3 - x) * x / 4 + abs(-x), lambda x: (3 - x) * x / 4 + abs(x)),
    "integers": (lambda x: x.to(ctm.Int32) // 3 ^ 5, lambda x: x.astype(np.int32) // 3 ^ 5),
    "where": (lambda x: cute.where((x > 0) & ~(x > 7), x, -1), lambda x: np.where((x > 0) & (x <= 7), x, -1)),
    "conversion": (lambda x: (x / 7).to(ctm.Float16), lambda x: (x / 7).astype(np.float16)),
    "whole": (lambda x: x - x.reduce(max), lambda x: x - x.max()),
    "rows": (lambda x: x * x.reduce(min, keep=(None, 0)), lambda x: x * x.min(1, keepdims=True)),
    "outer": (
        lambda x: x.reduce(max, keep=(0, None)) - x[:, 2].reshape((4, 1)),
        lambda x: x.max(0, keepdims=True) - x[:, 2:3],
    ),
    "a store broadcasts": (lambda x: x.reduce(max, keep=(0, None)), lambda x: np.tile(x.max(0), (4, 1))),
    "registers": (in_registers_again, in_numpy_again),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_fragments_compute_as_numpy_does(run, name):
    x = np.random.default_rng(1).permutation(np.arange(-12, 12, dtype=np.float32)).reshape(4, 6)
    y, (function, reference) = np.zeros_like(x), FUNCTIONS[name]
    run(computed, x, y, function, grid=1)
    np.testing.assert_array_equal(y, reference(x))


@ctm.kernel(block=1)
def indexed(x: cute.TensorMut, index: ctm.Int32, access: ctm.Const):
    access(x, index)


def through_a_branch(x, i):
    row = x[i, :] if i > 2 else x[0, :]
    row[0] = 1


# Each with its last good index. The next one still lies inside the allocation.
STRAYS = {
    "past a row": (lambda x, i: x[2, i], 7),
    "before a row": (lambda x, i: x.__setitem__((2, 3 - i), 0), 3),
    "past a tile": (lambda x, i: x.local_tile((2, 4), (0, 0))[0, i], 3),
    "a slice of a tile": (lambda x, i: x.local_tile((2, 4), (0, 0))[i, :].load(), 1),
    "a tile that overhangs": (lambda x, i: x.local_tile((1, 3), (0, i)).fill(0), 1),
    "a wrong mask": (lambda x, i: x[0, :].local_tile(6, 1).load(cute.identity_tensor(6).load()[0] <= i), 1),
    "shared memory": (lambda x, i: cute.shared_tensor(x.dtype, (4, 4))[i, :].local_tile(2, 0).fill(0), 3),
    "an atomic": (lambda x, i: ctm.atomic.add(x, (1, i), 1), 7),
    "through a branch": (through_a_branch, 5),
}


@pytest.mark.parametrize("name", STRAYS)
def test_debug_traps_an_index_outside_its_own_view(name, backend):
    access, last = STRAYS[name]
    x = np.zeros((8, 10), np.int32)[:6, :8]
    indexed.launch(x, last, access, grid=1, debug=True, backend=backend)
    with pytest.raises(SimulationError) as caught:
        indexed.launch(x, last + 1, access, grid=1, debug=True, backend=backend)
    assert caught.value.kind == "trap"
    assert "trap" not in indexed.compile(x, 0, access, arch="sm_120a", backend=backend).ptx


@ctm.kernel(block=32)
def as_stored(x: cute.Tensor, y: cute.TensorMut, layout: ctm.Const):
    ring = cute.shared_tensor(x.dtype, cute.staged_layout(layout, 2))
    cute.cooperative_copy(x.local_tile((32, 32), (0, 0)), ring[:, :, ctm.block.index()])
    ctm.block.sync()
    stored = cute.make_tensor(ring.pointer, (1024, 2))[:, ctm.block.index()]
    cute.cooperative_copy(stored, y.local_tile(1024, ctm.block.index()))


@pytest.mark.parametrize("swizzle", [(5, 0, 5), (3, 2, 3), (2, 2, -3)])
def test_any_swizzle_places_elements_as_its_layout_says(run, swizzle):
    layout = cute.ComposedLayout(cute.Swizzle(*swizzle), 0, Layout((32, 32), (32, 1)))
    x, y = np.arange(1024, dtype=np.int32).reshape(32, 32), np.zeros(2048, np.int32)
    run(as_stored, x, y, layout, grid=2)
    places = [[layout(row, column) for column in range(32)] for row in range(32)]
    np.testing.assert_array_equal(y.reshape(2, 1024)[:, places], [x, x])
