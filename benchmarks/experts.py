"""`grouped_gemm` beside `torch._grouped_mm` on uneven loads, and `moe` and `topk` beside torch's own operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from cute_py.kernels import GroupedConfig, MoeConfig, gemm, grouped_gemm, moe, moe_route, topk

from .timing import Result, check, gpu_seconds, poisoned

# Experts, rows, N and K.
PREFILL = ((8, 16384, 14336, 4096), (64, 32768, 2048, 4096), (128, 65536, 1536, 2048), (256, 32768, 2048, 2048))
DECODE = ((8, 16, 14336, 4096), (128, 64, 1536, 2048), (128, 2048, 1536, 2048), (256, 512, 2048, 2048))
# Tokens, hidden, width, experts and k.
LAYERS = ((32768, 4096, 2048, 64, 4), (8192, 2048, 768, 128, 8), (16, 2048, 768, 128, 8))
_ROUTINGS = 4  # that a call of few rows goes through, so that its experts' weights are cold


def random(*shape: int, scale: float = 1) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(scale)


def uneven_offsets(experts: int, rows: int) -> torch.Tensor:
    """The experts' shares are log-normal, so the busiest gets several times the mean."""
    chosen = torch.multinomial((0.7 * torch.randn(experts, device="cuda")).exp(), rows, replacement=True)
    return torch.bincount(chosen, minlength=experts).cumsum(0).int()


def _groups(offsets: torch.Tensor) -> list[slice]:
    ends = offsets.tolist()
    return list(map(slice, [0, *ends], ends))


def grouped(experts: int, rows: int, n: int, k: int, *configs: GroupedConfig | None) -> list[Result]:
    a, b = random(rows, k), random(experts, n, k, scale=k**-0.5).mT
    routings = [uneven_offsets(experts, rows) for _ in range(_ROUTINGS if rows <= 2048 else 1)]
    wanted = torch.cat([a[own].float() @ b[group].float() for group, own in enumerate(_groups(routings[0]))])
    names = [
        f"grouped GEMM, {experts} experts, {rows}×{n}×{k}" + (f", {config}" if config else "") for config in configs
    ]
    for name, config in zip(names, configs, strict=True):
        check(name, grouped_gemm(a, b, routings[0], out=poisoned(rows, n, dtype=a.dtype), config=config), wanted)

    def ours(config: GroupedConfig | None) -> Callable[[], object]:
        return lambda: [grouped_gemm(a, b, offsets, config=config) for offsets in routings]

    def peer() -> object:
        return [torch._grouped_mm(a, b, offsets) for offsets in routings]

    *times, theirs = (time / len(routings) for time in gpu_seconds(*map(ours, configs), peer, rounds=4))
    work = (2 * rows * n * k / 1e12, "TFLOP/s") if rows > 2048 else (0, "")
    return [Result(name, "torch._grouped_mm", time, theirs, *work) for name, time in zip(names, times, strict=True)]


def weight_gradient(experts: int, rows: int, n: int, k: int) -> Result:
    """torch needs groups of whole 16 bytes along K."""
    gradient, a, offsets = random(rows, n), random(rows, k), uneven_offsets(experts, rows // 8) * 8
    name = f"grouped GEMM along K, {experts} experts, {rows}×{n}×{k}"
    wanted = torch.stack([gradient[own].T.float() @ a[own].float() for own in _groups(offsets)])
    check(name, grouped_gemm(gradient.T, a, offsets), wanted)
    times = gpu_seconds(
        lambda: grouped_gemm(gradient.T, a, offsets), lambda: torch._grouped_mm(gradient.T, a, offsets), rounds=4
    )
    return Result(name, "torch._grouped_mm", *times, 2 * rows * n * k / 1e12, "TFLOP/s")


def _torch_layer(
    x: torch.Tensor, router: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, k: int
) -> torch.Tensor:
    weights, indices = (x @ router.T).float().softmax(-1).topk(k)
    experts, order = indices.flatten().sort()
    offsets = torch.searchsorted(experts, torch.arange(len(router), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // k], gate_up.mT, offsets).chunk(2, -1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, offsets)
    unsorted = torch.empty_like(rows).index_copy_(0, order, rows).view(len(x), k, -1)
    return torch.bmm(weights.to(x.dtype)[:, None], unsorted)[:, 0]


def _exact_layer(
    x: torch.Tensor, router: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, k: int
) -> torch.Tensor:
    """With our own routing, since another order of summation may break a near tie the other way."""
    logits = gemm(x, router.T, out_dtype=torch.float32)
    weights, indices = moe_route(logits, k)
    check("moe_route", weights, logits.double().softmax(-1).topk(k).values, 1e-5)
    result = torch.zeros(x.shape, device=x.device)
    for expert in range(len(router)):
        tokens, slots = torch.nonzero(indices == expert, as_tuple=True)
        gate, up = (x[tokens].float() @ gate_up[expert].T.float()).chunk(2, -1)
        rows = (torch.nn.functional.silu(gate) * up) @ down[expert].T.float()
        result.index_add_(0, tokens, rows * weights[tokens, slots, None])
    return result


def layer(tokens: int, hidden: int, width: int, experts: int, k: int, *configs: MoeConfig | None) -> list[Result]:
    shapes = (experts, hidden), (experts, 2 * width, hidden), (experts, hidden, width)
    x, (router, gate_up, down) = random(tokens, hidden), (random(*own, scale=own[-1] ** -0.5) for own in shapes)
    wanted = _exact_layer(x, router, gate_up, down, k)
    names = [f"moe, {tokens}×{hidden}×{width}, top {k} of {experts}" + (f", {own}" if own else "") for own in configs]

    def ours(config: MoeConfig | None) -> Callable[[], torch.Tensor]:
        return lambda: moe(x, router, gate_up, down, k, config=config)

    for name, config in zip(names, configs, strict=True):
        check(name, ours(config)(), wanted)
    *times, theirs = gpu_seconds(*map(ours, configs), lambda: _torch_layer(x, router, gate_up, down, k), rounds=4)
    work = (6 * tokens * k * hidden * width / 1e12, "TFLOP/s") if tokens > 2048 else (0, "")
    return [Result(name, "torch", time, theirs, *work) for name, time in zip(names, times, strict=True)]


def selection(rows: int, n: int, k: int) -> Result:
    x, name = random(rows, n), f"top {k} of {rows}×{n}"
    values, indices = topk(x, k)
    if not torch.equal(values, x.topk(k).values) or not torch.equal(values, x.gather(1, indices)):
        raise SystemExit(f"{name} is wrong")
    return Result(name, "torch.topk", *gpu_seconds(lambda: topk(x, k), lambda: x.topk(k), rounds=4))


def run() -> Iterator[Result]:
    for shape in (*PREFILL, *DECODE):
        yield from grouped(*shape, None)
    for sizes in LAYERS:
        yield from layer(*sizes, None)
    yield weight_gradient(*PREFILL[2])
    yield selection(32768, 256, 8)
    yield selection(16, 131072, 50)
