"""The library kernels as PyTorch custom ops, `torch.ops.cute_py.*`. Importing this module registers them.

Under `torch.compile`, a call of one of these in `cute_py.kernels` becomes a call of its op.
"""

# The schemas are read from the annotations, so they are not postponed here.
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ctm_py as ctm

from . import kernels

__all__ = ["attention", "gemm", "layernorm", "rmsnorm", "rope", "softmax", "swiglu", "transpose"]


def _op(fake: Any) -> Callable[[Callable[..., Any]], Any]:
    """Registers the decorated function. `fake` makes results of the right shape, without values."""

    def register(function: Any) -> Any:
        op = torch.library.custom_op(f"cute_py::{function.__name__.lstrip('_')}", function, mutates_args=())
        op.register_fake(fake)
        return op

    return register


def _like_first(x: Tensor, *rest: Any, **named: Any) -> Tensor:
    return x.new_empty(x.shape)


def _product(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return a.new_empty(shape, dtype=out_dtype or (torch.bfloat16 if a.itemsize == 1 else a.dtype))


@_op(_product)
def gemm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    return kernels.gemm(a, b, out_dtype=out_dtype)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _gemm_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    if a.itemsize == 1:
        raise ctm.LaunchError("an fp8 gemm has no backward")
    gradient = gradient.to(a.dtype)
    of_a = gemm(gradient, b.mT).sum_to_size(a.shape) if ctx.needs_input_grad[0] else None
    return of_a, gemm(a.mT, gradient).sum_to_size(b.shape) if ctx.needs_input_grad[1] else None, None


gemm.register_autograd(_gemm_backward, setup_context=_save_operands)


@_op(_like_first)
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return kernels.softmax(x, axis, out=_like_first(x))


@_op(_like_first)
def _rmsnorm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return kernels.rmsnorm(x, weight, eps, out=_like_first(x))


@_op(lambda x, residual, weight=None, eps=0.0: (_like_first(x), _like_first(residual)))
def _add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    out, total = _like_first(x), _like_first(residual)
    kernels.rmsnorm(x, weight, eps, residual=residual, out=out, residual_out=total)
    return out, total


def rmsnorm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual: Tensor | None = None) -> Any:
    return _rmsnorm(x, weight, eps) if residual is None else _add_rmsnorm(x, residual, weight, eps)


@_op(_like_first)
def layernorm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    return kernels.layernorm(x, weight, bias, eps, out=_like_first(x))


def _gated(gate: Tensor, up: Tensor | None = None) -> Tensor:
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2) if up is None else gate.shape)


@_op(_gated)
def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    return kernels.swiglu(gate, up, out=_gated(gate, up))


@_op(_like_first)
def rope(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, interleaved: bool = False) -> Tensor:
    return kernels.rope(x, cos, sin, positions, interleaved=interleaved, out=_like_first(x))


@_op(lambda x: _like_first(x.mT))
def transpose(x: Tensor) -> Tensor:
    return kernels.transpose(x)


@_op(_like_first)
def attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None, window: int | None = None
) -> Tensor:
    return kernels.attention(q, k, v, causal, scale=scale, window=window, out=_like_first(q))
