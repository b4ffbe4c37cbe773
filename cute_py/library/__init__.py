"""Declares a host function once: what it writes, its targets, its backward and its PyTorch ops.

`cute_py.kernels` is declared with it, and so is a copy of one of its kernels. It does not import torch.
"""

from .declaration import Declaration, Op, declaration_of, launch_options, require_target
from .decorator import function

__all__ = ["Declaration", "Op", "declaration_of", "function", "launch_options", "require_target"]
