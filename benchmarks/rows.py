"""The memory-bound kernels in bf16, beside a copy of as many bytes and the better of torch and torch.compile."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from cute_py import kernels

from .timing import Call, Result, check, gpu_seconds, poisoned

ELEMENTS = 1 << 28  # 512 MiB, about ten times the L2 cache
LENGTHS = (4096, 32768, 131072, 1001, 50257)


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _compare(name: str, ours: Call, peer: Callable[..., Any], *inputs: Any, compiled: bool = False) -> Iterator[Result]:
    """`ours` returns what `peer` of the inputs does. The copy moves as many bytes as they and the result hold."""
    got, wanted = ours(), peer(*(tensor.float() for tensor in inputs))
    results = got if isinstance(got, tuple) else (got,)
    for result, reference in zip(results, wanted if isinstance(wanted, tuple) else (wanted,), strict=True):
        check(name, result, reference)
    del wanted, reference
    moved = sum(tensor.nbytes for tensor in (*inputs, *results))
    source, destination = _random(2, moved // 64 * 16)

    peers = {"torch": lambda: peer(*inputs)}
    if compiled:
        torch.compiler.reset()  # so that each shape gets a kernel of its own
        fused = torch.compile(peer, dynamic=False)
        peers["torch.compile"] = lambda: fused(*inputs)
    seconds, copy, *others = gpu_seconds(ours, lambda: torch.neg(source, out=destination), *peers.values(), rounds=8)
    best, label = min(zip(others, peers, strict=True))
    yield Result(name, "copy", seconds, copy, moved / 1e12, "TB/s")
    yield Result(name, label, seconds, best, moved / 1e12, "TB/s")


def _softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


def _rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def _layernorm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def _rows_of(length: int, compiled: bool) -> Iterator[Result]:
    x, weight = _random(ELEMENTS // length, length), _random(length)
    out, name = poisoned(*x.shape, dtype=x.dtype), f"bf16, rows of {length}"
    yield from _compare(f"softmax, {name}", lambda: kernels.softmax(x, out=out), _softmax, x, compiled=compiled)
    yield from _compare(
        f"rmsnorm, {name}", lambda: kernels.rmsnorm(x, weight, out=out), _rmsnorm, x, weight, compiled=compiled
    )


def _others(length: int = 4096, head_size: int = 128) -> Iterator[Result]:
    (x, y), (weight, bias) = _random(2, ELEMENTS // length, length), _random(2, length)
    (out, sums), name = poisoned(2, *x.shape, dtype=x.dtype), f"bf16, rows of {length}"
    yield from _compare(
        f"rmsnorm with a residual, {name}",
        lambda: kernels.rmsnorm(x, weight, residual=y, out=out, residual_out=sums),
        lambda x, y, weight: (_rmsnorm(total := x + y, weight), total),
        *(x, y, weight),
    )
    yield from _compare(
        f"layernorm, {name}", lambda: kernels.layernorm(x, weight, bias, out=out), _layernorm, x, weight, bias
    )
    yield from _compare(
        f"swiglu, {name}", lambda: kernels.swiglu(x, y, out=out), lambda x, y: functional.silu(x) * y, x, y
    )
    totals = poisoned(len(x), dtype=x.dtype)
    yield from _compare(f"sum, {name}", lambda: kernels.reduce(operator.add, x, out=totals), lambda x: x.sum(-1), x)

    heads, turned = (tensor.view(len(x), -1, head_size) for tensor in (x, out))
    cos, sin = _random(2, len(x), 1, head_size // 2)

    def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)

    name = f"rope, bf16, heads of {head_size}"
    yield from _compare(name, lambda: kernels.rope(heads, cos, sin, out=turned), rope, heads, cos, sin)


def _unaligned(length: int = 50257) -> Iterator[Result]:
    x, (weight, bias) = _random(ELEMENTS // length, length), _random(2, length)
    out, name = poisoned(*x.shape, dtype=x.dtype), f"bf16, rows of {length}"
    yield from _compare(
        f"layernorm, {name}", lambda: kernels.layernorm(x, weight, bias, out=out), _layernorm, x, weight, bias
    )
    yield from _compare(
        f"softmax, batch-invariant, {name}", lambda: kernels.softmax(x, out=out, batch_invariant=True), _softmax, x
    )


def _transpose(m: int, n: int) -> Iterator[Result]:
    x, out = _random(m, n), poisoned(n, m, dtype=torch.bfloat16)
    yield from _compare(
        f"transpose, bf16, {m}×{n}", lambda: kernels.transpose(x, out=out), lambda x: x.T.contiguous(), x
    )


def run(compiled: bool = True) -> Iterator[Result]:
    for length in LENGTHS:
        yield from _rows_of(length, compiled)
    yield from _unaligned()
    yield from _transpose(16384, 16384)
    yield from _others()
