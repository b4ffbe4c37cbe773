"""An mbarrier is initialised and published before its use, and gets the arrivals and bytes that it counts."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import numpy as np

from ..errors import KernelError
from ..instructions import Action, Sync
from .barrier_bytes import check_bytes
from .barrier_uses import Barriers, barriers_of
from .facts import WARP
from .paths import UNBOUNDED, Visit, describe, proven
from .signals import cohorts, sync_of, use_of
from .walker import Run


def _check_initialised(barriers: Barriers) -> None:
    inits = barriers.visits(Action.INIT)

    @functools.cache
    def blocks_with(offset: int) -> Any:
        return sum((init.threads & barriers.offset(init).may_equal(offset)).any(axis=1) for init in inits) > 0

    def uninitialised(visit: Visit) -> list[Any]:
        if not inits:
            return [None]
        if barriers.uses[visit].rank is not None:
            return []
        offset = barriers.offset(visit)
        lacking = [at for at in barriers.offsets(visit) if not blocks_with(at).all()]
        return [at for at in lacking if visit.fails((offset.values == at) & ~blocks_with(at)[:, None])]

    for visit in proven(barriers.visits(Action.ARRIVE, Action.WAIT, Action.BRING, Action.TOUCH), uninitialised):
        raise KernelError(
            f"{barriers.name(uninitialised(visit)[0])} is used, but never initialised",
            visit.op.source,
            "In each block, have one thread call init(arrivals), and then call ctm.block.sync().",
        )


def _check_published(run: Run, barriers: Barriers) -> None:
    first = min(barriers.visits(Action.INIT), key=lambda visit: visit.order)
    initialisers = functools.reduce(np.logical_or, (visit.threads for visit in barriers.visits(Action.INIT)))
    their_warps = initialisers.reshape(-1, WARP).any(axis=1).repeat(WARP).reshape(initialisers.shape)
    in_block, in_cluster = np.zeros_like(run.exists), np.zeros_like(run.exists)
    unseen = {}
    for visit in run.visits:
        use, sync, later = use_of(visit.op), sync_of(visit.op), visit.order > first.order
        if use and visit in barriers.uses and use.action is not Action.INIT:
            remote = len(run.exists) > 1 and getattr(visit.op.attrs.get("atom"), "multicast", False)
            if use.rank is not None:
                remote = ~visit[use.rank].may_equal(np.arange(len(run.exists))[:, None])
            unseen[visit] = ~in_block | (remote & ~in_cluster)
        elif use and visit in barriers.uses:
            in_block = in_block | visit.threads
        # A barrier that only some threads pass may pair with one in a role that was walked later.
        elif sync is Sync.OTHER or (sync is Sync.CLUSTER and (later or (run.exists & ~visit.threads).any())):
            in_block, in_cluster = in_block | visit.threads, in_cluster | visit.threads
        elif sync is Sync.NAMED or (sync is Sync.BLOCK and later) or (use and use.action is Action.WAIT):
            if later or not (initialisers <= visit.threads).all():
                in_block = in_block | visit.threads
        elif sync is Sync.WARP and later:
            in_block = in_block | (visit.threads & their_warps)
        if in_cluster.all(where=run.exists) or (len(run.exists) == 1 and in_block.all(where=run.exists)):
            break
    for visit in proven(barriers.uses, lambda visit: visit in unseen and visit.fails(unseen[visit])):
        where, scope = first.op.source, "cluster" if len(run.exists) > 1 else "block"
        if visit.order < first.order:
            cause = f"is used before its init at {where}"
        else:
            cause = f"is used by {describe(visit.threads & unseen[visit])} with no {scope} barrier since its init"
        remedy = f"Call ctm.{scope}.sync() between the init, at {where}, and the first use."
        raise KernelError(f"{barriers.name()} {cause}", visit.op.source, remedy)


def _arrivals(count: int) -> str:
    return f"{count} arrival{'s' * (count != 1)}"


def _count_remedy(barriers: Barriers) -> str:
    where = barriers.visits(Action.INIT)[0].op.source
    if barriers.pipeline:
        return f"Make the producers and consumers that it was given, at {where}, the threads that use it."
    return f"Every thread that calls arrive counts once. The count is set at {where}."


def _check_too_many(barriers: Barriers, cohort_at: dict[Visit, Any]) -> None:
    def excess(visit: Visit) -> tuple[int, int, int | None] | None:
        offset, rank = barriers.offset(visit), barriers.uses[visit].rank
        places = [fact for fact in (offset, None if rank is None else visit[rank]) if fact and fact.varies]
        at = next(iter(barriers.offsets(visit)), None)
        count = barriers.count(None if offset.varies else at)
        if count is None or not visit.exact or any(fact.among(visit.threads) is None for fact in places):
            return None
        if visit.threads.sum(axis=1).max() <= count:
            return None
        block = np.arange(len(visit.threads))[:, None]
        keys = np.broadcast_arrays(block, cohort_at[visit], *(fact.values for fact in places))
        together = max(Counter(zip(*(key[visit.threads].tolist() for key in keys), strict=True)).values())
        return (count, together, at) if together > count else None

    for visit in proven(barriers.visits(Action.ARRIVE), excess):
        count, together, at = excess(visit) or (0, 0, None)
        raise KernelError(
            f"{barriers.name(at)} counts {_arrivals(count)} per phase, but gets {together} at once here",
            visit.op.source,
            _count_remedy(barriers),
        )


def _check_first_phase(barriers: Barriers) -> None:
    """Threads that wait for a barrier's first phase can arrive on it only before they wait."""
    arrivals = barriers.visits(Action.ARRIVE)
    passed: set[tuple[int, bytes]] = set()

    def most_before(wait: Visit, offset: int, rank: int, enough: int) -> int:
        stuck = barriers.arriving_in(wait, rank) & (barriers.offset(wait).values == offset) & wait.exact
        total = 0
        for visit in arrivals:
            threads = barriers.arriving_in(visit, rank) & barriers.offset(visit).may_equal(offset)
            arrived = int((threads & ~stuck if visit.order > wait.order else threads).sum())
            total += arrived * (UNBOUNDED if visit.repeats else 1)
            if total >= enough:
                break
        return total

    def shortfall(wait: Visit) -> tuple[int, int, int] | None:
        if wait.repeats or barriers.amount(wait).number != 0:
            return None
        offsets = barriers.offsets(wait)
        for offset in offsets if wait.exact or len(offsets) == 1 else ():
            count, key = barriers.count(offset), (offset, wait.threads.tobytes())
            if count is not None and key not in passed:
                waiting = (wait.threads & (barriers.offset(wait).values == offset)).any(axis=1)
                most = [most_before(wait, offset, rank, count) for rank in np.flatnonzero(waiting).tolist()]
                if (fewest := min(most) if wait.exact else max(most)) < count:
                    return offset, count, fewest
                passed.add(key)
        return None

    for wait in proven(barriers.visits(Action.WAIT), shortfall):
        offset, count, most = shortfall(wait) or (0, 0, 0)
        raise KernelError(
            f"this waits for ever: {barriers.name(offset)} counts {_arrivals(count)}, but gets at most {most} by then",
            wait.op.source,
            _count_remedy(barriers),
        )


def _check_members(barriers: Barriers) -> None:
    """A thread arrives on a pipeline's barrier at most once a phase."""
    arrivals, count = barriers.visits(Action.ARRIVE), barriers.count(None)
    if not arrivals or count is None:
        return
    members = max(
        functools.reduce(np.logical_or, (barriers.arriving_in(visit, rank) for visit in arrivals)).sum()
        for rank in range(len(arrivals[0].threads))
    )
    if members < count:
        raise KernelError(
            f"{barriers.name()} counts {_arrivals(count)} per stage, but gets at most {members}",
            arrivals[0].op.source,
            _count_remedy(barriers),
        )


def check_mbarriers(run: Run) -> None:
    every = barriers_of(run)
    if not every or "mbarrier.init" in run.inline_ptx:
        return
    for barriers in every:
        _check_initialised(barriers)
    every = [barriers for barriers in every if barriers.visits(Action.INIT)]
    for barriers in every:
        _check_published(run, barriers)
    cohort_at = cohorts(run)
    for barriers in every:
        _check_too_many(barriers, cohort_at)
        if not barriers.escapes:
            if barriers.pipeline:
                _check_members(barriers)
            _check_first_phase(barriers)
            check_bytes(barriers)
