"""Makes the library's functions known to autograd and `torch.compile`, without importing torch for those without it."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import ctm_py as ctm
from ctm_py.interop.dynamo import opaque_to_dynamo

from .backwards import backward_of
from .blockscaled.tensor import BlockScaled
from .call_checks import checked

OPS = ("attention", "gemm", "layernorm", "rmsnorm", "rope", "softmax", "swiglu", "transpose")
_DEVICE_FUNCTIONS = ("gelu", "silu")
_WRITTEN = ("out", "residual_out", "lse")
_WRITTEN_BY = {"append_to_cache": ("k_cache", "v_cache")}


def _as_op(name: str) -> Callable[..., Any]:
    def as_op(*args: Any, **kwargs: Any) -> Any:
        from cute_py import torch_ops

        return torch_ops.call_as_op(name, args, kwargs)

    return as_op


def _for_torch(name: str, function: Callable[..., Any], library: ModuleType) -> Callable[..., Any]:
    offered = ctm.differentiable(
        checked(function),
        writes=_WRITTEN_BY.get(name, _WRITTEN),
        backward=backward_of(name, library),
        as_op=_as_op(name) if name in OPS else None,
    )
    return ctm.replayed(offered) if hasattr(function, "__wrapped__") else offered


def offer_to_torch(library: ModuleType) -> None:
    """Replaces each public host function, in the package and in the module that defines it."""
    for name in library.__all__:
        function = getattr(library, name)
        if inspect.isfunction(function) and name not in _DEVICE_FUNCTIONS:
            offered = _for_torch(name, function, library)
            for module in (library, sys.modules[function.__module__]):
                setattr(module, name, offered)
    for method in ("__post_init__", "data_view", "scale_chunks", "tensor_scale_view"):
        opaque_to_dynamo(getattr(BlockScaled, method))
    if hasattr(getattr(sys.modules.get("torch"), "library", None), "custom_op"):
        importlib.import_module("cute_py.torch_ops")
