"""The library kernels as PyTorch custom ops, `torch.ops.cute_py.*`. Importing this module registers them.

Under `torch.compile`, a call of one of these in `cute_py.kernels` becomes a call of its op, if the op takes its
arguments. Any other call is a graph break.
"""

# The schemas are read from the annotations, so they are not postponed here.
import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ctm_py.interop.torch_nodes import register_backward

from . import kernels
from .kernels.backwards import backward_of

__all__ = ["attention", "gemm", "layernorm", "rmsnorm", "rope", "softmax", "swiglu", "transpose"]

# By function: the library's positional parameters, the defaults that change nothing, and the op's types.
_POSITIONAL: dict[str, tuple[str, ...]] = {}
_DEFAULTS: dict[str, dict[str, Any]] = {}
_TYPES: dict[str, dict[str, tuple[type, ...]]] = {}
_FUNCTIONS_OF_OPS = {"add_rmsnorm": "rmsnorm"}
_ALSO_TAKEN: dict[type, tuple[type, ...]] = {
    int: (torch.SymInt,),
    float: (int, torch.SymInt, torch.SymFloat),
    bool: (int,),
}
_DEFAULT_OPTIONS = {"arch": None, "backend": None, "device": None, "stream": None, "simulator": None, "debug": False}


def _declare(name: str, implementation: Callable[..., Any]) -> None:
    own = inspect.signature(getattr(kernels, name)).parameters.values()
    _POSITIONAL[name] = tuple(p.name for p in own if p.kind is p.POSITIONAL_OR_KEYWORD)
    _DEFAULTS[name] = _DEFAULT_OPTIONS | {p.name: p.default for p in own if p.default is None or p.default is False}
    for parameter in inspect.signature(implementation).parameters.values():
        types = typing.get_args(parameter.annotation) or (parameter.annotation,)
        alike = (kind for declared in types for kind in _ALSO_TAKEN.get(declared, ()))
        _TYPES.setdefault(name, {})[parameter.name] = (*types, *alike)


def call_as_op(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The library function's call as one of its op, or NotImplemented if that has no place for an argument."""
    positional, defaults, types = _POSITIONAL[name], _DEFAULTS[name], _TYPES[name]
    if len(args) > len(positional):
        return NotImplemented
    taken = {}
    for key, value in [*[(positional[index], value) for index, value in enumerate(args)], *kwargs.items()]:
        if key in defaults and (value is None or value is False) and value is defaults[key]:
            continue
        if key in taken or key not in types or not isinstance(value, types[key]):
            return NotImplemented
        taken[key] = value
    return _OPS[name](**taken)


def _op(fake: Any) -> Callable[[Callable[..., Any]], Any]:
    """Registers the decorated function. `fake` makes results of the right shape, without values."""

    def register(function: Any) -> Any:
        name = function.__name__.lstrip("_")
        op = torch.library.custom_op(f"cute_py::{name}", function, mutates_args=())
        op.register_fake(fake)
        backward = backward_of(name, sys.modules[__name__])
        public = _FUNCTIONS_OF_OPS.get(name, name)
        register_backward(op, public, list(inspect.signature(function).parameters), backward)
        _declare(public, function)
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


_OPS = {name: globals()[name] for name in __all__}
