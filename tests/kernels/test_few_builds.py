"""A new shape is the normal case, and seldom needs a kernel that an earlier one did not."""

import numpy as np
import pytest
from arrays import BF16

import ctm_py as ctm
from cute_py.jobs import aligned_zeros
from cute_py.kernels import attention, layernorm, rmsnorm, softmax

COUNTS = [1, 2, 3, 8, 128, 1024, 4096, *np.random.default_rng(0).integers(1, 4097, 73).tolist()]


def unwritten(*shape):
    """It takes no memory, as long as nothing runs."""
    return aligned_zeros(shape, BF16)


def builds(function, calls, **options):
    return len({kernel.ptx for call in calls for kernel in ctm.kernels_of(function, *call, arch="sm_90a", **options)})


@pytest.mark.parametrize("function", [softmax, rmsnorm, layernorm])
@pytest.mark.parametrize(("length", "most"), [(4096, 1), (5120, 2), (1001, 2)])
def test_row_counts(function, length, most):
    assert 1 <= builds(function, ([unwritten(count, length)] for count in COUNTS)) <= most


@pytest.mark.slow
@pytest.mark.parametrize("head_dim", [64, 128])
def test_sequence_lengths_and_batch_sizes(head_dim):
    shapes = ((1 + at % 5, tokens) for at, tokens in enumerate(COUNTS))
    calls = ([unwritten(batch, heads, tokens, head_dim) for heads in (4, 1, 1)] for batch, tokens in shapes)
    assert 1 <= builds(attention, calls, causal=True) <= 2
