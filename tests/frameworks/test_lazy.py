import asyncio
import operator

import numpy as np
import pytest

import ctm_py as ctm
from ctm_py import lazy
from cute_py.kernels import elementwise, gemm


@pytest.fixture
def zeros(device):
    if device == "sim":
        return lambda *shape: np.zeros(shape, np.float32)
    torch = pytest.importorskip("torch")
    return lambda *shape: torch.zeros(shape, device="cuda")


def diamond(zeros, source, result):
    """result = (source + 1) + source * 2, through two branches."""
    x, left, right = zeros(3, source.size)
    branches = lazy.defer(elementwise, lambda v: v + 1, x, out=left) | lazy.defer(
        elementwise, lambda v: v * 2, x, out=right
    )
    return (
        lazy.copy(x, source)
        >> branches
        >> lazy.defer(elementwise, operator.add, left, right, out=x)
        >> lazy.copy(result, x)
    )


def test_nothing_runs_until_sync_and_it_can_run_again(zeros):
    source, result = np.arange(1000, dtype=np.float32), np.zeros(1000, np.float32)
    work = diamond(zeros, source, result)
    assert not result.any()
    for _ in range(2):
        assert work.sync() is result and np.array_equal(result, 3 * source + 1)
        source += 5


def test_await_gives_the_results_of_parallel_parts(zeros):
    async def main():
        return await lazy.parallel(*(lazy.defer(elementwise, lambda v, n=n: v + n, zeros(2)) for n in range(6)))

    assert [part.tolist() for part in asyncio.run(main())] == [[n, n] for n in range(6)]


@pytest.mark.gpu
def test_a_captured_graph_replays_on_new_values():
    torch = pytest.importorskip("torch")
    a, b = torch.ones(64, 8192, device="cuda").half(), torch.ones(8192, 64, device="cuda").half()
    graph = (lazy.defer(gemm, a, b) | lazy.defer(elementwise, operator.neg, a)).capture()
    for value, run in ((2, graph.replay), (3, graph.sync)):
        a.fill_(value)
        product, negated = run()
        assert (product.unique().tolist(), negated.unique().tolist()) == ([8192 * value], [-value])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: lazy.copy(np.zeros(3), np.zeros(4)), r"Float64 \(4,\) into Float64 \(3,\)"),
        (lambda: lazy.copy(np.zeros(6)[::2], np.zeros(3)), "`destination` of a copy must be contiguous"),
        (lambda: lazy.sequence(None), "only operations compose"),
        (lambda: lazy.defer(gemm, stream=0), "cannot take `stream=`"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ctm.LaunchError, match=message):
        mistake()
