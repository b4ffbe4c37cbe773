"""blockscaled_gemm on sm_120a."""

import numpy as np
import pytest
from arrays import assert_same, poisoned, small_integers
from block_formats import random_matrix, with_stale_padding

import ctm_py as ctm
from cute_py.kernels import GemmConfig, blockscaled_gemm

PRODUCTS = {"mxfp8": "QMMA.SF.16832", "mxfp4": "OMMA.SF.16864", "nvfp4": "OMMA.SF.16864"}


@pytest.mark.parametrize("name", PRODUCTS)
def test_ragged_edges_and_more_tiles_than_blocks(run, name):
    depth = 288 if name == "mxfp8" else 544  # three steps, through two stages
    (a, exact_a), (b, exact_b) = with_stale_padding((136, depth), name, 1), with_stale_padding((72, depth), name, 2)
    out, options = poisoned((136, 72), np.float32), run.options("sm_120a")
    if run.device == "sim":
        options["simulator"] = {"multiprocessors": 1}
    assert_same(blockscaled_gemm(a, b, out=out, **options), exact_a @ exact_b.T)


@pytest.mark.parametrize("name", PRODUCTS)
def test_native_instructions_and_no_spills(backend, name):
    a, out = random_matrix((136, 256), name, 0)[0], poisoned((136, 136), np.float32)
    (kernel,) = ctm.kernels_of(blockscaled_gemm, a, a, out=out, arch="sm_120a", backend=backend)
    assert (kernel.resources.spill_bytes, kernel.resources.stack_bytes, kernel.warnings) == (0, 0, ())
    assert [text for text in (PRODUCTS[name], "UTMALDG", "LDSM.16.M88.4", "LDS.128") if text not in kernel.sass] == []
    if backend == "cutlass-mlir":
        assert "SM120.mma_bs" in kernel.mlir and "mma.sync" not in kernel.mlir


def test_a_wide_tile_with_tensor_scales_and_a_bias(run_llvm):
    (a, exact_a), (b, exact_b) = random_matrix((5, 144), "nvfp4", 1, 0.5), random_matrix((139, 144), "nvfp4", 2, 8)
    bias, config = small_integers(139, np.float32), GemmConfig((128, 256, 64), (1, 1))
    result = blockscaled_gemm(
        a, b, lambda total, more: total + more, bias, config=config, **run_llvm.options("sm_120a")
    )
    assert_same(result, exact_a @ exact_b.T + bias)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GemmConfig((128, 128, 128), (1, 1), split_k=True), "the whole of K"),
        (GemmConfig((128, 128, 64), (1, 1)), "in chunks"),
    ],
)
def test_bad_configurations_are_named(config, message):
    a, _ = random_matrix((8, 64), "mxfp8", 1)
    with pytest.raises(ctm.KernelError, match=message):
        blockscaled_gemm(a, a, config=config, arch="sm_120a")
