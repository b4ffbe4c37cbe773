"""With `batch_invariant=True`, a result's bits do not depend on what else is in the call."""

import numpy as np
import pytest
from arrays import BF16, aligned

from cute_py.jobs import RandomInput
from cute_py.kernels import decode_attention
from cute_py.kernels.decoding.recipes import exact_decode, random_cache


def assert_same_bits(got, wanted):
    assert np.isfinite(wanted.astype(np.float32)).all()
    np.testing.assert_array_equal(*(np.ascontiguousarray(array).view(np.uint8) for array in (got, wanted)))


@pytest.mark.parametrize("window", [None, pytest.param(512, marks=pytest.mark.slow)])
def test_a_sequence_decodes_alike_in_any_batch_and_table(run_llvm, window):
    lengths, random = [600, 40, 0, 290], RandomInput()
    q, (k, v, table, counts) = random((4, 2, 64), BF16), random_cache(random, lengths, 16, 1, 64, BF16)
    options = {"window": window, "return_lse": True, "batch_invariant": True, **run_llvm.options()}
    wide = np.pad(table, ((0, 0), (0, 2000)), constant_values=-1)
    together = decode_attention(q, k, v, wide, counts, **options)
    if window is None:
        np.testing.assert_allclose(together[0].astype(float), exact_decode(q, k, v, table, counts)[0], atol=2**-7)
    for at in (0, 1, 3):
        own = aligned(table[at : at + 1, : -(-lengths[at] // 16)])
        alone = decode_attention(q[at : at + 1], k, v, own, aligned(counts[at : at + 1]), **options)
        for got, wanted in zip(alone, together, strict=True):
            assert_same_bits(got[0], wanted[at])
