"""Swizzles, which permute offsets by XORing one bit field into another, and layouts seen through them.

Swizzle(2, 1, 3)    offset  0b YY _ ZZ _
                    result  0b YY _ AA _    with AA = ZZ ^ YY
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from .errors import LayoutError
from .hints import ArrayT, Coord, IntLike, IntOrTuple, Point
from .integers import Int, as_integer, as_static, identity_of, integer_text, is_symbolic, power_of_two
from .layout import Layout, Operations

MAX_SWIZZLE_BITS = 128


def _element_places(bits: int) -> int:
    return power_of_two(bits, "the width of an element").bit_length() - 4


@dataclass(frozen=True, repr=False)
class Swizzle:
    """XORs the `bits` bits that start at `base + shift` into those that start at `base`.

    With a negative shift, those at `base` go into those at `base - shift`. A swizzle is its own inverse.
    """

    bits: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        for name, least in (("bits", 0), ("base", 0), ("shift", None)):
            object.__setattr__(self, name, as_static(getattr(self, name), f"a swizzle's {name}", least))
        if abs(self.shift) < self.bits:
            raise LayoutError(f"the bit fields of {self} overlap: the shift must be at least the number of bits")
        if self.bits + self.base + abs(self.shift) > MAX_SWIZZLE_BITS:
            raise LayoutError(f"{self} reaches past bit {MAX_SWIZZLE_BITS}")

    @property
    def period(self) -> int:
        """It repeats after this many offsets."""
        return 1 << self.bits + self.base + abs(self.shift) if self.bits else 1

    @property
    def span(self) -> int:
        """It moves an offset only within its aligned run of this many."""
        return 1 << self.bits + self.base + max(-self.shift, 0) if self.bits else 1

    @overload
    def __call__(self, offset: ArrayT) -> ArrayT: ...  # type: ignore[overload-overlap]  # arrays have __index__
    @overload
    def __call__(self, offset: IntLike) -> int: ...
    def __call__(self, offset: Int) -> Int:
        if not getattr(offset, "ndim", 0):
            offset = as_integer(offset, "a swizzle's argument")
        if not self.bits:
            return offset
        if is_symbolic(offset):
            raise LayoutError(f"{self} cannot be applied to the symbolic offset {offset}: substitute its symbols first")
        mask = ((1 << self.bits) - 1) << self.base
        return (
            offset ^ ((offset >> self.shift) & mask) if self.shift >= 0 else offset ^ ((offset & mask) << -self.shift)
        )

    def on_bytes(self, bits: int) -> Swizzle:
        """This swizzle of `bits`-bit elements, as one of byte addresses."""
        return self.rescaled(_element_places(bits))

    def on_elements(self, bits: int) -> Swizzle:
        """This swizzle of byte addresses, as one of `bits`-bit elements."""
        return self.rescaled(-_element_places(bits))

    def rescaled(self, places: int) -> Swizzle:
        """For offsets that are 2 ** `places` times as large."""
        if self.bits and self.base + places < 0:
            raise LayoutError(f"{self} would split units of {1 << -places}")
        return Swizzle(self.bits, max(self.base + places, 0), self.shift)

    def compose(self, layout: AnyLayout) -> ComposedLayout:
        return ComposedLayout(self, 0, layout)

    def __str__(self) -> str:
        return f"Sw<{self.bits},{self.base},{self.shift}>"

    def __repr__(self) -> str:
        return f"Swizzle({self.bits}, {self.base}, {self.shift})"


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ComposedLayout(Operations):
    """coord -> inner(offset + outer(coord)). `inner` is usually a swizzle, and may be a layout."""

    inner: Swizzle | AnyLayout
    offset: int
    outer: AnyLayout

    def __init__(self, inner: Swizzle | AnyLayout, offset: IntLike, outer: AnyLayout) -> None:
        if not isinstance(inner, Swizzle | Operations) or not isinstance(outer, Operations):
            raise LayoutError("a ComposedLayout takes a swizzle or a layout, then an offset, then a layout")
        object.__setattr__(self, "inner", inner)
        object.__setattr__(self, "offset", as_integer(offset, "the offset of a ComposedLayout"))
        object.__setattr__(self, "outer", outer)

    @property
    def shape(self) -> IntOrTuple:
        return self.outer.shape

    def over(self, outer: AnyLayout) -> ComposedLayout:
        """The same inner function and offset after another layout."""
        return ComposedLayout(self.inner, self.offset, outer)

    @overload
    def __call__(self, *coord: Point) -> IntOrTuple: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *coord: Coord) -> ComposedLayout: ...
    def __call__(self, *coord: Coord) -> Any:
        """The value at an index or a coordinate. With None in the coordinate, the slice, which keeps its offset."""
        value = self.outer(*coord)
        if isinstance(value, Operations):
            return self.slice_and_offset(coord[0] if len(coord) == 1 else coord)[0]
        return self.inner(self.shifted(value))

    def shifted(self, value: int) -> int:
        if isinstance(value, tuple):
            raise LayoutError(f"{self.inner} takes offsets, but {self.outer} gives coordinates")
        return self.offset + value

    def __getitem__(self, mode: int | slice) -> ComposedLayout:
        return self.over(self.outer[mode])

    def __iter__(self) -> Iterator[ComposedLayout]:
        return map(self.over, self.outer)

    def _key(self) -> Hashable:
        return self.inner, identity_of(self.offset), self.outer

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ComposedLayout) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        inner = f"[{self.inner}]" if isinstance(self.inner, ComposedLayout) else self.inner
        return f"{inner} o {integer_text(self.offset)} o {self.outer}"

    def __repr__(self) -> str:
        return f"ComposedLayout({self.inner!r}, {self.offset!r}, {self.outer!r})"


AnyLayout: TypeAlias = Layout | ComposedLayout
LayoutT = TypeVar("LayoutT", Layout, ComposedLayout, AnyLayout)
P = ParamSpec("P")


class DomainOperation(Protocol[P]):
    @overload
    def __call__(self, layout: Layout, /, *args: P.args, **kwargs: P.kwargs) -> Layout: ...
    @overload
    def __call__(self, layout: ComposedLayout, /, *args: P.args, **kwargs: P.kwargs) -> ComposedLayout: ...


def plain(layout: Any, operation: str) -> Layout:
    """`layout`, which must be a Layout."""
    if isinstance(layout, Layout):
        return layout
    if isinstance(layout, ComposedLayout):
        raise LayoutError(f"{operation} needs a plain layout here, not {layout}; its `.outer` is one")
    hint = "; Layout.parse reads text" if isinstance(layout, str) else ""
    if isinstance(getattr(layout, "layout", None), Layout):
        hint = "; pass its `.layout`, or call its own method"
    raise LayoutError(f"{operation} needs a layout, not the {type(layout).__name__} {layout!r:.60}{hint}")


def on_domain(operation: Callable[Concatenate[Layout, P], Layout]) -> DomainOperation[P]:
    """Extends an operation that rearranges coordinates to ComposedLayout, where it acts on the outer layout."""

    @functools.wraps(operation)
    def extended(layout: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        if type(layout) is Layout:
            return operation(layout, *args, **kwargs)
        if isinstance(layout, ComposedLayout):
            return layout.over(extended(layout.outer, *args, **kwargs))
        return operation(plain(layout, operation.__name__), *args, **kwargs)

    return extended
