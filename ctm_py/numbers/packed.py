"""Two floats in one register, with `+`, `-`, `*` and `ctm.math.fma` in one instruction where the target has it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, cast

from cute_ir import KernelError
from cute_ir.instructions import floats
from cute_ir.ir.core import builder
from cute_ir.ir.memory import reinterpret
from cute_ir.types.arithmetic import as_scalar, convert_all
from cute_ir.types.dtypes import NUMBERS, BFloat16, DType, Float16, Float32, Scalar, integer_type
from cute_ir.types.frameworks import REFUSES_TORCH
from cute_ir.types.hints import NumberLike

from ..tracing.calls import callee
from ..tracing.state import Immutable
from .hints import Operand
from .mapping import elementwise_operator
from .math import fused_multiply_add

_OPCODES: dict[Any, str] = {
    operator.add: "add.rn",
    operator.sub: "sub.rn",
    operator.mul: "mul.rn",
    fused_multiply_add: "fma.rn",
}


class _Pair(Immutable):
    """`bits` is the register, with `low` in its lower half. A number that meets a pair is converted to its type."""

    __slots__ = ("bits",)
    element: ClassVar[DType]

    def __init__(self, low: NumberLike, high: NumberLike | None = None) -> None:
        halves = convert_all((low, low if high is None else high), self.element)
        self.bits = reinterpret(halves, integer_type(2 * self.element.bits, False))[0]

    @classmethod
    def from_bits(cls, bits: NumberLike) -> Self:
        pair, register = object.__new__(cls), integer_type(2 * cls.element.bits, False)
        pair.bits = bits.bitcast(register) if isinstance(bits, Scalar) else register(bits)
        return pair

    def __parts__(self) -> Sequence[Scalar]:
        return (self.bits,)

    def __from_parts__(self, parts: Sequence[Scalar]) -> Self:
        return self.from_bits(*parts)

    def __iter__(self) -> Iterator[Scalar]:
        return iter(reinterpret([self.bits], self.element))

    def __len__(self) -> int:
        return 2

    @property
    def low(self) -> Scalar:
        return reinterpret([self.bits], self.element)[0]

    @property
    def high(self) -> Scalar:
        return reinterpret([self.bits], self.element)[1]

    def __elementwise__(self, function: Callable[..., NumberLike], *operands: Operand) -> Self:
        cls = type(self)
        for operand in operands:
            if not isinstance(operand, (cls, *NUMBERS)):
                raise KernelError(f"a {cls.__name__} cannot be combined with a {type(operand).__name__}")
        pairs = [operand if isinstance(operand, cls) else cls(cast(NumberLike, operand)) for operand in operands]
        if function in _OPCODES:
            instruction = floats.packed(_OPCODES[function], self.element, len(pairs))
            if builder().module.target in instruction.targets:
                return self.from_bits(instruction(*(pair.bits for pair in pairs)))
        halves = list(map(callee(function), *pairs))
        if not as_scalar(halves[0]).is_float:
            raise KernelError(f"a {cls.__name__} holds only floats", remedy="Work on its `low` and `high`.")
        return cls(*halves)

    def map(self, function: Callable[[Scalar], NumberLike]) -> Self:
        return self.__elementwise__(function, self)

    __add__, __radd__ = elementwise_operator(operator.add)
    __sub__, __rsub__ = elementwise_operator(operator.sub)
    __mul__, __rmul__ = elementwise_operator(operator.mul)
    __truediv__, __rtruediv__ = elementwise_operator(operator.truediv)
    __array_ufunc__ = None

    def __neg__(self) -> Self:
        return self.map(operator.neg)

    def __abs__(self) -> Self:
        return self.map(abs)

    def __eq__(self, other: object) -> bool:
        raise KernelError("a pair has no single truth value", remedy="Test its `low` and `high`.")

    __torch_function__ = REFUSES_TORCH

    def __bool__(self) -> bool:
        return self == 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}(?)"


class Float16x2(_Pair):
    __slots__ = ()
    element = Float16


class BFloat16x2(_Pair):
    __slots__ = ()
    element = BFloat16


class Float32x2(_Pair):
    __slots__ = ()
    element = Float32
