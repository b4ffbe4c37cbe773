"""Dense matrix products."""

from .call import gemm
from .config import GemmConfig

__all__ = ["GemmConfig", "gemm"]
