"""Stable sorting by a bitonic network: in registers within a thread, by shuffles within a warp, else in shared memory.

Each merge opens by pairing items as in a mirror, so every comparator leaves the lesser rank at the lower position:

    merging 4 + 4:    0-7 1-6 2-5 3-4,   then 0-2 1-3 4-6 5-7,   then 0-1 2-3 4-5 6-7

Threads that do not exist therefore count as holding the last ranks, which never move, and a run can have any length.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, overload

import ctm_py as ctm
from cute_ir.types.arithmetic import select
from cute_ir.types.dtypes import Int32, Scalar

from ..tensor.fragment import Fragment
from .ranks import Ranking, precedes
from .reductions import Exchange, ValuesT
from .runs import (
    WARP,
    Item,
    Run,
    SharedItems,
    Values,
    check_options,
    choose,
    columns_of,
    items_of,
    next_power_of_two,
    powers_of_two_below,
    shaped_like,
)

_MOST_ITEMS = 128  # in one thread: more would not fit its registers


def _odd_even_merge_network(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's, which has fewer comparators than the bitonic one."""
    for half in powers_of_two_below(count):
        for distance in reversed(powers_of_two_below(2 * half)):
            for start in range(distance % half, count - distance, 2 * distance):
                for low in range(start, min(start + distance, count - distance)):
                    if low // (2 * half) == (low + distance) // (2 * half):
                        yield low, low + distance


def _bitonic_merge_network(count: int) -> Iterator[tuple[int, int]]:
    for distance in reversed(powers_of_two_below(count)):
        yield from ((low, low + distance) for low in range(count) if not low & distance)


def sort_in_thread(ranks: Sequence[Item], *, bitonic: bool = False) -> list[Item]:
    """`bitonic` says that they rise and then fall, or the reverse, and that their number is a power of two."""
    items = list(ranks)
    for low, high in (_bitonic_merge_network if bitonic else _odd_even_merge_network)(len(items)):
        a, b = items[low], items[high]
        swap = precedes(b, a)
        items[low], items[high] = choose(swap, b, a), choose(swap, a, b)
    return items


class _Network:
    """The comparators between the threads of a run."""

    def __init__(self, run: Run, ranks: Sequence[Item]) -> None:
        self.run, self.ranks = run, list(ranks)
        self.shared: SharedItems | None = None

    def _partner_ranks(self, bits: int, exists: Scalar | None) -> list[Item]:
        run = self.run
        partner = run.member ^ bits if exists is None else select(exists, run.member ^ bits, run.member)
        if bits < WARP and exists is None:
            return [tuple(map(functools.partial(ctm.warp.shuffle_xor, lane_bits=bits), rank)) for rank in self.ranks]
        if bits < WARP:
            return [run.shuffle(rank, partner) for rank in self.ranks]
        if self.shared is None:
            self.shared = SharedItems(self.ranks[0], len(self.ranks), ctm.block.size())
        else:
            ctm.block.sync()  # the last step's readers
        self.shared.publish(self.ranks)
        return [self.shared.read(slot, run.index * run.threads + partner) for slot in range(len(self.ranks))]

    def compare(self, bits: int, mirrored: bool) -> None:
        """With the thread whose number differs in these bits. The lower of the two keeps the lesser ranks."""
        run, span = self.run, 1 << bits.bit_length()
        exists = (run.member ^ bits) < run.present if run.shortest % span else None
        theirs, is_upper = self._partner_ranks(bits, exists), run.member & span // 2 != 0
        for slot, other in enumerate(theirs[::-1] if mirrored else theirs):
            takes = precedes(other, self.ranks[slot]) ^ is_upper
            self.ranks[slot] = choose(takes if exists is None else takes & exists, other, self.ranks[slot])


def sort_ranks(run: Run, ranks: Sequence[Item]) -> list[Item]:
    if len(ranks) > _MOST_ITEMS:
        raise ctm.KernelError(
            f"a thread can sort {_MOST_ITEMS} items, not {len(ranks)}", remedy="Spread them over more threads."
        )
    # With any other count the items of a thread move as one sorted list, which each step merges and splits.
    is_bitonic = len(ranks) == next_power_of_two(len(ranks))
    network = _Network(run, sort_in_thread(ranks))
    for half in powers_of_two_below(min(run.threads, ctm.block.size())):
        for step, bits in enumerate([2 * half - 1, *reversed(powers_of_two_below(half))]):
            network.compare(bits, mirrored=step == 0 or not is_bitonic)
            if bits == 1 or not is_bitonic:
                network.ranks = sort_in_thread(network.ranks, bitonic=is_bitonic)
    if network.shared is not None:
        Exchange.close(ctm.block.sync)
    return network.ranks


def keys_of(keys: Scalar | Fragment) -> Sequence[Scalar]:
    if isinstance(keys, tuple):
        raise ctm.KernelError("keys are a number or a fragment, not a tuple")
    return columns_of(keys)[0]


def _sort(run: Run, keys: Scalar | Fragment, values: Values | None, descending: bool) -> Any:
    check_options(descending=descending)
    own = keys_of(keys)
    if values is None:
        ranking = Ranking(own[0].dtype, descending)
        return shaped_like(keys, [(ranking.key(rank),) for rank in sort_ranks(run, list(map(ranking.rank, own)))])
    if isinstance(values, int):
        raise ctm.KernelError(
            f"the second argument of a sort is the values that go with the keys, not {values!r}",
            remedy="Pass `descending`, `width` and `threads` by name.",
        )
    payload = [item[1:] for item in items_of((keys, values))]
    ranking = Ranking(own[0].dtype, descending, range(run.threads * len(own)), Int32)
    ranks = sort_ranks(run, list(map(ranking.rank, own, run.positions(len(own)))))
    moved = run.gather(payload, list(map(ranking.index, ranks)))  # once, and not at each step of the network
    return shaped_like((keys, values), [(ranking.key(rank), *item) for rank, item in zip(ranks, moved, strict=True)])


KeysT = TypeVar("KeysT", Scalar, Fragment)


@overload
def warp_sort(keys: KeysT, values: None = None, *, descending: bool = ..., width: int = ...) -> KeysT: ...
@overload
def warp_sort(keys: KeysT, values: ValuesT, *, descending: bool = ..., width: int = ...) -> tuple[KeysT, ValuesT]: ...
def warp_sort(
    keys: Scalar | Fragment, values: Values | None = None, *, descending: bool = False, width: int = WARP
) -> Any:
    """The keys of each run of `width` lanes in order, NaN being the greatest. The whole warp calls it.

    A fragment is consecutive items, before and after. With `values`, which may be a tuple, it gives (keys, values), and
    the values of equal keys keep their order.
    """
    return _sort(Run.in_warp(width), keys, values, descending)


@overload
def block_sort(keys: KeysT, values: None = None, *, descending: bool = ..., threads: int | None = ...) -> KeysT: ...
@overload
def block_sort(
    keys: KeysT, values: ValuesT, *, descending: bool = ..., threads: int | None = ...
) -> tuple[KeysT, ValuesT]: ...
def block_sort(
    keys: Scalar | Fragment, values: Values | None = None, *, descending: bool = False, threads: int | None = None
) -> Any:
    """As `warp_sort`, over the block or over each run of `threads` threads in it. The whole block calls it."""
    return _sort(Run.in_block(threads), keys, values, descending)
