"""`ctm.grad`, `ctm.value_and_grad` and `ctm.stop_gradient`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast, overload

from cute_ir.errors import KernelError
from cute_ir.ir.core import builder, define
from cute_ir.types.arithmetic import as_scalar
from cute_ir.types.dtypes import NUMBERS, Scalar

from ..numbers.hints import ValueT
from ..numbers.mapping import elementwise, is_runtime
from ..tracing.calls import callee
from .activity import Activity
from .tangents import Tangents, tangent_type


def _seed(arguments: tuple[object, ...], position: int) -> Scalar:
    """The argument under a name of its own, since the function may also get or capture the same value."""
    if position >= len(arguments):
        raise KernelError(f"cannot differentiate by argument {position} of a call with {len(arguments)}")
    given = arguments[position]
    x = as_scalar(given) if isinstance(given, NUMBERS) else None
    if x is None or not x.is_float or x.is_narrow:
        raise KernelError(
            f"cannot differentiate by argument {position}, which is a {type(given).__name__}",
            remedy="Pass one float of 16, 32 or 64 bits. For a fragment, use cute.apply(ctm.grad(function), ...).",
        )
    return define(type(x).unknown(), "alias", x)


def _differentiated(
    function: Callable[..., object], positions: tuple[int, ...], arguments: tuple[object, ...]
) -> tuple[Scalar, tuple[Scalar, ...]]:
    seeds = {position: _seed(arguments, position) for position in positions}
    block = builder().block
    start = len(block)
    returned = callee(function)(*[seeds.get(position, given) for position, given in enumerate(arguments)])
    if not isinstance(returned, NUMBERS):
        raise KernelError(f"a function to differentiate must return one number, not {type(returned).__name__}")
    result, ops = as_scalar(returned), block[start:]
    activity = Activity(ops, list(seeds.values()))
    activity.require_derivative(result)
    tangents = Tangents(activity, list(seeds.values()))
    tangents.insert(ops)
    block[start:] = ops
    return result, tuple(tangent_type(seeds[at])(tangents.of(result, list(seeds).index(at))) for at in positions)


@overload
def value_and_grad(function: Callable[..., object], argnums: int = 0) -> Callable[..., tuple[Scalar, Scalar]]: ...
@overload
def value_and_grad(
    function: Callable[..., object], argnums: tuple[int, ...]
) -> Callable[..., tuple[Scalar, tuple[Scalar, ...]]]: ...
def value_and_grad(function: Callable[..., object], argnums: int | tuple[int, ...] = 0) -> Callable[..., Any]:
    """As `grad`, but what it makes returns the function's value and then the derivative, from one trace."""
    positions = argnums if isinstance(argnums, tuple) else (argnums,)
    if not callable(function) or any(type(position) is not int or position < 0 for position in positions):
        raise KernelError("grad takes a function, and the position of an argument or a tuple of them")

    def both(*arguments: object) -> tuple[Scalar, Scalar | tuple[Scalar, ...]]:
        value, derivatives = _differentiated(function, positions, arguments)
        return value, derivatives if isinstance(argnums, tuple) else derivatives[0]

    return both


@overload
def grad(function: Callable[..., object], argnums: int = 0) -> Callable[..., Scalar]: ...
@overload
def grad(function: Callable[..., object], argnums: tuple[int, ...]) -> Callable[..., tuple[Scalar, ...]]: ...
def grad(function: Callable[..., object], argnums: int | tuple[int, ...] = 0) -> Callable[..., Any]:
    """For kernels: the derivative of a function of scalars by the argument at `argnums`, or a tuple of them.

    It is an f32, or an f64 for such an argument. The function may branch and loop, and its other arguments may be
    anything. What has no derivative is refused at its line.
    """
    both = value_and_grad(function, argnums)
    return lambda *arguments: both(*arguments)[1]


def _stopped(x: object) -> object:
    if not isinstance(x, Scalar) or x.constant is not None:
        return x
    return define(type(x).unknown(), "alias", x, stops_gradient=True)


def stop_gradient(x: ValueT) -> ValueT:
    """The same value, which `grad` takes for a constant."""
    return cast(ValueT, elementwise(_stopped, x)) if is_runtime(x) else x
