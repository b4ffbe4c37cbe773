"""Attention and decode where scores are large, equal, or masked by a finite number.

Only a key's first two columns are not 0, and products of them are exact in f32, so the scores are known exactly.
"""

import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, aligned, normal

from cute_py.kernels import attention, decode_attention

KEYS, LARGEST = 300, float(np.finfo(np.float32).max)
MASKS = [-LARGEST, float(ml_dtypes.finfo(BF16).min), -1e30, -1e9, -65504, -np.inf]


@pytest.fixture(params=["sm_90a", "sm_100a", "sm_120a", "ten splits"])
def attend(request, run_llvm):
    """Each row of q attends to k and v: as a query in `attention`, or as a head in `decode_attention`."""

    def prefill(q, k, v, bias=None, **options):
        if bias is not None:
            options |= {"score_mod": lambda s, b, h, i, j, table: s + table[i, j], "score_inputs": (bias,)}
        options |= run_llvm.options(request.param)
        out, lse = attention(q[None, None], k[None, None], v[None, None], return_lse=True, **options)
        return out[0, 0], lse[0, 0]

    def decode(q, k, v, bias=None, **options):
        if bias is not None:
            options |= {"score_mod": lambda s, b, h, i, j, table: s + table[h, j], "score_inputs": (bias,)}
        options |= {"splits": 1 if request.param == "one split" else 10, **run_llvm.options()}
        cache = k[None, :, None], v[None, :, None], np.int32([[0]]), np.int32([len(k)])
        out, lse = decode_attention(q[None], *cache, return_lse=True, **options)
        return out[0], lse[0]

    return prefill if request.param.startswith("sm") else decode


def operands(q_columns, k_columns):
    q, k, v = (
        aligned(np.zeros((len(q_columns), 64)), BF16),
        aligned(np.zeros((KEYS, 64)), BF16),
        normal((KEYS, 64), BF16),
    )
    q[:, :2], k[:, :2] = q_columns, k_columns
    v[:, 0] = np.linspace(0, 4, KEYS)  # so that a wrong weight for a whole tile shows
    return q, k, v, q.astype(np.float64) @ k.astype(np.float64).T


def assert_weighs(got, scores, v):
    peak = np.maximum(scores.max(1, keepdims=True), -LARGEST)
    weights = np.exp(scores - peak)
    total = weights.sum(1, keepdims=True)
    wanted = weights / np.maximum(total, 1) @ v.astype(np.float64)
    np.testing.assert_allclose(got[0].astype(np.float64), wanted, rtol=2**-7, atol=2**-8)
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(got[1], (peak + np.log(total))[:, 0], rtol=3e-7, atol=1e-4)


def test_equal_scores_of_any_size_get_equal_weights(attend):
    sizes = [1, 1e3, 1.4e5, 1.6e5, 1e7, 3e8, 1e10, 1e20, 3e38]
    q, k, v, products = operands([(sign * size, 0) for size in sizes for sign in (1, -1)], 1)
    assert_weighs(attend(q, k, v, scale=0.3), products * 0.3, v)


@pytest.mark.parametrize("attend", ["sm_120a"], indirect=True)
@pytest.mark.parametrize(
    ("scale", "size"), [(1.0, 3.3e38), (3e38, 1), (9e37, 3), (2e-37, 3e38), (1e-40, 3e38), (0.0, 3e38), (-0.3, 1e10)]
)
def test_scores_and_scales_at_the_ends_of_f32(attend, scale, size):
    q, k, v, products = operands([(size, 0), (-size, 0), (0, size), (0, 0)], 1)
    k[100:250, 1] = -1
    products[2, 100:250] *= -1
    assert_weighs(attend(q, k, v, scale=scale), products * scale, v)


@pytest.mark.parametrize("attend", ["sm_90a", "sm_100a", "one split", "ten splits"], indirect=True)
def test_large_scores_that_differ_in_their_last_bits(attend):
    rows = [(sign * 2.0**power, slope) for power in (10, 17, 18, 23) for sign in (1, -1) for slope in (1, -1)]
    q, k, v, products = operands(rows, [(1, key // 7) for key in range(KEYS)])
    assert_weighs(attend(q, k, v, scale=0.3), products * 0.3, v)


def test_finite_masks_on_whole_rows_and_on_parts(attend):
    rows = []
    for mask in [*MASKS, LARGEST]:
        parts = (mask, mask), (mask, 0), (0, mask), (mask, -np.inf), (-np.inf, mask)
        rows += [np.where(np.arange(KEYS) < 140, early, late) for early, late in parts]
    bias = aligned(rows, np.float32)
    q, k, v, products = operands([(1, 0)] * len(bias), [(key % 5, 0) for key in range(KEYS)])
    scores = (products.astype(np.float32) / 4 + bias).astype(np.float64)
    assert_weighs(attend(q, k, v, bias, scale=0.25), scores, v)


def test_large_equal_scores_in_a_causal_window(run_llvm):
    q, k, v, products = operands([((-3) ** (row % 30), 0) for row in range(140)], 1)
    out, lse = attention(
        *(x[None, None] for x in (q, k, v)), True, window=170, return_lse=True, **run_llvm.options("sm_80")
    )
    behind = np.arange(KEYS - 140, KEYS)[:, None] - np.arange(KEYS)
    assert_weighs((out[0, 0], lse[0, 0]), np.where((behind >= 0) & (behind < 170), products / 8, -np.inf), v)
