"""Tensors: memory seen through a layout."""

# Writes have `self: TensorMut`, so that a type checker refuses them on a Tensor as the tracer does.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, cast, overload

import cute_layout as cl
from ctm_py import KernelError, Pointer
from ctm_py.launch import require_or_trap
from cute_ir.ir import views
from cute_ir.ir.core import builder, define, emit
from cute_ir.ir.memory import Space, as_index
from cute_ir.ir.views import View
from cute_ir.types.arithmetic import assume, check, maximum, minimum
from cute_ir.types.dtypes import Bool, DType, Int64, Scalar, as_dtype, storage_bits
from cute_ir.types.frameworks import REFUSES_TORCH
from cute_ir.types.hints import Condition, DTypeLike, Index, NumberLike
from cute_layout import IntTuple, Layout
from cute_layout.hints import IntOrTuple, Point

from .coordinates import Bounds, CoordTensor, all_hold, identity_tensor, is_less
from .fragment import Fragment, spread_over
from .hints import Elements, Selection
from .masks import masked_load, masked_store, masked_width
from .tiling import Tiled, checked, keeps_modes, normalise
from .widths import elements_in, mask_limit, memory_limit, refuse_narrower


def _indices_within(coord: IntTuple, shape: IntTuple) -> Iterator[Any]:
    if isinstance(coord, tuple):
        for digit, mode in zip(coord, shape, strict=True):
            yield from _indices_within(digit, mode)
    elif coord is not None:
        yield from (is_less(-1, coord), is_less(coord, cl.size(shape)))


def _lesser(a: Any, b: Any) -> Any:
    return min(a, b) if type(a) is type(b) is int else minimum(a, b)


def _greater(a: Any, b: Any) -> Any:
    return max(a, b) if type(a) is type(b) is int else maximum(a, b)


def _follows(place: Layout, shape: IntTuple, strides: Sequence[Any]) -> bool:
    """Whether coordinates were cut as the data was. Axes that merge in memory can be cut across their ends."""
    if not isinstance(place.shape, tuple):
        return True
    if isinstance(shape, tuple):
        return len(shape) == len(place.shape) and all(map(_follows, place, shape, [strides] * len(shape)))
    steps = cl.map_leaves(lambda s: s.scale * strides[s.axis] if isinstance(s, cl.ScaledBasis) else s, place.stride)
    return not isinstance(cl.coalesce(Layout(place.shape, steps)).shape, tuple)


class Tensor(Tiled):
    """A tensor that a kernel reads. A tile remembers the whole that it was cut from, and its place in it."""

    writable: ClassVar[bool] = False

    def __init__(
        self,
        view: View,
        whole: View | None = None,
        place: Callable[[], CoordTensor] | None = None,
        sound: Condition = True,
    ) -> None:
        self._view = view
        self._whole = whole
        self._place = place  # deferred: most tiles are never asked, and not every division has a coordinate layout
        self._sound = sound  # under debug=True, whether every index that led here was within its view

    @classmethod
    def __from_view__(cls, view: View) -> Self:
        return cls(view, view, lambda: identity_tensor(view.layout.shape))

    def __parts__(self) -> Sequence[object]:
        return self._view, self._sound

    def __from_parts__(self, parts: Sequence[Any]) -> Self:
        return type(self)(parts[0], sound=parts[1])

    @property
    def layout(self) -> Layout:
        return self._view.layout

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def space(self) -> str:
        """Where it lies: in "global", "shared" or "register" memory."""
        return str(self._view.space)

    @property
    def name(self) -> str:
        """Of the argument or allocation that it lies in."""
        return self._view.pointer.origin.name

    @property
    def pointer(self) -> Pointer:
        """To its first element, before any swizzle."""
        return cast(Pointer, self._view.pointer + self._view.offset)

    def _derived(self, view: View, step: Callable[[CoordTensor], CoordTensor], sound: Any = True) -> Self:
        place = self._place
        return type(self)(view, self._whole, place and (lambda: step(place())), all_hold((self._sound, sound)))

    def _transformed(self, operation: str, argument: Any) -> Self:
        view, whole = views.transform_view(self._view, operation, argument), self._whole

        def step(place: CoordTensor) -> CoordTensor:
            moved = place._transformed(operation, argument)
            if whole and not _follows(moved.layout, view.layout.shape, cl.leaves(whole.layout.stride)):
                raise KernelError(
                    f"these tiles run across the rows of `{self.name}`, so their elements have no coordinates in it",
                    remedy="Divide it mode by mode, or view it flat: cute.make_tensor(tensor.pointer, tensor.size).",
                )
            return moved

        return self._derived(view, step)

    def _regrouped(self, change: Callable[[Layout], Layout]) -> Self:
        old = self._view
        view = views.make_view(old.pointer, change(old.layout), old.swizzle, old.offset)
        return self._derived(view, lambda place: place._regrouped(change))

    def _as_indices(self, coord: IntTuple) -> IntTuple:
        def index(digit: Any) -> Any:
            if digit is None or type(digit) is int:
                return digit
            wide = as_index(digit, self._view.pointer.origin)
            return wide if wide.constant is None else wide.constant

        return cl.map_leaves(index, coord)

    def _sliced(self, coord: IntTuple) -> Self:
        wide = self._as_indices(coord)
        view = views.slice_view(self._view, wide)
        sound = all_hold(_indices_within(coord, self.shape)) if builder().module.debug else True
        return self._derived(view, lambda place: place._sliced(wide), sound)

    def _shifted(self, coord: IntTuple) -> Self:
        old, wide = self._view, self._as_indices(coord)
        _, pointer, offset = views.locate(old, wide)
        view = views.make_view(pointer, old.layout, old.swizzle, offset)
        return self._derived(view, lambda place: place._shifted(wide))

    def _with_multiple(self, layout: Layout, leaf: int, count: int) -> Layout:
        """The same layout, known to have a multiple of `count` as this leaf's extent, because that is checked."""
        extents = list(cl.leaves(layout.shape))
        if cl.known_divisor(extents[leaf]) % count:
            message = f"the extent of axis {leaf} of `{self.name}` must be a multiple of {count}"
            require_or_trap(extents[leaf] % count == 0, message)
            extents[leaf] = assume(extents[leaf], count)
        return Layout(cl.unflatten(extents, layout.shape), layout.stride)

    def _axis_of_whole(self, axis: int, method: str) -> int:
        axes = len(cl.leaves(self.shape))
        if self._view is not self._whole:
            raise KernelError(f"{method} takes a whole tensor, not a view of one", remedy="Call it first.")
        if type(axis) is not int or not -axes <= axis < axes:
            raise KernelError(f"`{self.name}` has no axis {axis!r}")
        return axis % axes

    def require_multiple(self, count: int, axis: int = -1) -> Self:
        """A launch contract on one extent. The result knows it, so masks need not split a vector of `count`."""
        if type(count) is not int or count < 1:
            raise KernelError(f"an extent can be a multiple of a positive compile-time count, not of {count!r}")
        old = self._view
        layout = self._with_multiple(old.layout, self._axis_of_whole(axis, "require_multiple"), count)
        view = views.make_view(old.pointer, layout, old.swizzle, old.offset)
        view.narrowed = old.narrowed
        return self.__from_view__(view)

    def narrow(self, axis: int, start: Index, length: Index) -> Self:
        """Up to `length` elements from `start` on along one axis, as a whole of its own, at whose edges tiles clip."""
        axis, extents = self._axis_of_whole(axis, "narrow"), list(cl.leaves(self.shape))
        start, length = self._as_indices((start, length))
        check(Bool(is_less(-1, start)), f"narrow cannot start before `{self.name}`")
        extents[axis] = _greater(_lesser(length, extents[axis] - start), 0)
        layout = Layout(cl.unflatten(extents, self.shape), self.stride)
        return self.__from_view__(views.narrow_view(self._view, axis, start, layout))

    def _between(self, axis: int, bounds: slice) -> Self:
        """As Python slices a list: a negative bound counts from the end, and both are clamped."""
        if bounds.step is not None:
            raise KernelError("a slice of a tensor takes no step", remedy="Use logical_divide, and index the result.")
        extent = cl.leaves(self.shape)[self._axis_of_whole(axis, "a slice with bounds")]

        def place(bound: Any) -> Any:
            bound = self._as_indices(normalise(bound))
            is_negative = is_less(bound, 0)
            return bound if is_negative is False else _greater(bound + extent * is_negative, 0)

        start = 0 if bounds.start is None else place(bounds.start)
        return self.narrow(axis, start, (extent if bounds.stop is None else place(bounds.stop)) - start)

    def _within_slices(self, coord: Any) -> tuple[Self, Any]:
        """This tensor narrowed to each `start:stop` in the coordinate, and the coordinate with `:` for those."""
        digits, part = list(coord) if isinstance(coord, tuple | list) else [coord], self
        for axis, digit in enumerate(digits):
            if isinstance(digit, slice) and any(item is not None for item in (digit.start, digit.stop, digit.step)):
                if self.rank != len(cl.leaves(self.shape)):
                    raise KernelError(f"a slice with bounds takes a flat shape, not {cl.tuple_text(self.shape)}")
                part, digits[axis] = part._between(axis, digit), None
        if part is self:
            return self, coord
        return part, (*digits, *[None] * (self.rank - len(digits)))

    def recast(self, dtype: DTypeLike) -> Self:
        """The same bits as elements of another type. The mode of stride 1 grows or shrinks."""
        old, element = self._view, as_dtype(dtype)
        old_bits, bits, origin = storage_bits(old.dtype), storage_bits(element), old.pointer.origin
        if old.alignment * 8 % bits or (old.swizzle and 8 << old.swizzle.base < bits):
            raise KernelError(f"`{self.name}` is not known to be aligned for {element} here")
        layout, offset = old.layout, old.offset
        if bits < old_bits and old.space is Space.GLOBAL:  # the offsets of narrower elements may not fit 32 bits
            origin = replace(origin, index_type=Int64)
            wide = cl.map_leaves(lambda n: Int64(n) if isinstance(n, Scalar) else n, (layout.shape, layout.stride))
            layout = Layout(*wide)
        for leaf, (extent, stride) in enumerate(zip(cl.leaves(layout.shape), cl.leaves(layout.stride), strict=True)):
            if bits > old_bits and isinstance(extent, Scalar) and type(stride) is int and stride == 1:
                layout = self._with_multiple(layout, leaf, bits // old_bits)
        offset = offset * (old_bits // bits) if bits <= old_bits else offset // (bits // old_bits)
        pointer = define(Pointer.unknown(element, origin, old.pointer.alignment), "alias", old.pointer)
        view = views.make_view(pointer, cl.recast(layout, old_bits, bits), old.swizzle, offset)
        return self.__from_view__(view) if old is self._whole else type(self)(view, sound=self._sound)

    def _accessed(self, mask: Sequence[Any] | None = None) -> View:
        """The view, for an access to the elements in `mask` or to all. With debug=True, a stray one traps."""
        if builder().module.debug:
            try:
                bounds = self._bounds()
            except (KernelError, cl.LayoutError):
                bounds = None
            if mask is None:
                sound = all_hold((self._sound, bounds.is_full() if bounds else True))
            else:
                pairs = zip(mask, bounds.mask() if bounds else [True] * len(mask), strict=True)
                sound = all_hold(~Bool(wanted) | all_hold((self._sound, inside)) for wanted, inside in pairs)
            if sound is not True:
                emit("check", (Bool(sound),), message=f"an index into `{self.name}` is outside its view")
        return self._view

    def _checked(self, coord: Any) -> IntTuple:
        coord = checked(coord, self.shape)
        if builder().module.debug and not keeps_modes(coord):
            self._sliced(coord)._accessed()
        return coord

    @overload
    def __getitem__(self, coord: Point) -> Scalar: ...
    @overload
    def __getitem__(self, coord: Selection) -> Self: ...
    def __getitem__(self, coord: Selection) -> Scalar | Self:
        """An element, or with `None` or `:` in the coordinate a slice. `start:stop` narrows a whole tensor."""
        part, coord = self._within_slices(coord)
        if part is not self:
            return part if all(digit is None for digit in normalise(coord)) else part[coord]
        coord = self._checked(coord)
        return self._sliced(coord) if keeps_modes(coord) else views.load_element(self._view, self._as_indices(coord))

    def __setitem__(self: TensorMut, coord: Selection, value: Elements) -> None:
        self._check_writable()
        part, coord = self._within_slices(coord)
        if part is not self:
            return part.__setitem__(coord, value)
        coord = self._checked(coord)
        if keeps_modes(coord):
            self._sliced(coord).store(value)
        else:
            views.store_element(self._view, self._as_indices(coord), value)

    def _spread(self, values: Any) -> list[Any]:
        if isinstance(values, Tensor):
            raise KernelError("this takes values, not a tensor", remedy="Write tensor.load().")
        return spread_over(values, self.shape) if self._view.static_size else []

    def _demand(self, vector_bytes: int | None, mask: Any) -> None:
        if vector_bytes is not None and self._view.static_size:
            refuse_narrower(memory_limit(self, vector_bytes), vector_bytes)
            count = elements_in(vector_bytes, self)
            if mask is not None and self.space != "register" and masked_width(self._view, self._spread(mask)) < count:
                refuse_narrower(mask_limit(self, count), vector_bytes)

    def load(self, mask: Elements | None = None, other: Elements = 0, *, vector_bytes: int | None = None) -> Fragment:
        """Every element, in the widest accesses that the layout and the alignment allow.

        Where `mask` is false nothing is read, and the value is `other`. With `vector_bytes`, the kernel is refused if
        any access could be narrower.
        """
        self._demand(vector_bytes, mask)
        if mask is None:
            return Fragment(views.load(self._accessed()), self.shape)
        tests = self._spread(mask)
        return Fragment(masked_load(self._accessed(tests), tests, self._spread(other)), self.shape)

    def store(
        self: TensorMut, values: Elements, mask: Elements | None = None, *, vector_bytes: int | None = None
    ) -> None:
        """Writes a fragment or a number, converted to the tensor's type, but not where `mask` is false."""
        self._check_writable()
        self._demand(vector_bytes, mask)
        items = self._spread(values.to(self.dtype) if isinstance(values, Fragment) else values)
        if mask is None:
            return views.store(self._accessed(), items)
        tests = self._spread(mask)
        masked_store(self._accessed(tests), list(map(self.dtype, items)), tests)

    def fill(self: TensorMut, value: NumberLike) -> None:
        self.store(value)

    def _check_writable(self) -> None:
        if not self.writable:
            raise KernelError(f"`{self.name}` is read-only", remedy="Annotate the parameter as cute.TensorMut.")

    def coordinates(self) -> CoordTensor:
        """For each element, its coordinate in the tensor that this one was cut from."""
        if self._place is None:
            raise KernelError(
                f"this tile's place in `{self.name}` is not known, since it depends on the path taken or it was recast",
                remedy="Cut the tile after the branch, loop or recast.",
            )
        return self._place()

    def _bounds(self) -> Bounds:
        place = self.coordinates()
        assert self._whole is not None
        return Bounds(place, self._whole.layout.shape)

    def is_full(self) -> Condition:
        """Whether this tile lies wholly inside the tensor that it was cut from."""
        return self._bounds().is_full()

    def in_bounds(self) -> Fragment:
        """For each element, whether it lies inside the tensor that this tile was cut from: a mask."""
        return Fragment(self._bounds().mask() if self._view.static_size else (), self.shape)

    def base(self) -> IntOrTuple:
        """Where this tile starts in the tensor that it was cut from: an index, or for several axes a coordinate."""
        first = self.coordinates().first
        return cast(IntOrTuple, first[0] if len(first) == 1 else first)

    __torch_function__ = REFUSES_TORCH

    def __repr__(self) -> str:
        swizzle = f"{self._view.swizzle} o " if self._view.swizzle else ""
        return f"{type(self).__name__}({self.dtype}, {self._view.space} `{self.name}`, {swizzle}{self.layout})"


class TensorMut(Tensor):
    """A tensor that a kernel may write."""

    writable = True
