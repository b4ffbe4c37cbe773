"""Tells the user when tracing again at every launch costs them time."""

from __future__ import annotations

import warnings

from cute_ir.errors import KernelWarning
from cute_ir.source import current_source

_MOST_ON_A_GPU = 2  # each takes a hundred times as long as a launch, but a program may well launch a kernel just twice
_MOST_SIMULATED_SECONDS = 0.5
_MOST_SIMULATED_SHARE = 0.25


class Retraces:
    """The launches of one kernel that were traced only to find a build that they already had."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._count, self._tracing, self._running = 0, 0.0, 0.0
        self._told: set[str] = set()

    def note(self, cause: str, tracing: float, running: float, on_gpu: bool) -> None:
        self._count, self._tracing, self._running = self._count + 1, self._tracing + tracing, self._running + running
        allowed = max(_MOST_SIMULATED_SECONDS, _MOST_SIMULATED_SHARE * (self._tracing + self._running))
        if cause in self._told or (self._count < _MOST_ON_A_GPU if on_gpu else self._tracing < allowed):
            return
        self._told.add(cause)  # a library kernel serves many functions, each with a cause of its own
        source = current_source()
        warnings.warn_explicit(
            f"{self._name} is traced again at every launch, which takes {1e3 * self._tracing / self._count:.1f} ms, "
            f"because it {cause}. Do that outside the kernel, and give it the result as a number, a tuple, a dataclass "
            "or a NumPy array: in a global, or as an argument.",
            KernelWarning,
            *(source or (self._name, 0)),
        )
