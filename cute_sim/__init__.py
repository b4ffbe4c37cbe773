"""Runs PTX on the CPU, and checks it."""

__cute_internal__ = True  # errors point past this package, at the user's line

from .arguments import Names, TensorMap
from .errors import SimulationError
from .launch import run

__all__ = [
    "Names",
    "SimulationError",
    "TensorMap",
    "run",
]
