"""`grouped_gemm` and `moe` on block-scaled rows and experts."""

import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, normal, poisoned
from block_formats import random_matrix

import ctm_py as ctm
from cute_py.kernels import GroupedConfig, dequantize, grouped_gemm, moe_experts, quantize

pytestmark = pytest.mark.slow
BLOCKWISE = "fp8_1x128", "fp8_128x128"
ENDS = np.int32([3, 3, 134, 135])  # no group but the first starts at a whole vector of scales, and 2 rows are in none


def by_group(a, b):
    groups = np.searchsorted(ENDS, np.arange(ENDS[-1]), side="right")
    return np.pad(np.einsum("rk,rnk->rn", a[: ENDS[-1]], b[groups]), ((0, len(a) - ENDS[-1]), (0, 0)))


@pytest.mark.parametrize(
    ("arch", "names", "config"),
    [
        ("sm_90a", BLOCKWISE, GroupedConfig((128, 256, 128), (1, 2))),
        ("sm_100a", BLOCKWISE, None),
        ("sm_120a", BLOCKWISE, None),
        ("sm_100a", ("mxfp8", "mxfp4"), GroupedConfig((128, 128, 128), (2, 1))),
    ],
)
def test_groups_start_at_any_row(run_llvm, arch, names, config):
    (a, exact_a), (b, exact_b) = random_matrix((137, 256), names[0], 1), random_matrix((4, 136, 256), names[1], 2)
    out = grouped_gemm(a, b, ENDS, out=poisoned((137, 136), np.float32), config=config, **run_llvm.options(arch))
    assert_same(out, by_group(exact_a, exact_b))


@pytest.mark.parametrize("arch", ["sm_100a", "sm_120a"])
def test_nvfp4_with_a_gate_and_a_tensor_scale_for_each_expert(run, arch):
    a, exact_a = random_matrix((137, 96), "nvfp4", 1, 0.5)
    (b, exact_b), (gate, exact_gate) = (
        random_matrix((4, 8, 96), "nvfp4", 2 + at, [1, 2, 4 + at, 8]) for at in range(2)
    )
    out = grouped_gemm(a, b, ENDS, lambda up, gate: up - gate, gate=gate, out_dtype="f32", **run.options(arch))
    assert_same(out, by_group(exact_a, exact_b - exact_gate))


@pytest.mark.parametrize(("arch", "names"), [("sm_90a", BLOCKWISE), ("sm_120a", ("mxfp8", "mxfp4"))])
def test_moe_quantises_the_rows_of_both_products(run_llvm, arch, names):
    options, x = run_llvm.options(arch), normal((3, 128), BF16)
    (gate_up, first), (down, second) = (random_matrix((2, rows, 128), names[1], rows, 1 / 32) for rows in (256, 128))
    indices, weights = np.int32([[1], [0], [1]]), np.float32([[1], [2], [0.5]])
    out = moe_experts(x, indices, weights, gate_up, down, activation_format=names[0], **options)

    def through(rows, experts):
        rounded = dequantize(quantize(aligned(rows, BF16), names[0], **options), **options)
        return np.einsum("rk,rnk->rn", rounded, experts[indices[:, 0]])

    gate, up = np.split(through(x, first), 2, axis=1)
    wanted = through(gate / (1 + np.exp(-gate)) * up, second) * weights
    assert np.linalg.norm(out.astype(np.float64) - wanted) < 2.0**-7 * np.linalg.norm(wanted)


def test_bad_arguments_are_named():
    a, b = random_matrix((137, 128), BLOCKWISE[0], 1)[0], random_matrix((4, 128, 128), BLOCKWISE[1], 2)[0]
    routed = normal((1, 128), BF16), np.int32([[0]]), np.float32([[1]])
    calls = {
        "`b` must be a BlockScaled, not ndarray": lambda: grouped_gemm(a, normal((4, 128, 8), BF16), ENDS),
        r"by \(groups, N, K\), but `a` is \(137, 128\)": lambda: grouped_gemm(a, a, ENDS),
        "`a` must be in fp8_1x128": lambda: grouped_gemm(random_matrix((137, 128), BLOCKWISE[1], 1)[0], b, ENDS),
        "cannot multiply mxfp8 by fp8_128x128": lambda: grouped_gemm(random_matrix((137, 128), "mxfp8", 1)[0], b, ENDS),
        "a multiple of 256 rows": lambda: moe_experts(*routed, b, b, activation_format=BLOCKWISE[0]),
        "formats are mxfp8": lambda: moe_experts(*routed, b, b, activation_format="fp8"),
    }
    for message, call in calls.items():
        with pytest.raises(ctm.LaunchError, match=message):
            call()
    with pytest.raises(ctm.KernelError, match="no grouped_gemm for sm_90a in mxfp8"):
        grouped_gemm(*(random_matrix(shape, "mxfp8", 1)[0] for shape in (a.shape, b.shape)), ENDS, arch="sm_90a")
