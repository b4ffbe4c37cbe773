"""16-bit activations by quantised weights, beside cuBLAS on the same weights in bf16. All weights are cold.

`python -m benchmarks.weight_only [FORMAT]` times the choices of `WeightOnlyConfig` instead.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from cute_py import ceil_div
from cute_py.kernels import WeightOnlyConfig, dequantize, grouped_gemm, quantize, weight_only_gemm

from .timing import Result, check, gpu_seconds, poisoned

LARGE, SMALL = (28672, 8192), (4096, 4096)
_COLD_BYTES = 150 << 20  # three times L2


def _in_turn(function: Callable[[Any], object], copies: Sequence[object]) -> Callable[[], object]:
    turns = itertools.cycle(copies)
    return lambda: function(next(turns))


@functools.lru_cache(2)
def _weights(shape: tuple[int, ...], name: str) -> tuple[list[Any], list[torch.Tensor]]:
    """Enough copies to outlast L2, in the format and dequantised to bf16."""
    plain, settings = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16),
        {"zero_points": True} if "+" in name else {},
    )
    count = ceil_div(2 * _COLD_BYTES, plain.numel())
    quantized = [quantize(plain, name.partition("+")[0], **settings) for _ in range(count)]
    return quantized, [dequantize(weights, torch.bfloat16) for weights in quantized[: ceil_div(count, 4)]]


def _torch_int4(x: torch.Tensor, shape: tuple[int, int]) -> Callable[[], object]:
    codes = torch.randint(0, 256, (shape[0], shape[1] // 2), device="cuda", dtype=torch.uint8)
    packed = torch._convert_weight_to_int4pack(codes, 8)
    groups = torch.rand(shape[1] // 128, shape[0], 2, device="cuda", dtype=torch.bfloat16)
    return lambda: torch._weight_int4pack_mm(x, packed, 128, groups)


def _checked_calls(
    rows: int, shape: tuple[int, int], name: str, configs: Sequence[WeightOnlyConfig | None] = (None,)
) -> tuple[torch.Tensor, list[Callable[[], object]]]:
    """The activations, and the calls of ours with each configuration and then of cuBLAS."""
    (quantized, plain), x = _weights(shape, name), torch.randn(rows, shape[1], device="cuda", dtype=torch.bfloat16)
    out, wanted = poisoned(rows, shape[0], dtype=torch.bfloat16), x.float() @ plain[0].float().T
    calls = [functools.partial(weight_only_gemm, x, out=out, config=config) for config in configs]
    for call, config in zip(calls, configs, strict=True):
        out.fill_(float("nan"))
        check(f"{name} GEMM {rows}×{shape}, {config}", call(quantized[0]), wanted)
    return x, [*(_in_turn(call, quantized) for call in calls), _in_turn(lambda w: torch.mm(x, w.T, out=out), plain)]


def times_weights(rows: int, shape: tuple[int, int], name: str) -> Iterator[Result]:
    label, (x, calls) = f"{name} weights {rows}×{shape[0]}×{shape[1]}", _checked_calls(rows, shape, name)
    peers = ["cuBLAS in bf16"]
    if (rows, shape, name) == (1, LARGE, "int4"):
        peers, calls = [*peers, "torch's int4"], [*calls, _torch_int4(x, shape)]
    ours, *theirs = gpu_seconds(*calls, rounds=6)
    yield from (Result(label, peer, ours, seconds) for peer, seconds in zip(peers, theirs, strict=True))


def times_experts(rows: int, shape: tuple[int, int, int] = (64, 2048, 4096)) -> Result:
    ((experts,), (plain,)), x = (
        _weights(shape, "int4"),
        torch.randn(rows, shape[2], device="cuda", dtype=torch.bfloat16),
    )
    loads = torch.multinomial(torch.rand(shape[0]) ** 2, rows, replacement=True).bincount(minlength=shape[0])
    offsets, label = loads.cumsum(0).int().cuda(), f"int4 experts, {rows} rows by {shape}"
    wanted = [part.float() @ plain[at].float().T for at, part in enumerate(x.split(loads.tolist()))]
    check(label, grouped_gemm(x, experts, offsets), torch.cat(wanted))
    calls = (lambda: grouped_gemm(x, experts, offsets)), lambda: torch._grouped_mm(x, plain.transpose(1, 2), offsets)
    return Result(label, "torch._grouped_mm in bf16", *gpu_seconds(*calls, rounds=6))


def run() -> Iterator[Result]:
    cases = [("int4", LARGE, (1, 16, 64, 2048)), ("int4", SMALL, (1, 16, 703)), ("int4+zeros", LARGE, (1,))]
    cases += [("nvfp4", LARGE, (1, 16, 2048)), ("mxfp4", LARGE, (1, 16)), ("fp8_128x128", LARGE, (1,))]
    for name, shape, row_counts in cases:
        for rows in row_counts:
            yield from times_weights(rows, shape, name)
    yield from map(times_experts, (128, 16384))


def _candidates(rows: int) -> list[WeightOnlyConfig]:
    if rows > 128:
        large = WeightOnlyConfig((256, 128, 64), (1, 2), elastic=True)
        others = replace(large, cluster=(1, 1)), replace(large, elastic=False), replace(large, workers=0)
        return [large, *others, WeightOnlyConfig((128, 256, 64), (2, 1)), WeightOnlyConfig((192, 128, 128), (1, 2))]
    narrow = WeightOnlyConfig((max(rows, 8), 128, 256), ctas_per_sm=2, stream_weights=True, prefetch=4)
    wide = replace(narrow, tile=(max(rows, 8), 256, 256), ctas_per_sm=1)
    changes: list[dict[str, Any]] = [{}, {"workers": 0}, {"workers": 132}, {"stream_weights": False}, {"prefetch": 0}]
    changes += [{"cluster": (1, 2)}, {"cluster_k": 2}, {"cluster_k": 4}]
    changes += [{"workers": 264}]
    return [*(replace(narrow, **change) for change in changes), wide, replace(wide, workers=0)]


def sweep(name: str = "int4") -> None:
    for shape, rows in (*itertools.product((LARGE, SMALL), (1, 16)), (LARGE, 2048)):
        configs = [None, *_candidates(rows)]
        *times, peer = gpu_seconds(*_checked_calls(rows, shape, name, configs)[1], rounds=4)
        for config, seconds in zip(configs, times, strict=True):
            print(
                f"{rows}×{shape}: {seconds * 1e6:7.1f} µs, {peer / seconds:.2f} × cuBLAS, {config or 'chosen'}",
                flush=True,
            )


if __name__ == "__main__":
    sweep(*sys.argv[1:])
