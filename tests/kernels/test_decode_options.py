"""Several queries, fp8 caches, wide heads, sinks and the even division."""

import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, normal

import ctm_py as ctm
from cute_py.jobs import RandomInput, wide
from cute_py.kernels import DecodeConfig, append_to_cache, decode_attention, decode_qkv, rope_and_append
from cute_py.kernels.decoding.recipes import exact_decode, random_cache, random_tables
from cute_sim import SimulationError

pytestmark = pytest.mark.slow
E4M3 = ml_dtypes.float8_e4m3fn
EVEN = DecodeConfig(even=True, warps=2)


def problem(lengths, rows=(4,), kv_heads=2, size=64, page_size=16, dtype=BF16, cache=None):
    """Whatever no sequence owns is NaN in the cache, and -1 in the table."""
    random = RandomInput()
    q = random((len(lengths), *rows, size), dtype)
    return [q, *random_cache(random, lengths, page_size, kv_heads, size, cache or dtype)]


def check(arguments, modify=None, **options):
    out, lse = decode_attention(*arguments, return_lse=True, **options)
    q, k, v, *rest = arguments
    k, v = (wide(own) * np.reshape(options.get(name, 1), (-1, 1)) for own, name in ((k, "k_scale"), (v, "v_scale")))
    wanted, wanted_lse = exact_decode(q, k, v, *rest, modify, options.get("sinks"))
    rounding = float(ml_dtypes.finfo(out.dtype).eps)
    np.testing.assert_allclose(out.astype(np.float64), wanted, rtol=rounding, atol=rounding)
    np.testing.assert_allclose(lse, wanted_lse, rtol=1e-6, atol=1e-4)
    return out


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_120a"])
def test_an_even_division_of_an_fp8_cache_with_three_queries_and_sinks(run, arch):
    arguments = problem([0, 150, 2, 40], rows=(3, 4), size=48, cache=E4M3)
    extras = {"k_scale": np.float32([0.5, 2]), "v_scale": 0.25, "sinks": np.float32([-np.inf, 0, 3, -2])}
    check(arguments, config=EVEN, **extras, **run.options(arch))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"lengths": [70, 3], "rows": (2,), "kv_heads": 1, "size": 256}, {"sinks": aligned([1, 1e9], BF16)}),
        (
            {"lengths": [50], "rows": (2, 2), "size": 256, "dtype": np.float16, "cache": E4M3, "page_size": 5},
            {"splits": 1},
        ),
        ({"lengths": [1, 9, 0, 300, *[5] * 8], "size": 40}, {"config": EVEN}),
        ({"lengths": [500], "kv_heads": 1, "size": 40}, {"config": EVEN}),
    ],
    ids=["heads of 256", "the same in fp8", "more sequences than workers", "lanes share a merge"],
)
def test_shapes(run_llvm, shape, options):
    check(problem(**shape), **options, **run_llvm.options())


@pytest.mark.parametrize("options", [{"splits": 3}, {"config": EVEN}], ids=["splits", "even"])
def test_each_query_has_its_own_window_and_index(run_llvm, options):
    _, k_cache, v_cache, table, _ = arguments = problem([120, 20], rows=(5, 8))
    k_cache[table[0, 4], :15] = v_cache[table[0, 4], :15] = 7  # just behind the first query's window

    def modify(scores):
        seen = scores.shape[1]
        query = seen - (116 if seen > 20 else 16)
        return np.where(np.arange(seen) >= seen - 37, scores * (1 + query / 4), -np.inf)

    options = {"window": 37, "score_mod": lambda s, b, h, query, key: s * (1 + query / 4), **options}
    out = check(arguments, modify, **options, **run_llvm.options())
    k_cache[table[0, 4], :15], v_cache[table[0, 4], :15], table[0, :4] = np.nan, np.nan, -1
    assert_same(decode_attention(*arguments, return_lse=True, **options, **run_llvm.options())[0], out)


def test_queries_beyond_the_range_of_f16_meet_an_fp8_cache(run_llvm):
    q, *_ = arguments = problem([40], rows=(3, 4), size=48, cache=E4M3)
    q[:, :, :2], q[:, :, 2:], q[0, 0, 0] = wide(q[:, :, :2]) * 2.0**40, wide(q[:, :, 2:]) * 2.0**-40, 0
    extras = {"k_scale": np.float32([2.0**-40, 2.0**40]), "v_scale": 0.25, "sinks": np.zeros(4, np.float32)}
    check(arguments, config=EVEN, **extras, **run_llvm.options())


def test_several_queries_decode_alike_in_any_batch(run_llvm):
    q, k, v, table, lengths = problem([600, 40], rows=(2, 2), kv_heads=1, cache=E4M3)
    options = {"batch_invariant": True, "sinks": np.float32([1, 2]), **run_llvm.options()}
    alone = decode_attention(q[1:], k, v, aligned(table[1:, :3]), aligned(lengths[1:]), **options)
    assert_same(alone[0], decode_attention(q, k, v, table, lengths, **options)[1])


def test_long_tables_are_divided_evenly_unless_there_is_one_sequence():
    q, k, v, table, lengths = problem([20, 20])
    table = np.pad(table, ((0, 0), (0, 500)))
    for batches, merge in ((2, "merge_parts"), (1, "merge_kernel")):
        launched = ctm.kernels_of(decode_attention, q[:batches], k, v, table[:batches], lengths[:batches])
        assert len(launched) == 2 and merge in launched[1].ptx


@pytest.mark.parametrize(("length", "cause"), [(-1, "length"), (49, "length"), (33, "not a page")])
def test_a_bad_length_or_page_stops_an_even_division(length, cause):
    *arguments, lengths = problem([20, 20], size=40)
    lengths[1] = length
    with pytest.raises(SimulationError, match=cause):
        decode_attention(*arguments, lengths, return_lse=True, config=EVEN)


def test_appending_divides_by_the_scales_and_saturates(run):
    caches, new = aligned(np.zeros((2, 2, 4, 2, 16)), E4M3), normal((2, 1, 3, 2, 16), BF16)
    scales = {"k_scale": np.float32([0.003, 0.1]), "v_scale": 3.0}
    append_to_cache(*new, *caches, np.int32([[1, 0]]), np.int32([[0, 1, 2]]), **scales, **run.options())
    for cache, given, scale in zip(caches, new, scales.values(), strict=True):
        wanted = np.clip(given[0].astype(np.float32) / np.float32(scale).reshape(-1, 1), -448, 448)
        assert_same(cache[1, :3], wanted.astype(E4M3))
        assert not cache[0].any()


@pytest.mark.parametrize("fused", [False, True], ids=["rope_and_append", "decode_qkv"])
def test_the_kin_of_append_write_fp8_as_they_write_f16(run_llvm, fused):
    random, table = RandomInput(), np.int32([[1, 0]])
    tables, x, weight = random_tables(random, 8, 32), random((1, 64), "f16"), random((6 * 32, 64), "f16")

    def written(dtype, **scales):
        caches, options = aligned(np.zeros((2, 2, 4, 2, 32)), dtype), scales | run_llvm.options()
        if fused:
            decode_qkv(x, weight, *tables, *caches, table, np.int32([5]), **options)
        else:
            rope_and_append(
                aligned((x @ weight.T).reshape(1, 1, 6, 32)), *tables, *caches, table, np.int32([[5]]), **options
            )
        return wide(caches)

    scales = np.float32([[0.25, 0.5], [1, 0.125]])
    small = written(E4M3, k_scale=scales[0], v_scale=scales[1]) * scales[:, None, None, :, None]
    assert small[:, 0, 1].all()
    np.testing.assert_allclose(small, written(np.float16), rtol=0.064, atol=2.0**-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k_scale": 0}, "`k_scale` must be positive"),
        ({"v_scale": np.ones(3, np.float32)}, "`v_scale` must be a number, or"),
        ({"config": EVEN, "batch_invariant": True}, "even division"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ctm.LaunchError, match=message):
        decode_attention(*problem([20], cache=E4M3), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "size", "cache"), [((16,), 128, None), ((4, 16), 256, None), ((2, 16), 128, E4M3)])
def test_long_uneven_sequences_agree_from_run_to_run(rows, size, cache):
    arguments = problem([9001, 0, 1, 4096, 777], rows, kv_heads=4, size=size, cache=cache)
    options = {"config": DecodeConfig(even=True), "device": "gpu"}
    assert_same(check(arguments, **options), decode_attention(*arguments, return_lse=True, **options)[0])
