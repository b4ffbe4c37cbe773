"""The epilogues that models use, fp8 in and out, and sums that rounding could make depend on their order."""

import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, normal, small_integers
from ml_dtypes import float4_e2m1fn, float8_e4m3fn, float8_e5m2

import ctm_py as ctm
from cute_py.kernels import gelu, gemm, silu


@pytest.fixture(params=["sm_90a", "sm_100a", "sm_120a"])
def options(request, run_llvm):
    return run_llvm.options(request.param)


def operands(dtype, k=48):
    a, b = small_integers((40, k), dtype, 1), small_integers((80, k), dtype, 2).T
    return a, b, a.astype(np.float64) @ b.astype(np.float64)


def test_bias_and_gelu(options):
    (a, b, product), bias = operands(BF16), normal(80)
    result = gemm(a, b, lambda total, shift: gelu(total / 16 + shift), bias, out_dtype="f32", **options)
    x = product / 16 + bias
    wanted = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    np.testing.assert_allclose(result, wanted, rtol=1e-3, atol=2e-3)  # the hardware's tanh has 11 bits


def test_swiglu(options):
    (a, b, up), gate = operands(BF16), small_integers((80, 48), BF16, 3).T
    result = gemm(a, b, lambda total, opening: total * silu(opening / 16), gate=gate, out_dtype="f32", **options)
    opening = a.astype(np.float64) @ gate.astype(np.float64) / 16
    np.testing.assert_allclose(result, up * opening / (1 + np.exp(-opening)), rtol=1e-5)


@pytest.mark.parametrize(("dtype", "fast"), [(float8_e4m3fn, False), (float8_e4m3fn, True), (float8_e5m2, False)])
def test_fp8_with_a_scale_for_each_row_and_column(options, dtype, fast):
    a, b, product = operands(dtype, 272)
    rows, columns = (aligned(2 ** small_integers(shape, np.float32, 3)) for shape in ((40, 1), 80))
    result = gemm(a, b, lambda total, r, c: total * r * c, rows, columns, fast_accumulation=fast, **options)
    assert result.dtype == BF16
    assert_same(result, product * rows * columns)


def test_only_fast_accumulation_leaves_fp8_sums_to_the_tensor_cores():
    a, b, _ = operands(float8_e4m3fn, 272)
    (promoted,), (fast,) = (ctm.kernels_of(gemm, a, b, fast_accumulation=f, arch="sm_90a") for f in (False, True))
    assert "FADD" in promoted.sass and "FADD" not in fast.sass


@pytest.mark.parametrize("dtype", [float8_e4m3fn, float8_e5m2, float4_e2m1fn])
def test_quantising(options, dtype):
    a, b, product = operands(BF16)
    result = gemm(a, b, lambda total, scale: total * scale, np.float32([0.125]), out_dtype=dtype, **options)
    assert result.dtype == dtype
    assert_same(result, product / 8)


def test_a_split_sum_is_the_same_from_run_to_run(run_llvm):
    a, b = normal((40, 8200), BF16, 1), normal((24, 8200), BF16, 2).T
    options = {"out_dtype": "f32", **run_llvm.options("sm_90a")}
    assert len(ctm.kernels_of(gemm, a, b, **options)) == 2
    orders = [{"simulator": {"seed": seed}} if run_llvm.device != "gpu" else {} for seed in (1, 2)]
    first, second = (gemm(a, b, **options, **order) for order in orders)
    assert_same(first, second)
    np.testing.assert_allclose(first, a.astype(np.float64) @ b.astype(np.float64), atol=0.01)
