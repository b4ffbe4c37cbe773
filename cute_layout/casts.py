"""The same memory in elements of another width."""

from __future__ import annotations

import math
from collections.abc import Callable

from .basis import path_and_scale
from .composing import nested_like
from .errors import LayoutError, unproved
from .integers import Int, as_static, divide_up, exact_quotient, is_constant, multiple_text, multiply
from .layout import Mode, is_empty, leaf_modes, merged, trusted
from .swizzle import ComposedLayout, LayoutT, Swizzle, plain


def _whole_quotient(value: Int, factor: int, role: str) -> Int:
    if (quotient := exact_quotient(value, factor)) is not None:
        return quotient
    if type(value) is int:
        raise LayoutError(f"the {role} {value} is no multiple of {factor}")
    raise unproved(multiple_text(value, factor))


def _widened(modes: list[Mode], factor: int, exact: bool) -> list[Mode]:
    result: list[Mode] = []
    inside: list[tuple[int, int]] = []  # the steps within one wide element
    for extent, stride in modes:
        if is_constant(extent, 1) and type(stride) is int:
            result.append((1, divide_up(stride, factor) if stride >= 0 else stride // factor))
        elif type(stride) is int and 0 < abs(stride) < factor and factor % stride == 0:
            if stride < 0:
                raise LayoutError(f"the stride {stride} runs backwards within a wide element")
            steps = factor // stride
            within_one = type(extent) is int and extent <= steps
            count = _whole_quotient(extent, steps, "extent") if exact and not within_one else divide_up(extent, steps)
            result.append((count, 1))
            inside.append((extent if within_one else steps, stride))
        else:
            result.append((extent, _whole_quotient(stride, factor, "stride")))
    if is_empty(modes):
        return result
    if sum((count - 1) * stride for count, stride in inside) >= factor:
        raise LayoutError("its small strides add up across the boundary of a wide element")
    if exact and merged(sorted(inside, key=lambda mode: mode[1])) != [(factor, 1)]:
        raise LayoutError(f"its elements do not come in whole, aligned runs of {factor}")
    return result


def _narrowed(modes: list[Mode], factor: int) -> list[Mode]:
    units = [i for i, (_, stride) in enumerate(modes) if is_constant(stride, 1)]
    if not units:
        raise LayoutError("it has no mode of stride 1 to hold the parts of an element; append 1:1 to give it one")
    unit = min(units, key=lambda i: is_constant(modes[i][0], 1))
    return [
        (multiply(extent, factor), 1) if i == unit else (extent, multiply(stride, factor))
        for i, (extent, stride) in enumerate(modes)
    ]


def _rescaled(swizzle: Swizzle, factor: int, wider: bool) -> Swizzle:
    places = factor.bit_length() - 1
    if swizzle.bits and factor != 1 << places:
        raise LayoutError(f"under {swizzle} the factor must be a power of two")
    return swizzle.rescaled(-places if wider else places)


def _cast(layout: LayoutT, factor: int, wider: bool, change: Callable[[list[Mode]], list[Mode]]) -> LayoutT:
    if isinstance(layout, ComposedLayout):
        if not isinstance(layout.inner, Swizzle):
            raise LayoutError("its inner function is no swizzle")
        offset = _whole_quotient(layout.offset, factor, "offset") if wider else multiply(layout.offset, factor)
        return ComposedLayout(
            _rescaled(layout.inner, factor, wider), offset, _cast(layout.outer, factor, wider, change)
        )
    modes = leaf_modes(plain(layout, "a cast"))
    if any(path_and_scale(stride)[0] for _, stride in modes):
        raise LayoutError("it gives coordinates, not offsets")
    return layout if factor == 1 else trusted(*nested_like(layout.shape, iter(change(modes))))


def _upcast(layout: LayoutT, factor: int, exact: bool) -> LayoutT:
    try:
        return _cast(layout, factor, True, lambda modes: _widened(modes, factor, exact))
    except LayoutError as error:
        raise error.within(f"cannot view {layout} in elements {factor} times as wide") from None


def upcast(layout: LayoutT, factor: int) -> LayoutT:
    """The elements, `factor` times as wide, that the layout touches: {offset // factor}. See also `recast`."""
    return _upcast(layout, as_static(factor, "the factor of a cast", least=1), exact=False)


def downcast(layout: LayoutT, factor: int) -> LayoutT:
    """Each element as `factor` narrower ones: {offset × factor + i}."""
    factor = as_static(factor, "the factor of a cast", least=1)
    try:
        return _cast(layout, factor, False, lambda modes: _narrowed(modes, factor))
    except LayoutError as error:
        raise error.within(f"cannot split each element of {layout} in {factor}") from None


def recast(layout: LayoutT, old_bits: int, new_bits: int) -> LayoutT:
    """Exactly the same bits of memory, as elements of `new_bits` in place of `old_bits`."""
    old, new = (as_static(bits, "the width of an element", least=1) for bits in (old_bits, new_bits))
    common = math.gcd(old, new)
    return _upcast(downcast(layout, old // common), new // common, exact=True)


def recast_layout(new_bits: int, old_bits: int, layout: LayoutT) -> LayoutT:
    """`recast`, with the arguments in CuTeDSL's order."""
    return recast(layout, old_bits, new_bits)
