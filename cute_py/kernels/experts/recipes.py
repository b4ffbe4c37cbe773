"""Random inputs and the references, for `cute-build`."""

from __future__ import annotations

import numpy as np

import ctm_py as ctm
from cute_py.jobs import HostArray, Job, RandomInput, aligned, configured, wide

from .call import grouped_gemm
from .config import GroupedShape, choose_grouped
from .layer import moe, moe_experts
from .routing import moe_route
from .selection import topk

_LARGE = GroupedShape(rows=1 << 16, k=4096, n=4096, groups=8)


def grouped_gemm_recipe(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    rows: tuple[int, ...] = (130, 0, 1, 21),
    n: int = 136,
    k: int = 80,
    tile: tuple[int, ...] = (),
    cluster: tuple[int, ...] = (),
    stages: int = 0,
) -> Job:
    """a[start:stop] @ b[group], for groups of so many rows; tile, cluster and stages default to those for large ones"""
    random = RandomInput()
    a, b = random((sum(rows), k), dtype), random((len(rows), n, k), dtype).swapaxes(1, 2)
    offsets = aligned(np.cumsum(rows, dtype=np.int32))
    config = configured(choose_grouped(target, 132, _LARGE), tile=tile, cluster=cluster, stages=stages)

    def expected() -> HostArray:
        return np.concatenate([part @ wide(own) for part, own in zip(np.split(wide(a), offsets[:-1]), b, strict=True)])

    return Job.calling(grouped_gemm, a, b, offsets, config=config).expecting(expected)


def _best(values: HostArray, k: int) -> tuple[HostArray, HostArray]:
    indices = np.argsort(-wide(values), axis=-1, kind="stable")[..., :k]
    return np.take_along_axis(wide(values), indices, -1), indices


def topk_recipe(target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 200, k: int = 8) -> Job:
    """the k greatest of each row, and their indices"""
    x = RandomInput()((rows, n), dtype)
    return Job.calling(topk, x, k).expecting(lambda: _best(x, k))


def _routed(logits: HostArray, k: int) -> tuple[HostArray, HostArray]:
    scaled = np.exp(wide(logits) - wide(logits).max(-1, keepdims=True))
    return _best(scaled / scaled.sum(-1, keepdims=True), k)


def moe_route_recipe(target: ctm.Target, *, dtype: str = "f32", tokens: int = 5, experts: int = 60, k: int = 4) -> Job:
    """the k greatest of each token's softmax, and their experts"""
    logits = RandomInput()((tokens, experts), dtype)
    return Job.calling(moe_route, logits, k).expecting(lambda: _routed(logits, k), roundings=16)


def _mixed(x: HostArray, indices: HostArray, weights: HostArray, gate_up: HostArray, down: HostArray) -> HostArray:
    result = np.zeros(x.shape)
    for expert in range(len(down)):
        tokens, slots = np.nonzero(indices == expert)
        gate, up = np.split(wide(x[tokens]) @ wide(gate_up[expert]).T, 2, axis=1)
        rows = gate / (1 + np.exp(-gate)) * up @ wide(down[expert]).T
        np.add.at(result, tokens, weights[tokens, slots, None] * rows)
    return result


def _layer(dtype: str, tokens: int, experts: int, hidden: int, width: int) -> list[HostArray]:
    """x, the router and the experts' weights, scaled so that each product is of order 1."""
    random = RandomInput()
    weights = [
        random(shape, dtype) for shape in ((experts, hidden), (experts, 2 * width, hidden), (experts, hidden, width))
    ]
    return [
        random((tokens, hidden), dtype),
        *(aligned((wide(w) / w.shape[-1] ** 0.5).astype(w.dtype)) for w in weights),
    ]


def moe_experts_recipe(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    tokens: int = 5,
    experts: int = 4,
    k: int = 2,
    hidden: int = 64,
    width: int = 32,
) -> Job:
    """the weighted sum of each token's SwiGLU experts"""
    x, router, gate_up, down = _layer(dtype, tokens, experts, hidden, width)
    weights, indices = _routed(wide(x) @ wide(router).T, k)
    given = x, aligned(indices.astype(np.int32)), aligned(weights.astype(np.float32)), gate_up, down
    return Job.calling(moe_experts, *given).expecting(lambda: _mixed(*given), roundings=4)


def moe_recipe(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    tokens: int = 5,
    experts: int = 4,
    k: int = 2,
    hidden: int = 64,
    width: int = 32,
) -> Job:
    """a mixture-of-experts layer: the router, the top k of its softmax, and SwiGLU experts"""
    x, router, gate_up, down = _layer(dtype, tokens, experts, hidden, width)
    weights, indices = _routed(wide(x) @ wide(router).T, k)
    job = Job.calling(moe, x, router, gate_up, down, k)
    return job.expecting(lambda: _mixed(x, indices, weights, gate_up, down), roundings=4)
