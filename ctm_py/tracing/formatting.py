"""f-strings and `%` on run-time values. Their results are `RuntimeText`, which only `print` and `assert` can read."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cute_ir.ir.core import refuse
from cute_ir.types.dtypes import Scalar
from cute_ir.types.numeric import to_integer
from cute_ir.types.runtime_text import sealed

from .records import records

_CONVERSIONS: dict[str, Callable[[Any], str]] = {"s": str, "r": repr, "a": ascii}
_PERCENT = re.compile(
    r"%(?:\((?P<key>[^()]*)\))?(?P<flags>[-+ #0]*)(?P<width>\*|\d*)(?P<precision>\.(?:\*|\d*)|)[hlL]?(?P<kind>.?)", re.S
)


@contextlib.contextmanager
def showing_values() -> Iterator[None]:
    """Inside, a run-time value becomes a placeholder whoever formats it, and not a description of its type."""
    trace = records()
    if trace is None or trace.shows_values:
        yield
        return
    trace.shows_values = True
    try:
        yield
    finally:
        trace.shows_values = False


def formatted(value: Any, conversion: str = "", spec: str = "") -> Any:
    """One field of an f-string."""
    with showing_values():
        return sealed(format(sealed(_CONVERSIONS[conversion](value)) if conversion else value, spec))


def joined(*parts: str) -> Any:
    return sealed("".join(parts))


def _percent_field(field: re.Match[str], value: Any) -> str:
    flags, width, precision, kind = field.group("flags", "width", "precision", "kind")
    if kind in _CONVERSIONS:
        return str(
            formatted(value, kind, f"{'<' if '-' in flags else '>'}{width}{precision}" * bool(width + precision))
        )
    if not isinstance(value, Scalar):
        return f"%{flags}{width}{precision}{kind}" % (value,)
    sign = "+" if "+" in flags else " " * (" " in flags)
    spec = f"{'<' * ('-' in flags)}{sign}{'#' * ('#' in flags)}{'0' * ('0' in flags and '-' not in flags)}{width}"
    if kind in "diu":
        return str(formatted(to_integer(value.to("f64")) if value.is_float else value, "", f"{spec}{precision}d"))
    return str(formatted(value, "", f"{spec}{'.0' if precision == '.' else precision}{kind}"))


def percent(template: str, values: Any) -> Any:
    """`template % values`."""
    trace = records()
    formatted_before = len(trace.formatted) if trace else 0
    given = values.values() if isinstance(values, Mapping) else values if isinstance(values, tuple) else (values,)
    # Python itself checks the template against the values, and gives the answer if none is a run-time one.
    zeroed = [0 if isinstance(value, Scalar) else value for value in given]
    with showing_values():
        stand_ins = dict(zip(values, zeroed, strict=True)) if isinstance(values, Mapping) else tuple(zeroed)
        is_static = not any(isinstance(value, Scalar) for value in given)
        text = str.__mod__(template, values if is_static else stand_ins)
    if is_static and type(sealed(text)) is str and (not trace or len(trace.formatted) == formatted_before):
        return text
    remaining = iter(values if isinstance(values, tuple) else (values,))

    def filled(field: re.Match[str]) -> str:
        if "*" in field[0]:
            refuse("a kernel cannot format a run-time value with `*`", "Use an f-string.")
        if field["kind"] == "%":
            return "%"
        return _percent_field(field, next(remaining) if field["key"] is None else values[field["key"]])

    return sealed(str.__str__(_PERCENT.sub(filled, template)))


def percent_of_bytes(template: bytes | bytearray, values: Any) -> bytes | bytearray:
    """Bytes cannot hold a placeholder, so this refuses a run-time value."""
    trace = records()
    formatted_before = len(trace.formatted) if trace else 0
    with showing_values():
        data: bytes | bytearray = template % values
    if trace and len(trace.formatted) > formatted_before:
        refuse("a kernel cannot format a run-time value as bytes", "Print text, or test the value.")
    return data
