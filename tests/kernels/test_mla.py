import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, poisoned

import ctm_py as ctm
from cute_py.jobs import RandomInput
from cute_py.kernels import MlaConfig, append_to_cache, mla_decode
from cute_py.kernels.mla.recipes import exact_mla, random_latent_cache
from cute_sim import SimulationError

slow = pytest.mark.slow


def problem(lengths, rows=(16,), page_size=64, dtype=BF16):
    """Whatever no sequence owns is NaN in the cache, and -1 in the table."""
    random = RandomInput()
    return [random((len(lengths), *rows, 576), dtype), *random_latent_cache(random, lengths, page_size, dtype)]


def check(arguments, scale=576**-0.5, **options):
    out, lse = mla_decode(*arguments, scale, return_lse=True, **options)
    wanted, wanted_lse = exact_mla(*arguments, scale)
    rounding = float(ml_dtypes.finfo(out.dtype).eps)
    np.testing.assert_allclose(out.astype(np.float64), wanted, rtol=rounding, atol=rounding)
    np.testing.assert_allclose(lse, wanted_lse, rtol=1e-6, atol=1e-4)
    return out


@slow
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_120a"])
def test_two_queries_and_unequal_lengths_on_each_target(run, arch):
    out = check(problem([0, 321, 1, 70], rows=(2, 12), page_size=16), **run.options(arch))
    assert not out[0].any() and not out[2, 0].any()


@slow
def test_two_ctas_share_the_keys_of_128_heads_and_no_wgmma_is_serialised(run_llvm):
    arguments, options = problem([330, 64], rows=(128,), dtype=np.float16), run_llvm.options("sm_90a")
    check(arguments, **options)
    sass = ctm.kernels_of(mla_decode, *arguments, return_lse=True, **options)[0].sass
    assert "MULTICAST" in sass and sass.count("WARPGROUP.DEPBAR") == 2


@slow
@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
@pytest.mark.parametrize("growth", [40.0, -40.0, 2.0**22], ids=["rising", "falling", "huge"])
def test_scores_that_move_a_long_way(run_llvm, arch, growth):
    q, cache, table, _ = arguments = problem([300], rows=(2, 12), page_size=16)
    q[...], q[..., 575] = 0, np.arange(12) - 3  # so that the products are exact
    cache[table[0, :-1], :, 575] = np.linspace(-growth, growth, 304).reshape(-1, 16)
    check(arguments, scale=0.75, **run_llvm.options(arch))


@slow
def test_odd_pages_strided_operands_and_wide_indices(run_llvm):
    q, cache, table, lengths = arguments = problem([40, 3], rows=(3, 5), page_size=3)
    by_head, fused = aligned(q.swapaxes(1, 2)).swapaxes(1, 2), poisoned((2, 3, 6, 513), BF16)
    wide = table.astype(np.int64), lengths.astype(np.int64)
    out = mla_decode(by_head, cache, *wide, out=fused[:, :, :5, 1:], **run_llvm.options("sm_90a"))
    np.testing.assert_allclose(out.astype(float), exact_mla(*arguments)[0], atol=0.02)
    assert np.isnan(fused[:, :, 5].astype(float)).all() and np.isnan(fused[..., 0].astype(float)).all()


@slow
def test_the_order_of_warps_changes_no_bit():
    arguments = problem([200, 9], rows=(2, 12), page_size=16)
    assert_same(*(check(arguments, arch="sm_90a", simulator={"seed": seed}) for seed in (1, 2)))


def test_nothing_to_attend_from_or_to(run_llvm):
    q, cache, table, lengths = problem([0, 0], rows=(2, 12))
    assert mla_decode(q[:0], cache, table[:0], lengths[:0], **run_llvm.options()).shape == (0, 2, 12, 512)
    assert not check([q, cache[:0], table[:, :0], lengths], **run_llvm.options()).any()


def test_append_to_cache_writes_a_latent_cache_as_two_halves(run_llvm):
    new, cache = RandomInput()((1, 2, 1, 576), BF16), aligned(np.zeros((2, 4, 576)), BF16)
    halves = *np.split(new, 2, axis=-1), *np.split(cache[:, :, None], 2, axis=-1)
    append_to_cache(*halves, np.int32([[1, 0]]), np.int32([[3, 4]]), **run_llvm.options())
    assert_same(cache[[1, 0], [3, 0]], new[0, :, 0])


@pytest.mark.parametrize("arch", [pytest.param("sm_90a", marks=slow), "sm_120a"])
@pytest.mark.parametrize(("length", "entry", "cause"), [(-1, 0, "length"), (49, 0, "length"), (33, 3, "not a page")])
def test_a_bad_length_or_page_fails_with_no_stray_access(arch, length, entry, cause):
    q, cache, table, lengths = problem([20], rows=(2, 12), page_size=16)
    lengths[0], table[0, 2] = length, entry
    with pytest.raises(SimulationError, match=cause) as caught:
        mla_decode(q, cache, table, lengths, return_lse=True, arch=arch)
    assert caught.value.kind == "trap"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("q", np.zeros((1, 16, 512), BF16), "`q` must be"),
        ("q", np.zeros((1, 16, 576), np.float16), "`q` holds f16"),
        ("cache", np.zeros((2, 64, 1, 576), BF16), "`cache` must be"),
        ("cache", np.zeros((2, 64, 576), np.float32), "`cache` must hold"),
        ("cache", np.zeros((2, 64, 577), BF16)[..., 1:], "`cache` must be contiguous"),
        ("page_table", np.zeros((2, 3), np.int32), "`page_table` must be"),
        ("lengths", np.float32([20]), "`lengths` holds f32"),
        ("out", np.zeros((1, 16, 576), BF16), "`out` has the shape"),
        ("scale", 0, "`scale`"),
        ("config", 3, "`config`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named(name, value, message):
    arguments = dict(zip(("q", "cache", "page_table", "lengths"), problem([20]), strict=True))
    with pytest.raises(ctm.LaunchError, match=message):
        mla_decode(**{**arguments, name: value})


def test_a_bad_configuration_is_named():
    with pytest.raises(ctm.LaunchError, match="`handoff`"):
        MlaConfig(handoff=9)
    with pytest.raises(ctm.LaunchError, match="`slack`"):
        MlaConfig(slack="a")


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "page_size"), [((16,), 64), ((2, 128), 16), ((96,), 8), ((32,), 1)])
def test_long_sequences_agree_from_run_to_run(rows, page_size):
    arguments = problem([9001, 0, 1, 4096, 777, *range(140)], rows, page_size)
    assert_same(check(arguments, device="gpu"), mla_decode(*arguments, return_lse=True, device="gpu")[0])
