"""Losses, with their backwards."""

from .entropy import cross_entropy, cross_entropy_backward
from .linear import linear_cross_entropy, linear_cross_entropy_backward

__all__ = ["cross_entropy", "cross_entropy_backward", "linear_cross_entropy", "linear_cross_entropy_backward"]
