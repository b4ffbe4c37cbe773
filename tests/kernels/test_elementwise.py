import math
import operator

import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, normal, poisoned

import ctm_py as ctm
import cute_py as cute
from cute_py.kernels import elementwise


def make_add(tile):
    @ctm.kernel(block=256)
    def add(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut):
        tid = ctm.thread.index_1d()
        t_a = a.zipped_divide(tile).slice(tid)
        t_b = b.zipped_divide(tile).slice(tid)
        t_c = c.zipped_divide(tile).slice(tid)
        if t_a.is_full():
            t_c.store(t_a.load() + t_b.load())
        else:
            for k in range(t_a.base(), a.size):
                c[k] = a[k] + b[k]

    return add


@pytest.mark.parametrize(("tile", "n", "dtype"), [(4, 1003, np.float32), (8, 2005, np.float16)])
def test_the_first_kernel_is_exact(run, tile, n, dtype):
    a, b, c = normal(n, dtype, 1), normal(n, dtype, 2), poisoned(n, dtype)
    run(make_add(tile), a, b, c, grid=1)
    assert c.tobytes() == (a + b).tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16, np.int8, np.uint16, np.int32, np.int64])
def test_every_type_with_a_ragged_tail(run, dtype):
    a, b = (aligned(np.abs(normal(4099, seed=seed)) * 30, dtype) for seed in (1, 2))
    result = elementwise(lambda x, y: x * y + x, a, b, **run.options())
    assert result.dtype == dtype
    assert_same(result, a * b + a)


VIEWS = {
    "transposed": lambda x: x.transpose(2, 0, 1),
    "every other": lambda x: x[:, ::2, ::3],
    "reversed": lambda x: x[::-1, :, ::-1],
    "off by one": lambda x: x[:, :, 1:],
    "one element": lambda x: x[1, 2, 3, ...],
    "empty": lambda x: x[:, :0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides(run, view):
    a, b, whole = normal((3, 6, 20), seed=1), normal((3, 6, 20), seed=2), np.zeros((3, 6, 20), np.float32)
    elementwise(operator.sub, view(a), view(b).copy(), out=view(whole), **run.options())
    wanted = np.zeros_like(whole)
    view(wanted)[...] = view(a) - view(b)
    assert_same(whole, wanted)


def test_broadcasting_and_promotion(run):
    a, row, column = normal((2, 5, 24), np.float16), normal(24), aligned(np.arange(5).reshape(5, 1), np.int32)
    result = elementwise(lambda x, y, z: x * y + z, a, row, column, **run.options())
    assert result.dtype == np.float32
    assert_same(result, a * row + column.astype(np.float32))


def test_the_function_may_branch_loop_and_call_math(run):
    def steps_to_one(n):
        steps = 0
        while n != 1:
            n = 3 * n + 1 if n % 2 else n // 2
            steps += 1
        return steps

    n = np.arange(1, 31, dtype=np.int32)
    assert elementwise(steps_to_one, n, **run.options()).tolist() == [steps_to_one(int(i)) for i in n]
    x = normal(50)
    result = elementwise(lambda v: v if v > 0 else math.exp(v), x, **run.options())
    np.testing.assert_allclose(result, np.where(x > 0, x, np.exp(x)), rtol=1e-6)


def test_a_comparison_gives_booleans(run):
    x = normal(37)
    result = elementwise(lambda v: v > 0, x, **run.options())
    assert result.dtype == np.bool_
    assert_same(result, x > 0)


def test_output_may_overlap_an_input(run):
    x = normal(3000)
    wanted = np.concatenate([x[:1] * 2, x[:-1] * 2 + 1])
    elementwise(lambda v: v * 2, x, out=x, **run.options())
    elementwise(lambda v: v + 1, x[:-1], out=x[1:], **run.options())
    assert_same(x, wanted)


def test_accesses_are_wide_only_where_alignment_is_proved():
    x = normal(64)
    wide, narrow = (ctm.kernels_of(elementwise, operator.neg, view)[0].ptx for view in (x, x[1:]))
    assert "ld.global.v4" in wide or "ld.global.v2.b64" in wide
    assert "ld.global.v" not in narrow


def test_a_new_size_or_an_equal_lambda_does_not_recompile():
    first, second = (ctm.kernels_of(elementwise, lambda v: v + 1, normal(n))[0] for n in (64, 1001))
    assert first is second


def test_a_changed_capture_recompiles():
    x = normal(8)
    for scale in (2.0, 3.0):
        assert_same(elementwise(lambda v, scale=scale: v * scale, x), x * scale)


@pytest.mark.parametrize(
    ("arguments", "out", "message"),
    [
        ((normal(3), normal(4)), None, r"the shapes \(3,\), \(4,\) do not broadcast"),
        ((normal(3), [1, 2, 3]), None, r"`tensors\[1\]` cannot be a tensor: it is a list"),
        ((normal(3), np.ones(3, np.complex64)), None, "complex64 is not an element type"),
        ((normal(3), normal(3)), normal(4), r"`out` has the shape \(4,\)"),
        ((normal(3), normal(3)), np.broadcast_to(normal(3), (3,)), "`out` is read-only"),
    ],
)
def test_bad_arguments_are_named(arguments, out, message):
    with pytest.raises(ctm.LaunchError, match=message):
        elementwise(operator.add, *arguments, out=out)
