"""What a host function does while it is recorded. Arrays and autograd note their part here, and the runtime its own."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

LaunchT = TypeVar("LaunchT")


@dataclass
class Recorder(Generic[LaunchT]):
    """A `dry` one keeps the launches from running."""

    dry: bool
    launches: list[LaunchT] = field(default_factory=list)
    allocations: list[Any] = field(default_factory=list)
    conditions: dict[Callable[[], Any], Any] = field(default_factory=dict)  # what each must give for a replay
    seen_by_autograd: bool = False  # a replay would leave autograd out
    is_replayable: bool = True


current_recorder: ContextVar[Recorder[Any] | None] = ContextVar("recorder", default=None)


def forbid_replay() -> None:
    """The call that is being recorded has done something that the next one must do too."""
    if recorder := current_recorder.get():
        recorder.is_replayable = False
