"""Functions, `with` and `finally`, and the jumps that leave them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from inspect import isgeneratorfunction
from types import CellType, FunctionType
from typing import Any

from cute_ir.errors import KernelError

from .calls import callee
from .loops import Loop
from .state import UNSET, cell_value
from .trace import Construct, Join, PathEnded, current_trace

_DEEPEST_NESTING = 100


def _leave(target: Construct, join: Join, value: Any = None, staying: int = 0) -> None:
    """Returns if Python's own jump does the job. Otherwise it records a run-time jump and ends the path."""
    trace = current_trace()
    crossed = trace.open[trace.open.index(target) :]
    if not any(construct.is_conditional() for construct in crossed):
        return
    for construct in reversed(crossed[staying:]):
        construct.unwind()
    join.arrive_and_jump(value)
    raise PathEnded


class Frame(Construct):
    """One call of a rewritten function. `capture` closes over all its variables, which makes each a cell."""

    def __init__(self, capture: FunctionType) -> None:
        self.capture = capture
        self.returns = Join("the value that this function returns", leaving=self)
        self.result: Any = None
        self._at_entry = list(map(cell_value, capture.__closure__ or ()))

    def roots(self) -> Iterator[Any]:
        yield self.capture

    def given(self) -> Iterator[Any]:
        """Its arguments, and through a twin of `capture` without its locals, the globals and cells that it shares."""
        cells = zip(self.capture.__closure__ or (), self._at_entry, strict=True)
        shared = tuple(CellType() if value is UNSET else cell for cell, value in cells)
        yield FunctionType(self.capture.__code__, self.capture.__globals__, closure=shared or None)
        yield from self._at_entry

    def joins(self) -> tuple[Join, ...]:
        return (self.returns,)

    def name_of(self, cell: CellType) -> str | None:
        cells = zip(self.capture.__code__.co_freevars, self.capture.__closure__ or (), strict=True)
        return next((name for name, own in cells if own is cell), None)

    def __enter__(self) -> Frame:
        trace = current_trace()
        if sum(construct.is_runtime for construct in trace.open) > _DEEPEST_NESTING:
            raise KernelError(
                "this recursion ends only on a run-time condition, but a kernel's calls are all inlined",
                remedy="Write it as a loop, or bound its depth with a compile-time argument.",
            )
        trace.open.append(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        try:
            if isinstance(error, PathEnded):
                self.result = self.returns.meet()
        finally:
            current_trace().close(self, error)
            self.returns.leaving = None  # without the cycle, its variables die when Python's would
        return isinstance(error, PathEnded)

    def returning(self, value: Any) -> Any:
        trace = current_trace()
        if trace.unread_frame is not None and trace.open[trace.unread_frame] is self:
            value = None
        _leave(self, self.returns, value)
        return value

    def breaking(self, loop: Loop) -> None:
        _leave(loop, loop.breaks)

    def continuing(self, loop: Loop) -> None:
        _leave(loop, loop.continues, staying=loop.constructs_around_body())


def _names_refusals(handled: Any) -> bool:
    return any(map(_names_refusals, handled)) if isinstance(handled, tuple) else handled is KernelError


def _excuse(error: BaseException | None) -> None:
    """A handler that names `KernelError` asks whether something can be compiled, and gets its answer."""
    trace = current_trace()
    trace.note_refusal(error)
    if isinstance(error, KernelError):
        trace.refusals = [refusal for refusal in trace.refusals if refusal is not error]


class Managed(Construct):
    """A `with`. Its manager's `__exit__` is traced once for each path that leaves it."""

    def __init__(self, manager: Any) -> None:
        if not hasattr(type(manager), "__enter__") or not hasattr(type(manager), "__exit__"):
            raise TypeError(f"{type(manager).__name__!r} object does not support the context manager protocol")
        if type(manager) is contextlib._GeneratorContextManager and isgeneratorfunction(getattr(manager, "func", None)):
            manager.gen = callee(manager.func)(*manager.args, **manager.kwds)  # contextlib has called it as it was
        self.manager = manager

    def cleans_up(self) -> bool:
        return True

    def roots(self) -> Iterator[Any]:
        yield self.manager

    def catches(self, error: type[Exception]) -> bool:
        return isinstance(self.manager, contextlib.suppress) and issubclass(error, vars(self.manager)["_exceptions"])

    def unwind(self) -> None:
        if hasattr(self.manager, "gen"):
            raise KernelError(
                "a run-time jump cannot leave a `with` whose manager is a generator",
                remedy="Jump after the block, or write the manager as a class.",
            )
        callee(self.manager.__exit__)(None, None, None)

    def __enter__(self) -> Any:
        current_trace().hand_over(self.manager)
        entered = callee(self.manager.__enter__)()
        current_trace().open.append(self)
        return entered

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> Any:
        trace = current_trace()
        trace.close(self, error)
        if isinstance(self.manager, contextlib.suppress) and _names_refusals(vars(self.manager)["_exceptions"]):
            _excuse(error)
        else:
            trace.note_refusal(error)
        return not isinstance(error, PathEnded) and callee(self.manager.__exit__)(kind, error, traceback)


class Finally(Construct):
    def cleans_up(self) -> bool:
        return True

    def unwind(self) -> None:
        raise KernelError(
            "a run-time jump cannot leave a `try` that has a `finally`", remedy="Jump after the statement."
        )

    def __enter__(self) -> None:
        current_trace().open.append(self)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        current_trace().close(self, error)


class Try(Construct):
    """The body of a `try`. Its handlers see Python's own exceptions, but cannot hide a refusal or catch a trap."""

    def __init__(self, handled: Callable[[], tuple[Any, ...]]) -> None:
        self.handled = handled

    def catches(self, error: type[Exception]) -> bool:
        return issubclass(error, self.handled())

    def cleans_up(self) -> bool:
        return issubclass(GeneratorExit, self.handled())

    def __enter__(self) -> None:
        current_trace().open.append(self)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        trace = current_trace()
        trace.close(self, error)
        handlers = self.handled() if isinstance(error, KernelError) else ()
        if _names_refusals(next((handled for handled in handlers if isinstance(error, handled)), ())):
            _excuse(error)
        else:
            trace.note_refusal(error)
