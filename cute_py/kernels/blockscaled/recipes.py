"""Random inputs and references, for `cute-build`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import ctm_py as ctm
from cute_py import ceil_div
from cute_py.host import BLOCK_FORMATS, BlockFormat, BlockScaled, scale_shape
from cute_py.jobs import HostArray, Job, RandomInput, aligned, chosen, configured, wide

from ..matmul.config import GemmShape
from .call import blockscaled_gemm
from .choice import choose_blockscaled_gemm, choose_blockwise_gemm
from .convert import dequantize, from_row_scales, quantize, row_scales
from .convert_chunked import LARGEST_E4M3
from .gemv import gemv

_LARGE, _MANY_SMS = 1 << 16, 132


def _assembled(values: HostArray, scales: HostArray, name: str) -> BlockScaled:
    """From plain matrices of both, as `quantize` would lay them out."""
    form, (rows, count) = BLOCK_FORMATS[name], scales.shape
    bits = np.unpackbits(values.view(np.uint8)[..., None], axis=-1, count=form.bits, bitorder="little")
    data = aligned(np.packbits(bits.reshape(len(values), values.shape[1] * form.bits), -1, bitorder="little"))
    if not form.is_chunked:
        return BlockScaled(data, aligned(scales if form.block_rows > 1 else scales.T.ravel()), name)
    padded = np.pad(scales.view(np.uint8), ((0, -rows % 128), (0, -count % 4)))
    chunks = padded.reshape(ceil_div(rows, 128), 4, 32, ceil_div(count, 4), 4).transpose(0, 3, 2, 1, 4)
    return BlockScaled(data, aligned(chunks), name)


def _spread(scales: HostArray, shape: tuple[int, ...], form: BlockFormat) -> HostArray:
    """Each value's."""
    return scales.repeat(form.block_rows, 0).repeat(form.scaling.block, 1)[: shape[0], : shape[1]]


def _random_matrix(random: RandomInput, shape: tuple[int, int], name: str) -> tuple[BlockScaled, HostArray, HostArray]:
    """The matrix, its values in f64, and its plain scales."""
    form = chosen("format", name, BLOCK_FORMATS)
    values = (2 * random(shape, "f32")).astype(form.element.numpy)
    scales = np.exp2(random(scale_shape(shape, form), "f32") / 2).astype(form.scaling.dtype.numpy)
    return _assembled(values, scales, name), wide(values) * _spread(wide(scales), shape, form), aligned(scales)


def _bytes(x: BlockScaled) -> tuple[HostArray, HostArray]:
    return x.data.view(np.uint8), x.scales.view(np.uint8).ravel()


def _making(job: Job, expected: Callable[[], BlockScaled]) -> Job:
    return Job(job.name, lambda **options: _bytes(job.call(**options)), lambda: _bytes(expected()))


def blockscaled_gemm_recipe(
    target: ctm.Target,
    *,
    format: str = "",
    b_format: str = "",
    m: int = 392,
    n: int = 520,
    k: int = 352,
    tile: tuple[int, ...] = (),
    cluster: tuple[int, ...] = (),
    stages: int = 0,
) -> Job:
    """c = a @ b.T; by default in mxfp8, or on Hopper fp8_1x128 by fp8_128x128; a tile's K counts bytes"""
    format = format or ("fp8_1x128" if target.supports("wgmma") else "mxfp8")
    b_format = b_format or ("fp8_128x128" if format == "fp8_1x128" else format)
    random = RandomInput()
    (a, exact_a, _), (b, exact_b, _) = _random_matrix(random, (m, k), format), _random_matrix(random, (n, k), b_format)
    if a.form.is_chunked:
        config = choose_blockscaled_gemm(target, _LARGE, _LARGE)
    else:
        large = GemmShape(_LARGE, _LARGE, _LARGE, 8, _MANY_SMS, promote=True)
        config = choose_blockwise_gemm(target, large, (a.form.block_rows, b.form.block_rows)).config
    config = configured(config, tile=tile, cluster=cluster, stages=stages)
    return Job.calling(blockscaled_gemm, a, b, config=config).expecting(lambda: exact_a @ exact_b.T)


def gemv_recipe(target: ctm.Target, *, format: str = "nvfp4", x: str = "bf16", n: int = 392, k: int = 2336) -> Job:
    """y = a @ x for a block-scaled a; x is a float type, or a format with scales like a's"""
    is_scaled = chosen("x", x, {name: name in BLOCK_FORMATS for name in ("f16", "bf16", "f32", *BLOCK_FORMATS)})
    random = RandomInput()
    a, exact_a, _ = _random_matrix(random, (n, k), format)
    vector, exact, _ = _random_matrix(random, (1, k), x) if is_scaled else (random(k, x),) * 3
    return Job.calling(gemv, a, vector).expecting(lambda: exact_a @ wide(exact).ravel(), 8 if x == "f32" else 2)


def quantize_recipe(
    target: ctm.Target, *, format: str = "mxfp8", dtype: str = "bf16", m: int = 40, k: int = 160
) -> Job:
    """an m by k matrix as narrow floats with a scale for each block"""
    form, x = chosen("format", format, BLOCK_FORMATS), RandomInput()((m, k), dtype)

    def blockwise() -> BlockScaled:
        down, across = scale_shape((m, k), form)
        sizes = np.pad(abs(x.astype(np.float32)), ((0, -m % form.block_rows), (0, -k % form.scaling.block)))
        scales = sizes.reshape(down, form.block_rows, across, form.scaling.block).max((1, 3)) / np.float32(form.largest)
        return _assembled((x / _spread(scales, (m, k), form)).astype(form.element.numpy), scales, format)

    def chunked() -> BlockScaled:
        blocks, is_mx = x.astype(np.float32).reshape(m, k // form.scaling.block, form.scaling.block), format != "nvfp4"
        largest = abs(blocks).max(-1, keepdims=True)
        common = 1 if is_mx else largest.max(initial=0) / np.float32(form.largest * LARGEST_E4M3)
        needed = largest / form.largest / common
        scales = (np.exp2(np.ceil(np.log2(wide(needed)))) if is_mx else needed).astype(form.scaling.dtype.numpy)
        values = (blocks / (scales.astype(np.float32) * common)).astype(form.element.numpy)
        return _assembled(values.reshape(m, k), scales[..., 0], format)

    return _making(Job.calling(quantize, x, format), chunked if form.is_chunked else blockwise)


def dequantize_recipe(
    target: ctm.Target, *, format: str = "mxfp8", dtype: str = "f32", m: int = 40, k: int = 160
) -> Job:
    """the floats that a block-scaled m by k matrix stands for"""
    x, exact, _ = _random_matrix(RandomInput(), (m, k), format)
    return Job.calling(dequantize, x, dtype).expecting(lambda: exact, roundings=0)


def from_row_scales_recipe(target: ctm.Target, *, format: str = "mxfp8", m: int = 40, k: int = 160) -> Job:
    """a plain matrix of scales, put in chunks of 128 by 4"""
    x, _, scales = _random_matrix(RandomInput(), (m, k), format)
    return _making(Job.calling(from_row_scales, x.data, scales, format), lambda: x)


def row_scales_recipe(target: ctm.Target, *, format: str = "mxfp8", m: int = 40, k: int = 160) -> Job:
    """a block-scaled matrix's scales, as a plain matrix"""
    x, _, scales = _random_matrix(RandomInput(), (m, k), format)
    return Job.calling(row_scales, x).expecting(lambda: scales, roundings=0)
