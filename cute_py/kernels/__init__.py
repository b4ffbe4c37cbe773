"""Tuned kernels, written in the public language. `cute-build KERNEL --copy DIR` gives you one to change."""

__cute_internal__ = False  # traced, and named in errors, as users' kernels are

from .blockscaled import BlockScaled, blockscaled_gemm, dequantize, from_row_scales, gemv, quantize, row_scales
from .decoding import DecodeConfig, append_to_cache, decode_attention, rope_and_append
from .flash_attention import AttentionConfig, attention
from .matmul import GemmConfig, gemm
from .pointwise import elementwise, gelu, silu, swiglu, transpose
from .projection import ProjectionConfig, decode_linear, decode_qkv
from .rows import layernorm, reduce, rmsnorm, rope, softmax

__all__ = [
    "AttentionConfig",
    "BlockScaled",
    "DecodeConfig",
    "GemmConfig",
    "ProjectionConfig",
    "append_to_cache",
    "attention",
    "blockscaled_gemm",
    "decode_attention",
    "decode_linear",
    "decode_qkv",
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
    "rope_and_append",
    "row_scales",
    "silu",
    "softmax",
    "swiglu",
    "transpose",
]
