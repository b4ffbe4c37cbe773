"""The simulator's profile, with what it cannot know alone: ptxas's spills, and swizzles that end bank conflicts."""

from __future__ import annotations

import cute_sim
from cute_sim.profiling.counts import KernelProfile

from .spills import add_spills
from .swizzles import add_swizzles

__all__ = ["Profile"]


class Profile(cute_sim.Profile):
    """Give it to launches as `simulator={"profile": profile}`."""

    def __init__(self) -> None:
        super().__init__()
        self._advised: dict[tuple[str, str], int] = {}  # each kernel's launches when it was last looked at

    @property
    def kernels(self) -> list[KernelProfile]:
        kernels = super().kernels
        for kernel in kernels:
            if self._advised.get((kernel.ptx, kernel.entry)) != kernel.launches:
                self._advised[kernel.ptx, kernel.entry] = kernel.launches
                kernel.advice.clear()
                add_swizzles(kernel)
                add_spills(kernel)
        return kernels
