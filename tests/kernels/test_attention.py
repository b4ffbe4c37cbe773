import functools
import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, aligned, normal, poisoned
from attention_methods import METHODS, options_of
from attention_methods import mma as mma
from attention_methods import options as options

import ctm_py as ctm
from cute_py.kernels import AttentionConfig, attention
from cute_py.kernels.flash_attention.problem import Rounds
from cute_py.kernels.flash_attention.recipes import exact_attention
from cute_py.kernels.flash_attention.softmax import Scoring


@pytest.fixture
def host_options(run_llvm):
    """The host's logic is the same for every kernel, so these tests take one."""
    return options_of(run_llvm, "wgmma")


def operands(queries, keys, size=64, dtype=BF16, batch=1, heads=1, kv_heads=1):
    shapes = (batch, heads, queries, size), *[(batch, kv_heads, keys, size)] * 2
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def lse_for(q):
    """Its strides are the same for every length, and so is the kernel that writes it."""
    return poisoned((*q.shape[:2], 512, 2), np.float32)[:, :, : q.shape[2], 0]


def assert_close(got, wanted):
    """Row by row, to within the rounding of the weights and of the result. A row of zeros must be exact."""
    error = np.linalg.norm(got.astype(np.float64) - wanted, axis=-1)
    np.testing.assert_array_less(error, ml_dtypes.finfo(got.dtype).eps * np.linalg.norm(wanted, axis=-1) + 1e-300)


def assert_both_close(got, wanted):
    assert_close(got[0], wanted[0])
    np.testing.assert_allclose(got[1], wanted[1], rtol=1e-5, atol=2e-3)


def test_ragged_lengths_and_grouped_heads(run, mma):
    q, k, v = operands(130, 270, 128, np.float16, heads=2)
    out = poisoned(q.shape, q.dtype)
    assert attention(q, k, v, out=out, **options_of(run, mma)) is out
    assert_close(out, exact_attention(q, k, v)[0])


@pytest.mark.parametrize(("size", "dtype", "causal"), [(64, BF16, True), (128, np.float16, False)])
def test_no_spills(backend, mma, size, dtype, causal):
    q, k, v = operands(8, 8, size, dtype)
    lse = lse_for(q) if causal else None
    (kernel,) = ctm.kernels_of(attention, q, k, v, causal, lse=lse, arch=METHODS[mma], backend=backend)
    assert (kernel.resources.spill_bytes, kernel.resources.stack_bytes, kernel.warnings) == (0, 0, ())
    assert {"wgmma": "HGMMA", "tcgen05": "UTCHMMA", "mma.sync": " HMMA"}[mma] in kernel.sass


@pytest.mark.parametrize(("queries", "keys"), [(2, 1), (400, 400), (3, 257), (420, 130)])
def test_causal_queries_end_where_the_keys_end(options, queries, keys):
    q, k, v = operands(queries, keys)
    got = attention(q, k, v, causal=True, lse=lse_for(q), **options)
    assert_both_close(got, exact_attention(q, k, v, ahead=0))
    assert np.isneginf(got[1]).sum() == max(queries - keys, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "value_size"), [(248, 256), (192, 128)])
def test_wide_heads_and_values_of_their_own_size(options, size, value_size):
    """With more tiles than the simulator has SMs, and keys whose largest score grows."""
    q, k, _ = operands(9, 150, size, heads=5)
    k[:, :, 0], v = 2 * q[:, 0, 0], normal((1, 1, 150, value_size), BF16, 2)
    assert_both_close(attention(q, k, v, lse=lse_for(q), **options), exact_attention(q, k, v))


def test_blocks_go_through_several_tiles(options):
    q, k, v = operands(260, 260, batch=2, heads=2)
    got = attention(q, k, v, causal=True, lse=lse_for(q), simulator={"multiprocessors": 1}, **options)
    assert_both_close(got, exact_attention(q, k, v, ahead=0))


@pytest.mark.parametrize(
    ("window", "causal", "reach"), [(1, True, (0, 0)), (150, True, (149, 0)), ((20, 140), False, (20, 140))]
)
def test_windows(options, window, causal, reach):
    q, k, v = operands(270, 450)
    assert_close(attention(q, k, v, causal, window=window, **options), exact_attention(q, k, v, *reach)[0])


def test_scores_that_keep_growing_or_shrinking(options):
    q, k, v = operands(40, 400)
    q[..., 0], k[..., 0] = np.linspace(-30, 30, 40), np.linspace(-50, 50, 400)
    assert_both_close(attention(q, k, v, True, lse=lse_for(q), **options), exact_attention(q, k, v, ahead=0))


@pytest.mark.parametrize("gain", [5, 10_000])
def test_peaked_and_huge_scores_in_f16(options, gain):
    q, k, v = operands(40, 300, 128, np.float16)
    q, k = aligned(q * gain), aligned(k * gain)
    assert_close(attention(q, k, v, **options), exact_attention(q, k, v)[0])


def test_a_score_function_with_tables(options):
    def capped_and_biased(score, batch, head, query, key, slopes, bias):
        return 3 * ctm.math.fast.tanh(score / 3) + slopes[head] * (key - query) + bias[batch, query, key]

    q, k, v = operands(20, 150, batch=2, heads=2)
    slopes, bias = aligned([0.01, -0.02], np.float32), normal((2, 20, 150))
    bias[0, 3], bias[1, :, 100:] = -math.inf, -1e9
    got = attention(q, k, v, scale=0.3, score_mod=capped_and_biased, score_inputs=(slopes, bias), **options)
    wanted = exact_attention(q, k, v, scale=0.3, modify=lambda *places: capped_and_biased(*places, slopes, bias))
    assert_close(got, wanted[0])


def test_transposed_views_and_a_padded_head_size(options):
    def tokens_first(array):
        return aligned(array.swapaxes(1, 2)).swapaxes(1, 2)

    q, k, v = map(tokens_first, operands(30, 70, 40, heads=4, kv_heads=2))
    whole = tokens_first(poisoned((1, 4, 30, 48), BF16))
    attention(q, k, v, True, out=whole[..., :40], lse=lse_for(q), **options)
    assert_close(whole[..., :40], exact_attention(q, k, v, ahead=0)[0])
    assert np.isnan(whole[..., 40:]).all()


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_a_scale_that_is_not_positive(host_options, scale):
    q, k, v = operands(1, 30)
    assert_close(attention(q, k, v, True, scale=scale, **host_options), exact_attention(q, k, v, None, 0, scale)[0])


def test_operands_that_tma_cannot_take_and_a_result_in_place(host_options):
    q, k, v = operands(20, 30, heads=2, kv_heads=2)
    wanted = exact_attention(q, k[:, :, ::-1], v[:, :1].repeat(2, axis=1), ahead=0)[0]
    by_columns = aligned(q.swapaxes(2, 3)).swapaxes(2, 3)
    shared = np.broadcast_to(v[:, :1], v.shape)
    attention(by_columns, k[:, :, ::-1], shared, True, out=by_columns, lse=lse_for(q), **host_options)
    assert_close(by_columns, wanted)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 5, 0), (1, 0, 5), (0, 5, 5)])
def test_nothing_to_attend_to(host_options, batch, queries, keys):
    q, k, v = operands(queries, keys, batch=batch)
    out, lse = attention(q, k, v, out=poisoned(q.shape, BF16), return_lse=True, **host_options)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:3])
    assert (out == 0).all() and np.isneginf(lse).all()


def test_a_bundle_takes_new_lengths_and_refuses_a_window_that_it_lacks(tmp_path):
    q, k, v = operands(8, 8)
    ctm.kernels_of(attention, q, k, v, True, lse=lse_for(q))[0].save(tmp_path)
    bundled, (q, k, v) = ctm.load(tmp_path), operands(20, 70)
    out, lse = poisoned(q.shape, BF16), lse_for(q)
    bundled.launch(q, k, v, out, Scoring(0.1, ahead=3), lse)
    assert_both_close((out, lse), exact_attention(q, k, v, ahead=3, scale=0.1))
    with pytest.raises(ctm.LaunchError, match=r"built with `scoring\.behind` as None"):
        bundled.launch(q, k, v, out, Scoring(0.1, behind=5, ahead=0), lse)


@pytest.mark.parametrize("uneven", [False, True])
def test_rounds_deal_every_tile_once(uneven):
    for heads, tiles, workers in itertools.product((1, 2, 5, 12, 31), (1, 2, 7, 16), (1, 3, 4, 13)):
        rounds = Rounds(heads, tiles, workers, uneven)
        dealt = [rounds.item(worker, number) for worker in range(workers) for number in range(rounds.count(worker))]
        assert sorted(dealt) == list(itertools.product(range(heads), range(tiles)))


@pytest.mark.parametrize(("heads", "tiles"), [(64, 32), (64, 22), (32, 64), (40, 24), (256, 8)])
def test_rounds_even_out_causal_work(heads, tiles):
    rounds = Rounds(heads, tiles, 132, uneven=True)
    steps = [sum(rounds.item(worker, number)[1] + 1 for number in range(rounds.count(worker))) for worker in range(132)]
    assert np.mean(steps) > 0.95 * max(steps)


@pytest.mark.parametrize(
    "config",
    [AttentionConfig((64, 48), stages=3), AttentionConfig((128, 16), stages=1), AttentionConfig((192, 32), slack=0)],
    ids=str,
)
def test_hopper_configurations(host_options, config):
    q, k, v = operands(300, 200)
    assert_close(attention(q, k, v, True, config=config, **host_options), exact_attention(q, k, v, ahead=0)[0])


@pytest.mark.slow
def test_small_heads_take_three_warpgroups_where_their_tiles_fit(host_options):
    def threads(queries, **changes):
        q, k, v = operands(queries, 8, heads=132)
        (kernel,) = ctm.kernels_of(attention, q, k, v, arch="sm_90a", simulator={"multiprocessors": 132}, **changes)
        assert not kernel.warnings
        return kernel.manifest.block[0]

    assert [threads(192), threads(256), threads(192, causal=True)] == [512, 384, 384]
    q, k, v = operands(190, 300, heads=132 if host_options["device"] == "gpu" else 2)
    got = attention(q, k, v, simulator={"multiprocessors": 1}, **host_options)
    assert_close(got, exact_attention(q, k, v)[0])
    by_two = attention(q[:, :1, :100], k, v, **host_options)  # `batch_invariant` needs the same bits of both
    np.testing.assert_array_equal(by_two, got[:, :1, :100])


@pytest.mark.slow
def test_a_block_goes_through_more_tiles_than_a_warp_has_lanes(host_options):
    q, k, v = operands(2, 3, heads=4400 if host_options["device"] == "gpu" else 34)
    got = attention(q, k, v, True, simulator={"multiprocessors": 1}, **host_options)
    assert_close(got, exact_attention(q, k, v, ahead=0)[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "tokens"), [(37, 1000), (150, 300), (9, 2100)])
def test_more_tiles_than_a_gpu_has_blocks(heads, tokens):
    q, k, v = operands(tokens, tokens + 50, 128, heads=heads)
    got = attention(q, k, v, True, out=poisoned(q.shape, BF16), device="gpu")
    assert_close(got, exact_attention(q, k, v, ahead=0)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("gain", [1, 4])
def test_the_error_is_at_most_twice_that_of_flash_attention(dtype, gain):
    torch = pytest.importorskip("torch")
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, v = (torch.from_numpy(a).to("cuda", getattr(torch, dtype)) for a in operands(2048, 2048, 128, np.float32))
    q *= gain
    by_torch = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    exact = by_torch(q.double(), k.double(), v.double())
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash = by_torch(q, k, v)
    assert (attention(q, k, v, True) - exact).norm() <= 2 * (flash - exact).norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": normal((2, 8, 64), BF16)}, r"`q` must be \(batch, heads"),
        ({"q": normal((1, 2, 8, 64))}, "`q` must hold f16 or bf16, not f32"),
        ({"v": normal((1, 2, 8, 64), np.float16)}, "`v` holds f16, but `q` holds bf16"),
        ({"v": normal((1, 2, 9, 64), BF16)}, "`v` must have the shape of `k`"),
        ({"q": normal((2, 2, 8, 64), BF16)}, "the batches and the head sizes must agree"),
        ({"q": normal((1, 3, 8, 64), BF16)}, "the heads of `k` must divide"),
        (dict.fromkeys("qkv", normal((1, 1, 8, 264), BF16)), "up to 256, not 264"),
        ({"v": normal((1, 2, 8, 12), BF16)}, "the head size of `v` must be a multiple of 8"),
        ({"out": normal((1, 2, 8, 64))}, "`out` must hold bf16, not f32"),
        ({"out": np.broadcast_to(BF16(0), (1, 2, 8, 64))}, "`out` is read-only"),
        ({"lse": normal((1, 2, 9))}, r"`lse` has the shape \(1, 2, 9\), but the result has \(1, 2, 8\)"),
        ({"causal": "yes"}, "`causal`"),
        ({"window": 0}, "`window`"),
        ({"window": (-1, 3)}, "`window`"),
        ({"scale": math.nan}, "`scale`"),
        ({"score_mod": 30.0}, "`score_mod`"),
        ({"mma": "wgmma"}, "on sm_120a, `mma` is 'mma.sync'"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ctm.LaunchError, match=message):
        attention(**dict(zip("qkv", operands(8, 8, heads=2, kv_heads=2), strict=True)) | changes)
