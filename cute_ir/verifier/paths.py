"""The threads that may be at one place in the kernel, what they hold there, and how such sets meet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..ir.core import Op
from .facts import Fact, Mask, partly, unknown

UNBOUNDED = 1 << 40


class Choice(NamedTuple):
    """One arm of a branch whose condition is not known.

    If it `blurs`, threads of one block may choose differently. If it is `doubtful`, the arm may be meant for other
    iterations of a loop than this one.
    """

    branch: int
    arm: bool
    blurs: bool
    doubtful: bool


class Tally(NamedTuple):
    """The least and the most that a count is in each thread, over all paths."""

    least: Any = 0
    most: Any = 0


@dataclass(frozen=True, slots=True)
class Paths:
    """No thread outside `threads` is here. `choices` are those that have paths elsewhere, still to rejoin these."""

    threads: Mask
    choices: frozenset[Choice]
    variables: dict[Any, Fact]
    tallies: dict[Any, Tally]

    def only(self, threads: Mask, *choices: Choice) -> Paths | None:
        if not threads.any():
            return None
        return Paths(threads, self.choices.union(choices), dict(self.variables), dict(self.tallies))

    def without_settled(self, elsewhere: Iterable[Paths]) -> Paths:
        unsettled = {choice.branch for paths in elsewhere for choice in paths.choices} if self.choices else set()
        return replace(self, choices=frozenset(choice for choice in self.choices if choice.branch in unsettled))


def meet(a: Paths, b: Paths) -> Paths:
    same_threads = a.threads is b.threads or bool((a.threads == b.threads).all())
    apart = a.choices ^ b.choices
    if not same_threads:
        apart = frozenset(choice._replace(blurs=True) for choice in apart)
    blurred = any(choice.blurs for choice in apart)

    def meet_facts(x: Fact, y: Fact) -> Fact:
        varies = x.varies or y.varies or blurred or not same_threads
        if x.known is False and y.known is False:
            return unknown(varies)
        agree = np.logical_and(x.known & y.known, x.values == y.values)
        if same_threads:
            return partly(x.values, agree, varies)
        where = np.where(a.threads, np.where(b.threads, agree, x.known), y.known)
        values = x.values if y.known is False else y.values if x.known is False else None
        return partly(np.where(a.threads, x.values, y.values) if values is None else values, where, varies)

    def meet_counts(x: Any, y: Any, choose: Any) -> Any:
        return choose(x, y) if same_threads else np.where(a.threads, np.where(b.threads, choose(x, y), x), y)

    variables = b.variables | a.variables
    for variable, fact in b.variables.items():
        if variables[variable] is not fact:
            variables[variable] = meet_facts(variables[variable], fact)
    tallies = {}
    for key in a.tallies.keys() | b.tallies.keys():
        x, y = a.tallies.get(key, Tally()), b.tallies.get(key, Tally())
        tallies[key] = x if x is y else Tally(*map(meet_counts, x, y, (np.minimum, np.maximum)))
    return Paths(
        a.threads if same_threads else a.threads | b.threads, a.choices & b.choices | apart, variables, tallies
    )


@dataclass(eq=False, slots=True)
class Visit:
    """Threads at an op. If it `repeats`, it stands for any number of a loop's later iterations."""

    op: Op
    order: int
    threads: Mask
    choices: frozenset[Choice]
    facts: dict[int, Fact]
    tallies: dict[Any, Tally]
    returned: Mask
    repeats: bool

    @property
    def exact(self) -> bool:
        """Whether, in each block, either all of `threads` come here or none does."""
        return not any(choice.blurs for choice in self.choices)

    @property
    def sure(self) -> bool:
        """Whether some launch comes here, given that no loop or branch of the kernel is dead code."""
        return not any(choice.doubtful for choice in self.choices)

    def __getitem__(self, value: Any) -> Fact:
        return self.facts[value.id]

    def fails(self, wrong: Any) -> bool:
        """Whether one of the threads that are `wrong` is here whenever any thread is."""
        return bool((self.threads & wrong).any() if self.exact else not (self.threads & np.logical_not(wrong)).any())


def proven(visits: Iterable[Visit], fails: Callable[[Visit], Any]) -> Iterator[Visit]:
    """The visits that fail and surely happen, and then the first visit to each op that fails on all of them."""
    of_op: dict[Op, list[Visit]] = {}
    for visit in visits:
        of_op.setdefault(visit.op, []).append(visit)
        if visit.sure and fails(visit):
            yield visit
    for group in of_op.values():
        if not any(visit.sure for visit in group) and all(map(fails, group)):
            yield group[0]


def describe(threads: Mask) -> str:
    """`threads 0 to 15 and 32`, for the first block that has any."""
    rank = int(threads.any(axis=1).argmax())
    indices = np.flatnonzero(threads[rank])
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    parts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(parts) > 4:
        parts[3:] = [f"{sum(map(len, runs[3:]))} more"]
    listed = " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
    block = "" if (threads == threads[rank]).all() else f" of block {rank}"
    return f"thread{'s' * (len(indices) > 1)} {listed}{block}"
