import itertools

import numpy as np
import pytest
from arrays import BF16, normal

import ctm_py as ctm
import cute_sim
from cute_py.kernels import attention_varlen
from cute_py.kernels.flash_attention import attention_varlen_backward
from cute_py.kernels.flash_attention.recipes import exact_attention, exact_gradients

QUERIES, KEYS = np.int32([0, 0, 135, 137, 140, 140, 149]), np.int32([0, 0, 140, 143, 143, 150, 155])


def operands():
    """d_out, q, k and v. One sequence is empty, one has no keys and one no queries. What follows the last is NaN."""
    arrays = [
        normal((tokens, heads, 64), BF16, seed) for seed, (tokens, heads) in enumerate([(152, 2)] * 2 + [(160, 1)] * 2)
    ]
    arrays[2][KEYS[-1] :] = arrays[3][KEYS[-1] :] = np.nan
    return arrays


def exact(d_out, q, k, v):
    """out, lse as (tokens, heads), dq, dk and dv under a causal mask."""
    out, dq, dk, dv = (np.zeros(array.shape) for array in (q, q, k, v))
    lse = np.full(q.shape[:2], -np.inf)
    for queries, keys in zip(
        *(itertools.starmap(slice, itertools.pairwise(at)) for at in (QUERIES, KEYS)), strict=True
    ):
        own = [array.swapaxes(0, 1)[None] for array in (d_out[queries], q[queries], k[keys], v[keys])]
        if own[1].size and own[2].size:
            found = *exact_attention(*own[1:], ahead=0), *exact_gradients(*own, ahead=0)
            out[queries], lse[queries], dq[queries], dk[keys], dv[keys] = (part[0].swapaxes(0, 1) for part in found)
    return out, lse, dq, dk, dv


def assert_close(got, wanted, offsets):
    """Sequence by sequence. Zeros must be exact."""
    for own, exact_own in zip(np.split(got, offsets), np.split(wanted, offsets), strict=True):
        assert np.linalg.norm(own.astype(np.float64) - exact_own) <= 2**-7 * np.linalg.norm(exact_own)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
def test_sequences_see_only_themselves(run, arch):
    given = operands()
    out, lse = attention_varlen(*given[1:], QUERIES, KEYS, True, return_lse=True, **run.options(arch))
    wanted = exact(*given)
    assert_close(out, wanted[0], QUERIES)
    np.testing.assert_allclose(lse.T, wanted[1], atol=2e-3)


@pytest.mark.slow
def test_gradients(run):
    given = operands()
    out, lse, *wanted = exact(*given)
    results = out.astype(BF16), lse.T.astype(np.float32)
    found = attention_varlen_backward(*given, *results, QUERIES, KEYS, True, **run.options())
    for got, exact_one, offsets in zip(found, wanted, (QUERIES, KEYS, KEYS), strict=True):
        assert_close(got, exact_one, offsets)


@pytest.mark.slow
def test_it_trains_under_torch_compile(device):
    torch = pytest.importorskip("torch")
    place = "cuda" if device == "gpu" else "cpu"
    d_out, *leaves = (torch.from_numpy(a.astype(np.float32)).to(place, torch.bfloat16) for a in operands())
    offsets = [torch.from_numpy(array).to(place) for array in (QUERIES, KEYS)]
    attend = torch.compile(lambda *given: attention_varlen(*given, causal=True), fullgraph=True, backend="aot_eager")
    attend(*(leaf.requires_grad_() for leaf in leaves), *offsets).backward(d_out)
    for leaf, wanted, at in zip(leaves, exact(*operands())[2:], (QUERIES, KEYS, KEYS), strict=True):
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
