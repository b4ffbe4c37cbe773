"""The PTX instructions that kernels use, one module per family."""

from .declaration import Collective, Effects, Instruction

__all__ = ["Collective", "Effects", "Instruction"]
