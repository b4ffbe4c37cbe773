"""`Simd`: a vector of any length, spread over the lanes of a warp. Outside a kernel the same code runs on NumPy."""

from .strips import Strip, strips
from .vector import Simd

__all__ = ["Simd", "Strip", "strips"]
