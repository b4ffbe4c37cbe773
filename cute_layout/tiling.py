"""Divides, which cut a layout into tiles, and products, which repeat one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .composing import compose_leaves, compose_modes, composition, nested_like, running_modes
from .errors import LayoutError, unproved
from .hints import Shape
from .int_tuple import as_shape, map_leaves, product, product_each, tuple_text
from .integers import Int, at_most, divide_up, exact_quotient, integer_text, is_constant, multiple_text, multiply
from .inverses import gaps_of, right_inverse
from .layout import (
    Layout,
    Mode,
    Operations,
    Tiler,
    concatenated,
    is_empty,
    joined,
    leaf_modes,
    make_ordered_layout,
    trusted,
)
from .structure import UNIT, append, by_mode, cosize, is_static, rank, size
from .swizzle import on_domain, plain


def _as_tile(tiler: Any) -> Layout:
    return plain(tiler, "a tiler") if isinstance(tiler, Operations | str) else Layout(tiler)


def _tile_counts(modes: Sequence[Mode], reach: Int) -> tuple[int, list[Mode]] | None:
    """How many of the modes a run of `reach` indices touches, and the modes that count such runs.

    The mode in which the run ends is rounded up. None if it ends nowhere, since it fits no mode's boundary.
    """
    for position, (extent, stride) in enumerate(modes):
        later = modes[position + 1 :]
        if later and (left := exact_quotient(reach, extent)) is not None:
            reach = left
        elif (
            not later
            or at_most(reach, extent)
            or exact_quotient(extent, reach) is not None
            or (type(reach) is int and type(extent) is not int)
            or is_constant(later[0][0], 1)
        ):
            counts = [(divide_up(extent, reach), multiply(stride, reach)), *later]
            return position + 1, [mode for mode in counts if type(mode[0]) is not int or mode[0] != 1]
        else:
            break
    return None


def _divide(layout: Layout, tile: Layout) -> Layout:
    modes = running_modes(layout)
    try:
        gaps, reach, hole = gaps_of(tile)
    except LayoutError as error:
        raise error.within("the tile has no complement") from None
    if hole is not None and not at_most(size(layout), hole):
        raise LayoutError(f"no copy of the tile reaches the index {hole}", index=hole)
    tile_leaves = leaf_modes(tile)
    if counted := _tile_counts(modes, reach):
        parts = compose_modes(modes, tile_leaves + gaps, reachable=counted[0])
        parts += [joined(counted[1])] if counted[1] else []
    else:
        count = divide_up(size(layout), reach)
        parts = compose_modes(modes, tile_leaves + gaps + ([] if is_constant(count, 1) else [(count, reach)]))
    shape, stride = nested_like(tile.shape, iter(parts))
    rest_shape, rest_stride = joined(parts[len(tile_leaves) :])
    return trusted((shape, rest_shape), (stride, rest_stride))


@on_domain
def logical_divide(layout: Layout, tiler: Tiler) -> Layout:
    """(tile, which tile): the layout composed with the tiler and its complement. Every element is in some tile.

    A tile that does not divide its mode overhangs, even an inner mode: (5,4):(1,8) by 2 is (2,(3,4)):(1,(2,8)). Such a
    tile needs a predicate. A tuple divides mode by mode, and None leaves a mode as it is.
    """
    if type(tiler) is not Layout:
        if tiler is None:
            return layout
        if isinstance(tiler, tuple | list):
            return concatenated(by_mode(logical_divide, layout, tiler))
        tiler = _as_tile(tiler)
    try:
        return _divide(layout, tiler)
    except LayoutError as error:
        raise error.within(f"cannot divide {layout} by {tiler}") from None


def _repetitions(block: Layout, tiler: Layout) -> Layout:
    """Where each copy of `block` starts."""
    tiler_leaves = leaf_modes(tiler)
    if is_empty(leaf_modes(block)):
        return trusted(tiler.shape, map_leaves(lambda _: 0, tiler.shape))
    gaps, reach, _ = gaps_of(block)
    # CuTe's complement has no last mode if the gaps hold every copy. That shows in the strides of extents of 1.
    if is_static(block) and is_static(tiler):
        fits = cosize(tiler) * size(block) <= reach and cosize(tiler) <= product(tuple(count for count, _ in gaps))
    else:
        fits = False
    places = trusted(*joined(gaps if fits else [*gaps, (2, reach)]))
    return trusted(*nested_like(tiler.shape, iter(compose_leaves(places, tiler_leaves))))


@on_domain
def logical_product(block: Layout, tiler: Tiler) -> Layout:
    """(block, which copy): copies of the block that do not overlap, arranged as the tiler says.

    A tuple repeats mode by mode, and None leaves a mode as it is.
    """
    if tiler is None:
        return block
    if isinstance(tiler, tuple | list):
        return concatenated(by_mode(logical_product, block, tiler))
    tiler = _as_tile(tiler)
    try:
        return concatenated([block, _repetitions(block, tiler)])
    except LayoutError as error:
        raise error.within(f"cannot repeat {block} by {tiler}") from None


def _unzipped(layout: Layout, tiler: Tiler) -> Layout:
    """((first, second), ...) as ((first, ...), (second, ...)). A mode that None left whole counts as a first."""
    if tiler is None:
        return concatenated([layout, UNIT])
    if not isinstance(tiler, tuple | list):
        return layout
    modes = by_mode(_unzipped, layout, tiler)
    pairs, others = modes[: len(tiler)], modes[len(tiler) :]
    return concatenated([concatenated([pair[0] for pair in pairs]), concatenated([pair[1] for pair in pairs] + others)])


def _spread(layout: Layout) -> list[Layout]:
    """Its modes. As in CuTe, a tuple of one stays a tuple."""
    return [layout] if rank(layout) == 1 else list(layout)


def _tiled(zipped: Layout) -> Layout:
    return concatenated([zipped[0], *_spread(zipped[1])])


def _flat(zipped: Layout) -> Layout:
    return concatenated([*_spread(zipped[0]), *_spread(zipped[1])])


@on_domain
def zipped_divide(layout: Layout, tiler: Tiler) -> Layout:
    """((tile m, tile n), (rest m, rest n, further modes))."""
    return _unzipped(logical_divide(layout, tiler), tiler)


@on_domain
def tiled_divide(layout: Layout, tiler: Tiler) -> Layout:
    """((tile m, tile n), rest m, rest n, further modes)."""
    return _tiled(zipped_divide(layout, tiler))


@on_domain
def flat_divide(layout: Layout, tiler: Tiler) -> Layout:
    """(tile m, tile n, rest m, rest n, further modes)."""
    return _flat(zipped_divide(layout, tiler))


@on_domain
def zipped_product(block: Layout, tiler: Tiler) -> Layout:
    """((block m, block n), (copies m, copies n, further modes))."""
    return _unzipped(logical_product(block, tiler), tiler)


@on_domain
def tiled_product(block: Layout, tiler: Tiler) -> Layout:
    """((block m, block n), copies m, copies n, further modes)."""
    return _tiled(zipped_product(block, tiler))


@on_domain
def flat_product(block: Layout, tiler: Tiler) -> Layout:
    """(block m, block n, copies m, copies n, further modes)."""
    return _flat(zipped_product(block, tiler))


def _interleaved(block: Layout, tiler: Tiler, copies_first: bool) -> Layout:
    tiler = _as_tile(tiler)
    count = max(rank(block), rank(tiler))
    factors = [append(block, up_to_rank=count), append(tiler, up_to_rank=count)]
    halves = list(logical_product(*factors))
    nested = [type(factor.shape) is tuple for factor in factors]
    if copies_first:
        halves, nested = halves[::-1], nested[::-1]
    if not nested[0]:  # CuTe then leaves the second half whole
        return concatenated([concatenated(halves)])
    return concatenated(
        [concatenated(pair) for pair in zip(halves[0], halves[1] if nested[1] else halves[1:], strict=True)]
    )


@on_domain
def blocked_product(block: Layout, tiler: Layout | Shape) -> Layout:
    """((block m, copies m), (block n, copies n)): each copy of the block stays together."""
    return _interleaved(block, tiler, copies_first=False)


@on_domain
def raked_product(block: Layout, tiler: Layout | Shape) -> Layout:
    """((copies m, block m), (copies n, block n)): the copies of the block interleave."""
    return _interleaved(block, tiler, copies_first=True)


@on_domain
def tile_to_shape(block: Layout, shape: Shape, order: Shape | None = None) -> Layout:
    """Copies of `block` that fill `shape` exactly, laid out along the modes in `order`, lowest first."""
    shape = as_shape(shape)
    context = f"cannot fill the shape {tuple_text(shape)} with {block}"
    if rank(block) > rank(shape):
        raise LayoutError(f"{context}: the block has more modes")
    block = append(block, up_to_rank=rank(shape))
    counts = []
    for wanted, extent in zip(product_each(shape), product_each(block.shape), strict=True):
        if (count := exact_quotient(wanted, extent)) is None:
            if type(wanted) is type(extent) is int:
                raise LayoutError(f"{context}: {extent} does not divide {wanted}")
            raise unproved(multiple_text(wanted, extent)).within(context)
        counts.append(count)
    return blocked_product(block, make_ordered_layout(tuple(counts), 0 if order is None else order))


def make_layout_tv(threads: Layout, values: Layout) -> tuple[tuple[int, ...], Layout]:
    """The shape of a tile, and the layout from (thread, value) to an index into it.

    `threads` maps a place in the grid of threads to a thread, and `values` a place in one thread's patch to a value.
    """
    for role, layout in (("thread", threads), ("value", values)):
        reached, count = size(right_inverse(plain(layout, "make_layout_tv"))), size(layout)
        if not at_most(count, reached):
            raise LayoutError(f"the {role} layout {layout} must give each number below {integer_text(count)} once")
    owners = raked_product(threads, values)
    return product_each(owners.shape), composition(right_inverse(owners), Layout((size(threads), size(values))))
