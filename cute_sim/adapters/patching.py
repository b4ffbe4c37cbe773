"""How adapters change a framework."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ..session import active_session

Function = TypeVar("Function", bound=Callable[..., Any])
NO_TIMES = "nothing was timed, since the simulator says nothing about speed: each time is NaN"


class AdapterError(RuntimeError):
    """A framework, or the script's use of it, is beyond its adapter. The run fails even if the script catches it."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        if session := active_session():
            session.refusals[message] = None


def replace(owner: object, name: str, value: object) -> None:
    """Fails if `owner` has no such attribute, so that a version that renamed it is noticed."""
    getattr(owner, name)
    setattr(owner, name, value)


def wraps(owner: object, name: str) -> Callable[[Function], Function]:
    """Puts the decorated function in the place of `owner.name`. Its first argument is what was there."""

    def decorate(function: Function) -> Function:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs)))
        return function

    return decorate


def answers(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value
