"""Blockwise fp8 beside `torch._scaled_mm`. `python -m benchmarks.blockwise` times each of Hopper's large kernels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from cute_py.kernels import BlockScaled, GemmConfig, blockscaled_gemm, dequantize, grouped_gemm, quantize, row_scales

from .timing import Call, Result, check, gpu_seconds, poisoned

LARGE = ((4096, 7168, 16384), (8192, 8192, 8192), (4096, 2048, 7168), (4096, 24576, 1536))  # M, N, K
FEW_ROWS = ((16, 7168, 16384), (64, 7168, 16384), (128, 7168, 16384), (16, 2048, 7168), (64, 24576, 1536))
SWEPT = (
    GemmConfig((256, 128, 128), (1, 2), band=10),
    GemmConfig((256, 128, 128), (2, 1), band=10),
    GemmConfig((256, 128, 128), (1, 1), band=10),
    GemmConfig((128, 256, 128), (2, 1)),
    GemmConfig((128, 192, 128), (2, 1)),
    GemmConfig((128, 128, 128), (2, 1)),
)
_COLD_BYTES, _TOLERANCE = 150 << 20, 2.0**-7
_ROUNDS = 6


def _random(rows: int, depth: int, name: str) -> BlockScaled:
    """Its blocks have scales of many sizes."""
    sizes = torch.rand(rows, depth // 128, device="cuda").repeat_interleave(128, 1)
    return quantize((torch.randn(rows, depth, device="cuda") * sizes).bfloat16(), name)


def _by_torch(a: BlockScaled, weights: list[BlockScaled]) -> tuple[str, Call]:
    """Where torch refuses these scales, it gets one for each tensor, which is less work."""
    turn, a_scales = itertools.cycle(weights), row_scales(a).T.contiguous().T
    one = torch.ones((), device="cuda")

    def blockwise() -> torch.Tensor:
        b = next(turn)
        return torch._scaled_mm(a.data, b.data.T, a_scales, b.scales.T, out_dtype=torch.bfloat16)

    try:
        blockwise()
    except (RuntimeError, ValueError):
        return "torch._scaled_mm, unscaled", lambda: torch._scaled_mm(
            a.data, next(turn).data.T, one, one, out_dtype=torch.bfloat16
        )
    return "torch._scaled_mm", blockwise


def product(m: int, n: int, k: int, config: GemmConfig | None = None) -> Result:
    """With few rows, the calls take copies of the weights in turn, so that L2 does not hold them."""
    a, b, out = _random(m, k, "fp8_1x128"), _random(n, k, "fp8_128x128"), poisoned(m, n, dtype=torch.bfloat16)
    label = f"blockwise fp8 GEMM {m}×{n}×{k}" + (f", {config.tile[:2]} in {config.cluster}" if config else "")
    check(
        label, blockscaled_gemm(a, b, out=out, config=config)[-256:], dequantize(a)[-256:] @ dequantize(b).T, _TOLERANCE
    )
    weights = [b, *(replace(b, data=b.data.clone()) for _ in range(_COLD_BYTES // (n * k) if m <= 128 else 0))]
    turn, (peer, by_torch) = itertools.cycle(weights), _by_torch(a, weights)
    times = gpu_seconds(lambda: blockscaled_gemm(a, next(turn), out=out, config=config), by_torch, rounds=_ROUNDS)
    work, unit = (2 * m * n * k, "TFLOP/s") if m > 128 else (n * k, "TB/s")
    return Result(label, peer, *times, work / 1e12, unit)


def grouped(groups: int, rows: int, n: int, k: int) -> Result:
    """With uneven loads, beside the same product in bf16."""
    x, weights = torch.randn(rows, k, device="cuda").bfloat16(), torch.randn(groups, n, k, device="cuda").bfloat16()
    offsets = torch.multinomial(torch.rand(groups) + 0.2, rows, True).bincount(minlength=groups).cumsum(0).int().cuda()
    a, b, out = quantize(x, "fp8_1x128"), quantize(weights, "fp8_128x128"), poisoned(rows, n, dtype=torch.bfloat16)
    label = f"blockwise fp8 grouped GEMM {rows}×{n}×{k}, {groups} experts"
    rounded = dequantize(a, out=x), dequantize(b, out=weights).mT
    check(label, grouped_gemm(a, b, offsets, out=out), torch._grouped_mm(*rounded, offsets).float(), _TOLERANCE)
    times = gpu_seconds(
        lambda: grouped_gemm(a, b, offsets, out=out), lambda: torch._grouped_mm(*rounded, offsets), rounds=_ROUNDS
    )
    return Result(label, "torch._grouped_mm in bf16", *times, 2 * rows * n * k / 1e12, "TFLOP/s")


def conversions(name: str, rows: int = 16384, depth: int = 7168) -> Iterator[Result]:
    """The copy moves as many bytes."""
    x = torch.randn(rows, depth, device="cuda").bfloat16()
    stored, out = quantize(x, name), poisoned(rows, depth, dtype=torch.bfloat16)
    check(name, dequantize(stored, out=out), x.float(), 2.0**-4)
    source, copy = x[: rows * 3 // 4], out[: rows * 3 // 4]
    *ours, copying = gpu_seconds(
        lambda: quantize(x, name),
        lambda: dequantize(stored, out=out),
        lambda: torch.neg(source, out=copy),
        rounds=_ROUNDS,
    )
    for what, seconds in zip(("quantize", "dequantize"), ours, strict=True):
        yield Result(f"{what} {rows}×{depth}, {name}", "copy", seconds, copying, 3 * rows * depth / 1e12, "TB/s")


def run() -> Iterator[Result]:
    yield from (product(*shape) for shape in (*LARGE, *FEW_ROWS))
    yield from (grouped(32, rows, 4096, 7168) for rows in (32768, 256))
    for name in ("fp8_1x128", "fp8_128x128"):
        yield from conversions(name)


if __name__ == "__main__":
    for swept in SWEPT:
        print(product(*LARGE[0], swept), flush=True)
