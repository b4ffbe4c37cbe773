"""Block-scaled matrices: conversions, and their GEMM."""

import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, normal, poisoned, small_integers
from block_formats import FORMATS, in_chunks, packed, random_matrix, with_stale_padding

import ctm_py as ctm
from cute_py.kernels import (
    BlockScaled,
    GemmConfig,
    blockscaled_gemm,
    dequantize,
    from_row_scales,
    gemv,
    quantize,
    row_scales,
)

ARCHS = ["sm_100a", "sm_120a"]


@pytest.fixture(params=ARCHS)
def options(request, run_llvm):
    return run_llvm.options(request.param)


def quantized(x, name):
    """The values, the plain scales and the tensor's scale that the format defines."""
    element, scale_type, block = FORMATS[name]
    largest, blocks = np.float32(ml_dtypes.finfo(element).max), x.astype(np.float32).reshape(len(x), -1, block)
    peaks, common = np.abs(blocks).max(-1), np.float32(1)
    if name == "nvfp4":
        common = peaks.max() / np.float32(6 * 448)
        scales = np.minimum(peaks / largest / common, 448).astype(scale_type)
    else:
        scales = np.exp2(np.ceil(np.log2(np.maximum(peaks / largest, 2.0**-127, dtype=np.float64)))).astype(scale_type)
    steps = (scales.astype(np.float32) * common)[..., None]
    values = np.clip(blocks / np.where(steps == 0, np.inf, steps), -largest, largest)
    return values.reshape(x.shape).astype(element), scales, common


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_quantize_and_back(run_llvm, name, arch):
    x = aligned(normal((9, 160)) * np.exp2(np.arange(-4, 5))[:, None], BF16)
    x[1, :32] = 0
    values, scales, common = quantized(x, name)
    result = quantize(x, name, **run_llvm.options(arch))
    assert result.shape == x.shape
    np.testing.assert_array_equal(result.data.view(np.uint8), packed(values))
    np.testing.assert_array_equal(result.scales.view(np.uint8), in_chunks(scales))
    wanted = values.astype(np.float32) * np.repeat(scales.astype(np.float32), FORMATS[name][2], axis=1) * common
    assert_same(dequantize(result, **run_llvm.options(arch)), wanted)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_a_block_that_is_not_finite_comes_back_as_nan(run, name):
    x = aligned(np.full((3, 32), 3), np.float32)
    x[0, 3], x[1, 4], block = np.nan, -np.inf, FORMATS[name][2]
    back = dequantize(quantize(x, name, **run.options()), **run.options())
    assert np.isnan(back[:2, :block]).all()
    np.testing.assert_allclose(back[2], 3, rtol=1e-6)


@pytest.mark.parametrize(("name", "blocks"), [("mxfp8", 5), ("mxfp4", 10), ("nvfp4", 6), ("nvfp4", 19), ("nvfp4", 4)])
def test_stale_padding_stays_out_of_the_product(options, name, blocks):
    (a, exact_a), (b, exact_b) = (with_stale_padding((rows, blocks * FORMATS[name][2]), name, rows) for rows in (5, 40))
    assert_same(blockscaled_gemm(a, b, out=poisoned((5, 40), np.float32), **options), exact_a @ exact_b.T)


def test_stale_padding_stays_out_of_the_other_calls(run_llvm):
    (a, exact_a), (x, exact_x) = with_stale_padding((5, 96), "nvfp4", 1), with_stale_padding((1, 96), "nvfp4", 2)
    assert_same(dequantize(a, **run_llvm.options()), exact_a)
    assert_same(gemv(a, x, out_dtype="f32", **run_llvm.options()), exact_a @ exact_x[0])
    assert np.isfinite(row_scales(a, **run_llvm.options()).astype(np.float32)).all()


def test_a_nan_scale_beside_the_padding_spoils_its_row(options):
    (a, exact_a), (b, exact_b) = random_matrix((5, 96), "nvfp4", 1), random_matrix((40, 96), "nvfp4", 2)
    a.scales[512 + 16 * 2 + 1], exact_a[2] = 0x7F, np.nan  # the last of the row's 6 scales
    assert_same(blockscaled_gemm(a, b, out=poisoned((5, 40), np.float32), **options), exact_a @ exact_b.T)


def test_plain_scales(run_llvm):
    options, scales = run_llvm.options(), np.random.default_rng(0).integers(0, 120, (130, 5), np.uint8)
    x = from_row_scales(np.zeros((130, 40), np.uint8), scales, "nvfp4", tensor_scale=0.25, **options)
    np.testing.assert_array_equal(x.scales.view(np.uint8), in_chunks(scales))
    np.testing.assert_array_equal(row_scales(x, **options).view(np.uint8), scales)
    assert x.tensor_scale.tolist() == [0.25]


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("mxfp8", GemmConfig((128, 256, 128), (2, 1))),
        ("mxfp4", GemmConfig((128, 128, 64), (1, 1), stages=2)),
        ("nvfp4", GemmConfig((128, 128, 128), (2, 2), stages=3)),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{value.tile} in {value.cluster}",
)
def test_sm100_with_ragged_edges_and_more_tiles_than_blocks(run, name, config):
    (a, exact_a), (b, exact_b) = with_stale_padding((264, 288), name, 1), with_stale_padding((264, 288), name, 2)
    out = poisoned((264, 264), np.float32)
    assert_same(blockscaled_gemm(a, b, out=out, config=config, **run.options("sm_100a")), exact_a @ exact_b.T)


@pytest.mark.parametrize(("name", "product"), [("mxfp8", "UTCQMMA"), ("nvfp4", "UTCOMMA")])
def test_sm100_has_native_instructions_and_no_spills(backend, name, product):
    a, _ = random_matrix((256, 256), name, 0)
    (kernel,) = ctm.kernels_of(blockscaled_gemm, a, a, arch="sm_100a", backend=backend)
    assert (kernel.resources.spill_bytes, kernel.resources.stack_bytes, kernel.warnings) == (0, 0, ())
    sass = kernel.sass
    assert all(instruction in sass for instruction in (product, "UTCCP", "LDTM", "UTMALDG"))
    if backend == "cutlass-mlir":
        assert not any(text in kernel.mlir for text in ("tcgen05.mma", "tcgen05.cp", "cp.async.bulk.tensor"))


def test_tensor_scales_come_before_the_epilogue(options):
    (a, exact_a), (b, exact_b) = random_matrix((5, 48), "nvfp4", 1, 0.5), random_matrix((35, 48), "nvfp4", 2, 8)
    bias = small_integers(35, np.float32)
    result = blockscaled_gemm(a, b, lambda total, extra: max(total + extra, 0), bias, **options)
    assert result.dtype == BF16
    assert_same(result, np.maximum(exact_a @ exact_b.T + bias, 0))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("a_name", "b_name", "m", "k"),
    [("mxfp6_e2m3", "mxfp4", 136, 256), ("mxfp6_e3m2", "mxfp8", 5, 160)],
)
def test_fp6_and_mixed_formats(run, arch, a_name, b_name, m, k):
    (a, exact_a), (b, exact_b) = with_stale_padding((m, k), a_name, 1), with_stale_padding((40, k), b_name, 2)
    assert_same(blockscaled_gemm(a, b, out=poisoned((m, 40), np.float32), **run.options(arch)), exact_a @ exact_b.T)


@pytest.mark.slow
def test_batches_with_a_gate_and_a_tensor_scale_each(options):
    a, exact_a = random_matrix((5, 96), "nvfp4", 1, 0.5)
    (b, exact_b), (gate, exact_gate) = (random_matrix((2, 35, 96), "nvfp4", 2 + at, [2, 4 + at]) for at in range(2))
    result = blockscaled_gemm(a, b, lambda up, gate: up - 2 * gate, gate=gate, out_dtype="f32", **options)
    assert_same(result, exact_a @ (exact_b - 2 * exact_gate).swapaxes(1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nvfp4", "mxfp6_e3m2"])
def test_a_batch_is_quantised_matrix_by_matrix(run_llvm, name):
    x, options = aligned(normal((2, 3, 64)) * np.float32([1, 100])[:, None, None]), run_llvm.options()
    both = quantize(x, name, **options)
    assert_same(
        dequantize(both, **options), np.stack([dequantize(quantize(one, name, **options), **options) for one in x])
    )
    again = from_row_scales(both.data, row_scales(both, **options), name, **options)
    np.testing.assert_array_equal(again.scales.view(np.uint8), both.scales.view(np.uint8))


def test_the_two_fp8_formats_mix(options):
    (a, exact_a), (b, exact_b) = random_matrix((8, 64), "mxfp8", 1), random_matrix((8, 64), "mxfp8_e5m2", 2)
    assert_same(blockscaled_gemm(a, b, out=poisoned((8, 8), np.float32).T, **options), exact_a @ exact_b.T)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (8, 0, 32), (8, 8, 0)])
def test_empty_sizes(options, m, n, k):
    a, b = random_matrix((m, k), "mxfp4", 1)[0], random_matrix((n, k), "mxfp4", 2)[0]
    assert_same(blockscaled_gemm(a, b, out=poisoned((m, n), BF16), **options), np.zeros((m, n)))


def test_bad_arguments_are_named():
    a, data = random_matrix((8, 64), "mxfp4", 1)[0], np.zeros((8, 32), np.uint8)
    calls = {
        "formats are mxfp8": lambda: quantize(normal((8, 64)), "fp4"),
        "not made of whole blocks of 32": lambda: quantize(normal((8, 48)), "mxfp8"),
        "must be positive and finite": lambda: quantize(normal((8, 64)), "nvfp4", tensor_scale=0),
        "needs 512 contiguous scales.*from_row_scales": lambda: BlockScaled(data, np.zeros((8, 2), np.uint8), "mxfp4"),
        "Uint8, with two values in each": lambda: BlockScaled(data.view(ml_dtypes.float4_e2m1fn), a.scales, "mxfp4"),
        r"`scales` must have the shape \(8, 2\)": lambda: from_row_scales(data, data, "mxfp4"),
        "two BlockScaled matrices": lambda: blockscaled_gemm(a, data),
        "cannot multiply mxfp4 by nvfp4": lambda: blockscaled_gemm(a, random_matrix((8, 64), "nvfp4", 1)[0]),
        r"`b` is \(8, 32\)": lambda: blockscaled_gemm(a, random_matrix((8, 32), "mxfp4", 1)[0]),
        r"`out` has the shape \(8, 9\)": lambda: blockscaled_gemm(a, a, out=poisoned((8, 9), BF16)),
    }
    for message, call in calls.items():
        with pytest.raises(ctm.LaunchError, match=message):
            call()
    with pytest.raises(ctm.KernelError, match="no blockscaled_gemm for sm_90a"):
        blockscaled_gemm(a, a, arch="sm_90a")
