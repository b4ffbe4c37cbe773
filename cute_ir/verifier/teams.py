"""Work that threads share: all its members take part, each cell has one owner, and they agree on its operands."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import cute_layout as cl

from ..errors import KernelError
from ..ir.core import Module, Op, walk
from ..ir.memory import Space
from ..ir.views import View, runtime_leaves
from .facts import WARP, WARPGROUP
from .paths import Visit, describe, proven
from .walker import Run

_check_ownership = functools.lru_cache(maxsize=64)(cl.check_ownership)


def _team_fault(op: Op) -> str | None:
    team, layout = op.attrs["team"], op.attrs["layout"]
    if not (owned := _check_ownership(team.holders, team.cells)):
        return f"this copy does not give each cell of its tile one owner: {owned}"
    if cl.is_static(layout) and not (distinct := cl.is_injective(layout)):
        return f"this copy writes one element of `{op.operands[0].origin}` twice: {distinct}"
    return None


def _tma_fault(op: Op) -> str | None:
    box, tensor_map = op.operands[:2]
    bits, size, dense = box.dtype.bits, math.prod(tensor_map.box), cl.Layout(tensor_map.box)
    starts = sorted(start for start, _ in op.attrs["atom"].boxes)
    overlap = next((b for a, b in itertools.pairwise(starts) if b - a < size), None)
    if op.name == "tma_load" and overlap is not None:
        return f"this TMA load writes the element {overlap} of its tile in `{box.pointer.origin}` twice"
    tile = cl.ComposedLayout(box.swizzle.on_elements(bits), 0, dense) if box.swizzle else dense
    verdict = cl.check_tma(dense, tile, bits=bits, shared_alignment=box.alignment)
    return None if verdict else f"TMA cannot copy this tile of `{box.pointer.origin}`: {verdict}"


_PROOFS = {"team_copy": _team_fault, "tma_load": _tma_fault, "tma_store": _tma_fault}


def check_copy_layouts(module: Module) -> None:
    for op in walk(module.body):
        if op.name in _PROOFS and (fault := _PROOFS[op.name](op)):
            raise KernelError(fault, op.source)


def _agreed(op: Op) -> tuple[int, list[Any]] | None:
    """For an op that a group issues once: the group's size, and the operands that must be alike in it."""
    if op.name in ("tma_load", "tma_store"):
        own_rows = 3 + (op.name == "tma_load") if op.attrs["atom"].gathered_rows else None  # each lane has its own
        shared = op.operands[2:own_rows]
        size, operands = WARP, [op.operands[0], *shared]
    elif op.name in ("bulk_load", "bulk_store"):
        size, operands = WARP, list(op.operands)
    elif op.name == "gemm" and op.attrs["atom"].threads == WARPGROUP:
        size, operands = WARPGROUP, [view for view in op.operands[1:3] if view.space is Space.SHARED]
    else:
        return None
    parts = (
        (value.pointer, *runtime_leaves(value.offset)) if isinstance(value, View) else (value,) for value in operands
    )
    return size, [part for values in parts for part in values]


def watch(op: Op) -> Sequence[Any] | None:
    agreed = _agreed(op)
    return op.operands if op.name == "team_copy" else agreed[1] if agreed else None


def _check_agreement(run: Run) -> None:
    def dissenters(visit: Visit) -> Any:
        size, operands = _agreed(visit.op) or (WARP, [])
        differs = np.zeros_like(visit.threads)
        for fact in (visit[value] for value in operands):
            if fact.varies and fact.among(visit.threads) is not None:
                values = np.broadcast_to(fact.values, differs.shape).reshape(-1, size)
                differs |= (values != values[:, :1]).reshape(differs.shape)
        return differs & visit.threads

    for visit in proven((v for v in run.visits if _agreed(v.op)), lambda v: v.exact and dissenters(v).any()):
        group = "warpgroup" if visit.op.name == "gemm" else "warp"
        raise KernelError(
            f"a {group} issues this {visit.op.attrs['atom'].name} once, but {describe(dissenters(visit))} name other "
            "tiles or barriers than its first thread",
            visit.op.source,
            f"Choose them by ctm.{group}.index(), not by the thread.",
        )


def _check_members(threads: int, visits: list[Visit]) -> None:
    """`visits` are all copies by so many threads to one allocation. Members may come by different branches."""

    @functools.cache
    def absent(rank: int, place: int | None) -> Any:
        present = np.zeros(threads, bool)
        for visit in visits:
            here = visit.threads if place is None else visit.threads & visit[visit.op.operands[0]].may_equal(place)
            present[np.flatnonzero(here[rank]) % threads] = True
        return ~present

    def lacking(visit: Visit) -> Any:
        rank, place = int(visit.threads.any(axis=1).argmax()), visit[visit.op.operands[0]]
        places = [None]
        if visit.exact and place.varies and place.among(visit.threads) is not None:
            places = np.unique(np.broadcast_to(place.values, visit.threads.shape)[rank][visit.threads[rank]]).tolist()
        return next((missing for at in places if (missing := absent(rank, at)).any()), None)

    for visit in proven(visits, lambda visit: lacking(visit) is not None):
        raise KernelError(
            f"this copy is shared by {threads} threads, but the part of {describe(lacking(visit)[None])} is not copied",
            visit.op.source,
            "Have all of them reach it with the same tile, or make it for the number of threads that do.",
        )


def check_teams(run: Run) -> None:
    _check_agreement(run)
    copies: dict[tuple[int, Any], list[Visit]] = {}
    for visit in run.visits:
        if visit.op.name == "team_copy":
            copies.setdefault((visit.op.attrs["team"].threads, visit.op.operands[0].origin), []).append(visit)
    for (threads, _), visits in copies.items():
        _check_members(threads, visits)
