"""How a library kernel starts: early, so that its launch and its set-up overlap the end of the kernel before it."""

from __future__ import annotations

from typing import Any

import ctm_py as ctm


def follow_previous_kernel(next_starts_early: Any = True) -> None:
    """Every thread calls it before its first access to global memory.

    It lets the next kernel start only after its own wait, so that one can overlap this kernel but no earlier one.
    A next kernel of few blocks should not start early: they would all crowd onto the SMs that are idle.
    """
    if ctm.target().number >= 90:
        ctm.grid.wait_for_previous()
        if next_starts_early:
            ctm.grid.launch_dependents()


def start_with_barriers_ready(next_starts_early: Any = True) -> None:
    """As `follow_previous_kernel`, after showing the pipelines' barriers to the whole cluster."""
    if ctm.cluster.size() > 1:
        ctm.cluster.arrive(relaxed=True)  # the pipelines have fenced their barriers, and nothing else is written yet
        ctm.cluster.wait()
    else:
        ctm.block.sync()
    follow_previous_kernel(next_starts_early)
