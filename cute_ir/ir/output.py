"""Text from a running kernel: `printf` of the placeholders that `runtime_text` describes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ..errors import KernelError
from ..source import SourceLine, c_text
from ..types import numeric
from ..types.arithmetic import convert, select
from ..types.dtypes import Bool, Float64, Int32, Int64, Scalar, Uint32, Uint64
from ..types.runtime_text import PLACEHOLDER
from ..types.runtime_text import plain_text as plain_text
from .core import builder, define, emit
from .memory import Space, allocate

_MOST_PRINTF_ARGUMENTS = 32
_FORMAT_SPEC = re.compile(
    r"(?P<align>[<>]?)(?P<sign>[-+ ]?)(?P<base>#?)(?P<zeros>0?)"
    r"(?P<width>\d*)(?P<precision>\.\d+|)(?P<kind>[dxXeEfFgG]?)"
)


def _string(text: str) -> Scalar:
    return define(Uint64.unknown(), "string", text=c_text(text))


def _conversion(value: Scalar, spec: str) -> tuple[str, list[Scalar]]:
    """printf's conversion for Python's format, and its arguments, each of 64 bits."""
    spec = spec.removeprefix("!r")
    if type(value) is Bool and not spec:
        return "%s", [select(value, _string("True"), _string("False"))]
    if value.is_float and not spec:
        wide, digits = convert(value, Float64), 16 if value.bits == 64 else 7
        whole = (numeric.by_instruction("cvt.rzi", wide) == wide) & (abs(wide) < 10.0**digits)
        return f"%.{digits}g%s", [wide, select(whole, _string(".0"), _string(""))]
    match = _FORMAT_SPEC.fullmatch(spec)
    if not match or not _printf_agrees(value, match):
        raise KernelError(
            f"a kernel cannot format a {type(value)} as {spec!r}",
            remedy="Use a sign, a width, a precision, and one of d, x, e, f and g. A float needs e, f or g.",
        )
    kind, sign, width = match["kind"] or "d", match["sign"].strip("-"), match["width"]
    left = "-" * (match["align"] == "<")
    if kind not in "dxX":
        return f"%{left}{sign}{match['base']}{match['zeros']}{width}{match['precision']}{kind}", [
            convert(value, Float64)
        ]
    if kind in "xX" and value.low < 0:
        raise KernelError("a value in hexadecimal must not be negative", remedy="Convert it to an unsigned type.")
    if kind == "d" and not isinstance(value, Uint64):
        return f"%{left}{sign}{match['zeros']}{width}lld", [convert(value, Int64)]
    # printf gives an unsigned number no sign, and zero no `0x`.
    prefix = sign + f"0{kind}" * (kind != "d" and bool(match["base"]))
    digits, unsigned = max(int(width or 0) - len(prefix), 1), convert(value, Uint64)
    conversion = f"ll{kind.replace('d', 'u')}"
    if left or match["zeros"] or not prefix:
        return f"{prefix}%{left}{match['zeros']}{digits}{conversion}", [unsigned]
    padding = _string(prefix)
    for count in reversed(range(1, digits)):
        limit = (10 if kind == "d" else 16) ** count
        padding = select(limit > Uint64.max or unsigned < limit, _string(" " * (digits - count) + prefix), padding)
    return f"%s%{conversion}", [padding, unsigned]


def _printf_agrees(value: Scalar, spec: re.Match[str]) -> bool:
    if spec["align"] and spec["zeros"]:  # Python then pads with zeros on that side, even before the sign
        return False
    return spec["kind"] not in ("", "d", "x", "X") or not (value.is_float or spec["precision"])


def _printf(template: str, arguments: Sequence[Scalar]) -> None:
    buffer: Any = allocate(Space.REGISTER, Uint64, max(len(arguments), 1), 8, "the arguments of print")
    for index, argument in enumerate(arguments):
        buffer[index] = argument.bitcast(Uint64)
    emit("call", (_string(template), buffer.address()), (Int32.unknown(),), symbol="vprintf", has_effects=True)


def print_text(text: str) -> None:
    """Every thread that gets here prints it."""
    first, *rest = PLACEHOLDER.split(str.replace(text, "%", "%%"))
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
