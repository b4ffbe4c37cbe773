"""An operation of a whole warp, warpgroup, block or cluster is reached by all of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import KernelError
from ..instructions import Collective, Sync
from ..ir.core import Op
from ..ir.scopes import JOIN
from .facts import WARP, WARPGROUP, Mask
from .paths import Tally, Visit, describe, proven
from .walker import Run

_OPS = {
    JOIN: ("a scope of shared memory", Collective.BLOCK),
    "wgmma_fence": ("wgmma.fence", Collective.WARPGROUP),
    "wgmma_wait": ("wgmma.wait_group", Collective.WARPGROUP),
    "tma_load": ("a TMA load", Collective.WARP),
    "tma_prefetch": ("a TMA prefetch", Collective.WARP),
    "bulk_load": ("a bulk load", Collective.WARP),
    "bulk_store": ("a bulk store", Collective.WARP),
    "tcgen05_mma": ("tcgen05.mma", Collective.WARP),
    "tmem_fill": ("tcgen05.cp", Collective.WARP),
    "write_map": ("the write of a tensor map", Collective.WARP),
    "tma_store": ("a TMA store", Collective.WARP),
}
_GROUP_OF_SIZE = {WARP: Collective.WARP, WARPGROUP: Collective.WARPGROUP}
_SIZE_OF_GROUP = {group: size for size, group in _GROUP_OF_SIZE.items()}
_REMEDIES = {
    Collective.WARP: "Move it out of the branch or loop, or branch on ctm.warp.index().",
    Collective.WARPGROUP: "Move it out of the branch or loop, or branch on ctm.warpgroup.index().",
    Collective.BLOCK: "Move it out of the branch or loop, or give these warps a ctm.block.NamedBarrier.",
    Collective.CLUSTER: "Move it out of the branch or loop.",
}


def _collective(op: Op) -> tuple[str, Collective] | None:
    """The op's name in a message, and who must reach it together."""
    if op.name == "instruction":
        instruction = op.attrs["instruction"]
        return (instruction.name, instruction.collective) if instruction.collective else None
    atom = op.attrs.get("atom")
    group = _GROUP_OF_SIZE.get(getattr(atom, "threads", 0))
    return _OPS.get(op.name) or ((atom.name, group) if atom and group else None)


def watch(op: Op) -> Sequence[Any] | None:
    return None if _collective(op) is None else ()


def _in_groups(threads: Mask, group: Collective) -> Mask:
    size = _SIZE_OF_GROUP.get(group) or (threads.shape[1] if group is Collective.BLOCK else threads.size)
    return threads.reshape(-1, size)


def cluster_half(op: Op) -> bool | None:
    """True for an arrival at the cluster's barrier, and False for a wait."""
    instruction = op.attrs.get("instruction")
    is_half = instruction and instruction.collective is Collective.CLUSTER
    return instruction.sync is not Sync.CLUSTER if instruction and is_half else None


def _missing(run: Run, visit: Visit) -> Mask | None:
    """The threads that one group lacks at this op, if it provably lacks any."""
    name, group = _collective(visit.op) or ("", Collective.WARP)
    # Matrix instructions take something from each lane, even from those that a ragged block does not have.
    needs_all = group is Collective.WARPGROUP or (visit.op.name not in _OPS and "atom" in visit.op.attrs)
    absent = ~visit.threads if needs_all else run.exists & ~visit.threads
    if group in (Collective.BLOCK, Collective.CLUSTER) or name in ("bar.sync", "bar.arrive"):
        absent &= ~visit.returned
    if group is Collective.CLUSTER and absent.any():  # each role may have its own copy of this barrier
        for other in run.visits:
            if (
                cluster_half(other.op) == cluster_half(visit.op)
                and (run.exists & ~other.threads & ~other.returned).any()
            ):
                absent &= ~other.threads
    if not absent.any():
        return None
    here, lacking = _in_groups(visit.threads, group).any(axis=1), _in_groups(absent, group)
    split = here & lacking.any(axis=1)
    if not split.any() or (not visit.exact and (split != here).any()):
        return None
    return (lacking & (np.arange(len(split)) == split.argmax())[:, None]).reshape(absent.shape)


def check_collectives(run: Run) -> None:
    visits = [visit for visit in run.visits if _collective(visit.op)]
    for visit in proven(visits, lambda visit: _missing(run, visit) is not None):
        name, group = _collective(visit.op) or ("", Collective.WARP)
        missing: Mask = _missing(run, visit)
        if not (missing & run.exists).any():
            cause = f"the block has only {run.exists[0].sum()} threads"
            remedy = f"Make the block a multiple of {_SIZE_OF_GROUP[group]} threads."
        else:
            fate = "will have returned" if (missing <= visit.returned).all() else "cannot get here"
            who = describe(missing & run.exists if group is Collective.CLUSTER else missing[missing.any(axis=1)])
            cause, remedy = f"{who} {fate}", _REMEDIES[group]
            if visit.op.name == JOIN:
                remedy = "Warp roles run at the same time, so they cannot share bytes. Open it around all the roles."
            if name == "shfl.sync":
                remedy += " ctm.warp.index() and ctm.warpgroup.index() shuffle too, so read them before the branch."
        raise KernelError(f"{name} needs the whole {group.value}, but {cause}", visit.op.source, remedy)


def counts(op: Op) -> list[tuple[Any, int]]:
    """A thread's arrivals at the cluster's barrier, less its waits."""
    arrives = cluster_half(op)
    return [] if arrives is None else [(Collective.CLUSTER, 1 if arrives else -1)]


def check_cluster_halves(run: Run) -> None:
    def fails(visit: Visit) -> bool:
        pending = visit.tallies.get(Collective.CLUSTER, Tally())
        return visit.fails(pending.least > 0 if cluster_half(visit.op) else pending.most <= 0)

    if "barrier.cluster" in run.inline_ptx:
        return
    for visit in proven((visit for visit in run.visits if cluster_half(visit.op) is not None), fails):
        cause = (
            "arrives at {} twice, with no wait between" if cluster_half(visit.op) else "waits at {} without arriving"
        )
        remedy = "Each thread alternates ctm.cluster.arrive() and ctm.cluster.wait()."
        raise KernelError("this " + cause.format("the cluster's barrier"), visit.op.source, remedy)
