import functools
import itertools

import numpy as np
import pytest
from arrays import BF16, normal
from attention_methods import mma as mma
from attention_methods import options as options
from attention_methods import options_of

import ctm_py as ctm
import cute_sim
from cute_py.kernels import attention_varlen
from cute_py.kernels.flash_attention import attention_varlen_backward
from cute_py.kernels.flash_attention.packing import Offsets, Packing, list_tiles
from cute_py.kernels.flash_attention.recipes import exact_attention, exact_gradients

QUERIES, KEYS = np.int32([0, 0, 135, 137, 140, 140, 149]), np.int32([0, 0, 140, 143, 143, 150, 155])


def operands():
    """d_out, q, k and v. One sequence is empty, one has no keys and one no queries. What follows the last is NaN."""
    arrays = [
        normal((tokens, heads, 64), BF16, seed) for seed, (tokens, heads) in enumerate([(152, 2)] * 2 + [(160, 1)] * 2)
    ]
    arrays[2][KEYS[-1] :] = arrays[3][KEYS[-1] :] = np.nan
    return arrays


def exact(d_out, q, k, v, modify=None, sinks=None):
    """out, lse as (tokens, heads), dq, dk, dv and the sinks' gradient, under a causal mask."""
    out, dq, dk, dv = (np.zeros(array.shape) for array in (q, q, k, v))
    lse, d_sinks = np.full(q.shape[:2], -np.inf if sinks is None else sinks), 0
    spans = (itertools.starmap(slice, itertools.pairwise(at)) for at in (QUERIES, KEYS))
    for number, (queries, keys) in enumerate(zip(*spans, strict=True)):
        own = [array.swapaxes(0, 1)[None] for array in (d_out[queries], q[queries], k[keys], v[keys])]
        keywords = {"ahead": 0, "modify": modify and functools.partial(modify, number), "sinks": sinks}
        if own[1].size and own[2].size:
            found = *exact_attention(*own[1:], **keywords), *exact_gradients(*own, **keywords)
            out[queries], lse[queries], dq[queries], dk[keys], dv[keys] = (part[0].swapaxes(0, 1) for part in found[:5])
            d_sinks += sum(found[5:])
    return out, lse, dq, dk, dv, d_sinks


def assert_close(got, wanted, offsets):
    """Sequence by sequence. Zeros must be exact."""
    for own, exact_own in zip(np.split(got, offsets), np.split(wanted, offsets), strict=True):
        assert np.linalg.norm(own.astype(np.float64) - exact_own) <= 2**-7 * np.linalg.norm(exact_own)


def both_ways(given, **keywords):
    results = attention_varlen(*given[1:], QUERIES, KEYS, True, return_lse=True, **keywords)
    return *results, *attention_varlen_backward(*given, *results, QUERIES, KEYS, True, **keywords)


def assert_all_close(found, wanted):
    np.testing.assert_allclose(found[1].T, wanted[1], atol=2e-3, rtol=3e-7)
    for at, offsets in ((0, QUERIES), (2, QUERIES), (3, KEYS), (4, KEYS)):
        assert_close(found[at], wanted[at], offsets)


@pytest.mark.slow
def test_sequences_see_only_themselves(run, mma):
    """The second that has tokens is all NaN, and so is the gradient of the padding."""
    given, queries, keys = operands(), slice(*QUERIES[2:4]), slice(*KEYS[2:4])
    wanted = exact(*given)
    given[0][queries] = given[1][queries] = given[2][keys] = given[3][keys] = given[0][QUERIES[-1] :] = np.nan
    found = both_ways(given, **options_of(run, mma))
    for at, tokens in ((0, queries), (2, queries), (3, keys), (4, keys)):
        assert np.isnan(found[at][tokens].astype(np.float32)).all()
        found[at][tokens] = wanted[at][tokens]
    found[1].T[queries] = wanted[1][queries]
    assert_all_close(found, wanted)


@pytest.mark.slow
def test_one_cta_takes_every_ticket_with_its_warps_out_of_step():
    """Some of those are keys that no query sees."""
    found = both_ways(operands(), arch="sm_90a", simulator={"seed": 5, "multiprocessors": 1})
    assert_all_close(found, exact(*operands()))


@pytest.mark.slow
def test_a_score_function_and_sinks(options):
    """The function gets the sequence and indices within it. A finite mask covers one whole, and its sink too."""
    bias, sinks = normal((len(KEYS) - 1, 140), np.float32), np.float32([1, -1e9])
    bias[-1] = -1e9

    def score_mod(score, sequence, head, query, key, bias):
        return score + bias[sequence, key] * (1 + (query == 1))

    def modify(sequence, scores, batches, heads, queries, keys):
        return np.float64(np.float32(scores) + bias[sequence, keys] * np.float32(1 + (queries == 1)))

    found = both_ways(operands(), score_mod=score_mod, score_inputs=(bias,), sinks=sinks, **options)
    wanted = exact(*operands(), modify, sinks)
    assert_all_close(found, wanted)
    np.testing.assert_allclose(found[5], wanted[5], rtol=0.01, atol=0.03)


@pytest.mark.slow
def test_the_list_has_each_tile_once_and_long_sequences_first(run_llvm):
    lengths = np.random.default_rng(0).integers(0, 30, 600) ** 2
    starts = np.cumsum([0, *lengths])
    tokens = int(starts[-1]) + 5
    table = np.full((tokens // 128 + len(starts) + 2, 8), -1, np.int32)
    run_llvm(list_tiles, Offsets(starts, starts, tokens, tokens), Packing(table), None, 128, 8)
    first, tiles, _, numbers, _, queries, _, keys = table[1:][table[1:, 1] > 0].T
    assert np.array_equal(np.bincount(numbers), [*-(-lengths // 128), 1]) and (tiles == -(-queries // 128)).all()
    assert (numbers[first] == numbers).all() and (numbers[first + tiles - 1] == numbers).all()
    assert (np.diff([int(length).bit_length() for length in keys]) <= 0).all() and not table[1 + len(keys) :].any()


@pytest.mark.slow
def test_it_trains_under_torch_compile(device):
    torch = pytest.importorskip("torch")
    place = "cuda" if device == "gpu" else "cpu"
    d_out, *leaves = (torch.from_numpy(a.astype(np.float32)).to(place, torch.bfloat16) for a in operands())
    offsets = [torch.from_numpy(array).to(place) for array in (QUERIES, KEYS)]
    attend = torch.compile(lambda *given: attention_varlen(*given, causal=True), fullgraph=True, backend="aot_eager")
    attend(*(leaf.requires_grad_() for leaf in leaves), *offsets).backward(d_out)
    for leaf, wanted, at in zip(leaves, exact(*operands())[2:5], (QUERIES, KEYS, KEYS), strict=True):
        assert_close(leaf.grad.float().cpu().numpy(), wanted, at)


@pytest.mark.parametrize("offsets", [[1, 4], [0, 5, 3], [0, 153]])
def test_offsets_that_are_out_of_order_are_named(offsets):
    with pytest.raises(cute_sim.SimulationError, match="`cu_seqlens_q` must start at 0, never fall, and end within"):
        attention_varlen(*operands()[1:], np.int32(offsets), np.zeros(len(offsets), np.int32))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": normal((1, 1, 8, 64), BF16)}, r"`q` must be \(tokens, heads, head size\)"),
        ({"v": normal((9, 1, 64), BF16)}, r"`v` must have the shape of `k`, \(160, 1, 64\)"),
        ({"cu_seqlens_k": KEYS[1:]}, "`cu_seqlens_q` has 7 offsets, but `cu_seqlens_k` has 6"),
        ({"cu_seqlens_q": np.float32(QUERIES)}, "`cu_seqlens_q` must be .* of i32 or i64"),
    ],
)
def test_bad_arguments(changes, message):
    _, q, k, v = operands()
    with pytest.raises(ctm.LaunchError, match=message):
        attention_varlen(**{"q": q, "k": k, "v": v, "cu_seqlens_q": QUERIES, "cu_seqlens_k": KEYS, **changes})
