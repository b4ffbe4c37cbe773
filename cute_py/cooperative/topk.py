"""The k greatest or least values of a warp or a block, in order, with their indices.

Each thread sorts its own best k. In each of k rounds the warp then finds the first of the lists' heads, by redux.sync
where it can, and the lane that had it moves on. In a block, the first warp merges the warps' lists in the same way.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, overload

import ctm_py as ctm
from cute_ir.instructions.threads import WARP_MINIMUM
from cute_ir.ir.core import builder
from cute_ir.ir.memory import reinterpret
from cute_ir.types.arithmetic import minimum, select
from cute_ir.types.dtypes import Int32, Integer, Scalar, Uint32
from cute_layout import ceil_div

from ..tensor.fragment import Fragment
from ..tensor.masks import branch
from .ranks import Ranking, equal, first_of, last_rank
from .reductions import warp_reduce
from .runs import WARP, Item, Run, SharedItems, check_options, choose, items_of, next_power_of_two
from .sort import keys_of, sort_in_thread, sort_ranks

_MOST_ROUNDS = 64  # beyond it, sorting everything takes fewer instructions


def _first_in_thread(ranks: Sequence[Item], k: int) -> list[Item]:
    size = next_power_of_two(k)
    best = sort_in_thread(ranks[:size])
    for start in range(size, len(ranks), size):
        more = sort_in_thread(ranks[start : start + size])
        kept = size - len(more)
        best = sort_in_thread([*best[:kept], *map(first_of, best[kept:], more[::-1])], bitonic=True)
    return best[:k]


def _first_in_warp(lanes: Run, rank: Item) -> Item:
    if lanes.threads < WARP or not lanes.has_all_lanes or builder().module.target not in WARP_MINIMUM.targets:
        first: Item = warp_reduce(rank, first_of, lanes.lanes)
        return first
    words, is_level = [], ctm.Bool(True)
    for word in rank:  # 32 bits at a time from the top, among the lanes that are level so far
        halves: list[Scalar] = []
        for half in reversed(reinterpret([word], Uint32)):
            halves.insert(0, WARP_MINIMUM(select(is_level, half, Uint32(Uint32.max))))
            is_level &= half == halves[0]
        words += reinterpret(halves, word.dtype)
    return tuple(words)


def _round(lanes: Run, head: Item, may_repeat: bool) -> tuple[Item, Scalar]:
    """The first of the lanes' ranks, and whether it is taken from this lane."""
    first = _first_in_warp(lanes, head)
    is_mine = equal(first, head)
    if may_repeat:  # a caller's indices need not differ, and then only the lowest lane gives up its item
        lanes_before = (Uint32(1) << Uint32(lanes.member)) - 1 << Uint32(ctm.warp.lane() - lanes.member)
        is_mine &= ctm.warp.ballot(is_mine) & lanes_before == 0
    return first, is_mine


def _merge_lanes(lanes: Run, ranks: Sequence[Item], k: int, may_repeat: bool) -> Iterator[Item]:
    queue = _first_in_thread(ranks, k)
    for remaining in reversed(range(k)):
        first, is_mine = _round(lanes, queue[0], may_repeat)
        yield first
        moved_up = [*queue[1:], last_rank(first)]
        queue = [choose(is_mine, after, rank) for rank, after in zip(queue[:remaining], moved_up, strict=False)]


def _merge_warps(run: Run, ranks: Sequence[Item], k: int, may_repeat: bool) -> SharedItems:
    """Each of its two barriers also ends the reads of the other buffer, so a loop needs no third."""
    lanes, warps, runs = Run(WARP), ceil_div(run.threads, WARP), ctm.block.size() // run.threads
    lists, merged = SharedItems(ranks[0], k, runs * warps), SharedItems(ranks[0], runs, k)
    for place, first in enumerate(_merge_lanes(lanes, ranks, k, may_repeat)):
        branch(lanes.member == 0, functools.partial(lists.write, place, lanes.index, first))
    ctm.block.sync()

    def merge() -> None:
        cursor: Scalar = Int32(0)
        for place in range(k):
            head = lists.read(cursor, run.index * warps + minimum(lanes.member, warps - 1))
            first, is_mine = _round(lanes, choose(lanes.member < warps, head, last_rank(head)), may_repeat)
            branch(lanes.member == 0, functools.partial(merged.write, run.index, Int32(place), first))
            cursor += is_mine

    branch(run.member < WARP, merge)
    ctm.block.sync()
    return merged


def _own_place(run: Run, firsts: Iterable[Item]) -> Item:
    own: Item = ()
    for place, first in enumerate(firsts):
        own = choose(run.member >= place, first, own) if place else first
    return own


def _first_ranks(run: Run, ranks: Sequence[Item], k: int, spread: bool, may_repeat: bool) -> list[Item]:
    places = [minimum(run.member, k - 1)] if spread else list(map(Int32, range(k)))
    if k > _MOST_ROUNDS:
        return run.gather(sort_ranks(run, ranks), places)
    if run.threads > WARP:
        merged = _merge_warps(run, ranks, k, may_repeat)
        return [merged.read(run.index, place) for place in places]
    firsts = _merge_lanes(run, ranks, k, may_repeat)
    return [_own_place(run, firsts)] if spread else list(firsts)


def _check_count(run: Run, k: int, each: int, spread: bool) -> None:
    if type(k) is not int:
        raise ctm.KernelError(f"top-k needs a compile-time integer k, not {k!r}", remedy="Make it a ctm.Const.")
    if not 1 <= k <= run.shortest * each:
        raise ctm.KernelError(
            f"cannot take the top {k} of {run.shortest * each} values, {each} from each of {run.shortest} threads"
        )
    if spread and k > run.shortest:
        raise ctm.KernelError(
            f"cannot spread the top {k} over {run.shortest} threads", remedy="Leave out `spread`, or sort them."
        )


def _topk(
    run: Run, values: Scalar | Fragment, k: int, indices: Scalar | Fragment | None, largest: bool, spread: bool
) -> tuple[Any, Any]:
    check_options(largest=largest, spread=spread)
    keys = keys_of(values)
    _check_count(run, k, len(keys), spread)
    if indices is None:
        own, bounds = run.positions(len(keys)), range(run.threads * len(keys))
    else:
        own = [item[1] for item in items_of((values, indices))]
        if isinstance(indices, tuple | int) or not isinstance(own[0], Integer):
            raise ctm.KernelError(f"`indices` must be a run-time integer for each value, not {indices!r}")
        bounds = range(min(index.low for index in own), max(index.high for index in own) + 1)
    ranking = Ranking(keys[0].dtype, largest, bounds, own[0].dtype)
    ranks = _first_ranks(run, list(map(ranking.rank, keys, own)), k, spread, may_repeat=indices is not None)
    if spread:
        return ranking.key(ranks[0]), ranking.index(ranks[0])
    return Fragment(map(ranking.key, ranks)), Fragment(map(ranking.index, ranks))


@overload
def warp_topk(
    values: Scalar | Fragment,
    k: int,
    *,
    indices: Scalar | Fragment | None = ...,
    largest: bool = ...,
    spread: Literal[False] = ...,
    width: int = ...,
) -> tuple[Fragment, Fragment]: ...
@overload
def warp_topk(
    values: Scalar | Fragment,
    k: int,
    *,
    indices: Scalar | Fragment | None = ...,
    largest: bool = ...,
    spread: Literal[True],
    width: int = ...,
) -> tuple[Scalar, Scalar]: ...
@overload
def warp_topk(
    values: Scalar | Fragment,
    k: int,
    *,
    indices: Scalar | Fragment | None = ...,
    largest: bool = ...,
    spread: bool,
    width: int = ...,
) -> tuple[Scalar | Fragment, Scalar | Fragment]: ...
def warp_topk(
    values: Scalar | Fragment,
    k: int,
    *,
    indices: Scalar | Fragment | None = None,
    largest: bool = True,
    spread: bool = False,
    width: int = WARP,
) -> tuple[Scalar | Fragment, Scalar | Fragment]:
    """The k greatest values of each run of `width` lanes, greatest first, and their indices. The whole warp calls it.

    NaN is the greatest; ties go to the lowest index. A fragment is consecutive items, unless `indices` numbers them.
    Every thread gets two fragments of k. With `spread`, thread i gets the two numbers of place min(i, k - 1).
    """
    return _topk(Run.in_warp(width), values, k, indices, largest, spread)


@overload
def block_topk(
    values: Scalar | Fragment,
    k: int,
    *,
    indices: Scalar | Fragment | None = ...,
    largest: bool = ...,
    spread: Literal[False] = ...,
    threads: int | None = ...,
) -> tuple[Fragment, Fragment]: ...
@overload
def block_topk(
    values: Scalar | Fragment,
    k: int,
    *,
    indices: Scalar | Fragment | None = ...,
    largest: bool = ...,
    spread: Literal[True],
    threads: int | None = ...,
) -> tuple[Scalar, Scalar]: ...
@overload
def block_topk(
    values: Scalar | Fragment,
    k: int,
    *,
    indices: Scalar | Fragment | None = ...,
    largest: bool = ...,
    spread: bool,
    threads: int | None = ...,
) -> tuple[Scalar | Fragment, Scalar | Fragment]: ...
def block_topk(
    values: Scalar | Fragment,
    k: int,
    *,
    indices: Scalar | Fragment | None = None,
    largest: bool = True,
    spread: bool = False,
    threads: int | None = None,
) -> tuple[Scalar | Fragment, Scalar | Fragment]:
    """As `warp_topk`, over the block or over each run of `threads` threads in it. The whole block calls it."""
    return _topk(Run.in_block(threads), values, k, indices, largest, spread)
