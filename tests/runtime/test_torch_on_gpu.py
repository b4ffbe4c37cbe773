"""The public API on torch tensors. Run under `compute-sanitizer`, these are also the check of memory safety."""

import concurrent.futures
import operator

import pytest

import ctm_py as ctm
from cute_py.kernels import GemmConfig, elementwise, gemm

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def integers(*shape):
    return torch.randint(-3, 4, shape, device="cuda").bfloat16()


@pytest.mark.parametrize("n", [1, 1003, (1 << 20) + 3])
def test_add(n):
    a, b = torch.randn(n, device="cuda"), torch.randn(n + 1, device="cuda")[1:]
    assert torch.equal(elementwise(operator.add, a, b), a + b)
    assert torch.equal(elementwise(operator.add, a, a), a + a)


@pytest.mark.parametrize("shape", [(1000, 1032, 520), (4000, 4104, 136), (129, 255, 65)], ids=str)
def test_ragged_gemm(shape):
    m, n, k = shape
    a, b = integers(m, k), integers(n, k)
    wanted = (a.double() @ b.double().T).bfloat16()
    assert torch.equal(gemm(a, b.T), wanted)
    if ctm.gpu_target() == "sm_90a":
        assert torch.equal(gemm(a, b.T, config=GemmConfig()), wanted)


def test_offsets_beyond_32_bits():
    x = torch.zeros((1 << 31) + 37, dtype=torch.int8, device="cuda")
    x[-1] = 5
    elementwise(lambda v: v + 1, x, out=x)
    assert (int(x[0]), int(x[-2]), int(x[-1]), int(x.min())) == (1, 1, 6, 1)


def test_launches_follow_the_current_stream():
    x, stream = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    elementwise(operator.neg, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.fill_(2)
        result = elementwise(operator.neg, x)
    stream.synchronize()
    assert result.tolist() == [-2] * 1000


def test_tensors_on_different_devices_are_refused():
    with pytest.raises(ctm.LaunchError, match="different devices"):
        elementwise(operator.add, torch.ones(4), torch.ones(4, device="cuda"))


def test_a_repeated_call_sees_new_data_new_scratch_and_changed_captures():
    scale = 2.0
    a, b, kept = integers(64, 16384), integers(16384, 40), []
    for _ in range(4):
        a.copy_(integers(*a.shape))
        kept.append(gemm(a, b, lambda total: total * scale, out_dtype=torch.float32))  # noqa: B023
        assert torch.equal(kept[-1].double(), a.double() @ b.double() * scale)
        scale += len(kept) == 3
    assert len({result.data_ptr() for result in kept}) == 4


def test_launches_from_several_threads():
    def work(value):
        x = torch.full((1000,), value, device="cuda")
        for _ in range(200):
            elementwise(lambda v: v + 1, x, out=x)
        return x.unique().tolist()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[200], [201], [202], [203]]
