"""`print` and `assert`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from cute_ir.errors import KernelError
from cute_ir.ir import output
from cute_ir.ir.core import emit, when
from cute_ir.source import current_source
from cute_ir.types.dtypes import Bool
from cute_ir.types.runtime_text import PLACEHOLDER

from . import chosen
from .branches import truth
from .calls import stands_in_for
from .formatting import formatted, showing_values
from .methods import special_method
from .trace import current_trace


def _text(value: Any, conversion: str = "s") -> str:
    """As Python would show it. A fragment or a `Simd` shows as a list."""
    if type(value) is tuple:
        return f"({', '.join(_text(item, 'r') for item in value)}{',' * (len(value) == 1)})"
    if type(value) is list or (hasattr(value, "map") and hasattr(value, "__len__")):
        return f"[{', '.join(_text(item, 'r') for item in value)}]"
    own = special_method(value, "str" if conversion == "s" else "repr")
    with showing_values():
        return str.__str__(own(value) if own else formatted(value, conversion))


def _checked(text: str) -> str:
    for _, number in PLACEHOLDER.findall(text):
        value, spec = current_trace().formatted[int(number)]
        if not chosen.shows_as_number(value, spec):
            chosen.refuse_class(value, "its text")
    return text


@stands_in_for(print)
def _print(*values: Any, sep: str | None = " ", end: str | None = "\n", file: Any = None, flush: bool = False) -> None:
    if file not in (None, sys.stdout):
        raise KernelError("a kernel prints to the standard output only", remedy="Leave out `file=`.")
    text = str.join(" " if sep is None else sep, map(_text, values)) + ("\n" if end is None else end)
    output.print_text(_checked(text))


def static_print(*values: object, **options: Any) -> None:
    """Prints while the kernel is traced, which for a loop's body may be more than once. It shows types and layouts."""
    print(*(output.plain_text(str(value)) for value in values), **options)


def assertion(condition: Any, message: Callable[[], Any] | None) -> None:
    test, trace = truth(condition), current_trace()
    if test is True:
        return
    if test is False and not trace.is_conditional():
        raise AssertionError(*([message()] if message else []))
    trace.may_raise(AssertionError)
    if message is None:
        emit("check", (Bool(test),), message="assertion failed")
        return
    source = current_source() or trace.module.source
    assert source is not None
    with when(~Bool(test)):
        output.fail(_text(message()), source)
