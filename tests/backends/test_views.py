"""The backends agree on views of every kind, though NVIDIA's compiler does its own layout algebra."""

import re
from collections import Counter

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from cute_ir.types.dtypes import DTYPES
from cute_py import ComposedLayout, Layout, Swizzle

pytestmark = pytest.mark.cutlass


@ctm.kernel(block=1)
def visit(source: cute.Tensor, target: cute.TensorMut, seen: cute.TensorMut, i: ctm.Int32, cut: ctm.Const):
    """Reads and writes one tile, whole and by elements. Row 0 of `seen` and row 1 must come out equal."""
    tile, written = cut(source, i), cut(target, i)
    values = tile.load()
    seen[0, None].compose(tile.size).store(values)
    written.store(values)
    for k in ctm.runtime_range(tile.size, unroll=1):
        seen[1, k] = tile[k]
    written[i % tile.size] = tile[0]


def relaid(layout, first=0):
    return lambda tensor, i: cute.make_tensor(tensor.pointer + first, layout)


def whole(array):
    return array


# By name: how the argument is cut from a 32 × 48 array, and how the kernel cuts its tile.
CUTS = {
    "tile of a matrix": (whole, lambda t, i: t.local_tile((2, 8), (i, i + 1))),
    "tile by one index": (whole, lambda t, i: t.zipped_divide((4, 4)).slice(i + 9)),
    "transposed": (whole, lambda t, i: t.T.local_tile((8, 2), (1, i))),
    "flat divide": (whole, lambda t, i: t.flat_divide((2, 4))[None, None, i, 3]),
    "tiled divide": (whole, lambda t, i: t.tiled_divide((2, 4))[None, 2, i]),
    "one mode divided": (whole, lambda t, i: t.logical_divide((None, 8))[i, (None, 2)]),
    "nested tiler": (whole, lambda t, i: t.zipped_divide((Layout((2, 2), (1, 4)), Layout(4, 2))).slice(i + 20)),
    "composition": (whole, lambda t, i: t.compose((Layout(3, 2), Layout((4, 2), (1, 16))))),
    "run-time tiler": (whole, lambda t, i: t.zipped_divide((2, i))[(None, 1), (2, 3)]),
    "unaligned": (lambda a: a[:, 1:], lambda t, i: t.local_tile((2, 4), (i, 1))),
    "run-time strides": (lambda a: a[::2, ::3], lambda t, i: t.local_tile((2, 3), (i, 2))),
    "run-time negative strides": (lambda a: a[::-1, ::-2], lambda t, i: t.local_tile((3, 2), (i, i))),
    "negative rows": (lambda a: a[::-1], lambda t, i: t.zipped_divide((2, 4)).slice(i + 16)),
    "rank 3": (lambda a: a.reshape(4, 8, 48), lambda t, i: t.local_tile((2, 1, 4), (1, i, 2))),
    "static nested": (whole, relaid(Layout(((2, 2), (2, 3)), ((1, 16), (2, 48))))),
    "static negative": (whole, relaid(Layout((4, 3), (1, -8)), 64)),
    "static reversed": (whole, relaid(Layout(8, -1), 16)),
    "stride 0": (whole, relaid(Layout((3, 4, 2), (0, 1, 8)))),
    "all strides 0": (whole, relaid(Layout((2, 2), (0, 0)), 5)),
    "overlapping": (whole, relaid(Layout((4, 3), (1, 2)))),
    "access across modes": (whole, relaid(Layout((2, 4, 3), (16, 3, 1)))),
    "one element": (whole, relaid(Layout(1, 0), 7)),
    "nested slice": (
        whole,
        lambda t, i: relaid(Layout((4, (2, 3, 2)), (1, (4, 48, 16))))(t, i)[None, i + 4],
    ),
    "static composition": (
        whole,
        lambda t, i: relaid(Layout((6, 8), (48, 1)))(t, i).compose(Layout((4, 3), (6, 2))),
    ),
    "ragged static divide": (whole, lambda t, i: relaid(Layout(10, 3))(t, i).zipped_divide(4).slice(i - 1)),
    "stride from a scalar": (whole, lambda t, i: cute.make_tensor(t.pointer, Layout((4, 2), (1, i * 4)))),
}


def accesses(ptx):
    """How many global loads and stores there are of each width in bits."""
    found = re.findall(r"(ld|st)\.global(?:\.v(\d))?\.\w(\d+)", ptx)
    return Counter((kind, int(count or 1) * int(bits)) for kind, count, bits in found)


def check_visit(agree, dtype, argument, cut):
    def arguments():
        numbers = np.arange(1, 32 * 48 + 1).reshape(32, 48)
        codes = numbers % 2 if dtype == np.bool_ else numbers % 15  # valid in every type of one byte
        source = codes.astype(np.uint8).view(dtype) if np.dtype(dtype).itemsize == 1 else numbers.astype(dtype)
        return [argument(source), argument(np.zeros_like(source)), np.zeros((2, 32), source.dtype), 3, cut]

    (_, target, seen, *_), _ = agree(visit, arguments)
    assert any(seen.tobytes()) and any(target.tobytes())
    assert seen[0].tobytes() == seen[1].tobytes()


@pytest.mark.parametrize("name", CUTS)
def test_views(agree, name):
    check_visit(agree, np.float32, *CUTS[name])


@pytest.mark.parametrize("dtype", [name for name, dtype in DTYPES.items() if dtype.bits != 4])
def test_element_types(agree, dtype):
    check_visit(agree, DTYPES[dtype].numpy, whole, lambda t, i: t.local_tile((2, 16), (i, 1)))


@ctm.kernel(block=1)
def move(source: cute.Tensor, target: cute.TensorMut, i: ctm.Int32, cut: ctm.Const):
    cut(target, i).store(cut(source, i).load())


@pytest.mark.parametrize(
    ("name", "dtype", "bits", "count"),
    [
        ("tile of a matrix", np.float32, 128, 4),
        ("tile of a matrix", np.float16, 128, 2),
        ("tile of a matrix", np.int8, 64, 2),
        ("unaligned", np.float32, 32, 8),
        ("stride 0", np.float32, 128, 2),
        ("access across modes", np.float32, 128, 6),
    ],
)
@pytest.mark.parametrize("backend", ["llvm", "cutlass-mlir"])
def test_accesses_are_as_wide_as_proved(backend, name, dtype, bits, count):
    argument, cut = CUTS[name]
    array = argument(np.zeros((32, 48), dtype))
    ptx = move.compile(array, array, 0, cut, arch="sm_90a", backend=backend).ptx
    assert accesses(ptx) == {("ld", bits): count, ("st", bits): count}


def test_the_last_of_overlapping_stores_wins(agree):
    @ctm.kernel(block=1)
    def overlap(out: cute.TensorMut, step: ctm.Int32):
        cute.make_tensor(out.pointer, Layout((2, 4), (step, 1))).store(range(8))
        cute.make_tensor(out.pointer + 8, Layout((2, 4), (0, 1))).store(range(8))

    (out, _), _ = agree(overlap, lambda: [np.zeros(12, np.int32), 1])
    assert out.tolist() == [0, 2, 4, 6, 7, 0, 0, 0, 1, 3, 5, 7]


@pytest.mark.parametrize(
    ("dtype", "swizzle", "offset"),
    [
        (np.float16, Swizzle(3, 3, 3), 0),
        (np.float32, Swizzle(2, 2, 3), 0),
        (np.float32, Swizzle(3, 0, 5), 0),
        (np.int8, Swizzle(2, 2, 4), 8),
        (np.float32, Swizzle(2, 1, -3), 0),
    ],
)
def test_swizzled_shared_memory(agree, dtype, swizzle, offset):
    layout = ComposedLayout(swizzle, offset, Layout((8, 64), (64, 1)))

    @ctm.kernel(block=32)
    def stage(source: cute.Tensor, raw: cute.TensorMut, back: cute.TensorMut):
        t = ctm.thread.index()
        memory = cute.shared_tensor(source.dtype, 1024, alignment=1024)
        memory.zipped_divide(32).slice(t).store(0)
        ctm.block.sync()
        shared = cute.make_tensor(memory.pointer, layout)
        shared.zipped_divide((2, 8)).slice(t).store(source.local_tile((2, 8), (t % 4, t // 4)).load())
        ctm.block.sync()
        raw.zipped_divide(32).slice(t).store(memory.zipped_divide(32).slice(t).load())
        for row in range(8):
            back[row, t] = shared[row, t]
            back[row, t + 32] = shared[None, t + 32][row]

    numbers = (np.arange(512).reshape(8, 64) % 127 + 1).astype(dtype)
    (_, raw, back), _ = agree(stage, lambda: [numbers, np.zeros(1024, dtype), np.zeros_like(numbers)])
    np.testing.assert_array_equal(back, numbers)
    np.testing.assert_array_equal(raw[[[layout(m, n) for n in range(64)] for m in range(8)]], numbers)


def test_register_tensors(agree):
    @ctm.kernel(block=1)
    def transpose(source: cute.Tensor, out: cute.TensorMut):
        registers = cute.register_tensor(source.dtype, Layout((4, 6), (6, 1)))
        registers.store(source.compose(24).load())
        registers[1, 2] = registers[3, 5]
        out.compose(24).store(registers.T.load())

    numbers = np.arange(24, dtype=np.float16)
    (_, out), compiled = agree(transpose, lambda: [numbers, np.zeros_like(numbers)])
    expected = numbers.reshape(6, 4).copy()
    expected[2, 1] = 23
    np.testing.assert_array_equal(out, expected.T.ravel())
    assert compiled.resources.stack_bytes == 0


FAR = (1 << 32) + 64


@pytest.mark.parametrize(
    "cut",
    [
        lambda t, i: t.zipped_divide(4).slice(i + FAR // 4 - 3),
        lambda t, i: t.zipped_divide(4).slice(FAR // 4),
        lambda t, i: t.zipped_divide(1 << 20)[None, i + 4093].zipped_divide(4).slice(16),
        lambda t, i: cute.make_tensor(t.pointer, Layout((4, i + 2), (1, FAR // 4)))[None, i + 1],
        lambda t, i: cute.make_tensor(t.pointer, Layout((4, 5), (1, i + FAR // 4 - 3)))[None, 4],
        lambda t, i: cute.make_tensor(t.pointer, Layout((4, 5), (1, FAR // 4)))[None, i + 1],
        lambda t, i: cute.make_tensor(t.pointer, Layout((4, (2, i)), (1, (8, FAR // 2))))[None, i + 1],
    ],
)
@pytest.mark.parametrize("device", ["sim"])  # a GPU run would copy all 4 GiB
def test_offsets_beyond_32_bits(run, cut):
    @ctm.kernel(block=1)
    def fetch(source: cute.Tensor, out: cute.TensorMut, i: ctm.Int32):
        tile = cut(source, i)
        out.compose(4).store(tile.load())
        out[4] = tile[i]

    source, out = np.zeros(FAR + 64, np.int8), np.zeros(5, np.int8)  # pages that nothing touches take no memory
    source[FAR : FAR + 4] = 1, 2, 3, 4
    run(fetch, source, out, 3, grid=1, simulator={"check": False})
    assert out.tolist() == [1, 2, 3, 4, 4]


def test_a_slice_past_the_end_keeps_its_guard(agree):
    @ctm.kernel(block=32)
    def guarded(out: cute.TensorMut):
        t = ctm.thread.index()
        tile = cute.make_tensor(out.pointer, Layout((2, (2, 3)), (1, (2, 8))))[None, t - 2]
        if 2 <= t < 8:
            tile.store(t)

    (out,), _ = agree(guarded, lambda: [np.zeros(256, np.int32)])
    assert np.flatnonzero(out).tolist() == [0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19]


def test_packed_4_bit_elements(agree):
    @ctm.kernel(block=1)
    def unpack(source: cute.Tensor, out: cute.TensorMut, i: ctm.Int32):
        halves = cute.make_tensor(source.pointer.recast(ctm.Float4E2M1), 32)
        out.compose(8).store(halves.zipped_divide(8).slice(i).load())
        out[8] = halves[i + 2]

    codes = np.tile(np.array([0x10, 0x32, 0x54, 0x76], np.uint8), 4)
    (_, out, _), _ = agree(unpack, lambda: [codes, np.zeros(9, np.float32), 1], "sm_90a")
    assert out.tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6, 1.5]
