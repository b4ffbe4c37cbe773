"""Block-scaled matrices in NumPy, written from the formats' definitions."""

import ml_dtypes
import numpy as np
from arrays import aligned

from cute_py.kernels import BlockScaled

# The element type, the scale type and the block's length.
FORMATS = {
    "mxfp8": (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, 32),
    "mxfp8_e5m2": (ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu, 32),
    "mxfp4": (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu, 32),
    "nvfp4": (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, 16),
}


def packed(values):
    codes = values.view(np.uint8)
    return aligned(codes[:, ::2] | codes[:, 1::2] << 4 if values.dtype == ml_dtypes.float4_e2m1fn else codes)


def in_chunks(scales):
    """The bytes of a plain matrix of scales, in cuBLAS's order."""
    padded = np.pad(scales.view(np.uint8), ((0, -scales.shape[0] % 128), (0, -scales.shape[1] % 4)))
    return aligned(padded.reshape(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4).ravel())


def random_matrix(shape, name, seed, tensor_scale=None):
    """A matrix whose products are exact in f32, and its values."""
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
