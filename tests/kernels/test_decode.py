import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, normal, poisoned

import ctm_py as ctm
from cute_py.jobs import RandomInput
from cute_py.kernels import DecodeConfig, append_to_cache, decode_attention
from cute_py.kernels.decoding.recipes import exact_decode, random_cache
from cute_sim import SimulationError


def problem(lengths, heads=4, kv_heads=2, size=64, page_size=16, dtype=BF16):
    """Whatever no sequence owns is NaN in the cache, and -1 in the table."""
    random = RandomInput()
    return [
        random((len(lengths), heads, size), dtype),
        *random_cache(random, lengths, page_size, kv_heads, size, dtype),
    ]


def check(arguments, modify=None, **options):
    out, lse = decode_attention(*arguments, return_lse=True, **options)
    wanted, wanted_lse = exact_decode(*arguments, modify)
    rounding = float(ml_dtypes.finfo(out.dtype).eps)
    np.testing.assert_allclose(out.astype(np.float64), wanted, rtol=rounding, atol=rounding / 2)
    np.testing.assert_allclose(lse, wanted_lse, atol=1e-4)
    return out


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_120a"])
def test_unequal_lengths_on_each_target(run, arch):
    arguments, options = problem([0, 100, 17], heads=3, kv_heads=1, size=128), run.options(arch)
    assert not check(arguments, splits=2, **options)[0].any()
    for kernel in ctm.kernels_of(decode_attention, *arguments, return_lse=True, splits=2, **options):
        assert (kernel.resources.spill_bytes, kernel.resources.stack_bytes) == (0, 0)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"lengths": [64, 0, 1], "dtype": np.float16}, {"splits": 1}),
        ({"lengths": [37], "heads": 40, "page_size": 1}, {}),
        ({"lengths": [330], "heads": 1, "kv_heads": 1, "size": 40, "page_size": 6}, {"splits": 11}),
        ({"lengths": [150], "size": 96, "page_size": 256}, {"config": DecodeConfig(32, 2, 1)}),
    ],
    ids=["one split", "two tiles of heads", "more splits than merging lanes", "one large page"],
)
def test_shapes(run_llvm, shape, options):
    check(problem(**shape), **options, **run_llvm.options())


def test_a_window_reads_nothing_behind_it_and_scores_can_be_modified(run_llvm):
    arguments, slopes = problem([90]), aligned([0.5, 0.25, 0.1, 0.0], np.float32)

    def alibi(score, batch, head, query, key, slopes):
        return score + slopes[head] * (key - 89)

    def modify(scores):
        return np.where(np.arange(90) >= 53, 2 * scores + slopes[:, None] * np.arange(-89, 1), -np.inf)

    options = {"scale": 0.25, "window": 37, "score_mod": alibi, "score_inputs": (slopes,), **run_llvm.options()}
    out = check(arguments, modify, **options)
    _, k_cache, v_cache, table, _ = arguments
    k_cache[table[0, 3], :5] = v_cache[table[0, 3], :5] = np.nan
    table[0, :3] = -1
    assert_same(decode_attention(*arguments, return_lse=True, **options)[0], out)


def test_strided_operands_wide_indices_and_a_result_in_place(run_llvm):
    q, k_cache, v_cache, table, lengths = arguments = problem([20, 40])
    fused, by_head = poisoned((2, 7, 65), BF16), aligned(np.stack([k_cache, v_cache], 1).swapaxes(2, 3))
    fused[:, 1:5, 1:] = q
    q, caches = fused[:, 1:5, 1:], by_head.transpose(1, 0, 3, 2, 4)
    out = decode_attention(q, *caches, table.astype(np.int64), lengths.astype(np.int64), out=q, **run_llvm.options())
    assert out is q and np.isnan(fused[:, 5:].astype(float)).all()
    np.testing.assert_allclose(out.astype(float), exact_decode(*arguments)[0], atol=0.01)


def test_the_order_of_warps_changes_no_bit():
    arguments = problem([70])
    first, second = (check(arguments, simulator={"seed": seed}) for seed in (1, 2))
    assert_same(first, second)


def test_no_sequences_and_no_pages(run_llvm):
    q, k_cache, v_cache, table, lengths = problem([0, 0])
    assert decode_attention(q[:0], k_cache, v_cache, table[:0], lengths[:0], **run_llvm.options()).shape == (0, 4, 64)
    assert not check([q, k_cache[:0], v_cache[:0], table[:, :0], lengths], **run_llvm.options()).any()


def test_appending_fills_the_slots_that_the_table_names(run):
    (k_cache, v_cache), (k, v) = np.zeros((2, 4, 3, 2, 8), BF16), normal((2, 2, 3, 2, 8), BF16)
    table, positions = np.int32([[3, 1], [0, -1]]), np.int64([[2, 3, 4], [-1, 1, -5]])
    assert append_to_cache(k, v, k_cache, v_cache, table, positions, **run.options())[1] is v_cache
    for new, cache in ((k, k_cache), (v, v_cache)):
        wanted = np.zeros_like(cache)
        wanted[3, 2], wanted[1, :2], wanted[0, 1] = new[0, 0], new[0, 1:], new[1, 1]
        assert_same(cache, wanted)


@pytest.mark.parametrize(("length", "cause"), [(-1, "length"), (49, "length"), (33, "not a page")])
def test_a_bad_length_or_page_stops_the_kernel(length, cause):
    *arguments, lengths = problem([20])
    lengths[0] = length
    with pytest.raises(SimulationError, match=cause):
        decode_attention(*arguments, lengths, return_lse=True)


def test_appending_beyond_the_table_stops_the_kernel():
    _, *paged, _ = problem([20])
    with pytest.raises(SimulationError, match="position"):
        append_to_cache(*normal((2, 1, 1, 2, 64), BF16), *paged, np.int32([[48]]))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("q", np.zeros((1, 1, 4, 1, 64), BF16), "`q` must be"),
        ("q", np.zeros((1, 3, 64), BF16), "must divide"),
        ("q", np.zeros((1, 4, 32), BF16), "head sizes"),
        ("q", np.zeros((1, 4, 64), np.float16), "`q` holds f16"),
        ("k_cache", np.zeros((3, 16, 2, 64), np.float32), "`k_cache` must hold"),
        ("v_cache", np.zeros((2, 16, 2, 64), BF16), "`v_cache` must be"),
        ("v_cache", np.zeros((3, 16, 2, 128), BF16)[..., ::2], "`v_cache` must be contiguous"),
        ("page_table", np.zeros((2, 3), np.int32), "`page_table` must be"),
        ("lengths", np.float32([20]), "`lengths` holds f32"),
        ("out", np.zeros((1, 4, 64), np.float32), "`out` must hold"),
        ("lse", np.zeros(4, np.float32), "`lse` has the shape"),
        ("splits", 0, "`splits`"),
        ("sinks", np.zeros(3, np.float32), "`sinks` has the shape"),
        ("k_scale", 2.0, "for a cache of e4m3"),
        ("window", 0, "`window`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named(name, value, message):
    arguments = dict(zip(("q", "k_cache", "v_cache", "page_table", "lengths"), problem([20]), strict=True))
    with pytest.raises(ctm.LaunchError, match=message):
        decode_attention(**{**arguments, name: value})


def test_bad_arguments_of_an_append_are_named():
    _, k_cache, v_cache, table, _ = problem([20])
    new, positions = normal((1, 1, 2, 64), BF16), np.int32([[3]])
    for message, arguments in {
        "`v` is": (new, new[:, :, :1], k_cache, v_cache, table, positions),
        "`positions` must be": (new, new, k_cache, v_cache, table, positions[0]),
        "`k` overlaps `k_cache`": (k_cache[:1, :1], new, k_cache, v_cache, table, positions),
        "the same memory": (new, new, k_cache, k_cache, table, positions),
    }.items():
        with pytest.raises(ctm.LaunchError, match=message):
            append_to_cache(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "dtype"), [(64, np.float16), (128, BF16)])
def test_long_sequences_agree_from_run_to_run(size, dtype):
    arguments = problem([9001, 0, 1, 4096, 777], heads=16, kv_heads=4, size=size, dtype=dtype)
    assert_same(check(arguments, device="gpu"), decode_attention(*arguments, return_lse=True, device="gpu")[0])
