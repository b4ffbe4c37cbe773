"""Blockwise fp8: its conversions, and its GEMM on every target."""

import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, normal, poisoned, small_integers
from block_formats import BLOCK_ROWS, random_matrix, spread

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
from cute_py.kernels.blockscaled import call
from cute_py.kernels.blockscaled.choice import HOPPER_KERNELS
from cute_py.kernels.matmul.config import Choice
from cute_py.kernels.matmul.hopper_kernels import Split

ARCHS = ["sm_90a", "sm_100a", "sm_120a"]
slow = pytest.mark.slow


def operands(m, n, k, names=("fp8_1x128", "fp8_128x128")):
    (a, exact_a), (b, exact_b) = random_matrix((m, k), names[0], 1), random_matrix((n, k), names[1], 2)
    return a, b, exact_a @ exact_b.T


@pytest.mark.parametrize("name", BLOCK_ROWS)
@pytest.mark.parametrize("shape", [(130, 208), pytest.param((2, 3, 133), marks=slow)])
def test_quantize_divides_by_the_largest_magnitude_over_448(run, name, shape):
    x = aligned(normal(shape) * np.exp2(np.arange(shape[-2]) % 7)[:, None], BF16)
    x[..., 1, :128], x[..., 2, 5] = 0, -0.0
    rows, wide = BLOCK_ROWS[name], x.astype(np.float32)
    peaks = np.maximum.reduceat(
        np.maximum.reduceat(abs(wide), range(0, shape[-1], 128), -1), range(0, shape[-2], rows), -2
    )
    scales = np.maximum(peaks / np.float32(448), np.float32(2.0**-126))
    values = (wide / spread(scales, name, shape)).astype(ml_dtypes.float8_e4m3fn)

    result = quantize(x, name, **run.options())
    np.testing.assert_array_equal(result.data.view(np.uint8), values.view(np.uint8))
    np.testing.assert_array_equal(row_scales(result, **run.options()), scales)
    assert_same(dequantize(result, BF16, **run.options()), values.astype(np.float32) * spread(scales, name, shape))


def test_a_block_that_is_not_finite_comes_back_as_nan(run_llvm):
    x, options = aligned(np.full((3, 256), 3), np.float32), run_llvm.options()
    x[0, 3], x[1, 4] = np.nan, -np.inf
    back = dequantize(quantize(x, "fp8_1x128", tensor_scale=0.5, **options), **options)
    assert np.isnan(back[:2, :128]).all()
    np.testing.assert_allclose([back[2, :128], *back[:, 128:]], 3, rtol=1e-6)


@pytest.mark.parametrize("arch", ["sm_90a", *(pytest.param(arch, marks=slow) for arch in ARCHS[1:])])
def test_ragged_edges(run, arch):
    a, b, exact = operands(133, 200, 272)
    a = from_row_scales(a.data, a.scales, a.format, **run.options())
    assert_same(blockscaled_gemm(a, b, out=poisoned((133, 200), np.float32), **run.options(arch)), exact)


@slow
@pytest.mark.parametrize("arch", ARCHS)
def test_batches_with_a_gate_and_an_input(run_llvm, arch):
    a, exact_a = random_matrix((2, 5, 256), "fp8_1x128", 1, [0.5, 2])
    (b, exact_b), (gate, exact_gate) = (
        random_matrix((136, 256), "fp8_128x128", 2),
        random_matrix((136, 256), "fp8_128x128", 3, 4),
    )
    bias = small_integers(136, np.float32)
    result = blockscaled_gemm(a, b, lambda up, gate, bias: up - gate + bias, bias, gate=gate, **run_llvm.options(arch))
    assert_same(result, exact_a @ (exact_b - exact_gate).T + bias)


@slow
@pytest.mark.parametrize(("arch", "rows"), [("sm_90a", 1), ("sm_90a", 128), ("sm_100a", 1), ("sm_120a", 128)])
def test_either_operand_has_either_block(run_llvm, arch, rows):
    a, b, exact = operands(130, 40, 256, (f"fp8_{rows}x128", "fp8_1x128"))
    assert_same(blockscaled_gemm(a, b, out_dtype="f32", **run_llvm.options(arch)), exact)


def multiply_with(monkeypatch, kernel, products, m, n, k):
    """A call that takes this kernel of Hopper's family, and its result."""
    splits = (1, 2) if kernel.split is Split.STREAM_K else (None, None)
    choice = Choice(kernel.config(8, promote=False), 1, kernel.rows - 8 if kernel.elastic[0] else None, None, *splits)
    monkeypatch.setattr(call, "choose_blockwise_gemm", lambda *_: choice)
    a, b, exact = operands(m, n, k)
    gate, exact_gate = random_matrix((n, k), b.format, 3)
    if products == 1:
        return lambda **options: blockscaled_gemm(a, b, **options), exact
    exact = exact - random_matrix((m, k), a.format, 1)[1] @ exact_gate.T
    return lambda **options: blockscaled_gemm(a, b, lambda up, gate: up - gate, gate=gate, **options), exact


@slow
@pytest.mark.parametrize(("products", "kernel"), [(n, one) for n, family in HOPPER_KERNELS.items() for one in family])
def test_hoppers_kernels_are_exact_and_do_not_spill(monkeypatch, products, kernel):
    multiply, exact = multiply_with(monkeypatch, kernel, products, kernel.rows - 3, max(kernel.columns + 8, 136), 384)
    (built,) = ctm.kernels_of(multiply, arch="sm_90a")
    assert (built.resources.spill_bytes, built.resources.stack_bytes, built.warnings) == (0, 0, ())
    assert_same(multiply(arch="sm_90a"), exact)


@slow
def test_a_checkpoint_is_wrapped_without_a_copy():
    torch = pytest.importorskip("torch")
    weight, weight_scale_inv = torch.ones(200, 256).to(torch.float8_e4m3fn), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    wrapped = BlockScaled(weight, weight_scale_inv, "fp8_128x128")
    assert wrapped.scale_view().address == weight_scale_inv.data_ptr()
    assert dequantize(wrapped)[::128, ::128].tolist() == weight_scale_inv.tolist()


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 128), (8, 8, 0)])
def test_empty_sizes(run_llvm, m, n, k):
    a, b = (
        quantize(normal((rows, k)), name, **run_llvm.options()) for rows, name in zip((m, n), BLOCK_ROWS, strict=True)
    )
    assert_same(blockscaled_gemm(a, b, out=poisoned((m, n), BF16), **run_llvm.options()), np.zeros((m, n)))


def test_bad_arguments_are_named():
    a, b, _ = operands(8, 8, 256)
    batch = [random_matrix((count, 8, 256), a.format, 1)[0] for count in (2, 3)]
    calls = {
        r"needs scales of the shape \(1, 2\), not \(8, 2\)": lambda: BlockScaled(b.data, a.scales, b.format),
        "`scales` holds Float16, but this format needs Float32$": lambda: BlockScaled(
            b.data, np.float16(b.scales), b.format
        ),
        "cannot multiply fp8_1x128 by mxfp8": lambda: blockscaled_gemm(a, random_matrix((8, 256), "mxfp8", 1)[0]),
        "`gate` must be a BlockScaled like `b`": lambda: blockscaled_gemm(a, b, max, gate=a),
        "function of the product, the gate's": lambda: blockscaled_gemm(a, b, gate=b),
        "batches do not broadcast": lambda: blockscaled_gemm(*batch),
        "or of one for each matrix": lambda: BlockScaled(
            batch[0].data, batch[0].scales, a.format, np.float32([1, 2, 3])
        ),
        "gemv takes one matrix in mxfp8": lambda: gemv(b, normal(256)),
    }
    for message, attempt in calls.items():
        with pytest.raises(ctm.LaunchError, match=message):
            attempt()
    with pytest.raises(ctm.KernelError, match="tiles whose K is 128"):
        blockscaled_gemm(a, b, config=GemmConfig((128, 128, 64)))
    with pytest.raises(ctm.KernelError, match="no blockscaled_gemm for sm_89 in fp8_128x128"):
        blockscaled_gemm(a, b, arch="sm_89")
