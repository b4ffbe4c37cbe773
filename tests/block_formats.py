"""Block-scaled matrices in NumPy, written from the formats' definitions."""

import ml_dtypes
import numpy as np
from arrays import aligned

from cute_py.kernels import BlockScaled

# The element type, the scale type and the block's length.
FORMATS = {
    "mxfp8": (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, 32),
    "mxfp8_e5m2": (ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu, 32),
    "mxfp6_e2m3": (ml_dtypes.float6_e2m3fn, ml_dtypes.float8_e8m0fnu, 32),
    "mxfp6_e3m2": (ml_dtypes.float6_e3m2fn, ml_dtypes.float8_e8m0fnu, 32),
    "mxfp4": (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu, 32),
    "nvfp4": (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, 16),
}
BLOCK_ROWS = {"fp8_1x128": 1, "fp8_128x128": 128}


def packed(values):
    """Each row as a stream of bits, lowest first."""
    width = ml_dtypes.finfo(values.dtype).bits
    bits = np.unpackbits(values.view(np.uint8)[..., None], axis=-1, count=width, bitorder="little")
    return aligned(np.packbits(bits.reshape(*values.shape[:-1], values.shape[-1] * width), -1, bitorder="little"))


def in_chunks(scales):
    """The bytes of a plain matrix of scales, in cuBLAS's order."""
    padded = np.pad(scales.view(np.uint8), ((0, -scales.shape[0] % 128), (0, -scales.shape[1] % 4)))
    return aligned(padded.reshape(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4).ravel())


def spread(scales, name, shape):
    """Each value's scale, in blockwise fp8."""
    return scales.repeat(BLOCK_ROWS[name], -2).repeat(128, -1)[..., : shape[-2], : shape[-1]]


def _random_blockwise(shape, name, seed, tensor_scale):
    rng = np.random.default_rng(seed)
    values = aligned(rng.integers(-3, 4, shape), ml_dtypes.float8_e4m3fn)
    scales = aligned(rng.integers(1, 8, (-(-shape[0] // BLOCK_ROWS[name]), -(-shape[1] // 128))) / 4, np.float32)
    matrix = BlockScaled(values, scales, name, tensor_scale and np.float32([tensor_scale]))
    return matrix, values.astype(np.float64) * spread(scales, name, shape) * (tensor_scale or 1)


def random_matrix(shape, name, seed, tensor_scale=None):
    """A matrix whose products are exact in f32, and its values."""
    if len(shape) == 3:
        each, exact = zip(*(random_matrix(shape[1:], name, seed + 100 * at) for at in range(shape[0])), strict=True)
        data, scales = (aligned(np.stack([getattr(one, part) for one in each])) for part in ("data", "scales"))
        common = np.float32(1 if tensor_scale is None else tensor_scale).reshape(-1)
        return BlockScaled(data, scales, name, tensor_scale and common), np.stack(exact) * common[:, None, None]
    if name in BLOCK_ROWS:
        return _random_blockwise(shape, name, seed, tensor_scale)
    (element, scale, block), rng = FORMATS[name], np.random.default_rng(seed)
    values = (rng.integers(-4, 5, shape) / 2).astype(element)
    choices = [0.5, 1, 1.5, 3] if name == "nvfp4" else [0.5, 1, 2, 4]
    scales = rng.choice(choices, (shape[0], shape[1] // block))
    common = None if tensor_scale is None else np.float32([tensor_scale])
    matrix = BlockScaled(packed(values), in_chunks(scales.astype(scale)), name, common)
    return matrix, values.astype(np.float64) * np.repeat(scales, block, axis=1) * (tensor_scale or 1)


def with_stale_padding(shape, name, seed):
    """The padding holds 0xFF, which is NaN in both types of scale. Nothing may write to the scales."""
    matrix, exact = random_matrix(shape, name, seed)
    is_scale = in_chunks(np.ones((shape[0], shape[1] // FORMATS[name][2]), np.uint8))
    matrix.scales[is_scale == 0] = 0xFF
    matrix.scales.flags.writeable = False
    return matrix, exact
