"""Attention of one query over a paged cache."""

from .cache import append_to_cache
from .call import decode_attention
from .kernel import DecodeConfig
from .rotary import rope_and_append

__all__ = ["DecodeConfig", "append_to_cache", "decode_attention", "rope_and_append"]
