"""Generator functions. They are rewritten as others are, and a `yield` suspends their open constructs too.

    def tiles(n):                       for t in tiles(n):
        for t in range(n):                  body(t)
            yield t

At this `yield` the run-time loop stays open, on the trace's stack, so that `body` is traced inside it. When the loop is
traced again, it yields again. Only a `for` statement can go along with that: see `iteration`. Anything else gets the
items of a generator for as long as no run-time control flow is open around its `yield`.
"""

from __future__ import annotations

import collections.abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from cute_ir.ir.core import refuse
from cute_ir.source import is_user_module

from .kinds import Holder
from .records import records
from .trace import Run, Trace, current_trace


class Generator(collections.abc.Generator[Any, Any, Any], Holder):
    """What a generator function returns in a kernel.

    `position` is 0 at the start, and then a new key of `Trace.positions` after each use. It is carried as any number
    is. So each path may start the generator for itself, and one that has been used on some paths only is refused.
    """

    def __init__(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.trace, self.position = current_trace(), 0
        self.function, self.args, self.kwargs = function, args, kwargs
        function(*args, **kwargs)  # wrong arguments fail here, as in Python

    def _run(self) -> Run | None:
        is_known = type(self.position) is int and self.trace is records()
        return self.trace.positions.get(self.position) if is_known else None

    def run(self) -> Run:
        """Of one that has been started."""
        return self._run() or refuse(
            "how far this generator has got depends on the path, so a kernel cannot resume it",
            "Call its function again, with the position to start from as an argument.",
        )

    def take(self) -> Run:
        """For one more use."""
        trace = current_trace()
        if type(self.position) is int and self.position == 0 and self.trace is trace:
            is_users = is_user_module(self.function.__globals__.get("__name__", ""))
            run = Run(self.function(*self.args, **self.kwargs), is_users)
        else:
            run = self.run()
            if run.on_stack:
                refuse(
                    "a `for` statement is going through this generator at run time, so nothing else can advance it",
                    "Keep what you need of one turn in a variable for the next.",
                )
            run.pause()
            self.forget()
        self.position = next(trace.new_positions)
        trace.positions[self.position] = run
        return run

    def forget(self) -> None:
        if self._run():
            del self.trace.positions[self.position]

    def _step(self, method: str, *args: Any) -> Any:
        run = self.take()
        item = run.step(method, *args)
        if run.on_stack:
            run.shelve()
            self.forget()
            refuse(
                "a generator that yields under run-time control flow can only be the subject of a `for` statement",
                "Write the loop out. It may go through `enumerate`, `map`, `filter` and `yield from`.",
            )
        run.pause()
        return item

    def send(self, value: Any) -> Any:
        return self._step("send", value)

    def throw(self, *error: Any) -> Any:
        return self._step("throw", *error)

    def close(self) -> Any:
        return self._step("close")

    def held(self) -> Iterator[Any]:
        self.trace.watched.add(id(self))
        run = self._run()
        return run.roots() if run and not run.is_looped_over else iter(())

    def __del__(self) -> None:
        if not hasattr(self, "trace"):
            return
        run, is_late = self._run(), id(self) in self.trace.watched
        self.trace.watched.discard(id(self))
        if run and not is_late and not run.on_stack and run.cleans_up():
            try:
                run.step("close")
            except Exception as error:
                self.trace.refusals.append(error)


def generator_function(function: FunctionType) -> Callable[..., Generator]:
    """Of a generator function that has been rewritten."""

    @functools.wraps(function)
    def start(*args: Any, **kwargs: Any) -> Generator:
        return Generator(function, args, kwargs)

    return start


def _unfinished(trace: Trace) -> Iterator[Run]:
    """Closing one may leave another, which it was looping over."""
    while runs := [run for run in trace.runs if run.constructs and not run.on_stack]:
        trace.runs = [run for run in trace.runs if run.on_stack]
        yield from (run for run in runs if run.constructs)


@contextlib.contextmanager
def closing_generators(trace: Trace) -> Iterator[None]:
    """None may outlive its trace: the garbage collector would close it in the middle of another."""
    try:
        yield
        for run in [*trace.runs]:
            if run.constructs and not run.on_stack:
                run.close_late()
    finally:
        refusals, failure = [*trace.refusals], trace.failure
        for run in _unfinished(trace):
            with contextlib.suppress(Exception), trace.inside([]):
                run.step("close")
        trace.refusals, trace.failure = refusals, failure
