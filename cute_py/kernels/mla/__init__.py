"""Multi-head latent attention (MLA) over a paged cache, as DeepSeek's models decode."""

from .call import mla_decode
from .problem import MlaConfig

__all__ = ["MlaConfig", "mla_decode"]
