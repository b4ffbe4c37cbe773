"""Runs PTX on the CPU, and checks it."""

__cute_internal__ = True  # errors point past this package, at the user's line

from .arguments import Names, TensorMap
from .checks.footprints import synchronize
from .errors import SimulationError
from .findings import Finding, Findings
from .launch import run
from .profiling.profile import Profile
from .session import active_session

__all__ = [
    "Finding",
    "Findings",
    "Names",
    "Profile",
    "SimulationError",
    "TensorMap",
    "active_session",
    "run",
    "synchronize",
]
