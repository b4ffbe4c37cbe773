import numpy as np
import pytest

import ctm_py as ctm
from cute_py.kernels import attention
from cute_py.kernels.flash_attention.recipes import exact_gradients

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda *shape, dtype: torch.randn(shape).to("cuda" if device == "gpu" else "cpu", dtype)


@pytest.fixture
def leaves(randn):
    """q, k and v as a model has them: tokens come before heads."""
    return [randn(1, 24, heads, 64, dtype=torch.float16).transpose(1, 2).requires_grad_() for heads in (2, 1, 1)]


def assert_gradients(leaves, d_out, d_lse=None):
    arrays = [tensor.detach().cpu().numpy() for tensor in (d_out, *leaves)]
    for leaf, wanted in zip(leaves, exact_gradients(*arrays, 7, 0, 0.2, d_lse), strict=True):
        assert np.linalg.norm(leaf.grad.cpu().numpy() - wanted) <= 1e-3 * np.linalg.norm(wanted)


def attend(q, k, v, **keywords):
    return attention(q, k, v, True, window=8, scale=0.2, **keywords)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


CALLS = {
    "eager": attend,
    "any order": lambda q, k, v: attend(q, k, v, deterministic=False),
    "out=": lambda q, k, v: attend(q, k, v, out=q.new_empty(q.shape)),
    "compiled": lambda *given: compiled(attend)(*given),
    "the op": lambda *given: torch.ops.cute_py.attention(*given, True, 0.2, 8),
    "checkpointed": lambda *given: torch.utils.checkpoint.checkpoint(attend, *given, use_reentrant=False),
}


@pytest.mark.parametrize("name", CALLS)
def test_gradients(leaves, randn, name):
    import torch.utils.checkpoint

    import cute_py.torch_ops  # noqa: F401

    d_out = randn(*leaves[0].shape, dtype=torch.float16)
    CALLS[name](*leaves).backward(d_out)
    assert_gradients(leaves, d_out)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_lse_has_a_gradient(leaves, wrap):
    out, lse = wrap(lambda *given: attend(*given, return_lse=True))(*leaves)
    (out.sum() + 3 * lse.sum()).backward()
    assert_gradients(leaves, torch.ones_like(out), np.full(lse.shape, 3.0))


def doubled(q, k, v):
    return attention(q, k, v, True, window=8, scale=0.1, score_mod=lambda score, *_: 2 * score)


def by_table(q, k, v, factors):
    def score_mod(score, batch, head, query, key, factors):
        return factors[head] * score

    return attention(q, k, v, True, window=8, scale=0.1, score_mod=score_mod, score_inputs=(factors,))


@pytest.mark.parametrize(("function", "is_compiled"), [(doubled, True), (by_table, True), (by_table, False)])
def test_a_score_function(leaves, function, is_compiled):
    """One that doubles each score is a doubled scale."""
    inputs = [torch.full((2,), 2.0, device=leaves[0].device)] * (function is by_table)
    (compiled(function) if is_compiled else function)(*leaves, *inputs).sum().backward()
    assert_gradients(leaves, torch.ones_like(leaves[0]))


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_padding_by_a_finite_mask_and_sinks(leaves, randn, wrap):
    """The first queries see only padding. One head's sink takes all of theirs, and the other head has none."""
    d_out, device = randn(*leaves[0].shape, dtype=torch.float16), leaves[0].device
    sinks = torch.tensor([1.0, -np.inf], device=device, requires_grad=True)
    mask = np.where(np.arange(24) < 5, np.finfo(np.float32).min, np.float32(0))

    def padded(q, k, v, mask, sinks):
        return attend(q, k, v, score_mod=lambda s, b, h, i, j, mask: s + mask[j], score_inputs=(mask,), sinks=sinks)

    wrap(padded)(*leaves, torch.from_numpy(mask).to(device), sinks).backward(d_out)
    *arrays, logits = (tensor.detach().cpu().numpy() for tensor in (d_out, *leaves, sinks))
    exact = exact_gradients(*arrays, 7, 0, 0.2, modify=lambda scores, *_: scores + mask, sinks=logits)
    for leaf, wanted in zip([*leaves, sinks], exact, strict=True):
        assert np.linalg.norm(leaf.grad.cpu().numpy() - wanted) <= 2e-3 * np.linalg.norm(wanted)


def with_tables(score, batch, head, query, key, slopes, buckets, bias):
    """One input is not learned, and one is read twice or not at all."""
    score += slopes[head] * (key - query)
    return score if key > 20 else score * bias[buckets[key], head] + bias[0, 0] ** 2


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_learned_score_inputs(leaves, randn, wrap):
    d_out, places = randn(*leaves[0].shape, dtype=torch.float16), torch.arange(24, device=leaves[0].device)
    slopes, bias = (
        randn(2, dtype=torch.float32).div(4).requires_grad_(),
        randn(3, 2, dtype=torch.float32).requires_grad_(),
    )

    def learning(q, k, v, *inputs):
        return attend(q, k, v, score_mod=with_tables, score_inputs=inputs, deterministic=False)

    found = torch.autograd.grad(wrap(learning)(*leaves, slopes, places % 3, bias), (*leaves, slopes, bias), d_out)
    q, k, v, slopes, bias = wide = [leaf.detach().double().requires_grad_() for leaf in (*leaves, slopes, bias)]
    ahead = places - places[:, None]
    scores = 0.2 * q @ k.mT + slopes[:, None, None] * ahead
    scores = torch.where(places > 20, scores, scores * bias[places % 3].T[:, None] + bias[0, 0] ** 2)
    out = scores.masked_fill((ahead > 0) | (ahead < -7), -np.inf).softmax(-1) @ v
    for got, wanted in zip(found, torch.autograd.grad(out, wide, d_out.double()), strict=True):
        assert (got - wanted).norm() <= 2e-3 * wanted.norm()


def test_a_second_derivative_is_refused(leaves):
    (dq,) = torch.autograd.grad(attend(*leaves).sum(), leaves[0], create_graph=True)
    with pytest.raises(ctm.LaunchError, match="attention_backward has no backward"):
        dq.sum().backward()
