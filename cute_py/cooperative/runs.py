"""Runs of neighbouring threads, and the sequence of items that a run holds.

The arrangement is blocked: with fragments of 4, thread 0 holds items 0 to 3, thread 1 items 4 to 7, and so on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import ctm_py as ctm
from cute_ir.ir.memory import code_of, from_code
from cute_ir.types.arithmetic import as_scalar, minimum, select
from cute_ir.types.dtypes import NUMBERS, Scalar

from ..tensor.allocation import shared_tensor
from ..tensor.fragment import Fragment
from ..tensor.tensor import Tensor, TensorMut
from .reductions import Exchange, block_run_length, warp_run_length
from .reductions import Values as Values

WARP = ctm.warp.SIZE

Item: TypeAlias = tuple[Scalar, ...]


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def powers_of_two_below(limit: int) -> list[int]:
    return [1 << power for power in range((limit - 1).bit_length())]


def check_options(**options: object) -> None:
    for name, value in options.items():
        if isinstance(value, Scalar | Fragment):
            raise ctm.KernelError(
                f"`{name}` must be known at compile time", remedy="Make it a ctm.Const, or branch around two calls."
            )


def columns_of(values: Values) -> list[Sequence[Scalar]]:
    """The numbers of each member of a tuple, at any depth."""
    if isinstance(values, tuple) and values:
        return [column for member in values for column in columns_of(member)]
    if isinstance(values, Fragment):
        return [values.values]
    if isinstance(values, NUMBERS):
        return [[as_scalar(values)]]
    raise ctm.KernelError(
        f"expected this thread's number or fragment, not {'an empty tuple' if values == () else type(values).__name__}",
        remedy="Load a tensor's values with .load()."
        if isinstance(values, Tensor)
        else "Make a cute.Fragment of them.",
    )


def items_of(values: Values) -> list[Item]:
    columns = columns_of(values)
    if any(len(column) != len(columns[0]) for column in columns):
        counts = " and ".join(str(len(column)) for column in columns)
        raise ctm.KernelError(f"fragments that go together must have one size, but these have {counts} values")
    return list(zip(*columns, strict=True))


def shaped_like(values: Values, items: Sequence[Item], *, numbers: bool = False) -> Values:
    """The inverse of `items_of`. With `numbers`, one item stands in place of the fragments."""
    columns = zip(*items, strict=True)

    def rebuilt(part: Values) -> Values:
        if isinstance(part, tuple):
            return tuple.__new__(type(part), [rebuilt(member) for member in part])
        column: Item = next(columns)
        return Fragment(column, part.shape) if isinstance(part, Fragment) and not numbers else column[0]

    return rebuilt(values)


def choose(condition: Scalar, a: Item, b: Item) -> Item:
    return tuple(select(condition, x, y) for x, y in zip(a, b, strict=True))


class Run:
    """This thread is number `member` of the `present` threads in run number `index`.

    Only the block's last run can be short of `threads`. Within a warp, a run takes up `lanes` lanes.
    """

    def __init__(self, threads: int) -> None:
        size = ctm.block.size()
        self.threads, self.lanes = threads, min(next_power_of_two(threads), WARP)
        self.index, self.member = divmod(ctm.thread.index(), threads)
        self.shortest = size % threads or threads
        self.present = minimum(size - self.index * threads, threads) if size % threads else as_scalar(threads)
        self.has_all_lanes = size % self.lanes == 0

    @staticmethod
    def in_warp(width: int) -> Run:
        return Run(warp_run_length(width))

    @staticmethod
    def in_block(threads: int | None) -> Run:
        return Run(block_run_length(threads))

    def shuffle(self, item: Item, member: Scalar) -> Item:
        """`item` as another thread of the run holds it, which is in the same warp."""
        return tuple(ctm.warp.shuffle(number, member, self.lanes) for number in item)

    def positions(self, count: int) -> list[Scalar]:
        """Where this thread's `count` items stand in the run's sequence."""
        return [self.member * count + slot for slot in range(count)]

    def gather(self, items: Sequence[Item], positions: Sequence[Scalar]) -> list[Item]:
        """The run's items at these positions. All its threads call it, and all the block if it exceeds a warp."""
        places = [divmod(position, len(items)) for position in positions]
        if self.threads > WARP:
            shared = SharedItems(items[0], len(items), ctm.block.size())
            shared.publish(items)
            found = [shared.read(slot, self.index * self.threads + member) for member, slot in places]
            Exchange.close(ctm.block.sync)
            return found
        found = []
        for member, slot in places:
            wanted = self.shuffle(items[0], member)
            for other in range(1, len(items)):
                wanted = choose(slot == other, self.shuffle(items[other], member), wanted)
            found.append(wanted)
        return found


class SharedItems:
    """Shared memory for `slots` items like `item` from each of so many owners. Neighbours meet no bank conflict."""

    def __init__(self, item: Item, slots: int, owners: int) -> None:
        self.dtypes, self.owners = [number.dtype for number in item], owners
        self.arrays: list[TensorMut] = [  # a 4-bit float takes a byte, since two threads cannot write halves of one
            shared_tensor(ctm.Uint8 if dtype.is_narrow else dtype, slots * owners, 16, "exchange")
            for dtype in self.dtypes
        ]

    def write(self, slot: Scalar | int, owner: Scalar, item: Item) -> None:
        for array, number in zip(self.arrays, item, strict=True):
            array[slot * self.owners + owner] = code_of(number) if number.is_narrow else number

    def read(self, slot: Scalar | int, owner: Scalar) -> Item:
        stored = (array[slot * self.owners + owner] for array in self.arrays)
        return tuple(
            from_code(x, dtype) if dtype.is_narrow else x for x, dtype in zip(stored, self.dtypes, strict=True)
        )

    def publish(self, items: Sequence[Item]) -> None:
        """Every thread of the block writes its own, and waits for the others."""
        for slot, item in enumerate(items):
            self.write(slot, ctm.thread.index(), item)
        ctm.block.sync()
