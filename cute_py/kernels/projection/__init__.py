"""A decoder's linear layers on a few tokens, where the time is that of reading the weights."""

from .linear import decode_linear
from .product import ProjectionConfig
from .qkv import decode_qkv

__all__ = ["ProjectionConfig", "decode_linear", "decode_qkv"]
