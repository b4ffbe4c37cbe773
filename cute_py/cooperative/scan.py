"""Prefix sums, and scans with any associative function. Its first argument is always the earlier one."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, overload

import ctm_py as ctm
from ctm_py.tracing.calls import callee
from cute_ir.types.arithmetic import common_type, minimum
from cute_ir.types.dtypes import NUMBERS, Scalar
from cute_layout import ceil_div

from ..tensor.fragment import Fragment
from ..tensor.fragment_reductions import sum_type
from ..tensor.masks import branch
from .reductions import Combine, Exchange, ValuesT
from .runs import (
    WARP,
    Item,
    Run,
    SharedItems,
    Values,
    check_options,
    choose,
    items_of,
    powers_of_two_below,
    shaped_like,
)

_Join: TypeAlias = Callable[[Item, Item], Item]

_MOST_TOTALS_READ = 8  # by each thread; beyond it, shuffles are quicker


def _from_lane_before(item: Item, distance: int, lanes: int) -> Item:
    return tuple(ctm.warp.shuffle_up(number, distance, lanes) for number in item)


def _scan_lanes(item: Item, join: _Join, lanes: int, count: int) -> Item:
    """Inclusive, in the first `count` of each run of lanes. None reads a later one, so a warp may be cut short."""
    for distance in powers_of_two_below(count):
        joined = join(_from_lane_before(item, distance, lanes), item)
        item = choose(ctm.warp.lane() % lanes >= distance, joined, item)
    return item


def _scan_warps(run: Run, scanned: Item, join: _Join) -> tuple[Item, Item]:
    """What the run's earlier warps come to, which means nothing in its first, and what all of them do."""
    warps, warp = ceil_div(run.threads, WARP), run.member // WARP
    totals = SharedItems(scanned, ctm.block.size() // run.threads, warps)
    is_last = (ctm.warp.lane() == WARP - 1) | (run.member == run.threads - 1)
    branch(is_last, lambda: totals.write(run.index, warp, scanned))
    ctm.block.sync()
    if warps > _MOST_TOTALS_READ and run.has_all_lanes:
        upto = _scan_lanes(totals.read(run.index, minimum(ctm.warp.lane(), warps - 1)), join, WARP, warps)
        before, total = run.shuffle(upto, (warp - 1) % WARP), run.shuffle(upto, ctm.Int32(warps - 1))
    else:
        before = total = totals.read(run.index, ctm.Int32(0))
        for other in range(1, warps):
            total = join(total, totals.read(run.index, ctm.Int32(other)))
            before = choose(warp > other, total, before)
    Exchange.close(ctm.block.sync)
    return before, total


def _scan_threads(run: Run, own: Item, join: _Join, with_total: bool) -> tuple[Item, Item]:
    """What the run's earlier threads come to, which means nothing in its first, and if wanted what all of them do."""
    scanned = _scan_lanes(own, join, run.lanes, run.lanes)
    before = _from_lane_before(scanned, 1, run.lanes)
    if run.threads <= WARP:
        return before, run.shuffle(scanned, run.present - 1) if with_total else ()
    warps_before, total = _scan_warps(run, scanned, join)
    both = choose(ctm.warp.lane() == 0, warps_before, join(warps_before, before))
    return choose(run.member < WARP, before, both), total


def _one_item(given: Values, like: Item, role: str) -> Item:
    """Python's numbers take the types of `like`."""

    def numbers(part: Any) -> list[Any]:
        return [number for member in part for number in numbers(member)] if isinstance(part, tuple) else [part]

    found = numbers(given)
    if len(found) != len(like) or not all(isinstance(number, NUMBERS) for number in found):
        wanted = "one number" if len(like) == 1 else f"a tuple of {len(like)} numbers"
        raise ctm.KernelError(f"{role} must be {wanted}, as each item of this scan is, not {given!r}")
    return tuple(common_type(number, other)(number) for number, other in zip(found, like, strict=True))


def _scan(run: Run, value: Values, function: Combine, exclusive: bool, initial: Values | None, with_total: bool) -> Any:
    if not callable(function):
        raise ctm.KernelError(f"a scan takes a function of two values, such as operator.add or max, not {function!r}")
    check_options(exclusive=exclusive, with_total=with_total)
    is_sum = function is operator.add
    if exclusive and initial is None and not is_sum:
        raise ctm.KernelError(
            "an exclusive scan needs a value for its first item",
            remedy="Pass `initial`, such as the function's identity.",
        )

    def widened(number: Scalar) -> Scalar:
        return number.to(sum_type(number.dtype)) if is_sum or number.is_narrow else number

    def join(a: Item, b: Item) -> Item:
        if is_sum:
            return tuple(map(operator.add, a, b))
        result = callee(function)(*(shaped_like(value, [item], numbers=True) for item in (a, b)))
        return _one_item(result, b, "the function's result")

    own = list(itertools.accumulate((tuple(map(widened, item)) for item in items_of(value)), join))
    before, total = _scan_threads(run, own[-1], join, with_total)
    is_first = run.member == 0
    if initial is None and not exclusive:
        results = [choose(is_first, item, join(before, item)) for item in own]
    else:
        start = (
            tuple(number.dtype(0) for number in before) if initial is None else _one_item(initial, before, "`initial`")
        )
        before = choose(is_first, start, before if initial is None else join(start, before))
        total = join(start, total) if with_total and initial is not None else total
        results = [before] * bool(exclusive) + [join(before, item) for item in (own[:-1] if exclusive else own)]
    scanned = shaped_like(value, results)
    return (scanned, shaped_like(value, [total], numbers=True)) if with_total else scanned


@overload
def warp_scan(
    value: ValuesT,
    function: Combine = ...,
    width: int = ...,
    *,
    exclusive: bool = ...,
    initial: Values | None = ...,
    with_total: Literal[False] = ...,
) -> ValuesT: ...
@overload
def warp_scan(
    value: Fragment,
    function: Combine = ...,
    width: int = ...,
    *,
    exclusive: bool = ...,
    initial: Values | None = ...,
    with_total: Literal[True],
) -> tuple[Fragment, Scalar]: ...
@overload
def warp_scan(
    value: ValuesT,
    function: Combine = ...,
    width: int = ...,
    *,
    exclusive: bool = ...,
    initial: Values | None = ...,
    with_total: Literal[True],
) -> tuple[ValuesT, ValuesT]: ...
@overload
def warp_scan(
    value: Values,
    function: Combine = ...,
    width: int = ...,
    *,
    exclusive: bool = ...,
    initial: Values | None = ...,
    with_total: bool,
) -> object: ...
def warp_scan(
    value: Values,
    function: Combine = operator.add,
    width: int = WARP,
    *,
    exclusive: bool = False,
    initial: Values | None = None,
    with_total: bool = False,
) -> Any:
    """Each item combined with all before it in its run of `width` lanes. The whole warp calls it.

    A fragment is consecutive items, and a tuple goes to `function` whole. `initial` comes before the first item, and an
    `exclusive` scan leaves each item's own value out. `with_total` gives a pair: that, and what the whole run comes to.
    """
    return _scan(Run.in_warp(width), value, function, exclusive, initial, with_total)


@overload
def block_scan(
    value: ValuesT,
    function: Combine = ...,
    threads: int | None = ...,
    *,
    exclusive: bool = ...,
    initial: Values | None = ...,
    with_total: Literal[False] = ...,
) -> ValuesT: ...
@overload
def block_scan(
    value: Fragment,
    function: Combine = ...,
    threads: int | None = ...,
    *,
    exclusive: bool = ...,
    initial: Values | None = ...,
    with_total: Literal[True],
) -> tuple[Fragment, Scalar]: ...
@overload
def block_scan(
    value: ValuesT,
    function: Combine = ...,
    threads: int | None = ...,
    *,
    exclusive: bool = ...,
    initial: Values | None = ...,
    with_total: Literal[True],
) -> tuple[ValuesT, ValuesT]: ...
@overload
def block_scan(
    value: Values,
    function: Combine = ...,
    threads: int | None = ...,
    *,
    exclusive: bool = ...,
    initial: Values | None = ...,
    with_total: bool,
) -> object: ...
def block_scan(
    value: Values,
    function: Combine = operator.add,
    threads: int | None = None,
    *,
    exclusive: bool = False,
    initial: Values | None = None,
    with_total: bool = False,
) -> Any:
    """As `warp_scan`, over the block or over each run of `threads` threads in it. The whole block calls it."""
    return _scan(Run.in_block(threads), value, function, exclusive, initial, with_total)
