"""The layout operations that tensors of memory and tensors of coordinates share."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

import cute_layout as cl
from ctm_py import Index, KernelError
from ctm_py.tracing.state import Immutable
from cute_layout import IntTuple, Layout
from cute_layout.hints import IntOrTuple, Point, Shape
from cute_layout.layout import Tiler

from .hints import Selection


def normalise(coord: Any) -> IntTuple:
    """`:` means None, lists are tuples, and NumPy's integers are Python's."""
    if isinstance(coord, tuple | list):
        return tuple(map(normalise, coord))
    if isinstance(coord, slice):
        if any(part is not None for part in (coord.start, coord.stop, coord.step)):
            raise KernelError("a tensor takes only the whole slice `:`", remedy="Use narrow, or divide it into tiles.")
        return None
    return operator.index(coord) if isinstance(coord, np.integer | bool) else coord


def checked(coord: Any, shape: IntTuple) -> IntTuple:
    """A compile-time index counts from the end if it is negative, and must be within a compile-time extent."""

    def check(index: Any, mode: IntTuple) -> Any:
        if isinstance(index, tuple):
            if not isinstance(mode, tuple) or len(mode) != len(index):
                raise KernelError(
                    f"the coordinate {cl.tuple_text(coord)} does not fit the shape {cl.tuple_text(shape)}"
                )
            return tuple(map(check, index, mode))
        if isinstance(index, float):
            raise KernelError("an index must be an integer, not float")
        if type(index) is not int:
            return index
        extent = cl.size(mode)
        if type(extent) is int and not -extent <= index < extent:
            raise KernelError(f"the index {index} is outside the extent {extent}")
        return index + extent if index < 0 else index

    coord = normalise(coord)
    return check(coord, shape)


def keeps_modes(coord: IntTuple) -> bool:
    return any(digit is None for digit in cl.leaves(coord))


def mode_sizes(shape: IntTuple) -> tuple[Any, ...]:
    return tuple(map(cl.size, shape)) if isinstance(shape, tuple) else (shape,)


def hold_alike(a: IntTuple, b: IntTuple) -> bool:
    """Whether elements can be paired up in order: the sizes agree, and do so mode by mode if the ranks do."""
    sizes = [tuple(size for size in mode_sizes(shape) if size != 1) for shape in (a, b)]
    return bool(cl.size(a) == cl.size(b)) and (len(sizes[0]) != len(sizes[1]) or sizes[0] == sizes[1])


def _broadcast(layout: Layout, shape: tuple[Any, ...]) -> Layout:
    modes = [Layout(1, 0)] * (len(shape) - cl.rank(layout)) + list(layout)
    sizes = mode_sizes(tuple(mode.shape for mode in modes))
    if len(modes) > len(shape) or any(
        type(own) is type(wanted) is int and own not in (1, wanted) for own, wanted in zip(sizes, shape, strict=True)
    ):
        raise KernelError(f"cannot broadcast the shape {cl.tuple_text(layout.shape)} to {cl.tuple_text(shape)}")
    triples = zip(modes, sizes, shape, strict=True)
    return cl.make_layout(*(Layout(wanted, 0) if type(own) is int and own == 1 else m for m, own, wanted in triples))


def _projected(modes: Any, proj: Sequence[int | None]) -> Any:
    if not isinstance(proj, tuple | list) or not all(
        keep is None or (type(keep) is int and keep == 1) for keep in proj
    ):
        raise KernelError(f"`proj` has 1 for each mode to keep and None for each to drop, not {proj!r}")
    if not isinstance(modes, tuple | list) or len(modes) != len(proj):
        raise KernelError(f"with this `proj`, the tiler and the coordinate each have {len(proj)} modes")
    return tuple(mode for mode, keep in zip(modes, proj, strict=True) if keep)


class Tiled(Immutable, abc.ABC):
    """Something seen through a layout."""

    @property
    @abc.abstractmethod
    def layout(self) -> Layout: ...

    @abc.abstractmethod
    def _transformed(self, operation: str, argument: Any) -> Self: ...

    @abc.abstractmethod
    def _sliced(self, coord: IntTuple) -> Self: ...

    @abc.abstractmethod
    def _regrouped(self, change: Callable[[Layout], Layout]) -> Self: ...

    @abc.abstractmethod
    def _shifted(self, coord: IntTuple) -> Self: ...

    @property
    def shape(self) -> IntOrTuple:
        return self.layout.shape

    @property
    def stride(self) -> IntOrTuple:
        return self.layout.stride

    @property
    def size(self) -> int:
        return cl.size(self.layout)

    @property
    def rank(self) -> int:
        return cl.rank(self.layout)

    def compose(self, tiler: Tiler) -> Self:
        return self._transformed("composition", normalise(tiler))

    def logical_divide(self, tiler: Tiler) -> Self:
        return self._transformed("logical_divide", normalise(tiler))

    def zipped_divide(self, tiler: Tiler) -> Self:
        """(tile, which tile)."""
        return self._transformed("zipped_divide", normalise(tiler))

    def tiled_divide(self, tiler: Tiler) -> Self:
        return self._transformed("tiled_divide", normalise(tiler))

    def flat_divide(self, tiler: Tiler) -> Self:
        return self._transformed("flat_divide", normalise(tiler))

    def select(self, *modes: int) -> Self:
        """The given modes, in that order."""
        return self._transformed("select", modes)

    @property
    def T(self) -> Self:
        return self.select(*reversed(range(self.rank)))

    def reshape(self, shape: Shape) -> Self:
        """The same elements, counted first mode fastest, in another compile-time shape."""
        layout = Layout(normalise(shape))
        if type(self.size) is not int or cl.size(layout) != self.size:
            raise KernelError(f"cannot reshape {cl.tuple_text(self.shape)} to {cl.tuple_text(layout.shape)}")
        return self.compose(layout)

    def group_modes(self, begin: int, end: int) -> Self:
        """Modes `begin` to `end - 1` as one nested mode."""
        return self._regrouped(lambda layout: cl.group(layout, begin, end))

    def broadcast_to(self, shape: tuple[int, ...]) -> Self:
        """As in NumPy: missing first modes and those of the compile-time extent 1 repeat. Others keep their extent."""
        return self._regrouped(lambda layout: _broadcast(layout, normalise(shape)))

    def unsqueeze(self, mode: int) -> Self:
        """With a new mode of extent 1 at this position."""
        if not -self.rank - 1 <= mode <= self.rank:
            raise KernelError(f"a tensor of rank {self.rank} has no place for a mode {mode}")
        at = mode % (self.rank + 1)
        return self._regrouped(lambda old: cl.make_layout(*list(old)[:at], Layout(1, 0), *list(old)[at:]))

    def domain_offset(self, coord: Point) -> Self:
        """The same shape, starting at `coord`. It overhangs by as much, and a negative `coord` starts before it."""
        return self._shifted(normalise(coord))

    def slice(self, coord: Selection) -> Self:
        """The modes that `coord` marks with None. A single index picks one tile of a zipped divide."""
        coord = normalise(coord)
        if coord is None or isinstance(coord, tuple):
            return self._sliced(coord)
        if self.rank != 2:
            raise KernelError(
                f"a single index picks a tile from (tile, which tile), but the shape is {cl.tuple_text(self.shape)}",
                remedy="Call zipped_divide first, or give a coordinate with None for each mode to keep.",
            )
        return self._sliced((self._keep_all(0), coord))

    def _keep_all(self, mode: int) -> IntTuple:
        return (None,) * len(self.shape[mode]) if isinstance(self.shape[mode], tuple) else None

    def local_tile(self, tiler: Tiler, coord: Selection, proj: Sequence[int | None] | None = None) -> Self:
        """The tile at `coord`. Each None in it adds a mode that runs through the tiles along that axis.

        `proj` keeps the modes of `tiler` and `coord` at which it has 1, and drops those at which it has None.
        """
        if proj is not None:
            tiler, coord = _projected(tiler, proj), _projected(coord, proj)
        tiles = self.zipped_divide(tiler)
        coord = normalise(coord)
        if isinstance(coord, tuple):
            coord += (None,) * (cl.rank(tiles.shape[1]) - len(coord))
        return tiles._sliced((tiles._keep_all(0), coord))

    def local_partition(self, threads: Layout | Shape, thread: Index) -> Self:
        """One element of every tile of the shape of `threads`: the one at which that layout has the value `thread`."""
        layout = threads if isinstance(threads, Layout) else Layout(normalise(threads))
        places, shape = cl.right_inverse(layout), mode_sizes(layout.shape)
        if cl.size(places) != cl.size(layout):
            raise KernelError(f"the thread layout {layout} does not number its threads from 0 without gaps or repeats")
        tiles = self.zipped_divide(shape if isinstance(layout.shape, tuple) else layout.shape).compose((places, None))
        return tiles._sliced((thread, tiles._keep_all(1)))

    def _checked(self, coord: Any) -> IntTuple:
        return checked(coord, self.shape)

    __iter__ = None
