"""The kinds of memory, and all that an instruction needs to know of a pointer."""

from __future__ import annotations

import enum

from .core import Value


class Space(enum.Enum):
    GLOBAL = "global"
    SHARED = "shared"
    REGISTER = "register"
    TMEM = "tensor"

    def __str__(self) -> str:
        return self.value


class Address(Value):
    """A place in one kind of memory."""

    __slots__ = ()

    @property
    def space(self) -> Space:
        raise NotImplementedError

    def address(self) -> Value:
        raise NotImplementedError
