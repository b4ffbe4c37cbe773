"""The recordings of calls that differ only in their arrays, and the search for one that serves a new call."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ...errors import LaunchError
from ...interop.frameworks import Run
from .replay_code import Bind

_MOST_CLASSES = 128
_MOST_HINTS = 256
_COST_OF_FAILURE = 32  # in classes, so a function that cannot be run on symbols is soon left alone


class ShapeClass(NamedTuple):
    """`hints` has the class that served a call after it had failed one of this one's guards."""

    bind: Bind
    on_stream: Callable[[Run, Sequence[Any], Any], Any]
    keeps_arrays: bool  # whether its `run` serves only the very arrays that were bound
    hints: dict[Hashable, ShapeClass]

    def attempt(self, given: Sequence[Any]) -> tuple[Run | None, Hashable, Hashable]:
        try:
            return self.bind(given)
        except (LaunchError, ArithmeticError, struct.error):  # the full path says what is wrong
            return None, None, None


class ShapeClasses:
    def __init__(self) -> None:
        self._classes: list[ShapeClass] = []
        self._latest: ShapeClass | None = None
        self._effort = 0

    def find(self, given: Sequence[Any]) -> tuple[ShapeClass, Run, Hashable] | None:
        """With the call's `run`, and its arrays' sizes."""
        if (latest := self._latest) is None:
            return None
        run, guard, met = latest.attempt(given)
        if run:
            return latest, run, guard
        hints = latest.hints
        hinted = hints.get((guard, met)) or hints.get(guard)
        for other in (hinted, *self._classes) if hinted else self._classes:
            if other is not latest and (attempt := other.attempt(given))[0]:
                if other is not hinted:
                    if len(hints) >= _MOST_HINTS:
                        hints.clear()
                    hints[guard, met] = hints[guard] = other
                self._latest = other
                return other, attempt[0], attempt[1]
        return None

    def may_grow(self) -> bool:
        """A new class costs milliseconds. Where they do not last, ever fewer calls are given one."""
        self._effort += 1
        return self._effort <= _MOST_CLASSES or self._effort.bit_count() == 1

    def note_failure(self) -> None:
        self._effort += _COST_OF_FAILURE

    def add(self, new: ShapeClass) -> None:
        self._classes, self._latest = [new, *self._classes[: _MOST_CLASSES - 1]], new
