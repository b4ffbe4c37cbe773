"""Block-scaled matrices: their conversions and their products."""

from cute_py.host import BlockScaled

from .call import blockscaled_gemm
from .convert import dequantize, from_row_scales, quantize, row_scales
from .gemv import gemv

__all__ = ["BlockScaled", "blockscaled_gemm", "dequantize", "from_row_scales", "gemv", "quantize", "row_scales"]
