"""Whether a tensor map can describe a copy between a tensor in global memory and a tile in shared memory.

The limits are those of `cuTensorMapEncodeTiled`, without interleaving and with element strides of 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..arrays import require_static
from ..errors import LayoutError
from ..int_tuple import as_shape, leaves, product_each, tuple_text
from ..integers import as_static, at_most, integer_text, is_constant, known_divisor, power_of_two
from ..inverses import placed_modes
from ..layout import Layout, Mode, leaf_modes
from ..structure import coalesce, select
from ..swizzle import AnyLayout, ComposedLayout, Swizzle, plain
from ..tiling import zipped_divide
from .mappings import is_contiguous, is_injective
from .verdict import Counterexample, Verdict

MAX_RANK = 5
MAX_BOX_EXTENT = 256
MAX_EXTENT = 1 << 32
STRIDE_LIMIT_BYTES = 1 << 40
UNIT_BYTES = 16
UNSWIZZLED_ALIGNMENT = 128
# On byte addresses. The last is Blackwell's 128-byte swizzle of 32-byte atoms.
SWIZZLES = (Swizzle(1, 4, 3), Swizzle(2, 4, 3), Swizzle(3, 4, 3), Swizzle(2, 5, 2))
_NO_SWIZZLE = Swizzle(0, 4, 3)


def _parts(tile: AnyLayout, bits: int) -> tuple[Layout, Swizzle, int]:
    """The plain layout, the swizzle on bytes, and the offset."""
    if not isinstance(tile, ComposedLayout):
        return plain(tile, "a TMA tile"), _NO_SWIZZLE, 0
    if not isinstance(tile.inner, Swizzle):
        raise LayoutError(f"a TMA tile is a layout, perhaps swizzled, not {tile}")
    return plain(tile.outer, "a TMA tile"), tile.inner.on_bytes(bits) if tile.inner.bits else _NO_SWIZZLE, tile.offset


def tma_alignment(tile: AnyLayout, *, bits: int) -> int:
    """The bytes to which a box must be aligned to keep the swizzle's phase: 128 with no swizzle, and up to 1,024."""
    return max(UNSWIZZLED_ALIGNMENT, _parts(tile, bits)[1].period)


def _fault(reason: str, address: int | None = None, index: int = 0) -> Verdict:
    """One thread issues a TMA copy, so a counterexample's value is an index into the tile."""
    return Verdict(False, reason, None if address is None else Counterexample(0, index, address))


def _tensor_faults(modes: Sequence[Mode], inner: int, bits: int) -> Iterator[Verdict]:
    for axis, (extent, stride) in enumerate(modes):
        if is_constant(extent, 0) or at_most(MAX_EXTENT + 1, extent):
            yield _fault(f"an extent must be from 1 to 2^32, but axis {axis} has {integer_text(extent)}")
        if axis == inner or is_constant(extent, 1):
            continue
        address = stride if type(stride) is int else None
        if known_divisor(stride) * bits % (8 * UNIT_BYTES):
            yield _fault(f"axis {axis}'s stride of {integer_text(stride)} elements is no multiple of 16 bytes", address)
        if address is not None and not 0 <= address * bits < 8 * STRIDE_LIMIT_BYTES:
            yield _fault(f"axis {axis}'s stride of {address} elements is negative, or 2^40 bytes or more", address)


def _box_faults(box: Sequence[int], inner: int, swizzle: Swizzle, bits: int) -> Iterator[Verdict]:
    for axis, extent in enumerate(box):
        if extent > MAX_BOX_EXTENT:
            yield _fault(f"a box has at most {MAX_BOX_EXTENT} elements along an axis, but axis {axis} has {extent}")
    row = f"a row of the box has {box[inner] * bits / 8:g} bytes"
    if box[inner] * bits % (8 * UNIT_BYTES):
        yield _fault(f"{row}, which is no multiple of 16")
    if swizzle.bits and swizzle not in SWIZZLES:
        yield _fault(f"TMA does not know the swizzle {swizzle} on bytes, only {', '.join(map(str, SWIZZLES))}")
    if swizzle.bits and box[inner] * bits != 8 * swizzle.span:
        yield _fault(f"{row}, but the swizzle is {swizzle.span} bytes wide")


def _tile_faults(tile: AnyLayout, box: Sequence[int], inner: int, bits: int) -> Iterator[Verdict]:
    layout, _, offset = _parts(tile, bits)
    try:
        one_box, starts = zipped_divide(layout, tuple(box))
    except LayoutError as error:
        yield _fault(f"the tile is not made of boxes of {tuple_text(tuple(box))}: {error}")
        return
    box_indices, start_indices = zipped_divide(Layout(product_each(layout.shape)), tuple(box))
    strides = [abs(mode(1)) for mode in one_box]
    order = sorted(range(len(box)), key=lambda axis: (axis != inner, strides[axis]))
    if broken := is_contiguous(select(one_box, order)).counterexample:
        assert broken.thread is not None and broken.value is not None
        index = select(box_indices, order)(broken.thread + broken.value * box[inner])
        reason = f"TMA writes a box densely, axis {inner} first, but the tile has its element {index} at {tile(index)}"
        yield _fault(reason, tile(index), index)
    if not (distinct := is_injective(tile)):
        yield distinct
    needed = tma_alignment(tile, bits=bits)
    for place in (0, *(place for _, _, place in placed_modes(starts))):
        if (start := offset + starts(place)) * bits % (8 * needed):
            reason = f"a box starts at byte {start * bits / 8:g}, but must start at a multiple of {needed}"
            yield _fault(reason, start, start_indices(place))


def _faults(tensor: Layout, tile: AnyLayout, box: Sequence[int], bits: int) -> Iterator[Verdict]:
    axes = [coalesce(mode) for mode in tensor]
    modes, extents = [leaf_modes(axis)[0] for axis in axes], product_each(tile.shape)
    if any(type(axis.shape) is tuple for axis in axes):
        yield _fault(f"each mode of the tensor must be one axis with one stride, but it is {tensor}")
    if not 1 <= len(modes) <= MAX_RANK:
        yield _fault(f"TMA takes 1 to {MAX_RANK} axes, but the tensor has {len(modes)}")
    if not len(modes) == len(extents) == len(box):
        yield _fault(f"the tensor has {len(modes)} axes, the tile {len(extents)} and the box {len(box)}")
    if any(part < 1 or whole % part for whole, part in zip(extents, box, strict=True)):
        yield _fault(f"boxes of {tuple_text(tuple(box))} do not fill the tile of {tuple_text(extents)}")
    units = [axis for axis, (_, stride) in enumerate(modes) if is_constant(stride, 1)]
    units += [axis for axis, (extent, _) in enumerate(modes) if is_constant(extent, 1)]
    if not units:
        yield _fault(f"one axis of the tensor must have stride 1, but it is {tensor}")
    yield from _tensor_faults(modes, units[0], bits)
    yield from _box_faults(box, units[0], _parts(tile, bits)[1], bits)
    yield from _tile_faults(tile, box, units[0], bits)


def check_tma(
    tensor: Layout,
    tile: AnyLayout,
    *,
    bits: int,
    box: Sequence[int] | None = None,
    global_alignment: int = 16,
    shared_alignment: int | None = None,
) -> Verdict:
    """TMA can copy between `tensor` and `tile`, whose modes are the same axes, in boxes of `box` (by default one).

    The tensor may be dynamic; the ranges of its dynamic extents and strides are then not checked. Without
    `shared_alignment`, the tile's base is taken to have the alignment that `tma_alignment` asks for.
    """
    require_static(tile, "check_tma")
    bits = power_of_two(bits, "the width of an element")
    extents = (
        product_each(tile.shape) if box is None else [as_static(n, "a box's extent") for n in leaves(as_shape(box))]
    )
    if (fault := next(_faults(plain(tensor, "check_tma"), tile, extents, bits), None)) is not None:
        return fault
    needed = tma_alignment(tile, bits=bits)
    for side, given, wanted in (("tensor", global_alignment, UNIT_BYTES), ("tile", shared_alignment, needed)):
        if given is not None and power_of_two(given, "an alignment") % wanted:
            return _fault(f"the {side} must be aligned to {wanted} bytes, but is aligned to only {given}", 0)
    return Verdict(True, f"TMA can copy boxes of {tuple_text(tuple(extents))} to a tile aligned to {needed} bytes")
