"""16-bit rows by quantised experts, in `grouped_gemm` and `moe_experts`."""

import numpy as np
import pytest
from arrays import aligned
from block_formats import random_matrix
from int4_formats import Layer

import ctm_py as ctm
from cute_py.kernels import grouped_gemm, moe_experts


def int4(shape, seed, **settings):
    layer = Layer(shape, 32, seed=seed, **settings)
    return layer.weights(), layer.values


FORMATS = {
    "int4": int4,
    "symmetric int4": lambda shape, seed: int4(shape, seed, zero_points=False),
    "nvfp4": lambda shape, seed: random_matrix(shape, "nvfp4", seed, [2.0**-at for at in range(shape[0])]),
    "fp8": lambda shape, seed: random_matrix(shape, "fp8_128x128", seed),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arch", "sizes"),
    [
        ("fp8", "sm_90a", (70, 0, 140)),
        ("nvfp4", "sm_100a", (1, 0, 19)),
        ("symmetric int4", "sm_120a", (0, 20, 1)),
    ],
)
def test_each_group_of_rows_meets_its_own_weights(run_llvm, name, arch, sizes):
    (b, values), offsets = FORMATS[name]((3, 144, 160), 0), np.cumsum(sizes, dtype=np.int32)
    a = aligned(np.random.default_rng(0).integers(-2, 3, (offsets[-1] + 2, 160)), np.float16)
    got = grouped_gemm(a, b, offsets, out_dtype=np.float32, **run_llvm.options(arch))
    expected = np.einsum("mk,mnk->mn", a[:-2].astype("f8"), values[np.repeat(range(3), sizes)])
    np.testing.assert_array_equal(got, np.pad(expected, ((0, 2), (0, 0))))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "width"), [("int4", 96), ("nvfp4", 128)])
def test_a_layer_of_quantised_experts(run_llvm, name, width):
    (gate_up, first), (down, second) = (FORMATS[name](shape, 1) for shape in ((3, 2 * width, 64), (3, 64, width)))
    random, indices = np.random.default_rng(0), np.int32([[2, 0], [0, 1], [2, 1]])
    x, shares = aligned(random.normal(0, 0.02, (3, 64)), np.float16), random.random((3, 2), np.float32)
    gate, up = np.split(np.einsum("th,tknh->tkn", x.astype("f8"), first[indices]), 2, axis=-1)
    expected = np.einsum("tk,tkn,tkhn->th", shares, gate / (1 + np.exp(-gate)) * up, second[indices])
    got = moe_experts(x, indices, shares, gate_up, down, **run_llvm.options("sm_90a"))
    assert np.linalg.norm(got - expected) < 2e-3 * np.linalg.norm(expected)


def test_mistakes_are_named():
    a, offsets, indices = np.zeros((2, 64), np.float16), np.int32([1, 2]), np.int32([[0], [1]])
    gate_up, down = (random_matrix(shape, "mxfp4", 0)[0] for shape in ((2, 128, 64), (2, 64, 64)))
    calls = {
        r"by \(groups, N, K\), but `a` is \(2, 64\) and `b` is \(8, 64\)": lambda: grouped_gemm(
            a, int4((8, 64), 0)[0], offsets
        ),
        "`gate` must have the format": lambda: grouped_gemm(a, down, offsets, max, gate=int4((2, 64, 64), 0)[0]),
        "a multiple of 256 rows": lambda: moe_experts(a, indices, np.ones((2, 1), np.float32), gate_up, down),
    }
    for message, call in calls.items():
        with pytest.raises(ctm.LaunchError, match=message):
            call()
