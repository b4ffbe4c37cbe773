"""A digest of everything in a traced module, which is the same in every process.

The readable text will not do: it leaves out bounds, a NaN's bits, external code and much else. So no field is picked
here. Every field of every object that the module reaches goes in, and an object of any other kind means no digest.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import struct
from types import MemberDescriptorType
from typing import Any

from cute_ir.ir.core import Module, Value
from cute_ir.source import SourceLine

from .known import is_ours
from .reads import Reads

_PRINTED_WHOLE = {int, bool, str, bytes, type(None), range}


class _NoDigest(Exception):
    pass


@functools.cache
def _fields(cls: type) -> tuple[str, ...] | None:
    """Those of one of our classes, less any in an instance's dict. None for other classes."""
    if not all(is_ours(base.__module__) for base in cls.__mro__[:-1]) or "<locals>" in cls.__qualname__:
        return None
    slots = [name for base in cls.__mro__ for name, item in vars(base).items() if type(item) is MemberDescriptorType]
    declared = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    skipped = {"id"} if issubclass(cls, Value) else set()  # it counts the values that this process has made
    return tuple(sorted({*slots, *declared} - skipped))


@functools.cache
def _is_compared_by_value(cls: type) -> bool:
    """Backends tell the others apart by identity: two allocations of one name and size are not one."""
    return not issubclass(cls, Value) and cls.__eq__ is not object.__eq__


class _Writer:
    """Objects with an identity are numbered as met and written in turn, so a long chain needs no recursion."""

    def __init__(self) -> None:
        self.numbered: list[Any] = []
        self._texts: dict[Any, tuple[str, Any]] = {}

    def text(self, thing: Any) -> str:
        kind = type(thing)
        if kind in _PRINTED_WHOLE:
            return hex(thing) if kind is int else repr(thing)
        if kind is float:
            return f"float {struct.pack('d', thing).hex()}"
        if kind is tuple or kind is list:
            return f"{kind.__name__}({','.join(map(self.text, thing))})"
        if kind is dict:
            return f"dict {self.text([*thing.items()])}"
        # Each op has a line of its own, which is equal to many.
        key = ("value", thing.id) if isinstance(thing, Value) else ("line", thing) if kind is SourceLine else id(thing)
        if key not in self._texts:
            self._texts[key] = self._new_text(thing, kind), thing
        return self._texts[key][0]

    def _new_text(self, thing: Any, kind: Any) -> str:
        if kind is SourceLine:
            return f"line {(*thing, thing.text)!r}"
        if isinstance(thing, enum.Enum | tuple) and is_ours(kind.__module__):
            return self.text(kind) + (self.text(tuple(thing)) if isinstance(thing, tuple) else repr(thing.name))
        if kind in (set, frozenset) and all(type(item) in _PRINTED_WHOLE for item in thing):
            return f"set {self.text(sorted(map(self.text, thing)))}"
        if not isinstance(thing, type) and _fields(kind) is not None:
            if _is_compared_by_value(kind):
                return hashlib.sha256(self.contents(thing).encode()).hexdigest()
            self.numbered.append(thing)
            return f"#{len(self.numbered)}"
        reads = Reads([thing])
        if reads.key is None or not reads.is_shareable:
            raise _NoDigest
        return repr(reads.key)

    def contents(self, thing: Any) -> str:
        kind: Any = type(thing)
        names = _fields(kind) or ()
        items = [getattr(thing, name, ...) for name in names]
        fields = [hex(item) if type(item) is int else self.text(item) for item in items]  # most are bounds
        for name, item in getattr(thing, "__dict__", {}).items():
            if name not in names and type(getattr(kind, name, None)) is not functools.cached_property:
                fields.append(f"{name}={self.text(item)}")
        return f"{self.text(kind)}({','.join(fields)})"


def ir_digest(module: Module) -> str | None:
    writer, digest = _Writer(), hashlib.sha256()
    try:
        writer.text(module)
        for thing in writer.numbered:  # which grows meanwhile
            digest.update(writer.contents(thing).encode())
    except _NoDigest:
        return None
    return digest.hexdigest()
