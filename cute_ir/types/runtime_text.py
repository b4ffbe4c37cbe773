"""Text that holds run-time values.

Formatting a run-time value gives a placeholder, which `print` and `assert` fill in while the kernel runs. Until then
the text's length and characters are unknown, so it can be joined to other text and nothing else.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NoReturn

from ..ir.core import is_building, refuse

PLACEHOLDER = re.compile("\ue000([^\ue000\ue001]*)\ue001(\\d+)\ue002")
_ESCAPED = re.compile(r"\\ue000(\w+\([^()]*\))\\ue001(\d+)\\ue002")  # as `repr` and `ascii` leave it


def plain_text(text: str) -> str:
    """With `Int32(?)` and the like where run-time values stand."""
    return PLACEHOLDER.sub(r"\1", str.__str__(text))


def is_runtime_text(value: object) -> bool:
    return isinstance(value, str) and PLACEHOLDER.search(value) is not None


def sealed(value: Any) -> Any:
    """A string with placeholders as a `RuntimeText`, and anything else as it is."""
    if type(value) is not str:
        return value
    text = _ESCAPED.sub("\ue000\\1\ue001\\2\ue002", value)
    return RuntimeText(text) if is_runtime_text(text) else value


def refuse_reading() -> NoReturn:
    refuse(
        "this needs the characters of a text, but the text holds a run-time value",
        "Such text can be joined and printed. Compare the value itself, and pad it in its format, as in f'{x:8d}'.",
    )


class RuntimeText(str):
    __slots__ = ()

    def __add__(self, other: str) -> Any:
        return sealed("".join((self, other))) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: str) -> Any:
        return sealed("".join((other, self))) if isinstance(other, str) else NotImplemented

    def __mul__(self, count: Any) -> Any:
        return sealed(str.__mul__(self, count))

    __rmul__ = __mul__

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        return self

    def __repr__(self) -> Any:
        return sealed(str.__repr__(self))

    def __format__(self, spec: str) -> str:
        return refuse_reading() if spec else self

    def __int__(self) -> int:
        refuse_reading()

    def __float__(self) -> float:
        refuse_reading()


def _refused_in_a_kernel(method: Callable[..., Any]) -> Callable[..., Any]:
    """Outside one the text is part of an error's message."""
    return lambda *args, **kwargs: refuse_reading() if is_building() else method(*args, **kwargs)


_READERS = "eq ne lt le gt ge hash len iter getitem contains".split()
for _name in (*(f"__{name}__" for name in _READERS), *(name for name in vars(str) if not name.startswith("_"))):
    setattr(RuntimeText, _name, _refused_in_a_kernel(getattr(str, _name)))
