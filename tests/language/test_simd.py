"""The same function on `Simd` in a kernel, on `Simd` over NumPy, and in plain NumPy."""

import operator

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from language.helpers import assert_refused


@ctm.kernel(block=32)
def in_one_warp(function: ctm.Const, x: cute.Tensor, out: cute.TensorMut):
    function(x, out)


def on_both(run, function, x, size):
    on_host, in_kernel = np.full(size, -77, x.dtype), np.full(size, -77, x.dtype)
    function(x, on_host)
    run(in_one_warp, function, x, in_kernel, grid=1)
    np.testing.assert_array_equal(in_kernel, on_host)
    return in_kernel


def everything(v, places):
    """Of a Simd or of a NumPy array."""
    positive = v > 0
    return [
        np.where(positive, v * 3 - 1, 100 // (abs(v) + 1)),
        60 // (places - len(v)),
        v[::-1] ^ np.roll(v, 3),
        v[(places * 7 + v[0]) % len(v)],
        v.cumsum(),
        v - v.sum() + positive.sum(),
        v * v.max() + np.min(v) - v[-1],
        v * 0 + (v == 9).any() + 2 * np.all(v > -9) + 4 * positive.all(),
    ]


@pytest.mark.parametrize("length", [1, 5, 32, 33, 70])
def test_integer_operations(run, length):
    def function(x, out):
        for row, result in enumerate(everything(ctm.Simd.load(x, 0, length), ctm.Simd.iota(length))):
            result.store(out, row * length)

    x = np.random.default_rng(length).integers(-9, 10, length, np.int32)
    expected = np.concatenate(everything(x, np.arange(length)))
    np.testing.assert_array_equal(on_both(run, function, x, 8 * length), expected)


@pytest.mark.parametrize("size", [0, 47, 48, 49, 200])
def test_strip_mined_prefix_sum_agrees_to_the_bit(run, size):
    def prefix_sum(x, out):
        carry, largest = np.float32(0), ctm.Simd.splat(0.0, 48)
        for strip in ctm.strips(x.size, 48):
            values = strip.load(x)
            sums = values.cumsum() + carry
            strip.store(out, sums)
            carry, largest = sums[-1], strip.mask.select(ctm.math.fmax(largest, values), largest)
        ctm.Simd.splat(largest.max(), 1).store(out, x.size)

    x = np.random.default_rng(0).random(size, np.float32)
    out = on_both(run, prefix_sum, x, size + 2)
    np.testing.assert_allclose(out, [*np.cumsum(x), x.max(initial=0), -77], rtol=1e-6)


def test_compaction_by_exclusive_scan_and_scatter(run):
    def keep_odd(x, out):
        values = ctm.Simd.load(x, -2, 45, fill=1)
        odd = values % 2 == 1
        values.scatter(out, odd.to(ctm.Int32).scan(operator.add, initial=0), mask=odd)

    x = np.random.default_rng(1).integers(0, 50, 40, np.int32)
    kept = [1, 1, *x[x % 2 == 1], 1, 1, 1]
    assert on_both(run, keep_odd, x, 45).tolist() == kept + [-77] * (45 - len(kept))


def test_scan_keeps_the_order_of_its_operands(run):
    def fill_forward(x, out):
        values = ctm.Simd.load(x, 0, 40).scan(lambda before, here: ctm.where(here != 0, here, before))
        values.shuffle([0, 39, 20, -7]).store(out, 0)
        ctm.Simd.of([values[x[3]], values.reverse().reduce(operator.or_)]).store(out, 4)

    x = np.zeros(40, np.int32)
    x[[3, 30, 35]] = 32, 2, 4
    assert on_both(run, fill_forward, x, 6).tolist() == [0, 4, 32, 2, 2, 38]


def test_warps_share_the_strips(run):
    @ctm.kernel(block=96)
    def double(x: cute.TensorMut):
        for strip in ctm.strips(x.size, 40, part=ctm.warp.index(), parts=3):
            strip.store(x, strip.load(x) + strip.indices)

    x = np.arange(333, dtype=np.int32)
    run(double, x, grid=1)
    np.testing.assert_array_equal(x, 2 * np.arange(333))


def test_refusals():
    assert_refused(lambda a, b: ctm.Simd.iota(4) + ctm.Simd.iota(5), "others of its length", "Simd")
    assert_refused(lambda a, b: ctm.Simd.iota(a), "positive compile-time integer", "Simd")
    assert_refused(lambda a, b: 1 if ctm.Simd.iota(4) > a else 0, "no single truth value", "Simd")
