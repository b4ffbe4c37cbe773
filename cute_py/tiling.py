"""The layout operations that tensors of memory and tensors of coordinates share."""

from __future__ import annotations

import abc
import operator
from typing import Any, Self

import numpy as np

import cute_layout as cl
from ctm_py import KernelError
from ctm_py.tracing.state import Immutable
from cute_layout import IntTuple, Layout


def normalise(coord: Any) -> IntTuple:
    """`:` means None, lists are tuples, and NumPy's integers are Python's."""
    if isinstance(coord, tuple | list):
        return tuple(map(normalise, coord))
    if isinstance(coord, slice):
        if any(part is not None for part in (coord.start, coord.stop, coord.step)):
            raise KernelError("a tensor takes only the whole slice `:`", remedy="Divide it into tiles and slice one.")
        return None
    return operator.index(coord) if isinstance(coord, np.integer | bool) else coord


class Tiled(Immutable, abc.ABC):
    """Something seen through a layout."""

    @property
    @abc.abstractmethod
    def layout(self) -> Layout: ...

    @abc.abstractmethod
    def _transformed(self, operation: str, argument: Any) -> Self: ...

    @abc.abstractmethod
    def _sliced(self, coord: IntTuple) -> Self: ...

    @property
    def shape(self) -> IntTuple:
        return self.layout.shape

    @property
    def stride(self) -> IntTuple:
        return self.layout.stride

    @property
    def size(self) -> Any:
        return cl.size(self.layout)

    @property
    def rank(self) -> int:
        return cl.rank(self.layout)

    def compose(self, tiler: Any) -> Self:
        return self._transformed("composition", normalise(tiler))

    def logical_divide(self, tiler: Any) -> Self:
        return self._transformed("logical_divide", normalise(tiler))

    def zipped_divide(self, tiler: Any) -> Self:
        """(tile, which tile)."""
        return self._transformed("zipped_divide", normalise(tiler))

    def tiled_divide(self, tiler: Any) -> Self:
        return self._transformed("tiled_divide", normalise(tiler))

    def flat_divide(self, tiler: Any) -> Self:
        return self._transformed("flat_divide", normalise(tiler))

    def select(self, *modes: int) -> Self:
        """The given modes, in that order."""
        return self._transformed("select", modes)

    @property
    def T(self) -> Self:
        return self.select(*reversed(range(self.rank)))

    def slice(self, coord: Any) -> Self:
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

    def local_tile(self, tiler: Any, coord: Any) -> Self:
        """The tile at `coord`. Each None in it adds a mode that runs through the tiles along that axis."""
        tiles = self.zipped_divide(tiler)
        coord = normalise(coord)
        if isinstance(coord, tuple):
            coord += (None,) * (cl.rank(tiles.shape[1]) - len(coord))
        return tiles._sliced((tiles._keep_all(0), coord))

    def _checked(self, coord: Any) -> IntTuple:
        """A compile-time index counts from the end if it is negative, and must be within a compile-time extent."""

        def check(index: Any, shape: IntTuple) -> Any:
            if isinstance(index, tuple):
                if not isinstance(shape, tuple) or len(shape) != len(index):
                    raise KernelError(
                        f"the coordinate {cl.tuple_text(coord)} does not fit the shape {cl.tuple_text(self.shape)}"
                    )
                return tuple(map(check, index, shape))
            if isinstance(index, float):
                raise KernelError("an index must be an integer, not float")
            if type(index) is not int:
                return index
            extent = cl.size(shape)
            if type(extent) is int and not -extent <= index < extent:
                raise KernelError(f"the index {index} is outside the extent {extent}")
            return index + extent if index < 0 else index

        coord = normalise(coord)
        return check(coord, self.shape)

    __iter__ = None
