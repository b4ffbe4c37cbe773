"""Inputs and comparisons that tests share."""

import ml_dtypes
import numpy as np

from cute_py.jobs import aligned_zeros

BF16 = ml_dtypes.bfloat16


def aligned(values, dtype=None):
    values = np.asarray(values)
    array = aligned_zeros(values.shape, dtype or values.dtype)
    array[...] = values
    return array


def normal(shape, dtype=np.float32, seed=0):
    return aligned(np.random.default_rng(seed).standard_normal(shape), dtype)


def small_integers(shape, dtype, seed=0):
    """Their products and sums are exact in f32, whatever the order of summation."""
    return aligned(np.random.default_rng(seed).integers(-3, 4, shape), dtype)


def poisoned(shape, dtype):
    return aligned(np.full(shape, np.nan), dtype)


def assert_same(got, wanted):
    """After rounding `wanted` to `got`'s type."""
    assert got.shape == wanted.shape
    np.testing.assert_array_equal(got.astype(np.float64), wanted.astype(got.dtype).astype(np.float64))
