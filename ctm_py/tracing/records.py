"""What a trace remembers of Python's objects, for the modules that lie below the tracer's control flow."""

from __future__ import annotations

import collections
from typing import Any

from cute_ir.ir.core import Builder, Module, builder, is_building


class Records(Builder):
    """Each table is by `id`, and keeps its objects alive."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.copies: dict[int, Any] = {}  # the objects that stand for one of several, depending on the path
        self.chosen: dict[int, tuple[Any, frozenset[type]]] = {}  # the numbers that do, and the classes of those
        self.uses: dict[int, tuple[Any, int]] = {}  # how often code that may have changed it got each sealed object
        self.spent: collections.Counter[str] = collections.Counter()  # of each limit
        self.iterated = 0  # the items taken from iterators by loops that the tracer does not drive
        self.comparing = 0  # how many of the user's comparison methods are being asked about a run-time number


def records() -> Records | None:
    """None outside a trace, where a lambda that was made in one may still be called."""
    current = builder() if is_building() else None
    return current if isinstance(current, Records) else None
