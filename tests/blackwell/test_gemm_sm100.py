"""The GEMM of sm_100a. The host's logic around it is tested with the other targets'."""

import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, poisoned, small_integers

import ctm_py as ctm
from cute_py.kernels import GemmConfig, gemm

ARCH = "sm_100a"
SINGLE, PAIR, WIDE = (
    GemmConfig((128, 128, 64), (1, 1), stages=3),
    GemmConfig((128, 128, 64), (2, 1), stages=3),
    GemmConfig((128, 352, 64), (2, 1)),
)


def operands(m, n, k, dtype=BF16):
    a, b = small_integers((m, k), dtype, 1), small_integers((n, k), dtype, 2).T
    return a, b, a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize("config", [SINGLE, PAIR], ids=["one block", "pair"])
def test_ragged_edges_and_three_tiles_for_each_block(run, config):
    a, b, wanted = operands(392, 264, 136)
    b = aligned(b) if config is PAIR else b  # contiguous along N
    out = poisoned(wanted.shape, BF16)
    assert_same(gemm(a, b, out=out, config=config, **run.options(ARCH)), wanted)


def test_a_pair_takes_256_by_352_with_a_bias_for_each_row(run):
    (a, b, wanted), bias = operands(264, 360, 72), small_integers((264, 1), np.float32)
    assert_same(gemm(a, b, lambda total, extra: total + extra, bias, config=WIDE, **run.options(ARCH)), wanted + bias)


@pytest.mark.parametrize(
    "config",
    [
        GemmConfig((64, 32, 64), (2, 1), stages=1),
        GemmConfig((256, 64, 32), (1, 2)),
        GemmConfig((128, 96, 64), (2, 1), pair=False),
        GemmConfig((128, 64, 64), (2, 2), stages=2),
        GemmConfig((128, 128, 64), (4, 1), stages=2),
    ],
    ids=lambda config: f"{config.tile} in {config.cluster}",
)
def test_configurations_with_transposed_operands(run_llvm, config):
    a, b = small_integers((136, 264), np.float16).T, small_integers((136, 104), np.float16, 1)
    assert_same(gemm(a, b, config=config, **run_llvm.options(ARCH)), a.astype(np.float64) @ b)


def test_fp8(run_llvm):
    a, b, wanted = operands(136, 72, 272, ml_dtypes.float8_e4m3fn)
    assert_same(gemm(a, b, out_dtype="f32", **run_llvm.options(ARCH)), wanted)


@pytest.mark.parametrize(
    ("config", "product"),
    [(GemmConfig(cluster=(1, 1)), "UTCHMMA "), (WIDE, "UTCHMMA.2CTA")],
    ids=["one block", "wide pair"],
)
def test_native_instructions_and_no_spills(backend, config, product):
    a, b, _ = operands(256, 256, 64)
    bias = small_integers((256, 1), np.float32)
    (kernel,) = ctm.kernels_of(gemm, a, b, lambda x, y: x + y, bias, config=config, arch=ARCH, backend=backend)
    assert (kernel.resources.spill_bytes, kernel.resources.stack_bytes, kernel.warnings) == (0, 0, ())
    sass = kernel.sass
    assert all(instruction in sass for instruction in (product, "LDTM", "UTMALDG", "UTMASTG", "UTCBAR"))
    if backend == "cutlass-mlir":
        assert not any(text in kernel.mlir for text in ("tcgen05.mma", "tcgen05.ld", "cp.async.bulk.tensor"))
