"""Text from a running kernel.

Formatting a run-time value in user code gives a placeholder, so any way of building a string carries it to `print`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from . import numeric
from .arithmetic import convert, select
from .core import builder, define, emit
from .dtypes import PLACEHOLDER, Bool, Float64, Int32, Int64, Scalar, Uint32, Uint64
from .errors import KernelError
from .memory import Space, allocate
from .source import SourceLine, c_text

_MOST_PRINTF_ARGUMENTS = 32
_FORMAT_SPEC = re.compile(
    r"(?P<align>[<>]?)(?P<flags>[+ ]?#?0?)(?P<width>\d*)(?P<precision>\.\d+|)(?P<kind>[dxXeEfFgG]?)"
)


def plain_text(text: str) -> str:
    """With `Int32(?)` and the like where run-time values stand."""
    return PLACEHOLDER.sub(r"\1", text)


def _string(text: str) -> Scalar:
    return define(Uint64.unknown(), "string", text=c_text(text))


def _conversion(value: Scalar, spec: str) -> tuple[str, list[Scalar]]:
    """printf's conversion for Python's format, and its arguments, each of 64 bits."""
    if type(value) is Bool and not spec:
        return "%s", [select(value, _string("True"), _string("False"))]
    if value.is_float and not spec:
        wide, digits = convert(value, Float64), 16 if value.bits == 64 else 7
        whole = (numeric.by_instruction("cvt.rzi", wide) == wide) & (abs(wide) < 10.0**digits)
        return f"%.{digits}g%s", [wide, select(whole, _string(".0"), _string(""))]
    match = _FORMAT_SPEC.fullmatch(spec)
    kind = match and (match["kind"] or ("g" if value.is_float else "d"))
    if not match or not kind or (kind in "dxX" and (value.is_float or match["precision"])):
        raise KernelError(
            f"a kernel cannot format a {type(value)} as {spec!r}",
            remedy="Use a sign, a width, a precision, and one of d, x, e, f and g.",
        )
    if kind in "xX" and value.low < 0:
        raise KernelError("a value in hexadecimal must not be negative", remedy="Convert it to an unsigned type.")
    start = f"%{'-' * (match['align'] == '<')}{match['flags']}{match['width']}{match['precision']}"
    if kind not in "dxX":
        return start + kind, [convert(value, Float64)]
    if isinstance(value, Uint64):
        return f"{start}ll{kind.replace('d', 'u')}", [value]
    return f"{start}ll{kind}", [convert(value, Int64)]


def _printf(template: str, arguments: Sequence[Scalar]) -> None:
    buffer: Any = allocate(Space.REGISTER, Uint64, max(len(arguments), 1), 8, "the arguments of print")
    for index, argument in enumerate(arguments):
        buffer[index] = argument.bitcast(Uint64)
    emit("call", (_string(template), buffer.address()), (Int32.unknown(),), symbol="vprintf", has_effects=True)


def print_text(text: str) -> None:
    """Every thread that gets here prints it."""
    first, *rest = PLACEHOLDER.split(text.replace("%", "%%"))
    template, arguments = first, list[Scalar]()
    for number, literal in zip(rest[1::3], rest[2::3], strict=True):
        conversion, values = _conversion(*builder().formatted[int(number)])
        if len(arguments) + len(values) > _MOST_PRINTF_ARGUMENTS:
            _printf(template, arguments)
            template, arguments = "", []
        template += conversion + literal
        arguments += values
    _printf(template, arguments)


def fail(message: str, source: SourceLine) -> None:
    """Stops the kernel as CUDA's `assert` does. That takes a fixed text, so run-time values are printed first."""
    if PLACEHOLDER.search(message):
        print_text(f"{source.portable}: {message}\n")
    texts = (
        _string(plain_text(message)),
        _string(source.portable.file),
        Uint32(source.line),
        _string(builder().module.name),
    )
    emit("call", (*texts, Uint64(1)), symbol="__assertfail", has_effects=True)
