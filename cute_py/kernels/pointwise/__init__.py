"""Kernels in which each result depends on one element of each input."""

from .activations import gelu, silu
from .call import elementwise
from .gating import swiglu, swiglu_backward
from .transposition import transpose

__all__ = ["elementwise", "gelu", "silu", "swiglu", "swiglu_backward", "transpose"]
