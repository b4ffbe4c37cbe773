"""`gemm` of f32 and int8 beside cuBLAS, and the backward of a fused epilogue beside torch's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import torch

import ctm_py as ctm
from cute_py.kernels import gelu, gemm
from cute_py.kernels.matmul.call import gemm_epilogue_backward

from .timing import Result, check, gpu_seconds, relative_error


def f32(size: int, precision: Literal["f32", "tf32"]) -> Result:
    a, weight = torch.randn(2, size, size, device="cuda")
    name, wanted = f"{precision} GEMM {size}×{size}×{size}", a[:64].double() @ weight.T.double()
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    try:
        tolerance = 2 * relative_error((a @ weight.T)[:64], wanted)
        check(name, gemm(a, weight.T, precision=precision)[:64], wanted, tolerance)
        times = gpu_seconds(lambda: gemm(a, weight.T, precision=precision), lambda: a @ weight.T, rounds=4)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
    return Result(name, "cuBLAS", *times, 2 * size**3 / 1e12, "TFLOP/s")


def int8(size: int) -> Result:
    a, weight = torch.randint(-128, 128, (2, size, size), dtype=torch.int8, device="cuda")
    name = f"int8 GEMM {size}×{size}×{size}"
    if not torch.equal(gemm(a, weight.T), torch._int_mm(a, weight.T)):
        raise SystemExit(f"{name} is wrong")
    times = gpu_seconds(lambda: gemm(a, weight.T), lambda: torch._int_mm(a, weight.T), rounds=4)
    return Result(name, "cuBLAS", *times, 2 * size**3 / 1e12, "TOP/s")


def _biased_gelu(acc: ctm.Scalar, bias: ctm.Scalar) -> ctm.Scalar:
    return gelu(acc + bias)


def epilogue_backward(m: int, n: int, k: int) -> Result:
    """Both sides compute the product again."""
    shapes = (m, k), (n, k), (n,), (m, n)
    x, weight, bias, gradient = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
    weight /= k**0.5
    name = f"gradients of a bias and GELU epilogue, {m}×{n}×{k}"

    def ours() -> tuple[torch.Tensor, ...]:
        return gemm_epilogue_backward(_biased_gelu, gradient, x, weight.T, bias, wanted=(0, 1))

    def peer(dtype: torch.dtype = torch.bfloat16) -> tuple[torch.Tensor, ...]:
        product = torch.addmm(bias.to(dtype), x.to(dtype), weight.T.to(dtype))
        of_product = torch.ops.aten.gelu_backward(gradient.to(dtype), product, approximate="tanh")
        return of_product, of_product.sum(0)

    for got, wanted in zip(ours(), peer(torch.float64), strict=True):
        check(name, got, wanted)
    return Result(name, "torch", *gpu_seconds(ours, peer, rounds=4))


def run() -> Iterator[Result]:
    yield from (f32(size, "tf32") for size in (4096, 8192))
    yield from map(int8, (4096, 8192))
    yield f32(4096, "f32")
    yield epilogue_backward(4096, 8192, 2048)
