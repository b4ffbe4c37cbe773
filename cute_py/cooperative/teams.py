"""Barriers among a run of a block's threads."""

from __future__ import annotations

import ctm_py as ctm

_HIGHEST_BARRIER = 7  # the warpgroups have those above it


def sync_threads(threads: int, first_thread: int = 0) -> None:
    """The block is cut into teams of whole warps, one of which starts at `first_thread`, and each waits for its own.

    Team t uses the named barrier 7 - t, unless it is a warp, a warpgroup or the block.
    """
    if threads == ctm.block.size():
        return ctm.block.sync()
    if threads == ctm.warp.SIZE:
        return ctm.warp.sync()
    if threads == ctm.warpgroup.SIZE and first_thread % threads == 0:
        return ctm.warpgroup.sync()
    if ctm.block.size() // threads > _HIGHEST_BARRIER:
        raise ctm.KernelError(f"a block has barriers for at most {_HIGHEST_BARRIER} teams of {threads} threads")
    team = (ctm.Uint32(ctm.thread.index() - first_thread % threads) // threads).to(ctm.Int32)
    ctm.block.NamedBarrier(_HIGHEST_BARRIER - team, threads).sync()
