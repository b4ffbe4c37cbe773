"""Tuned kernels, written in the public language. Copy one and change it."""

from .activations import gelu, silu
from .gemm_problem import GemmConfig
from .matmul import gemm
from .pointwise import elementwise

__all__ = ["GemmConfig", "elementwise", "gelu", "gemm", "silu"]
