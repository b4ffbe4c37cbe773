"""Scalars, tuples and dataclasses as arguments, `DisjointSlice`, and each way to break a launch contract."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *((ctm.Bool, True), (ctm.Int8, -5), (ctm.Uint16, 60000), (ctm.Int64, -(2**40)), (ctm.Float16, -1.5)),
        *((ctm.BFloat16, 3), (ctm.Float64, 0.1), (ctm.Float8E4M3, -0.75), (ctm.Float4E2M1Unpacked, -3)),
    ],
)
def test_scalar_of_each_type(run, dtype, value):
    @ctm.kernel(block=1)
    def keep(x: dtype, out: cute.TensorMut):
        out[0] = x

    out = np.zeros(1)
    run(keep, value, out, grid=1)
    assert out[0] == value
    if dtype.bits < 16:
        with pytest.raises(ctm.LaunchError, match="`x` is 1000, which does not fit"):
            run(keep, 1000, out, grid=1)


class Window(NamedTuple):
    start: ctm.Int32
    stop: ctm.Int32


@dataclasses.dataclass
class Filter:
    window: Window
    weights: tuple[ctm.Float32, ...]
    source: cute.Tensor
    negate: bool = False

    def at(self, k):
        value = sum(weight * self.source[k + tap] for tap, weight in enumerate(self.weights))
        return -value if self.negate else value


@ctm.kernel(block=1)
def filtered(f: Filter, start: tuple[ctm.Float32, ctm.Int32], out: cute.TensorMut):
    while f.window.start < f.window.stop:
        start = start[0] + f.at(f.window.start), start[1] + 1
        f.window = f.window._replace(start=f.window.start + 1)
    out[0], out[1] = start


@dataclasses.dataclass
class BiasedFilter(Filter):
    bias: cute.Tensor | None = None
    gain: ctm.Float32 = 1

    def at(self, k):
        assert type(self.gain) is int
        return Filter.at(self, k) + self.gain * self.bias[k]


def test_only_the_tensors_that_a_subclass_adds_are_run_time_values(run_llvm):
    x, out = np.arange(8, dtype=np.float32), np.zeros(2, np.float32)
    for bias in (x, -x):
        run_llvm(filtered, BiasedFilter(Window(1, 4), (1,), x, bias=bias, gain=2), (0, 0), out, grid=1)
        assert out[0] == (x + 2 * bias)[1:4].sum()


def test_dataclasses_and_tuples_pass_and_live_across_loops(run):
    x, out = np.arange(8, dtype=np.float32), np.zeros(2, np.float32)
    given = Filter(Window(1, 4), (1, 0.5), x, negate=True)
    run(filtered, given, (100, 10), out, grid=1)
    assert out.tolist() == [100 - 6 - 4.5, 13]
    assert given.window == (1, 4)

    other = Filter(Window(0, 2), (2, 0), x, negate=True)
    compiled = filtered.compile(given, (0, 0), out, **run.options())
    assert filtered.compile(other, (1, 1), out, **run.options()) is compiled
    compiled.launch(other, (1, 1), out, grid=1, device=run.device)
    assert out.tolist() == [-1, 3]


def test_annotations_as_text_may_name_local_types(run):
    @dataclasses.dataclass(frozen=True)
    class Scale:
        factor: "ctm.Float32"

    @ctm.kernel(block=1)
    def scale(by: "Scale", x: "cute.TensorMut"):
        x[0] *= by.factor

    x = np.ones(1)
    run(scale, Scale(2.5), x, grid=1)
    assert x[0] == 2.5


def test_disjoint_slice_skips_threads_past_its_end(run):
    @ctm.kernel(block=32)
    def accumulate(x: cute.Tensor, out: ctm.DisjointSlice):
        index = ctm.ThreadIndex()
        out[index] += 1
        if index in out:
            out[ctm.thread.index_1d()] *= x[index.get()]

    whole = np.ones(64, np.int32)
    run(accumulate, np.arange(45, dtype=np.int32), whole[:45], grid=2)
    assert whole.tolist() == [*range(0, 90, 2), *[1] * 19]


@ctm.kernel(block=(8, 4))
def number(out: ctm.DisjointSlice):
    row, column = ctm.thread.index_2d()
    out[row, column] = 100 * row + column


def test_disjoint_slice_in_two_dimensions(run):
    out = np.zeros((6, 11), np.int32)
    run(number, out, grid=(2, 2))
    np.testing.assert_array_equal(out, 100 * np.arange(6)[:, None] + np.arange(11))


@pytest.mark.parametrize(
    "index",
    [
        lambda: 0,
        lambda: ctm.thread.index_1d() // 2,
        lambda: ctm.thread.index(),
        lambda: ctm.thread.index_2d()[1],
        lambda: ctm.ThreadIndex(2),
        lambda: ctm.warp.shuffle(ctm.thread.index_1d(), 0),
        lambda: ctm.thread.index_1d() if ctm.thread.index() else 1,
    ],
)
def test_disjoint_slice_refuses_any_other_index(index):
    @ctm.kernel(block=32)
    def write(out: ctm.DisjointSlice):
        out[index()] = 1

    with pytest.raises(ctm.KernelError, match=r"(?s)not the thread's own index.*out\[index\(\)\] = 1"):
        write.trace(np.zeros(32))


@ctm.kernel(block=32, cluster=2)
def strict(a: cute.Tensor, out: cute.TensorMut, count: ctm.Int32):
    ctm.require_tensor(a, dtype=(ctm.Float32, ctm.Float16), shape=(None, 8), alignment=16)
    ctm.require_tensor(out, shape=(a.shape[0], None))
    ctm.require(a.shape == out.shape and 0 <= count <= a.size, "`count` must lie within `a`, which has `out`'s shape")
    if ctm.thread.index_1d() == 0:
        out[0, 0] = 1


@ctm.kernel(block=32)
def shift(a: cute.Tensor, out: ctm.DisjointSlice):
    out[ctm.thread.index_1d()] = 1


def floats(*shape):
    return np.zeros(shape, np.float32)


def launch_strict(a=None, out=None, count=0, **options):
    a, out = (floats(4, 8) if array is None else array for array in (a, out))
    strict.launch(a, out, count, **{"grid": 2, **options})
    return out


def on_device(ordinal):
    return ctm.as_array_view(floats(4, 8))._replace(device=ordinal)


FILTER, ROW = Filter(Window(0, 0), (), floats(1)), floats(64)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda: launch_strict(a=np.zeros((4, 8))), "`a` must hold Float32 or Float16, not Float64"),
        (lambda: launch_strict(a=np.zeros((4, 8), np.complex64)), "`a` cannot be a tensor: complex64"),
        (lambda: launch_strict(a=[1.0]), "`a` cannot be a tensor"),
        (lambda: launch_strict(a=floats(32)), "`a` must have 2 axes, not 1"),
        (lambda: launch_strict(a=floats(4, 12)), r"axis 1 of `a` must have the extent 8 .*`a` is \(4, 12\)"),
        (lambda: launch_strict(out=floats(5, 8)), r"axis 0 of `out` must have the extent a.shape\[0\]"),
        (lambda: launch_strict(a=floats(33)[1:].reshape(4, 8)), "`a` must be multiples of 16 bytes"),
        (lambda: launch_strict(a=floats(4, 9)[:, :8]), "`a` must be multiples of 16 bytes"),
        (lambda: launch_strict(count=33), "`count` must lie within `a`.*`count` is 33"),
        (lambda: launch_strict(out=floats(4, 4)), "which has `out`'s shape"),
        (lambda: launch_strict(count=2**31), "`count` is 2147483648, which does not fit"),
        (lambda: launch_strict(count=1.5), "`count` must be an integer"),
        (lambda: launch_strict(out=np.broadcast_to(floats(4, 8), (4, 8))), "`out` is read-only"),
        (lambda: launch_strict(out=np.lib.stride_tricks.as_strided(ROW, (4, 8), (16, 4))), "`out` overlaps itself"),
        (lambda: launch_strict(a=on_device(0)), "`a`.*`out`"),
        (lambda: launch_strict(a=on_device(0), out=on_device(1)), "`a`.*`out`"),
        (lambda: launch_strict(block=64), "needs blocks of 32"),
        (lambda: launch_strict(block=2048), "exceeds the limit of 1024"),
        (lambda: launch_strict(grid=3), "not a whole number of clusters"),
        (lambda: launch_strict(grid=(2, 65536)), "exceeds the limit"),
        (lambda: launch_strict(grid=-2), "the grid must be"),
        (lambda: launch_strict(grid=None), "needs `grid=`"),
        (lambda: shift.compile(ROW, floats(4)).launch(np.zeros(4), floats(4), grid=1), "`a` holds f64"),
        (lambda: shift.launch(ROW[1:], ROW[:-1], grid=2), "`out` is a DisjointSlice, but shares memory with `a`"),
        (lambda: shift.launch(ROW, floats(4), grid=(1, 2)), "`out` is a 1-D DisjointSlice.* along y"),
        (lambda: number.launch(floats(4, 4), grid=(1, 1, 2)), "`out` is a 2-D DisjointSlice.* along z"),
        (lambda: filtered.launch((1, 2), (0, 0), ROW, grid=1), "`f` must be a Filter, not tuple"),
        (lambda: filtered.launch(FILTER, (0,), ROW, grid=1), "`start` must have 2 items, not 1"),
        (lambda: filtered.launch(FILTER, (0, "1"), ROW, grid=1), r"`start\[1\]` must be an integer"),
    ],
)
def test_broken_contract_is_a_launch_error(launch, message):
    with pytest.raises(ctm.LaunchError, match=message):
        launch()


def test_kept_contract_launches_and_an_empty_grid_does_not(run):
    assert launch_strict(count=32, **run.options())[0, 0] == 1
    assert launch_strict(grid=0, **run.options())[0, 0] == 0
