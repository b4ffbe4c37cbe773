"""Has `torch.compile` call a library kernel as its custom op, without importing torch for those who do not use it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

OPS = ("attention", "gemm", "layernorm", "rmsnorm", "rope", "softmax", "swiglu", "transpose")


def _as_op(name: str) -> Callable[..., Any]:
    def traced(*args: Any, **kwargs: Any) -> Any:
        from cute_py import torch_ops

        return getattr(torch_ops, name)(*args, **kwargs)

    return traced


def offer_to_torch(library: dict[str, Any]) -> None:
    for name in OPS:
        library[name]._torchdynamo_inline = _as_op(name)
    if sys.modules.get("torch") is not None:
        importlib.import_module("cute_py.torch_ops")
