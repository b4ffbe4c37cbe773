"""Records the launches that a host function makes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ..compiled import CompiledKernel
    from ..driver import Device


class Launch(NamedTuple):
    kernel: CompiledKernel
    arguments: Sequence[Any]
    grid: Any
    gpu: Device | None
    stream: Any


@dataclass
class Recorder:
    """A `dry` one keeps the launches from running."""

    dry: bool
    launches: list[Launch] = field(default_factory=list)
    allocations: list[Any] = field(default_factory=list)
    conditions: dict[Callable[[], Any], Any] = field(default_factory=dict)  # what each must give for a replay
    seen_by_autograd: bool = False  # a replay would leave autograd out
    is_replayable: bool = True


current_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def forbid_replay() -> None:
    """The call that is being recorded has done something that the next one must do too."""
    if recorder := current_recorder.get():
        recorder.is_replayable = False


@contextlib.contextmanager
def recording(dry: bool) -> Iterator[Recorder]:
    recorder = Recorder(dry)
    token = current_recorder.set(recorder)
    try:
        yield recorder
    finally:
        current_recorder.reset(token)


def kernels_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[CompiledKernel]:
    """The kernels that this call would launch, in order: compiled, but not run."""
    with recording(dry=True) as recorder:
        function(*args, **kwargs)
    return [launch.kernel for launch in recorder.launches]
