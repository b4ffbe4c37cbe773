"""The GEMM on mma.sync. tests/kernels/test_gemm.py has what it shares with every target's."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, assert_same, poisoned, small_integers

import ctm_py as ctm
import cute_sim
from cute_py.kernels import GemmConfig, gemm

E4M3 = ml_dtypes.float8_e4m3fn
BY_TMA = GemmConfig((128, 128, 32), (1, 1), mma_sync=True)
BY_CP_ASYNC = GemmConfig((128, 128, 32), (1, 1), cp_async=True)


def operands(m, n, k, dtype=BF16):
    return small_integers((m, k), dtype, 1), small_integers((n, k), dtype, 2).T


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def test_sm120_with_ragged_edges_and_more_tiles_than_blocks(run):
    a, b = operands(264, 136, 104)
    assert_same(gemm(a, b, out=poisoned((264, 136), BF16), **run.options("sm_120a")), product(a, b))


@pytest.mark.parametrize("config", [BY_TMA, BY_CP_ASYNC], ids=["TMA", "cp.async"])
def test_on_hopper_with_transposed_operands_and_every_fusion(run_llvm, config):
    a, (b, gate) = small_integers((72, 200), np.float16).T, small_integers((2, 72, 72), np.float16, 1)
    bias, whole = small_integers(72, np.float32), small_integers((200, 72), np.float32, 3)
    config = replace(config, tile=(64, 64, 32), stages=2)
    options = {"gate": gate, "out_dtype": "f32", "config": config, **run_llvm.options("sm_90a")}
    result = gemm(a, b, lambda up, opening, r, w: (up + r) * max(opening, 0) - w, bias, whole, **options)
    assert_same(result, (product(a, b) + bias) * np.maximum(product(a, gate), 0) - whole)


@pytest.mark.parametrize(
    ("arch", "dtype", "config"),
    [
        ("sm_120a", E4M3, GemmConfig((32, 64, 64), (2, 1))),
        ("sm_89", E4M3, None),
        ("sm_90", E4M3, GemmConfig((64, 64, 64), (1, 1), promote=True, cp_async=True)),
        ("sm_90a", BF16, GemmConfig((32, 64, 64), (2, 2), mma_sync=True)),
        ("sm_90", BF16, GemmConfig((16, 64, 16), (1, 1), stages=1)),
    ],
    ids=["fp8", "fp8 on Ada", "promoted", "multicast", "one stage of one slice"],
)
def test_configurations(run_llvm, arch, dtype, config):
    a, b = operands(40, 72, 144, dtype)
    assert_same(gemm(a, b, out_dtype="f32", config=config, **run_llvm.options(arch)), product(a, b))


def test_a_split_k_on_plain_sm90(run_llvm):
    (a, b), options = operands(24, 28, 4104), run_llvm.options("sm_90")
    assert len(ctm.kernels_of(gemm, a, b, **options)) == 2
    assert_same(gemm(a, b, out_dtype="f32", **options), product(a, b))


def test_cp_async_with_more_tiles_than_blocks(run):
    """Its K ends in the middle of a vector, with other values behind it."""
    a, b = (x[:, :45] for x in small_integers((2, 136, 48), BF16))
    config = replace(BY_CP_ASYNC, tile=(64, 64, 32))
    assert_same(gemm(a, b.T, config=config, **run.options("sm_90")), product(a, b.T))


@pytest.mark.gpu
@pytest.mark.parametrize("config", [BY_TMA, BY_CP_ASYNC], ids=["TMA", "cp.async"])
def test_more_tiles_than_a_real_gpu_has_blocks(config):
    a, b = operands(3000, 2056, 520)
    assert_same(gemm(a, b, config=config, device="gpu"), a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize(
    ("arch", "dtype", "instructions"),
    [
        ("sm_120a", BF16, ("HMMA.16816.F32.BF16", "UTMALDG", "UTMASTG", "STSM")),
        ("sm_120a", E4M3, ("QMMA.16832", "UTMALDG")),
        ("sm_80", BF16, ("HMMA.16816.F32.BF16", "LDGSTS.E.BYPASS.128", "STG.E.128")),
    ],
    ids=["sm_120a", "fp8", "sm_80"],
)
def test_native_instructions_and_no_spills(backend, arch, dtype, instructions):
    (kernel,) = ctm.kernels_of(gemm, *operands(256, 256, 128, dtype), arch=arch, backend=backend)
    assert (kernel.resources.spill_bytes, kernel.resources.stack_bytes, kernel.warnings) == (0, 0, ())
    assert [name for name in (*instructions, "LDSM.16.M88.4") if name not in kernel.sass] == []
    assert "CALL.ABS" not in kernel.sass  # as a TMA load into the cluster's memory is on sm_120a
    if backend == "cutlass-mlir":
        assert not any(text in kernel.mlir for text in ("mma.sync", "ldmatrix.", "cp.async.bulk.tensor"))


def test_eight_warps_take_the_producer_s_registers(backend):
    config = GemmConfig((256, 128, 32), (1, 1))
    (kernel,) = ctm.kernels_of(gemm, *operands(256, 256, 128), config=config, arch="sm_120a", backend=backend)
    assert kernel.resources.spill_bytes == 0
    assert "USETMAXREG" in kernel.sass


def test_four_warps_read_each_operand_twice():
    (a, b), profile = operands(128, 128, 128), cute_sim.Profile()
    gemm(a, b, config=GemmConfig((128, 128, 64), (1, 1)), arch="sm_120a", simulator={"profile": profile})
    assert profile.kernels[0].total("ldmatrix").bytes == 2 * (a.nbytes + b.nbytes)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GemmConfig((256, 128, 128), (1, 1)), "no stage of .* bytes fits"),
        (GemmConfig((24, 64, 32), (1, 1)), "do not divide a tile of 24 × 64"),
        (GemmConfig((64, 64, 8), (1, 1)), "K must be a multiple of 16"),
        (GemmConfig(cp_async=True), r"cluster=\(1, 1\)"),
    ],
)
def test_bad_configurations_are_named(config, message):
    with pytest.raises(ctm.KernelError, match=message):
        gemm(*operands(8, 8, 8), config=config, arch="sm_120a")
