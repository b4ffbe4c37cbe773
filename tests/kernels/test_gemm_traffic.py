"""Random shapes one after another, as a server sends them: through `prebuild`, the choice of kernel and the replay."""

import operator
import random

import pytest

import ctm_py as ctm
from cute_py.kernels import gemm

torch = pytest.importorskip("torch")

KINDS = ["plain", "bias", "residual", "gate", "fp8", "transposed", "batched"]


def affine(acc, scale, bias):
    return acc * scale + bias


def random_case(kind, chance, device, most):
    """A call, and what it must give. Its integers are small, so every order of summation gives the same bits."""

    def draw(*shape, dtype=torch.bfloat16):
        return torch.randint(-2, 3, shape, device=device).to(dtype)

    dtype = torch.float8_e4m3fn if kind == "fp8" else torch.bfloat16
    m, n, k = (int(limit ** chance.uniform(least, 1)) for least, limit in zip((0, 0.6, 0.6), most, strict=True))
    n, k = 8 * (n // 8 + 1), 16 * (k // 16 + 1)
    a, b = draw(m, k, dtype=dtype), draw(n, k, dtype=dtype).T
    if kind == "transposed":
        a, b = draw(k, m + -m % 8).T[:m], draw(k, n)
    if kind == "batched":
        a = draw(3, m // 3 + 1, k)
    wanted, arguments, keywords = a.float() @ b.float(), (), {}
    frame = draw(*wanted.shape[:-2], wanted.shape[-2] + 2, n + 16)
    out = frame[..., 1:-1, 8:-8]
    if kind == "bias":
        arguments = affine, draw(m, 1), draw(n)
        wanted = affine(wanted, *arguments[1:])
    if kind == "residual":
        arguments, wanted = (operator.add, out), wanted + out
    if kind == "gate":
        arguments, keywords = (operator.sub,), {"gate": draw(n, k).T}
        wanted -= a.float() @ keywords["gate"].float()
    whole = frame.clone()
    whole[..., 1:-1, 8:-8] = wanted
    return lambda **options: gemm(a, b, *arguments, out=out, **keywords, **options), frame, whole, (m, n, k)


def check_traffic(kind, device, count, most, **options):
    chance = random.Random(kind)
    torch.manual_seed(0)
    cases = [random_case(kind, chance, device, most) for _ in range(count)]
    ctm.prebuild(lambda case: case[0](**options), cases)
    with ctm.forbid_builds():
        for call, *_ in cases:
            call(**options)
    assert [shape for _, frame, whole, shape in cases if not torch.equal(frame, whole)] == []


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_real_sizes(kind):
    widest = 16384 if kind == "plain" else 2040 if kind == "bias" else 3500
    check_traffic(kind, "cuda", 150 if kind == "plain" else 50, (5000, widest, 16384))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_small_sizes_on_a_small_hopper(kind):
    check_traffic(kind, "cpu", 3, (200, 200, 1500), arch="sm_90a", simulator={"multiprocessors": 6})
