"""Kernels in which each result depends on one element of each input."""

from .call import elementwise

__all__ = ["elementwise"]
