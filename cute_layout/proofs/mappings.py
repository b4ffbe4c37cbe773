"""Whether a layout repeats an offset, misses one, or takes them out of order."""

from __future__ import annotations

import itertools
import math
from typing import Any

from ..arrays import Array, require_static
from ..errors import LayoutError
from ..integers import equal, is_constant
from ..inverses import contiguous_run, gaps_of, placed_modes
from ..layout import Layout, is_empty, joined, leaf_modes, trusted
from ..structure import is_static, size
from ..swizzle import AnyLayout, ComposedLayout, Swizzle, plain
from .verdict import Counterexample, Verdict, every_offset, thread_and_value


def first_repeat(offsets: Array) -> tuple[int, int] | None:
    """The first index whose offset has come before, and where it did."""
    order = offsets.argsort(kind="stable")
    repeats = order[1:][offsets[order[1:]] == offsets[order[:-1]]]
    if not repeats.size:
        return None
    index = int(repeats.min())
    return index, int((offsets == offsets[index]).argmax())


def _collision(layout: Layout) -> tuple[int, int] | None:
    """Two indices with one offset."""
    if is_empty(leaf_modes(layout)):
        return None
    modes = sorted(placed_modes(layout), key=lambda mode: abs(mode[1]))
    if modes and modes[0][1] == 0:
        return modes[0][2], 0
    # A mode whose stride clears all that the smaller ones reach takes no part in a collision.
    while modes and abs(modes[-1][1]) > sum((extent - 1) * abs(stride) for extent, stride, _ in modes[:-1]):
        modes.pop()
    for (extent, stride, place), (other_extent, other_stride, other_place) in itertools.combinations(modes, 2):
        meeting = math.lcm(stride, other_stride)
        steps, other_steps = meeting // abs(stride), meeting // abs(other_stride)
        if steps < extent and other_steps < other_extent:
            ends = steps * place, other_steps * other_place
            return (max(ends), min(ends)) if stride * other_stride > 0 else (sum(ends), 0)
    if len(modes) <= 2:
        return None
    repeat = first_repeat(every_offset(trusted(*joined([mode[:2] for mode in modes]))))
    places = trusted(*joined([(extent, place) for extent, _, place in modes]))
    return repeat and (places(repeat[0]), places(repeat[1]))


def _before_swizzles(layout: Any) -> Any:
    while isinstance(layout, ComposedLayout) and isinstance(layout.inner, Swizzle):
        layout = layout.outer
    return layout


def is_injective(layout: AnyLayout) -> Verdict:
    """No two indices have one offset."""
    core = _before_swizzles(layout)
    if isinstance(core, ComposedLayout):
        pair = first_repeat(every_offset(core))
    elif is_static(plain(core, "is_injective")):
        pair = _collision(core)
    elif any(is_constant(stride, 0) and not is_constant(extent, 1) for extent, stride in leaf_modes(core)):
        return Verdict(False, f"{layout} has a mode of stride 0")
    else:
        try:
            gaps_of(core)
        except LayoutError as error:
            raise error.within(f"cannot decide whether {layout} is injective") from None
        pair = None
    if pair is None:
        return Verdict(True, f"{layout} is injective")
    index, other = pair
    example = Counterexample(*thread_and_value(layout, index), layout(index), thread_and_value(layout, other))
    return Verdict(False, f"the indices {other} and {index} of {layout} both give {example.address}", example)


def _is_compact(layout: AnyLayout) -> bool:
    """Whether its structure shows it to be a permutation of its indices."""
    if not isinstance(layout, ComposedLayout):
        return is_empty(leaf_modes(layout)) or not contiguous_run(layout)[2]
    whole_spans = isinstance(layout.inner, Swizzle) and is_static(layout) and size(layout) % layout.inner.span == 0
    return whole_spans and layout.offset == 0 and _is_compact(layout.outer)


def is_bijective(layout: AnyLayout) -> Verdict:
    """Each offset from 0 up to the layout's size occurs exactly once."""
    if not (injective := is_injective(layout)):
        return injective
    if not _is_compact(layout):
        require_static(layout, "is_bijective, where the strides do not chain,")
        count = size(layout)
        if isinstance(layout, Layout):  # the least or the greatest offset is then out of range
            ends = ([(n - 1) * place for n, d, place in placed_modes(layout) if d * sign > 0] for sign in (-1, 1))
            suspects = [sum(steps) for steps in ends]
        else:
            table = every_offset(layout)
            suspects = [int(table.argmin()), int(table.argmax())]
        for index in suspects:
            if not 0 <= (offset := layout(index)) < count:
                reason = f"the index {index} of {layout} gives {offset}, outside 0 to {count - 1}"
                return Verdict(False, reason, Counterexample(*thread_and_value(layout, index), offset))
    return Verdict(True, f"{layout} is bijective")


def is_contiguous(layout: AnyLayout) -> Verdict:
    """Each offset is one more than the one before it. `is_bijective` asks the same in any order."""
    if isinstance(layout, ComposedLayout):
        table = every_offset(layout)
        breaks = [int(before) + 1 for before in (table[1:] != table[:-1] + 1).nonzero()[0][:1]]
    elif is_empty(leaf_modes(plain(layout, "is_contiguous"))):
        breaks = []
    else:
        breaks = [place for _, stride, place in placed_modes(layout) if not equal(stride, place)]
    if not breaks:
        return Verdict(True, f"{layout} is contiguous")
    require_static(layout, "is_contiguous, where the strides do not chain,")
    index, offset = breaks[0], layout(breaks[0])
    reason = f"the index {index} of {layout} gives {offset}, not {layout(index - 1) + 1}"
    return Verdict(False, reason, Counterexample(*thread_and_value(layout, index), offset))
