"""Tuned kernels, written in the public language. Copy one and change it."""

from .matmul import gemm
from .pointwise import elementwise

__all__ = ["elementwise", "gemm"]
