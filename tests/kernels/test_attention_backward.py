import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, normal
from attention_methods import METHODS, options_of
from attention_methods import mma as mma
from attention_methods import options as options

import ctm_py as ctm
from cute_py.kernels import attention, attention_backward
from cute_py.kernels.flash_attention.recipes import exact_attention, exact_gradients

LOWEST = float(np.finfo(np.float32).min)


def operands(queries, keys, size=64, dtype=BF16, batch=1, heads=1, kv_heads=1):
    """d_out, q, k and v."""
    shapes = [(batch, heads, queries, size)] * 2 + [(batch, kv_heads, keys, size)] * 2
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def gradients(d_out, q, k, v, window=(None, None), scale=None, **keywords):
    out, lse = exact_attention(q, k, v, *window, scale)
    results = out.astype(q.dtype), lse.astype(np.float32)
    return attention_backward(d_out, q, k, v, *results, window=window, scale=scale, **keywords)


def check(given, options, window=(None, None), scale=None, d_lse=None, roundings=1):
    """Head by head, to within the rounding of P or dS and of the result. A row of zeros must be exact."""
    found = gradients(*given, window, scale, d_lse=d_lse, **options)
    for got, wanted in zip(found, exact_gradients(*given, *window, scale, d_lse), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, given[0].dtype)
        error, size = (np.linalg.norm(array, axis=(2, 3)) for array in (got.astype(np.float64) - wanted, wanted))
        np.testing.assert_array_less(error, roundings * float(ml_dtypes.finfo(got.dtype).eps) / 2 * size + 1e-300)
    return found


@pytest.mark.slow
def test_ragged_lengths_and_grouped_heads(run, mma):
    check(operands(130, 140, 128, np.float16, heads=2), options_of(run, mma))


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "keys"), [(3, 257), (270, 130)])
def test_causal_queries_end_where_the_keys_end(options, queries, keys):
    dq, _, _ = check(operands(queries, keys), options, (None, 0))
    assert not dq[:, :, : max(queries - keys, 0)].any()


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "keys", "window"), [(300, 300, (70, 9)), (20, 300, (20, 0))])
def test_windows(options, queries, keys, window):
    _, dk, dv = check(operands(queries, keys), options, window)
    unseen = max(keys - queries - window[0], 0)
    assert not dk[:, :, :unseen].any() and not dv[:, :, :unseen].any()


@pytest.mark.slow
def test_batches_a_small_head_and_a_gradient_for_lse(options):
    given = operands(20, 131, 40, batch=3, heads=2, kv_heads=2)
    check(given, options, d_lse=8 * normal((3, 2, 20), np.float32, 5))


@pytest.mark.slow
def test_wide_heads_and_values_of_their_own_size(options):
    _, q, k, _ = operands(20, 70, 192)
    d_out, _, _, v = operands(20, 70, 136)
    check([d_out, q, k, v], options, (None, 0))


@pytest.mark.slow
def test_a_score_function_is_differentiated(options):
    """It hides a key by -∞, and one by the lowest f32. The slope of a hidden key must not matter."""

    def score_mod(score, batch, head, query, key, bias):
        return 2 * ctm.math.tanh(score / 2) + bias[key] + query / 8

    def modify(scores, batches, heads, queries, keys):
        return 2 * np.tanh(scores / 2) + bias[keys] + queries / 8

    d_out, q, k, v = operands(20, 30)
    bias = np.float32([-np.inf, np.finfo(np.float32).min, *np.linspace(0, 2, 28)])
    out, lse = exact_attention(q, k, v, modify=modify)
    results = out.astype(BF16), lse.astype(np.float32)
    found = attention_backward(d_out, q, k, v, *results, score_mod=score_mod, score_inputs=(bias,), **options)
    exact = exact_gradients(d_out, q, k, v, modify=modify, slope=lambda scores, *_: np.cosh(scores / 2) ** -2)
    for got, wanted in zip(found, exact, strict=True):
        assert np.linalg.norm(got.astype(np.float64) - wanted) < 2**-8 * np.linalg.norm(wanted)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [-3000, 3000])
def test_large_scores(options, shift):
    """The zeros beyond the last key have scores far from these."""
    given = operands(20, 30)
    given[1][..., 0], given[2][..., 0] = shift, 1
    check(given, options, scale=-0.25, roundings=2)


def assert_rows_close(found, exact, tolerance=2**-6):
    """Row by row, so that no wrong one hides among the others."""
    for got, wanted in zip(found, exact, strict=True):
        error, size = (np.linalg.norm(array, axis=-1) for array in (got.astype(np.float64) - wanted, wanted))
        np.testing.assert_array_less(error, tolerance * (size + size.mean()))


def biased(score, batch, head, query, key, bias):
    return score + bias[query, key]


@pytest.mark.slow
def test_rows_that_a_finite_mask_covers(options):
    """Whole or in part, beside ordinary rows and a whole tile of them. In f32, such a mask leaves nothing of q · k."""
    d_out, q, k, v = operands(150, 70)
    bias, early = np.zeros((150, 70), np.float32), np.arange(70) < 40
    masks = [LOWEST, float(ml_dtypes.finfo(BF16).min), -1e30, -1e9, -65504, -1e4, 600, -LOWEST]
    parts = [(own, other) for mask in masks for own, other in ((mask, mask), (mask, 0), (-np.inf, mask))]
    bias[: 2 * len(parts) : 2] = [np.where(early, *pair) for pair in parts]

    def modify(scores, *_):
        return np.float64(np.float32(scores) + bias)

    out, lse = exact_attention(q, k, v, modify=modify)
    results = out.astype(BF16), np.float32(lse)
    found = attention_backward(d_out, q, k, v, *results, score_mod=biased, score_inputs=(bias,), **options)
    exact = exact_gradients(d_out, q, k, v, modify=modify)
    assert_rows_close(found, exact)


@pytest.mark.slow
def test_huge_products_that_tie(options):
    """Each query has one of these scores with every third key, and a far lower one with the others."""
    sizes = np.float32([1e3, 1e5, 1e7, 1e9, 1e20, 1e38, 1])
    d_out, q, k, v = operands(28, 140)
    q[..., 0], q[..., 1:] = np.tile([*sizes, *-sizes], 2), 0
    k[..., 0] = np.where(np.arange(140) % 3, 1, 3)
    out, lse = exact_attention(q, k, v, ahead=0, scale=1.0)
    dq, dk, dv = attention_backward(d_out, q, k, v, out.astype(BF16), np.float32(lse), True, scale=1.0, **options)
    exact = exact_gradients(d_out, q, k, v, ahead=0, scale=1.0)
    assert_rows_close((dq, dv), exact[::2])
    assert np.isfinite(dk.astype(np.float32)).all()


@pytest.mark.slow
def test_a_large_lse_of_more_keys_than_these_stands(run_llvm):
    """As in ring attention, where each device has some of the keys."""
    d_out, q, k, v = operands(20, 60)
    q[..., 0], k[..., 0] = 8192, 1
    out, lse = exact_attention(q, k, v)
    found = attention_backward(
        d_out, q, k[:, :, :30], v[:, :, :30], out.astype(BF16), np.float32(lse), **run_llvm.options()
    )
    assert_rows_close(found[2:], [exact_gradients(d_out, q, k, v)[2][:, :, :30]])


@pytest.mark.slow
def test_sinks_both_ways(options):
    """Of an ordinary size, absent, and as large as the scores. The first queries see nothing else."""
    d_out, q, k, v = operands(24, 20, batch=2, heads=4, kv_heads=2)
    sinks, d_lse = np.float32([0.5, -np.inf, 2**24 + 2, 1e9]), normal((2, 4, 24), np.float32, 5)
    q[:, 2], q[:, 2, :, 0], k[:, 1, :, 0], d_lse[:, 1, :4] = 0, 2**27, 1, 0
    out, lse = attention(q, k, v, True, sinks=sinks, return_lse=True, **options)
    wanted = exact_attention(q, k, v, ahead=0, sinks=sinks)
    assert_rows_close([out], wanted[:1])
    np.testing.assert_allclose(lse, wanted[1], rtol=3e-7, atol=1e-4)
    *found, d_sinks = attention_backward(d_out, q, k, v, out, lse, True, d_lse=d_lse, sinks=sinks, **options)
    *exact, exact_sinks = exact_gradients(d_out, q, k, v, ahead=0, d_lse=d_lse, sinks=sinks)
    assert_rows_close(found, exact)
    np.testing.assert_allclose(d_sinks, exact_sinks, rtol=0.01, atol=0.03)


@pytest.mark.parametrize(
    ("read", "keywords", "message"),
    [
        (lambda bias: bias[0, 0], {"deterministic": True}, "summed in no fixed order. Pass `deterministic=False`"),
        (lambda bias: bias[0, 0], {"learned": (1,)}, "`learned` is a tuple of different positions"),
        pytest.param(lambda bias: bias[0, :][0], {}, "read one element at a time", marks=pytest.mark.slow),
        pytest.param(lambda bias: sum(bias[0, at] for at in (0, 1, 2, 3, 4)), {}, "at most 4", marks=pytest.mark.slow),
    ],
)
def test_inputs_that_cannot_be_learned(read, keywords, message):
    d_out, q, k, v = operands(8, 8)
    keywords = {
        "score_mod": lambda s, b, h, i, j, bias: s + read(bias),
        "learned": (0,),
        "deterministic": False,
        **keywords,
    }
    lse = np.zeros(q.shape[:3], np.float32)
    with pytest.raises((ctm.LaunchError, ctm.KernelError), match=message):
        attention_backward(d_out, q, k, v, q, lse, score_inputs=(np.zeros((8, 8), np.float32),), **keywords)


def test_with_no_keys_lse_is_the_sink():
    d_out, q, k, v = operands(5, 0, heads=2)
    sinks, d_lse = np.float16([1, -2]), normal((1, 2, 5), np.float32)
    out, lse = attention(q, k, v, sinks=sinks, return_lse=True)
    assert not out.any() and (lse == sinks[:, None]).all()
    d_sinks = attention_backward(d_out, q, k, v, out, lse, d_lse=d_lse, sinks=sinks)[3]
    assert d_sinks.dtype == sinks.dtype and np.allclose(d_sinks, d_lse.sum((0, 2)), rtol=1e-3)


@pytest.mark.parametrize("sinks", [np.float32([0, 0]), np.int32([0])])
def test_wrong_sinks_are_named(sinks):
    with pytest.raises(ctm.LaunchError, match=r"`sinks` (has the shape|holds i32)"):
        attention(*operands(8, 8)[1:], sinks=sinks)


@pytest.mark.slow
def test_the_order_of_the_blocks_changes_no_bit():
    given = operands(64, 390)
    runs = [gradients(*given, arch="sm_90a", simulator={"seed": seed}) for seed in (1, 2)]
    assert all(np.array_equal(first, second) for first, second in zip(*runs, strict=True))
    check(given, {"arch": "sm_90a", "deterministic": False})


@pytest.mark.slow
@pytest.mark.parametrize(("size", "causal"), [(128, True)])
def test_no_spills(mma, size, causal):
    d_out, q, k, v = operands(8, 8, size)
    lse = np.zeros(q.shape[:3], np.float32)
    kernels = ctm.kernels_of(attention_backward, d_out, q, k, v, q, lse, causal, arch=METHODS[mma])
    assert [(kernel.resources.stack_bytes, kernel.warnings) for kernel in kernels] == [(0, ())] * 3


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(queries, keys):
    d_out, q, k, v = operands(queries, keys)
    found = attention_backward(d_out, q, k, v, q, np.zeros(q.shape[:3], np.float32))
    assert [(got.shape, got.any()) for got in found] == [(given.shape, False) for given in (q, k, v)]


@pytest.mark.parametrize("name", ["d_out", "out", "lse", "d_lse"])
def test_a_wrong_result_is_named(name):
    d_out, q, k, v = operands(8, 8)
    lse = np.zeros(q.shape[:3], np.float32)
    given = {"d_out": d_out, "q": q, "k": k, "v": v, "out": q, "lse": lse, "d_lse": lse}
    for wrong in (given[name][:, :, :4], given[name].astype(np.float16)):
        with pytest.raises(ctm.LaunchError, match=rf"`{name}` must be \(1, 1, 8"):
            attention_backward(**{**given, name: wrong})


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "causal"), [(64, True), (128, False), (128, True), (256, True)])
def test_long_sequences_give_the_same_bits_and_no_more_error_than_torch(size, causal):
    torch = pytest.importorskip("torch")
    d_out, *given = (
        torch.from_numpy(array).cuda().bfloat16() for array in operands(2100, 2100, size, np.float32, 3, 8, 4)
    )

    def by(function, dtype=torch.bfloat16):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in given]
        return torch.autograd.grad(function(*leaves), leaves, d_out.to(dtype))

    def by_torch(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    first, second = (by(lambda q, k, v: attention(q, k, v, causal)) for _ in range(2))
    for got, again, theirs, exact in zip(first, second, by(by_torch), by(by_torch, torch.float64), strict=True):
        assert torch.equal(got, again)
        assert (got - exact).norm() < 2 * (theirs - exact).norm()
