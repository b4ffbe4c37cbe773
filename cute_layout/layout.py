"""A layout: a function from coordinates to offsets, given by a shape and a stride.

(2,3):(3,1)     index       0     1     2     3     4     5
                coordinate  (0,0) (1,0) (0,1) (1,1) (0,2) (1,2)
                offset      0     3     1     4     2     5
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, overload

from .basis import ScaledBasis, continues, path_and_scale, weighted_sum
from .errors import LayoutError
from .hints import Coord, IntLike, IntOrTuple, ListOf, Point, Shape, Stride
from .int_tuple import (
    IntTuple,
    as_coordinate,
    as_shape,
    as_stride,
    compact_strides,
    congruent,
    digits_of,
    leaves,
    map_leaves,
    product_like,
    tuple_text,
    unflatten,
)
from .integers import Int, as_static, identity_of, is_nameless, multiply
from .methods import Operations as Operations

Mode: TypeAlias = tuple[Int, Any]  # an extent and its stride


@dataclass(frozen=True, slots=True, init=False, eq=False, repr=False)
class Layout(Operations):
    """`shape` and `stride` are integers, or tuples nested alike. Without a stride it is compact and column-major."""

    shape: IntOrTuple
    stride: IntOrTuple

    def __init__(self, shape: Shape, stride: Stride | None = None) -> None:
        _set_shape(self, as_shape(shape))
        _set_stride(self, compact_strides(self.shape) if stride is None else as_stride(stride))
        if not congruent(self.shape, self.stride):
            raise LayoutError(f"the shape and stride of {self} are not nested alike")

    @overload
    def __call__(self, *coord: Point) -> IntOrTuple: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *coord: Coord) -> Layout: ...
    def __call__(self, *coord: Coord) -> Any:
        """The offset at an index or a coordinate. With None in the coordinate, the layout of the modes so marked."""
        point = as_coordinate(coord[0] if len(coord) == 1 else coord)
        if any(digit is None for digit in leaves(point)):
            return kept_modes(point, self)
        return offset_at(point, self)

    def __getitem__(self, mode: int | slice) -> Layout:
        modes = list(self)
        if isinstance(mode, slice):
            return concatenated(modes[mode])
        if not -len(modes) <= as_static(mode, "the number of a mode") < len(modes):
            raise NoSuchModeError(f"{self} has no mode {mode}: its rank is {len(modes)}")
        return modes[mode]

    def __iter__(self) -> Iterator[Layout]:
        return map(trusted, self.shape, self.stride) if type(self.shape) is tuple else iter([self])

    def _key(self) -> Hashable:
        return map_leaves(identity_of, self.shape), map_leaves(identity_of, self.stride)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[object, ...]:
        return Layout, (self.shape, self.stride)

    def __str__(self) -> str:
        return f"{tuple_text(self.shape)}:{tuple_text(self.stride)}"

    def __repr__(self) -> str:
        if any(is_nameless(path_and_scale(leaf)[1]) for leaf in leaves((self.shape, self.stride))):
            return f"Layout.parse({str(self)!r})"
        return f"Layout({self.shape!r}, {self.stride!r})"


Tiler: TypeAlias = Layout | IntLike | tuple["Tiler", ...] | ListOf["Tiler"] | None  # a tuple acts mode by mode


class NoSuchModeError(LayoutError, IndexError):
    pass


_new = object.__new__
_set_shape, _set_stride = vars(Layout)["shape"].__set__, vars(Layout)["stride"].__set__


def trusted(shape: IntTuple, stride: IntTuple) -> Layout:
    """A layout of parts that come from other layouts, and so need no check."""
    layout = _new(Layout)
    _set_shape(layout, shape)
    _set_stride(layout, stride)
    return layout


def concatenated(modes: Sequence[Layout]) -> Layout:
    return trusted(tuple([mode.shape for mode in modes]), tuple([mode.stride for mode in modes]))


def leaf_modes(layout: Layout) -> list[Mode]:
    if type(layout.shape) is not tuple:
        return [(layout.shape, layout.stride)]
    return _collected(layout.shape, layout.stride, [])


def _collected(shape: tuple[Any, ...], stride: tuple[Any, ...], modes: list[Mode]) -> list[Mode]:
    # Plain loops here and in `side_by_side`: every operation passes through, and they are faster than zip.
    for position, extent in enumerate(shape):
        if type(extent) is tuple:
            _collected(extent, stride[position], modes)
        else:
            modes.append((extent, stride[position]))
    return modes


def joined(modes: Sequence[Mode]) -> Mode:
    """Modes side by side as one shape and stride. One mode stays bare, and none is 1:0."""
    if len(modes) <= 1:
        return modes[0] if modes else (1, 0)
    return side_by_side(modes)


def side_by_side(modes: Sequence[Mode]) -> Mode:
    shape, stride = [], []
    for extent, step in modes:
        shape.append(extent)
        stride.append(step)
    return tuple(shape), tuple(stride)


def merged(modes: Sequence[Mode], keep_last: bool = False) -> list[Mode]:
    """Without extents of 1, and with each mode that continues the one before it merged into that.

    An index past the end runs on along the last leaf whatever its extent, so `keep_last` preserves those values too.
    """
    result: list[Mode] = []
    last = len(modes) - 1 if keep_last else -1
    for position, (extent, stride) in enumerate(modes):
        if type(extent) is int and extent == 1 and position != last:
            continue
        if result:
            count, step = result[-1]
            static = type(count) is type(step) is type(stride) is int
            if count * step == stride if static else continues(count, step, stride):
                result[-1] = (multiply(count, extent), step)
                continue
        result.append((extent, stride))
    return result


def is_empty(modes: Sequence[Mode]) -> bool:
    for extent, _ in modes:
        if type(extent) is int and extent == 0:
            return True
    return False


def offset_at(coord: IntTuple, layout: Layout) -> Any:
    """None in the coordinate counts as 0."""
    return weighted_sum(zip(digits_of(coord, layout.shape), leaves(layout.stride), strict=True))


def kept_modes(coord: IntTuple, layout: Layout, keep_marked: bool = True) -> Layout:
    """The modes that `coord` marks with None, or the others."""

    def kept(coord: IntTuple, mode: Layout) -> list[Layout]:
        if type(coord) is not tuple:
            return [mode] if (coord is None) == keep_marked else []
        if type(mode.shape) is not tuple or len(mode.shape) != len(coord):
            raise LayoutError(f"the coordinate {tuple_text(coord)} does not fit the shape {tuple_text(mode.shape)}")
        return [part for pair in zip(coord, mode, strict=True) for part in kept(*pair)]

    modes = kept(coord, layout)
    return layout if modes and type(coord) is not tuple else concatenated(modes)


def make_layout(*modes: Layout | Stride, stride: Stride | None = None) -> Layout:
    """The layout whose modes are the given layouts; or, given a shape and perhaps a stride, `Layout` of them."""
    parts: tuple[Any, ...] = modes if stride is None else (*modes, stride)
    if all(type(part) is Layout for part in parts) and stride is None:
        return concatenated(parts)
    if not modes or len(parts) > 2 or any(isinstance(part, Operations) for part in parts):
        raise LayoutError("make_layout takes plain layouts to put side by side, or one shape and one stride")
    return Layout(*parts)


def make_identity_layout(shape: Shape, nested: bool = False) -> Layout:
    """The layout that maps a coordinate to itself: flattened, with an axis for each leaf, or `nested` like `shape`."""

    def basis(part: IntTuple) -> IntTuple:
        if type(part) is not tuple:
            return 1
        return tuple(along(axis, basis(mode)) for axis, mode in enumerate(part))

    def along(axis: int, strides: IntTuple) -> IntTuple:
        return map_leaves(lambda stride: ScaledBasis(stride, axis), strides)

    shape = as_shape(shape)
    return trusted(shape, basis(shape) if nested else unflatten(basis(leaves(shape)), shape))


def make_ordered_layout(shape: Shape, order: Shape) -> Layout:
    """A compact layout whose modes get their strides in the given order, lowest first. Ties go left to right."""
    shape, order = as_shape(shape), as_stride(order)
    if type(shape) is not tuple and type(order) is tuple and len(order) == 1:
        order = order[0]
    counts = leaves(product_like(map_leaves(lambda _: 2, shape), order))  # 2 ** the leaves under each entry of `order`
    ranks = [
        as_static(rank, "an order")
        for rank, count in zip(leaves(order), counts, strict=True)
        for _ in range(count.bit_length() - 1)
    ]
    extents = leaves(shape)
    fastest_first = sorted(range(len(extents)), key=ranks.__getitem__)
    strides = dict(zip(fastest_first, compact_strides(tuple(extents[leaf] for leaf in fastest_first)), strict=True))
    return trusted(shape, unflatten((strides[leaf] for leaf in range(len(extents))), shape))
