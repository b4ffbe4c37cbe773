"""Chunked prefill: the kernels of `attention`, with their keys and values fetched from a paged cache."""

from .call import prefill_attention

__all__ = ["prefill_attention"]
