"""A named barrier counts the threads that use it."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np

from ..errors import KernelError
from ..instructions import Sync
from .facts import WARP, Mask
from .paths import Visit, proven
from .signals import cohorts, sync_of
from .walker import Run

NAMED_BARRIERS = 16


def _in_whole_warps(threads: Mask) -> Any:
    """For each block. The hardware counts a warp as 32 threads, however many it has."""
    return threads.reshape(len(threads), -1, WARP).any(axis=2).sum(axis=1) * WARP


def check_named_barriers(run: Run) -> None:
    visits = [visit for visit in run.visits if sync_of(visit.op) is Sync.NAMED]
    if not visits or re.search(r"\bbar(rier)?\.", run.inline_ptx):
        return
    cohort_at = cohorts(run)

    @functools.cache
    def most_at(number: int) -> Any:
        users = (visit.threads & visit[visit.op.operands[0]].may_equal(number) for visit in visits)
        return _in_whole_warps(functools.reduce(np.logical_or, users))

    def fault(visit: Visit) -> str | None:
        number, count = (visit[operand] for operand in visit.op.operands)
        numbers, cohort = number.among(visit.threads), cohort_at[visit]
        if numbers is None or count.number is None or not visit.exact:
            return None
        for barrier in set(numbers.tolist()):
            if not 0 <= barrier < NAMED_BARRIERS:
                return f"a block has the named barriers 0 to {NAMED_BARRIERS - 1}, not {barrier}"
            here = visit.threads & (number.values == barrier)
            most = most_at(barrier)[here.any(axis=1)].min()
            if most < count.number:
                return f"the named barrier {barrier} waits for {count.number} threads, but only {most} ever reach it"
            if _in_whole_warps(here).max() > count.number:
                together = max(_in_whole_warps(here & (cohort == one)).max() for one in set(cohort[here].tolist()))
                if together > count.number:
                    return (
                        f"the named barrier {barrier} counts {count.number} threads, but {together} reach it together"
                    )
        return None

    for visit in proven(visits, fault):
        remedy = "Give it the number of threads that use it, and give each team a barrier of its own."
        raise KernelError(str(fault(visit)), visit.op.source, remedy)
