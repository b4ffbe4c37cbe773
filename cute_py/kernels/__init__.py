"""Tuned kernels, written in the public language. Copy one and change it."""

import sys

from .activations import gelu, silu
from .attention_prefill import attention
from .attention_problem import AttentionConfig
from .blockscaled_convert import dequantize, from_row_scales, quantize, row_scales
from .blockscaled_gemv import gemv
from .blockscaled_matmul import blockscaled_gemm
from .blockscaled_tensor import BlockScaled
from .decode import decode_attention
from .decode_cache import append_to_cache
from .decode_split import DecodeConfig
from .gating import swiglu
from .gemm_problem import GemmConfig
from .matmul import gemm
from .normalization import layernorm, rmsnorm, softmax
from .pointwise import elementwise
from .reduction import reduce
from .rotary import rope
from .torch_dispatch import offer_to_torch
from .transposition import transpose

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
