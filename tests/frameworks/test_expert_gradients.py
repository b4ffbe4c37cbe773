"""The backward of `grouped_gemm`, `topk` and the mixture-of-experts layer, in eager mode and under `torch.compile`."""

import pytest

torch = pytest.importorskip("torch", minversion="2.7")

from gradient_checks import assert_as_accurate_as_torch, random  # noqa: E402

from cute_py.kernels import grouped_gemm, moe, silu, topk  # noqa: E402

F = torch.nn.functional
pytestmark = pytest.mark.slow
ENDS = (9, 9, 10, 30)


@pytest.fixture
def place(device):
    torch._dynamo.reset()
    return "cuda" if device == "gpu" else "cpu"


def ends(like):
    return torch.tensor(ENDS, dtype=torch.int32, device=like.device)


def by_group(function, rows):
    """`function(group, its rows)`, with zeros for the rows in no group."""
    parts = [
        function(group, slice(start, stop)) for group, (start, stop) in enumerate(zip((0, *ENDS), ENDS, strict=False))
    ]
    return F.pad(torch.cat(parts), (0, 0, 0, rows - ENDS[-1]))


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("transposed", [False, True])
def test_both_gradients_of_a_grouped_gemm(place, transposed):
    def weight(b):
        return b.mT if transposed else b

    assert_as_accurate_as_torch(
        compiled(lambda a, b: grouped_gemm(a, weight(b), ends(a))),
        lambda a, b: by_group(lambda group, rows: a[rows] @ weight(b)[group], len(a)),
        random(32, 24),
        random(4, 24, 24, seed=1),
        device=place,
    )


def test_groups_along_k(place):
    assert_as_accurate_as_torch(
        lambda a, b: grouped_gemm(a.T, b, ends(a)),
        lambda a, b: torch.stack(
            [a[start:stop].T @ b[start:stop] for start, stop in zip((0, *ENDS), ENDS, strict=False)]
        ),
        random(32, 24),
        random(32, 16, seed=1),
        device=place,
    )


def gated(up, gate, bias, scale, shift):
    return (up + bias) * silu(gate) * scale + shift


def test_a_gate_and_inputs_by_group_by_row_and_by_column(place):
    def torchs(a, b, gate, bias, scale, shift):
        def part(group, rows):
            return (a[rows] @ b[group] + bias[group]) * F.silu(a[rows] @ gate[group]) * scale[rows] + shift

        return by_group(part, len(a))

    shapes = (32, 24), (4, 24, 24), (4, 24, 24), (4, 1, 24), (32, 1), (24,)
    assert_as_accurate_as_torch(
        compiled(lambda a, b, gate, *inputs: grouped_gemm(a, b, ends(a), gated, *inputs, gate=gate)),
        torchs,
        *(random(*shape, seed=seed) for seed, shape in enumerate(shapes)),
        device=place,
    )


@pytest.mark.parametrize("wrap", [compiled, lambda function: function])
def test_topk(place, wrap):
    x = random(3, 20, 2, dtype=torch.float32)
    assert_as_accurate_as_torch(wrap(lambda x: topk(x, 4, 1)[0]), lambda x: x.topk(4, 1)[0], x, device=place)


@pytest.mark.parametrize(("renormalize", "wrap"), [(False, compiled), (True, lambda function: function)])
def test_the_layer(place, renormalize, wrap):
    def torchs(x, router, gate_up, down, residual):
        wide = torch.promote_types(x.dtype, torch.float32)
        weights, indices = (x.to(wide) @ router.to(wide).T).softmax(-1).topk(2)
        weights = weights / weights.sum(-1, keepdim=True) if renormalize else weights
        gate, up = torch.einsum("bth,btkwh->btkw", x, gate_up[indices]).chunk(2, -1)
        rows = torch.einsum("btkw,btkhw->btkh", F.silu(gate) * up, down[indices])
        return (rows * weights.to(x.dtype)[..., None]).sum(2) + residual

    def ours(x, router, gate_up, down, residual):
        return moe(x, router, gate_up, down, 2, renormalize=renormalize, residual=residual)

    shapes = (2, 6, 24), (8, 24), (8, 32, 24), (8, 24, 16), (2, 6, 24)
    tensors = [random(*shape, seed=seed, scale=0.3 if 0 < seed < 4 else 1) for seed, shape in enumerate(shapes)]
    assert_as_accurate_as_torch(wrap(ours), torchs, *tensors, device=place)


@pytest.mark.parametrize("tokens", [(0,), (2, 0), (0, 3)])
def test_no_tokens_in_a_batch_of_any_shape(place, tokens):
    shapes = (*tokens, 16), (4, 16), (4, 16, 16), (4, 16, 8)
    x, *weights = (torch.ones(shape, dtype=torch.bfloat16, device=place, requires_grad=True) for shape in shapes)
    moe(x, *weights, 2).sum().backward()
    assert x.grad.shape == x.shape and not any(weight.grad.any() for weight in weights)
