"""The kernels on block-scaled matrices, beside cuBLAS on the same matrices in bf16."""

from __future__ import annotations

from collections.abc import Iterator

import torch

import ctm_py as ctm
from cute_py.kernels import blockscaled_gemm, dequantize, gemv, quantize

from .timing import Result, check, gpu_seconds, poisoned


def times_vector(rows: int, depth: int, name: str) -> Result:
    weights, x = (torch.randn(shape, device="cuda").bfloat16() for shape in ((rows, depth), (depth,)))
    a, out = quantize(weights, name), poisoned(rows, dtype=torch.bfloat16)
    label = f"{name} GEMV {rows}×{depth}"
    check(label, gemv(a, x, out=out), dequantize(a) @ x.float())
    return Result(
        label, "cuBLAS in bf16", *gpu_seconds(lambda: gemv(a, x, out=out), lambda: torch.mv(weights, x, out=out))
    )


def times_matrix(size: int, name: str) -> Result:
    x, weights = torch.randn(2, size, size, device="cuda").bfloat16()
    a, b, out = quantize(x, name), quantize(weights, name), poisoned(size, size, dtype=torch.bfloat16)
    label = f"{name} GEMM {size}×{size}×{size}"
    check(label, blockscaled_gemm(a, b, out=out), dequantize(a) @ dequantize(b).T)
    times = gpu_seconds(lambda: blockscaled_gemm(a, b, out=out), lambda: torch.mm(x, weights.T, out=out))
    return Result(label, "cuBLAS in bf16", *times, 2 * size**3 / 1e12, "TFLOP/s")


def run() -> Iterator[Result]:
    yield from (times_vector(28672, 8192, name) for name in ("nvfp4", "mxfp4"))
    if ctm.Target.parse(str(ctm.gpu_target())).number >= 100:
        yield from (times_matrix(8192, name) for name in ("mxfp8", "mxfp4", "nvfp4"))
