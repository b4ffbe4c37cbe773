"""Runs a kernel's outline for all threads of a cluster at once, and records their visits to the watched ops.

A branch that is not known is taken both ways. A loop runs iteration by iteration while it is known who stays in it,
and then once more, with its variables forgotten, for all the remaining iterations together.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from ..ir.core import Block, Label, Module, Op, walk
from .facts import Fact, Facts, Mask, known, unknown
from .outline import Outline
from .paths import UNBOUNDED, Choice, Paths, Tally, Visit, meet

T = TypeVar("T")

_MOST_ITERATIONS = 17
_STEPS_BEFORE_SUMMARY = 2000


@dataclass(frozen=True, eq=False)
class Run:
    """`visits` are in the order in which each thread makes them. Rules yield to what `inline_ptx` may do."""

    module: Module
    exists: Mask
    visits: list[Visit]
    inline_ptx: str


def once_per_run(derive: Callable[[Run], T]) -> Callable[[Run], T]:
    derived: WeakKeyDictionary[Run, T] = WeakKeyDictionary()
    return lambda run: derived[run] if run in derived else derived.setdefault(run, derive(run))


class _Walker:
    def __init__(self, outline: Outline, counts: Callable[[Op], Any], given: Sequence[tuple[Any, bool]]) -> None:
        self.outline, self.counts = outline, counts
        self.facts = Facts(outline.module)
        assumed = {value.id: known(np.bool_(outcome)) for value, outcome in given}
        self.facts.of_value.update(assumed)
        for op in outline.invariant:
            if op.results[0].id not in assumed:
                self.facts.evaluate(op)
        self.visits: list[Visit] = []
        self.at_label: dict[Label, tuple[Paths, ...]] = {}
        self.other_arms: list[Paths] = []
        self.returned = np.zeros_like(self.facts.exists)
        self.has_varied: set[Op] = set()
        self.branches = itertools.count()
        self.steps = self.loops = self.summaries = 0
        self.entry_test: Op | None = None

    def block(self, block: Block, paths: Paths | None) -> Paths | None:
        for op in block:
            if op.name == "label":
                paths = self.join(paths, *self.at_label.pop(op.attrs["label"], ()))
            elif paths is not None:
                self.steps += 1
                paths = self.step(op, paths)
        return paths

    def step(self, op: Op, paths: Paths) -> Paths | None:
        if op.name == "if":
            return self.branch(op, paths)
        if op.name == "loop":
            self.loop(op.regions[0], paths)
            return None
        if op.name == "goto":
            label = op.attrs["label"]
            self.at_label[label] = (*self.at_label.get(label, ()), paths)
            if label in self.outline.exits:
                self.returned = self.returned | paths.threads
            return None
        if op in self.outline.watched:
            self.visit(op, paths)
        if op.name == "set":
            paths.variables[op.attrs["variable"]] = self.facts[op.operands[0]]
        elif self.outline.computes(op):
            if op.name == "get":
                self.facts.of_value[op.results[0].id] = paths.variables.get(op.attrs["variable"], unknown(True))
            else:
                self.facts.evaluate(op)
            if self.facts[op.results[0]].varies:
                self.has_varied.add(op)
        return paths

    def visit(self, op: Op, paths: Paths) -> None:
        facts = {value.id: self.facts[value] for value in self.outline.watched[op]}
        order, repeats = len(self.visits), self.summaries > 0
        self.visits.append(
            Visit(op, order, paths.threads, paths.choices, facts, dict(paths.tallies), self.returned, repeats)
        )
        for key, change in self.counts(op):
            least, most = paths.tallies.get(key, Tally())
            paths.tallies[key] = Tally(least + change, most + change)

    def join(self, *arriving: Paths | None) -> Paths | None:
        present = [paths for paths in arriving if paths is not None]
        if len(present) < 2 and not any(paths.choices for paths in present):
            return present[0] if present else None
        elsewhere = itertools.chain(self.other_arms, *self.at_label.values())
        return functools.reduce(meet, present).without_settled(elsewhere)

    def branch(self, op: Op, paths: Paths) -> Paths | None:
        test = self.facts[op.operands[0]]
        if test.number is not None:
            return self.block(op.regions[not test.number], paths)
        arms = list(self.arms(op, test, paths))
        # Whoever jumps away goes first, so that the others see who has returned.
        order = (1, 0) if op.regions[1] and op.regions[1][-1].name == "goto" else (0, 1)
        for index in order:
            other = [arm for arm in (arms[1 - index],) if arm is not None]
            self.other_arms += other
            arms[index] = self.block(op.regions[index], arms[index])
            del self.other_arms[len(self.other_arms) - len(other) :]
        return self.join(*arms)

    def arms(self, op: Op, test: Fact, paths: Paths) -> Iterator[Paths | None]:
        decided = test.among(paths.threads) is not None
        branch, doubtful = next(self.branches), self.loops > 0 and op is not self.entry_test
        for arm in (True, False):
            choice = Choice(branch, arm, test.varies or test.known is not False, doubtful)
            threads = paths.threads if test.known is False else paths.threads & test.may_equal(arm)
            yield paths.only(threads) if decided else paths.only(threads, choice)

    def loop(self, body: Block, entry: Paths) -> None:
        before = {label: len(waiting) for label, waiting in self.at_label.items()}
        paths: Paths | None = entry
        choices = entry.choices
        self.loops += 1
        for iteration in range(_MOST_ITERATIONS):
            if (
                paths is None
                or paths.choices != choices
                or self.steps > _STEPS_BEFORE_SUMMARY * (1 if iteration else 4)
            ):
                break
            self.entry_test = None if iteration else _entry_test(body)
            paths = self.block(body, paths)
        if paths is not None:
            self.summarise(body, paths, choices)
        self.loops -= 1
        exits = [left for label, waiting in self.at_label.items() for left in waiting[before.get(label, 0) :]]
        if paths is not None or len(exits) > 1:
            blurred = any(choice.blurs for left in exits for choice in left.choices - choices)
            self.forget_values(body, blurred or any((left.threads != entry.threads).any() for left in exits))

    def forget_values(self, body: Block, varies: bool) -> None:
        """What follows a loop may read its values, each thread as of the iteration in which it left."""
        for op in filter(self.outline.computes, walk(body)):
            for result in op.results:
                self.facts.of_value[result.id] = unknown(varies or op in self.has_varied)

    def summarise(self, body: Block, head: Paths, outer: frozenset[Choice]) -> None:
        """Weakens `head` until it covers what the body makes of it, and keeps the visits of that last pass."""
        assignments: dict[Any, list[Op]] = {}
        for op in walk(body):
            if op.name == "set":
                assignments.setdefault(op.attrs["variable"], []).append(op)
        for variable in assignments.keys() & head.variables.keys():
            fact = head.variables[variable]
            rises = fact.number is not None and all(map(_is_increment, assignments[variable]))
            head.variables[variable] = Fact(0, False, fact.varies, fact.number if rises else None)
        self.summaries += 1
        # If only the loop's own test was unknown so far, some launch makes another trip.
        tests = head.choices - outer
        doubtful = not tests or any(choice.doubtful for choice in tests)
        visits, at_label, blurs = len(self.visits), self.at_label, False
        while True:
            del self.visits[visits:]
            self.at_label = dict(at_label)
            self.entry_test = None if doubtful else _entry_test(body)
            start = head.only(head.threads, Choice(next(self.branches), True, blurs, doubtful))
            assert start is not None
            self.other_arms.append(start)
            end = self.block(body, start)
            self.other_arms.pop()
            if end is None:
                break
            # Threads that may leave one by one are no longer all there in the next iteration.
            thins = (end.threads != head.threads).any() or any(choice.blurs for choice in end.choices - head.choices)
            if not _weaken(head, end) and (blurs or not thins):
                break
            blurs |= bool(thins)
        self.summaries -= 1


def _entry_test(body: Block) -> Op | None:
    """The test of a `for` or a `while`, which is taken to pass twice if nothing is known of it."""
    first = next((op for op in body if op.regions), None)
    is_test = first and first.name == "if" and not first.regions[0] and first.regions[1][-1:]
    return first if first and is_test and first.regions[1][-1].name == "goto" else None


def _is_increment(assignment: Op) -> bool:
    """Whether it is `x = x + c`, with c so small that millions of iterations do not wrap it."""
    added = assignment.operands[0].op
    if added is None or added.name != "add":
        return False
    old, step = added.operands
    is_old_value = old.op is not None and old.op.attrs.get("variable") is assignment.attrs["variable"]
    return bool(is_old_value and old.bits >= 32 and 0 <= step.low <= step.high < 1 << 10)


def _weaken(head: Paths, end: Paths) -> bool:
    """Makes `head` cover `end`, and says whether that changed it."""
    changed = False
    for variable, fact in head.variables.items():
        if end.variables[variable].varies and not fact.varies:
            head.variables[variable], changed = unknown(True), True
    for key, (least, most) in end.tallies.items():
        old = head.tallies.get(key, Tally())
        falls = (end.threads & (least < old.least) & (old.least > -UNBOUNDED // 2)).any()
        rises = (end.threads & (most > old.most) & (old.most < UNBOUNDED // 2)).any()
        if falls or rises:
            head.tallies[key] = Tally(-UNBOUNDED if falls else old.least, UNBOUNDED if rises else old.most)
            changed = True
    return changed


def run_outline(outline: Outline, counts: Callable[[Op], Any], given: Sequence[tuple[Any, bool]] = ()) -> Run:
    """`counts(op)` lists the tallies that an op changes, and by how much. `given` fixes some conditions' outcomes."""
    walker = _Walker(outline, counts, given)
    walker.block(outline.body, Paths(walker.facts.exists, frozenset(), {}, {}))
    return Run(outline.module, walker.facts.exists, walker.visits, outline.inline_ptx)
