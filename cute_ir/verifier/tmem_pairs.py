"""The two blocks of a pair allocate and free together, so no cluster barrier may stand between their calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import KernelError
from ..ir.core import Op
from .collectives import cluster_half
from .paths import UNBOUNDED, Tally, Visit
from .walker import Run

_VERBS = {"tmem_allocate": "allocates", "tmem_free": "frees"}
_ARRIVALS, _WAITS = "cluster arrivals", "cluster waits"


def watch(op: Op) -> Sequence[Any] | None:
    return () if op.name in _VERBS and op.attrs["atom"].blocks == 2 else None


def counts(op: Op) -> list[tuple[Any, int]]:
    arrives = cluster_half(op)
    return [] if arrives is None else [(_ARRIVALS if arrives else _WAITS, 1)]


def _of_first_threads(visit: Visit, values: Any, absent: int) -> Any:
    """For each block. Its first warp is the one that allocates and frees."""
    return np.where(visit.threads, values, absent)[:, 0]


def check_pairs(run: Run) -> None:
    if "barrier.cluster" in run.inline_ptx:
        return
    for name, verb in _VERBS.items():
        visits = [visit for visit in run.visits if visit.op.name == name and watch(visit.op) is not None]
        if not visits:
            continue
        arrivals = np.max([_of_first_threads(v, v.tallies.get(_ARRIVALS, Tally()).most, -1) for v in visits], axis=0)
        waits = np.min([_of_first_threads(v, v.tallies.get(_WAITS, Tally()).least, UNBOUNDED) for v in visits], axis=0)
        for rank in range(len(arrivals)):
            if 0 <= arrivals[rank] < waits[rank ^ 1] < UNBOUNDED:
                early, late = (next(v for v in visits if v.threads[block, 0]) for block in (rank, rank ^ 1))
                raise KernelError(
                    f"this may wait for ever: block {rank} {verb} tensor memory before a cluster barrier, and block "
                    f"{rank ^ 1} after it, at {late.op.source}",
                    early.op.source,
                    "Each block of a pair waits for the other here. Make the call at one place for both.",
                )
