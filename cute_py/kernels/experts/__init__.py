"""Mixtures of experts: grouped GEMMs, top-k routing, and the whole layer."""

from .arguments import MoeConfig
from .call import grouped_gemm
from .config import GroupedConfig
from .layer import moe, moe_experts
from .routing import moe_route
from .selection import topk

__all__ = ["GroupedConfig", "MoeConfig", "grouped_gemm", "moe", "moe_experts", "moe_route", "topk"]
