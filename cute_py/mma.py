"""Tiled MMA: an atom repeated over groups of threads, and the part of each operand that a thread works on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import ctm_py as ctm
import cute_layout as cl
from cute_ir import tensor_ops
from cute_ir.atoms import WgmmaAtom
from cute_layout import Layout

from .allocation import register_tensor
from .fragment import Fragment
from .matrix_copy import store_matrix
from .tensor import Tensor, TensorMut
from .tiling import Tiled

TiledT = TypeVar("TiledT", bound=Tiled)


@dataclass(frozen=True, eq=False)
class Piece:
    """A rectangle of an accumulator that one group of threads holds.

    `holders` maps (thread, value) to an index into the rectangle, and `index` says which rectangle of the tile it is.
    """

    registers: Tensor
    shape: tuple[int, int]
    index: tuple[Any, Any]
    holders: Layout
    thread: Any

    def of(self, tile: TiledT) -> TiledT:
        """The same rectangle of another tile."""
        return tile.local_tile(self.shape, self.index)

    def partition(self, rectangle: TiledT) -> TiledT:
        """This thread's elements of such a rectangle, in the order of its registers."""
        return rectangle.compose(self.holders).slice((self.thread, None))

    def store(self, values: Fragment, rectangle: TensorMut) -> None:
        """Writes each thread's values to a rectangle in shared memory."""
        if rectangle.dtype.bits == 16 and ctm.target().number >= 90:
            store_matrix(rectangle, values, self.holders, self.thread)
        else:
            self.partition(rectangle).store(values)


class TiledMma:
    """`groups` copies of the atom along M and N, run by the block's threads from `first_thread` on."""

    def __init__(self, atom: WgmmaAtom, groups: tuple[int, int] = (1, 1), first_thread: int = 0) -> None:
        if first_thread % atom.threads:
            raise ctm.KernelError(
                f"{atom.name} runs on aligned groups of {atom.threads} threads, not from {first_thread}"
            )
        self.atom, self.groups, self.first_thread = atom, groups, first_thread
        self.threads: int = atom.threads * cl.size(groups)

    def thread(self) -> Any:
        """This thread's position in its group."""
        return ctm.thread.index() % self.atom.threads

    def group(self) -> Any:
        """The position of this thread's group."""
        count = cl.size(self.groups)
        return ctm.warp.uniform((ctm.thread.index() - self.first_thread) // self.atom.threads % count)

    def _repeats(self, shape: Any, modes: tuple[int, int]) -> tuple[int, ...]:
        """How often the tiled atom fits into a tile whose modes are these of (M, N, K)."""
        extents = [cl.size(extent) for extent in shape[:2]]
        steps = [self.atom.shape_mnk[mode] * (*self.groups, 1)[mode] for mode in modes]
        if any(type(extent) is not int or extent % step for extent, step in zip(extents, steps, strict=True)):
            raise ctm.KernelError(
                f"the tile {cl.tuple_text(shape)} is not a multiple of this MMA's {cl.tuple_text(tuple(steps))}"
            )
        return tuple(extent // step for extent, step in zip(extents, steps, strict=True))

    def _partition(self, tile: TiledT, holders: Layout, modes: tuple[int, int]) -> TiledT:
        self._repeats(tile.shape, modes)
        groups, position = (*self.groups, 1), (*cl.idx2crd(self.group(), self.groups), 0)
        atoms = tile.zipped_divide(tuple(self.atom.shape_mnk[mode] for mode in modes)).compose((holders, None))
        by_group = atoms.logical_divide((None, tuple(groups[mode] for mode in modes)))
        rest = (*((position[mode], None) for mode in modes), *[None] * (tile.rank - 2))
        return by_group.slice(((self.thread(), None), rest))

    def partition_a(self, tile: TiledT) -> TiledT:
        """(M, K) as (values, M steps, K steps)."""
        return self._partition(tile, self.atom.a_layout, (0, 2))

    def partition_b(self, tile: TiledT) -> TiledT:
        """(N, K) as (values, N steps, K steps)."""
        return self._partition(tile, self.atom.b_layout, (1, 2))

    def partition_c(self, tile: TiledT) -> TiledT:
        """(M, N) as (values, M steps, N steps)."""
        return self._partition(tile, self.atom.c_layout, (0, 1))

    def accumulator(self, shape: tuple[int, int], name: str | None = None) -> TensorMut:
        """Registers for this thread's part of an (M, N) tile, with no values yet."""
        return register_tensor(
            self.atom.accumulator, (self.atom.c_layout.shape[1], *self._repeats(shape, (0, 1))), name
        )

    def pieces(self, accumulator: Tensor, columns: int) -> list[Piece]:
        """This group's part of the accumulator, in rectangles of one atom's rows and so many columns."""
        rows, width, _ = self.atom.shape_mnk
        if width % columns:
            raise ctm.KernelError(f"pieces of {columns} columns do not divide the atom's {width}")
        across, values = width // columns, rows * columns // self.atom.threads
        holders = cl.composition(self.atom.c_layout, (None, values))
        group_m, group_n = cl.idx2crd(self.group(), self.groups)
        return [
            Piece(
                accumulator[None, m, n].zipped_divide(values).slice(part),
                (rows, columns),
                (m * self.groups[0] + group_m, (n * self.groups[1] + group_n) * across + part),
                holders,
                self.thread(),
            )
            for m in range(accumulator.shape[1])
            for n in range(accumulator.shape[2])
            for part in range(across)
        ]


def gemm(mma: TiledMma, c: TensorMut, a: Tensor, b: Tensor, accumulate: Any = True) -> None:
    """c = a × bᵀ on partitioned operands, plus c's old value if `accumulate`.

    A wgmma only starts here: put `ctm.warpgroup.mma_fence` before it, and `mma_commit` and `mma_wait` after it.
    """
    tensor_ops.gemm(mma.atom, c._view, a._view, b._view, accumulate)
