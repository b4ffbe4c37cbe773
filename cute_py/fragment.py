"""A thread's values of a tile, with arithmetic element by element."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import cute_layout as cl
from ctm_py import KernelError
from ctm_py.tracing.calls import callee
from ctm_py.tracing.state import Immutable
from cute_ir.arithmetic import common_type
from cute_ir.dtypes import NUMBERS, DType, Scalar, as_dtype


def _operator(function: Callable[..., Any], reflected: bool = False) -> Any:
    def method(self: Fragment, other: Any) -> Any:
        if not isinstance(other, (Fragment, *NUMBERS)):
            return NotImplemented
        return apply(function, other, self) if reflected else apply(function, self, other)

    return method


class Fragment(Immutable):
    """Run-time scalars of one type, in a compile-time shape whose first mode is the fastest. It never changes."""

    __slots__ = ("shape", "values")

    def __init__(self, values: Iterable[Any], shape: cl.IntTuple = None) -> None:
        items = tuple(values)
        dtype = common_type(*items)
        self.values: tuple[Scalar, ...] = tuple(map(dtype, items))
        self.shape = len(items) if shape is None else shape
        if cl.size(self.shape) != len(items):
            raise KernelError(f"{len(items)} values do not fill the shape {cl.tuple_text(self.shape)}")

    def __parts__(self) -> Sequence[Any]:
        return self.values, str(self.shape)

    def __from_parts__(self, parts: Sequence[Any]) -> Fragment:
        if parts[1] != str(self.shape):
            raise KernelError("a fragment's shape cannot depend on the path")
        return Fragment(parts[0], self.shape)

    @property
    def dtype(self) -> DType:
        return type(self.values[0])

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Scalar]:
        return iter(self.values)

    def __getitem__(self, coord: Any) -> Any:
        """One value, or with `None` in the coordinate a fragment of the modes that it marks."""
        if isinstance(coord, slice):
            return Fragment(self.values[coord])
        if not isinstance(coord, tuple):
            return self.values[coord]
        layout, first = cl.slice_and_offset(coord, cl.Layout(self.shape))
        if not any(digit is None for digit in cl.leaves(coord)):
            return self.values[first]
        return Fragment((self.values[first + layout(index)] for index in range(cl.size(layout))), layout.shape)

    def map(self, function: Callable[[Any], Any]) -> Fragment:
        return apply(function, self)

    def to(self, dtype: Any) -> Fragment:
        return Fragment(map(as_dtype(dtype), self.values), self.shape)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __and__, __rand__ = _operator(operator.and_), _operator(operator.and_, True)
    __or__, __ror__ = _operator(operator.or_), _operator(operator.or_, True)
    __xor__, __rxor__ = _operator(operator.xor), _operator(operator.xor, True)
    __lshift__, __rlshift__ = _operator(operator.lshift), _operator(operator.lshift, True)
    __rshift__, __rrshift__ = _operator(operator.rshift), _operator(operator.rshift, True)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __array_ufunc__ = None

    def __neg__(self) -> Fragment:
        return self.map(operator.neg)

    def __abs__(self) -> Fragment:
        return self.map(abs)

    def __invert__(self) -> Fragment:
        return self.map(operator.invert)

    def __bool__(self) -> bool:
        raise KernelError("a fragment has no single truth value", remedy="Use any() or all().")

    def __repr__(self) -> str:
        return f"Fragment({self.dtype}, {cl.tuple_text(self.shape)})"


def apply(function: Callable[..., Any], *operands: Any) -> Fragment:
    """`function` of the operands' values, element by element. An operand that is no fragment goes to every call."""
    fragments = [operand for operand in operands if isinstance(operand, Fragment)]
    if len({len(fragment) for fragment in fragments}) != 1:
        raise KernelError(f"these fragments differ in size: {', '.join(cl.tuple_text(f.shape) for f in fragments)}")
    traced, count = callee(function), len(fragments[0])
    columns = [operand.values if isinstance(operand, Fragment) else [operand] * count for operand in operands]
    return Fragment(map(traced, *columns), fragments[0].shape)
