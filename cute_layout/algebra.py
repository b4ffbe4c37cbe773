"""Coalescing, composition, complement, inverse, and the divides and products made of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from .basis import ScaledBasis
from .errors import LayoutError
from .int_tuple import IntTuple, leaves, product, unflatten
from .integers import Int, ceil_div, identity_of, is_constant, multiply
from .layout import Layout, cosize, make_layout, make_ordered_layout, rank, size

Tiler: TypeAlias = Any
Mode: TypeAlias = tuple[Int, Any]


def _modes(layout: Layout) -> list[Mode]:
    return list(zip(leaves(layout.shape), leaves(layout.stride), strict=True))


def _from_modes(modes: list[Mode]) -> Layout:
    if len(modes) <= 1:
        return Layout(*modes[0]) if modes else Layout(1, 0)
    return Layout(*map(tuple, zip(*modes, strict=True)))


def _merged(modes: list[Mode], keep_last: bool = False) -> list[Mode]:
    merged: list[Mode] = []
    for position, (extent, stride) in enumerate(modes):
        if is_constant(extent, 1) and not (keep_last and position == len(modes) - 1):
            continue
        if merged and identity_of(multiply(merged[-1][1], merged[-1][0])) == identity_of(stride):
            merged[-1] = (merged[-1][0] * extent, merged[-1][1])
        else:
            merged.append((extent, stride))
    return merged


def coalesce(layout: Layout) -> Layout:
    """The layout with the same values and the fewest modes."""
    return _from_modes(_merged(_modes(layout)))


def _by_mode(operation: Callable[[Layout, Tiler], Layout], layout: Layout, tiler: tuple[Tiler, ...]) -> list[Layout]:
    if len(tiler) > rank(layout):
        raise LayoutError(f"the tiler has {len(tiler)} modes, but {layout} has {rank(layout)}")
    return list(map(operation, layout, tiler))


def composition(a: Layout, b: Tiler) -> Layout:
    """R with R(i) = a(b(i)), shaped like b."""
    if b is None:
        return a
    if type(b) is tuple:
        return make_layout(*_by_mode(composition, a, b))
    if not isinstance(b, Layout):
        b = Layout(b, 1)
    *inner, (_, last_stride) = _merged(_modes(a), keep_last=True)
    room = [extent - 1 for extent, _ in inner]

    def compose_leaf(count: Int, step: Int) -> Layout:
        if is_constant(step, 0):
            return Layout(count, 0)
        modes: list[Mode] = []
        for position, (extent, stride) in enumerate(inner):
            if not all(type(value) is int for value in (extent, count, step)) or step < 0:
                raise LayoutError(f"cannot compose {a} with {b}: the divisibility of their extents is not proved")
            taken = min(ceil_div(extent, step), count)
            if count % taken or (taken < count and extent % step and step % extent):
                raise LayoutError(f"cannot compose {a} with {b}: {count}:{step} does not split at extent {extent}")
            if taken > 1:
                room[position] -= (taken - 1) * step
                modes.append((taken, multiply(stride, step)))
            count, step = count // taken, ceil_div(step, extent)
        if not modes or not is_constant(count, 1):
            modes.append((count, multiply(last_stride, step)))
        return _from_modes(modes)

    parts = [compose_leaf(*mode) for mode in _modes(b)]
    if any(type(left) is int and left < 0 for left in room):
        raise LayoutError(f"cannot compose {a} with {b}: the modes of the second carry into each other")
    return Layout(unflatten((p.shape for p in parts), b.shape), unflatten((p.stride for p in parts), b.shape))


def complement(layout: Layout, within: IntTuple = None) -> Layout:
    """The ordered layout of the offsets at which copies of `layout` fill the shape `within`."""
    modes: list[Mode] = []
    reach = 1
    for extent, stride in sorted(_merged([m for m in _modes(layout) if m[1] != 0]), key=lambda mode: mode[1]):
        if stride < reach:
            raise LayoutError(f"{layout} has no complement: its modes overlap")
        modes.append((stride // reach, reach))
        reach = stride * extent
    left, rest = reach, []
    for extent in leaves(cosize(layout) if within is None else within):
        rest.append(ceil_div(extent, left))
        left = ceil_div(left, extent) if left != 1 and type(extent) is int else 1
    return _from_modes(_merged([*modes, (product(tuple(rest)), reach)]))


def right_inverse(layout: Layout) -> Layout:
    """The largest R with layout(R(i)) = i."""
    places, place = {}, 1
    for extent, stride in _merged(_modes(layout)):
        if isinstance(stride, ScaledBasis):
            raise LayoutError(f"{layout} has coordinate strides")
        places[stride] = (extent, place)
        place *= extent
    modes, reach = [], 1
    while reach in places:
        modes.append(places.pop(reach))
        reach *= modes[-1][0]
    return _from_modes(_merged(modes))


def logical_divide(layout: Layout, tiler: Tiler) -> Layout:
    """(tile, which tile)."""
    if tiler is None:
        return layout
    if type(tiler) is tuple:
        return make_layout(*_by_mode(logical_divide, layout, tiler), *list(layout)[len(tiler) :])
    tile = tiler if isinstance(tiler, Layout) else Layout(tiler)
    return composition(layout, make_layout(tile, complement(tile, coalesce(layout).shape)))


def _unzip(layout: Layout, tiler: Tiler) -> Layout:
    if type(tiler) is not tuple:
        return layout
    pairs = list(map(_unzip, layout, tiler))
    rest = [pair[1] for pair in pairs] + list(layout)[len(tiler) :]
    return make_layout(make_layout(*(pair[0] for pair in pairs)), make_layout(*rest))


def zipped_divide(layout: Layout, tiler: Tiler) -> Layout:
    return _unzip(logical_divide(layout, tiler), tiler)


def tiled_divide(layout: Layout, tiler: Tiler) -> Layout:
    tile, rest = zipped_divide(layout, tiler)
    return make_layout(tile, *rest)


def flat_divide(layout: Layout, tiler: Tiler) -> Layout:
    tile, rest = zipped_divide(layout, tiler)
    return make_layout(*tile, *rest)


def logical_product(block: Layout, tiler: Layout) -> Layout:
    return make_layout(block, composition(complement(block, size(block) * cosize(tiler)), tiler))


def _padded(layout: Layout, count: int) -> Layout:
    return make_layout(*layout, *[Layout(1, 0)] * (count - rank(layout)))


def blocked_product(block: Layout, tiler: Layout) -> Layout:
    count = max(rank(block), rank(tiler))
    return make_layout(*map(make_layout, *logical_product(_padded(block, count), _padded(tiler, count))))


def tile_to_shape(block: Layout, shape: IntTuple, order: IntTuple = None) -> Layout:
    """Copies of `block` that fill `shape`, laid out along the modes in `order`."""
    block = _padded(block, rank(shape))
    if any(size(extent) % size(mode) for extent, mode in zip(shape, block, strict=True)):
        raise LayoutError(f"{block} does not divide the shape {shape}")
    counts = tuple(size(extent) // size(mode) for extent, mode in zip(shape, block, strict=True))
    return blocked_product(block, make_ordered_layout(counts, tuple(range(len(counts))) if order is None else order))
