"""Tensors: memory seen through a layout."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, cast

import cute_layout as cl
from ctm_py import KernelError, Pointer
from cute_ir import views
from cute_ir.dtypes import NUMBERS, DType, Scalar
from cute_ir.memory import as_index
from cute_ir.views import View
from cute_layout import IntTuple, Layout

from .coordinates import CoordTensor, identity_tensor
from .fragment import Fragment
from .tiling import Tiled


class Tensor(Tiled):
    """A tensor that a kernel reads. A tile remembers the whole that it was cut from, and its place in it."""

    writable: ClassVar[bool] = False

    def __init__(self, view: View, whole: View | None = None, place: Callable[[], CoordTensor] | None = None) -> None:
        self._view = view
        self._whole = whole
        self._place = place  # deferred: most tiles are never asked, and not every division has a coordinate layout

    @classmethod
    def __from_view__(cls, view: View) -> Self:
        return cls(view, view, lambda: identity_tensor(view.layout.shape))

    def __parts__(self) -> Sequence[Any]:
        return (self._view,)

    def __from_parts__(self, parts: Sequence[Any]) -> Self:
        return type(self)(*parts)

    @property
    def layout(self) -> Layout:
        return self._view.layout

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def name(self) -> str:
        """Of the argument or allocation that it lies in."""
        return self._view.pointer.origin.name

    @property
    def pointer(self) -> Pointer:
        """To its first element, before any swizzle."""
        return cast(Pointer, self._view.pointer + self._view.offset)

    def _derived(self, view: View, step: Callable[[CoordTensor], CoordTensor]) -> Self:
        place = self._place
        return type(self)(view, self._whole, place and (lambda: step(place())))

    def _transformed(self, operation: str, argument: Any) -> Self:
        view = views.transform_view(self._view, operation, argument)
        return self._derived(view, lambda place: place._transformed(operation, argument))

    def _sliced(self, coord: IntTuple) -> Self:
        origin = self._view.pointer.origin
        wide = cl.map_leaves(lambda digit: as_index(digit, origin) if isinstance(digit, Scalar) else digit, coord)
        return self._derived(views.slice_view(self._view, wide), lambda place: place._sliced(wide))

    def __getitem__(self, coord: Any) -> Any:
        """An element, or with `None` or `:` in the coordinate a slice."""
        coord = self._checked(coord)
        if any(digit is None for digit in cl.leaves(coord)):
            return self._sliced(coord)
        return views.load_element(self._view, coord)

    def __setitem__(self, coord: Any, value: Any) -> None:
        self._check_writable()
        coord = self._checked(coord)
        if any(digit is None for digit in cl.leaves(coord)):
            self._sliced(coord).store(value)
        else:
            views.store_element(self._view, coord, value)

    def load(self) -> Fragment:
        """Every element, in the widest accesses that the layout and the alignment allow."""
        return Fragment(views.load(self._view), self.shape)

    def store(self, values: Any) -> None:
        """Writes a fragment, or one number everywhere, converted to the tensor's type."""
        self._check_writable()
        if isinstance(values, Tensor):
            raise KernelError("store takes values, not a tensor", remedy="Write dst.store(src.load()).")
        views.store(self._view, [values] * self._view.static_size if isinstance(values, NUMBERS) else list(values))

    def _check_writable(self) -> None:
        if not self.writable:
            raise KernelError(f"`{self.name}` is read-only", remedy="Annotate the parameter as cute.TensorMut.")

    def coordinates(self) -> CoordTensor:
        """For each element, its coordinate in the tensor that this one was cut from."""
        if self._place is None:
            raise KernelError(
                "this tile's place in its tensor is not known, since it depends on the path taken",
                remedy="Carry the tile's index through the branch or loop, and slice afterwards.",
            )
        return self._place()

    def is_full(self) -> Any:
        """Whether this tile lies wholly inside the tensor that it was cut from."""
        place = self.coordinates()
        assert self._whole is not None
        low, high = list(place.first), list(place.first)
        for extent, step in zip(cl.leaves(place.shape), cl.leaves(place.stride), strict=True):
            if isinstance(step, cl.ScaledBasis):
                end = low if type(step.scale) is int and step.scale < 0 else high
                end[step.axis] = end[step.axis] + (extent - 1) * step.scale
        tests = [last < extent for last, extent in zip(high, cl.leaves(self._whole.layout.shape), strict=True)]
        tests += [first >= 0 for first in low if not isinstance(first, Scalar) or first.low < 0]
        return functools.reduce(operator.and_, tests, True)

    def base(self) -> Any:
        """Where this tile starts in the tensor that it was cut from: an index, or for several axes a coordinate."""
        first = self.coordinates().first
        return first[0] if len(first) == 1 else first

    def __repr__(self) -> str:
        swizzle = f"{self._view.swizzle} o " if self._view.swizzle else ""
        return f"{type(self).__name__}({self.dtype}, {self._view.space} `{self.name}`, {swizzle}{self.layout})"


class TensorMut(Tensor):
    """A tensor that a kernel may write."""

    writable = True
