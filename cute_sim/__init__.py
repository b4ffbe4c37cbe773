"""Runs PTX on the CPU, and checks it."""

from .arguments import Names, TensorMap
from .errors import SimulationError
from .launch import run

__all__ = [
    "Names",
    "SimulationError",
    "TensorMap",
    "run",
]
