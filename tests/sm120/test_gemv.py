"""A block-scaled matrix times a vector."""

import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, poisoned, small_integers
from block_formats import in_chunks, packed, random_matrix

import ctm_py as ctm
from cute_py.kernels import BlockScaled, gemv


@pytest.mark.parametrize(
    ("arch", "name", "of_x"), [("sm_100a", "nvfp4", "nvfp4"), ("sm_120a", "mxfp4", None), ("sm_90a", "nvfp4", None)]
)
def test_ragged_rows_and_several_runs_for_each_thread(run, arch, name, of_x):
    a, exact = random_matrix((133, 2144), name, 1)
    x, values = random_matrix((1, 2144), of_x, 2) if of_x else (small_integers(2144, BF16),) * 2
    out = poisoned(133, np.float32)
    assert_same(gemv(a, x, out=out, **run.options(arch)), exact @ values.astype(np.float64).ravel())
    (kernel,) = ctm.kernels_of(gemv, a, x, out=out, arch=arch, backend=run.backend)
    assert (kernel.resources.spill_bytes, kernel.resources.stack_bytes, kernel.warnings) == (0, 0, ())
    assert kernel.sass.count("LDG.E.128") >= 5 and ("E2M1" in kernel.sass) == (arch != "sm_90a")


def test_tensor_scales_come_before_the_epilogue_in_rows_of_odd_blocks(run_llvm):
    (a, exact_a), (x, exact_x) = random_matrix((37, 48), "nvfp4", 1, 0.5), random_matrix((1, 48), "nvfp4", 2, 8)
    bias = small_integers(37, np.float32)
    result = gemv(a, x, lambda total, extra: max(total + extra, 0), bias, **run_llvm.options())
    assert result.dtype == BF16
    assert_same(result, np.maximum(exact_a @ exact_x[0] + bias, 0))


def test_the_largest_and_the_smallest_products_add_exactly(run_llvm):
    values = np.float32([[6] * 30 + [0.5] * 2]).astype(ml_dtypes.float4_e2m1fn)
    a = BlockScaled(packed(values), in_chunks(np.ones((1, 1), ml_dtypes.float8_e8m0fnu)), "mxfp4")
    assert gemv(a, a, out_dtype="f32", **run_llvm.options()).tolist() == [1080.5]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
def test_every_code_in_every_place_of_a_word(run_llvm, arch):
    values = (np.add.outer(np.arange(16), np.arange(32)) % 16).astype(np.uint8).view(ml_dtypes.float4_e2m1fn)
    a = BlockScaled(packed(values), in_chunks(np.ones((16, 1), ml_dtypes.float8_e8m0fnu)), "mxfp4")
    x = aligned([*4 ** np.arange(8), *[0] * 24], np.float32)
    assert_same(gemv(a, x, **run_llvm.options(arch)), values.astype(np.float64) @ x)


def test_fp8_by_fp4(run_llvm):
    (a, exact_a), (x, exact_x) = random_matrix((9, 96), "mxfp8", 1), random_matrix((1, 96), "mxfp4", 2)
    assert_same(gemv(a, x, **run_llvm.options()), exact_a @ exact_x[0])


def test_the_output_may_be_the_vector(run_llvm):
    (a, exact), x = random_matrix((64, 64), "mxfp4", 1), small_integers(64, np.float32)
    wanted = exact @ x
    assert_same(gemv(a, x, out=x, **run_llvm.options()), wanted)


@pytest.mark.parametrize(("n", "k"), [(0, 32), (8, 0)])
def test_empty_sizes(run_llvm, n, k):
    a, x = random_matrix((n, k), "mxfp4", 1)[0], aligned(np.ones(k), BF16)
    assert_same(gemv(a, x, out=poisoned(n, BF16), **run_llvm.options()), np.zeros(n))


def test_bad_arguments_are_named():
    a, x = random_matrix((8, 64), "mxfp4", 1)[0], small_integers(64, BF16)
    calls = {
        "takes a BlockScaled matrix": lambda: gemv(x, x),
        r"must be \(64,\) floats, but is \(32,\)": lambda: gemv(a, x[:32]),
        r"but is \(1, 64\) in nvfp4": lambda: gemv(a, random_matrix((1, 64), "nvfp4", 1)[0]),
        r"`out` has the shape \(9,\)": lambda: gemv(a, x, out=poisoned(9, BF16)),
        "`epilogue` must be a function": lambda: gemv(a, x, None, x),
    }
    for message, call in calls.items():
        with pytest.raises(ctm.LaunchError, match=message):
            call()
