"""The library kernels as PyTorch custom ops, `torch.ops.cute_py.*`. Importing this module registers them.

Under `torch.compile`, a call of one of these in `cute_py.kernels` becomes a call of its op, if the op takes its
arguments. Any other call is a graph break.
"""

from collections.abc import Callable
from typing import Any

from . import kernels
from .library import declaration_of
from .library.custom_ops import op_of

_FUNCTIONS = {name: getattr(kernels, name) for name in kernels.__all__}
_OPS = {name: op_of(function) for name, function in _FUNCTIONS.items() if declaration_of(function).ops}
globals().update(_OPS)
__all__ = list(_OPS)


def __getattr__(name: str) -> Callable[..., Any]:
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}. The ops are {', '.join(_OPS)}.")
