"""What a `for` statement loops over: a range, a generator, or any other iterable."""

from __future__ import annotations

import collections.abc
import itertools
import operator
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from cute_ir.ir.core import refuse

from . import limits
from .calls import callee, traced
from .generators import Generator
from .loops import Loop, RangeLoop
from .ranges import Range
from .trace import Construct, Join, PathEnded, current_trace


class _GeneratorLoop(Loop):
    """Its body is traced at each `yield`, inside whatever is open in the generator."""

    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.generator, self.run = generator, generator.take()
        self.run.is_looped_over = True
        self.breaks = Join(outside=self)
        self.reply: tuple[str, Any] = "send", None
        self.result: Any = None
        self.reads_result = self.left_at_run_time = False

    def roots(self) -> Iterator[Any]:
        return self.run.roots()

    def constructs_around_body(self) -> int:
        return 1 + len(self.run.constructs) * self.run.on_stack

    def advance(self) -> bool:
        limits.spend(limits.TURNS)
        reply = self.reply if self.reached_end else ("throw", PathEnded())
        try:
            self.item = self.generator.run().step(*reply, reads_result=self.reads_result)
        except StopIteration as stop:
            self.result = stop.value
            return False
        return True

    def suspended(self) -> Iterator[Construct]:
        for construct in () if self.run.on_stack else self.run.constructs:
            yield construct
            yield from construct.suspended()

    def pause(self) -> None:
        self.run.pause()

    def cleans_up(self) -> bool:
        return self.run.cleans_up()

    def unwind(self) -> None:
        if self.cleans_up():
            refuse(
                "a run-time jump cannot leave a generator that has yielded inside a `with` or a `try`",
                "Let the generator decide when to stop, or yield outside that block.",
            )
        self.left_at_run_time |= self.in_body
        for construct in () if self.run.on_stack else self.run.constructs:
            construct.unwind()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if self.run.on_stack:  # an exception is leaving the generator's run-time constructs
            self.trace.failure = self.trace.failure or error
            self.run.shelve()
        if self.left_at_run_time:
            self.generator.forget()
        self.run.is_looped_over = False
        self.run.pause()
        try:
            return super().__exit__(kind, error, traceback)
        finally:
            del self.generator  # if it has no other name, that closes it


def iterator_of(iterable: Any) -> Any:
    """`iter`, which traces an `__iter__` that is written in Python."""
    return callee(iterable.__iter__)() if _has_own_iter(iterable) else iter(iterable)


def _has_own_iter(iterable: Any) -> bool:
    return isinstance(getattr(type(iterable), "__iter__", None), FunctionType) and not isinstance(iterable, type)


def source_of(iterable: Any) -> Any:
    """The range or generator behind an iterable. If it has none, something with the same items for Python to take."""
    if not _has_own_iter(iterable) or (isinstance(iterable, Iterator) and not is_traced_source(iterable)):
        return iterable
    items = iterator_of(iterable)
    is_iterable = is_traced_source(items) or (hasattr(items, "__iter__") and not _has_own_iter(items))
    return items if is_iterable else map(next, itertools.repeat(items))


def is_traced_source(items: Any) -> bool:
    return type(items) is Generator or isinstance(items, Range)


def for_loop(iterable: Any) -> Loop:
    trace = current_trace()
    if isinstance(iterable, range):
        # A generator may go on to be used by `list` or `next`, or for indices that must be Python's.
        unrolls = trace.generator_base is not None or not iterable
        return Loop(iter(iterable)) if unrolls else RangeLoop(Range(iterable.start, iterable.stop, iterable.step))
    trace.hand_over(iterable)
    items = iterator_of(iterable)
    if type(items) is Generator:
        return _GeneratorLoop(items)
    return RangeLoop(items) if isinstance(items, Range) else Loop(items, iterable)


def delegated(iterable: Any, reads_result: bool) -> Any:
    """The operand of `yield from`."""
    current_trace().hand_over(iterable)
    items = source_of(iterable)
    return _each(items, reads_result) if is_traced_source(items) else items


def _each(items: Generator | Range, reads_result: bool) -> collections.abc.Generator[Any, Any, Any]:
    loop = for_loop(items)
    forwards = loop if isinstance(loop, _GeneratorLoop) else None
    if forwards:
        forwards.reads_result = reads_result
    with loop:
        while loop.advance():
            with loop.iteration():
                try:
                    sent = yield loop.item
                except (Exception, GeneratorExit) as error:
                    if forwards is None or forwards.run.on_stack:
                        raise
                    if isinstance(error, GeneratorExit):
                        forwards.generator.close()
                        raise
                    forwards.reply = "throw", error
                else:
                    if forwards:
                        forwards.reply = "send", sent
    return forwards.result if forwards else None


@traced
def enumerated(items: Any, count: Any) -> Iterator[tuple[Any, Any]]:
    for item in items:
        yield count, item
        count = count + 1


@traced
def mapped(function: Callable[[Any], Any], items: Any) -> Iterator[Any]:
    for item in items:
        yield function(item)


@traced
def filtered(function: Callable[[Any], Any], items: Any) -> Iterator[Any]:
    for item in items:
        if function(item):
            yield item


@traced
def _generated(items: Any, clause: Callable[[Any], Any], later_clauses: int) -> Iterator[Any]:
    for item in items:
        passes, rest = operator.call(clause, item)
        if operator.call(passes):
            if later_clauses:
                inner_items, inner_clause = operator.call(rest)
                yield from _generated(inner_items, inner_clause, later_clauses - 1)
            else:
                yield operator.call(rest)


def generator_expression(iterable: Any, plain: Callable[[Any], Any], clause: Callable[[Any], Any], later: int) -> Any:
    """`clause(item)` binds the first `for`'s target, and gives two functions.

    One is its `if`s. The other is the element or, if `later` clauses follow, the next one's iterable and `clause`.
    """
    items = source_of(iterable)
    return _generated(items, clause, later) if is_traced_source(items) else plain(items)
