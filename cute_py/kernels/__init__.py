"""Tuned kernels, written in the public language. Copy one and change it."""

__cute_internal__ = False  # traced, and named in errors, as users' kernels are

import sys

from .blockscaled.call import blockscaled_gemm
from .blockscaled.convert import dequantize, from_row_scales, quantize, row_scales
from .blockscaled.gemv import gemv
from .blockscaled.tensor import BlockScaled
from .decoding.cache import append_to_cache
from .decoding.call import decode_attention
from .decoding.kernel import DecodeConfig
from .flash_attention.call import attention
from .flash_attention.problem import AttentionConfig
from .matmul.call import gemm
from .matmul.config import GemmConfig
from .pointwise.activations import gelu, silu
from .pointwise.call import elementwise
from .pointwise.gating import swiglu
from .pointwise.transposition import transpose
from .rows.normalization import layernorm, rmsnorm, softmax
from .rows.reduction import reduce
from .rows.rotary import rope
from .torch_dispatch import offer_to_torch

__all__ = [
    "AttentionConfig",
    "BlockScaled",
    "DecodeConfig",
    "GemmConfig",
    "append_to_cache",
    "attention",
    "blockscaled_gemm",
    "decode_attention",
    "dequantize",
    "elementwise",
    "from_row_scales",
    "gelu",
    "gemm",
    "gemv",
    "layernorm",
    "quantize",
    "reduce",
    "rmsnorm",
    "rope",
    "row_scales",
    "silu",
    "softmax",
    "swiglu",
    "transpose",
]

offer_to_torch(sys.modules[__name__])
