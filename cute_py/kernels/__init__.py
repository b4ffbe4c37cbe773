"""Tuned kernels, written in the public language. Copy one and change it."""

from .gemm_problem import GemmConfig
from .matmul import gemm
from .pointwise import elementwise

__all__ = ["GemmConfig", "elementwise", "gemm"]
