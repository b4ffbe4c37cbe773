"""Programmatic dependent launch (PDL): a kernel's launch and set-up overlap the end of the kernel before it."""

from __future__ import annotations

import ctm_py as ctm


@ctm.traced
def follow_previous_kernel(next_starts_early: bool | ctm.Bool = True) -> None:
    """Every thread calls it before its first access to global memory. It does nothing on a target without PDL.

    It lets the next kernel start only after its own wait, so that one can overlap this kernel but no earlier one.
    A next kernel of few blocks should not start early: they would all crowd onto the SMs that are idle.
    """
    if ctm.target().supports("pdl"):
        ctm.grid.wait_for_previous()
        if next_starts_early:
            ctm.grid.launch_dependents()
