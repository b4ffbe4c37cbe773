"""The PTX instructions that kernels use, one module per family."""

from .declaration import Collective, Effects, Instruction
from .roles import Action, Signal, Sync

__all__ = ["Action", "Collective", "Effects", "Instruction", "Signal", "Sync"]
