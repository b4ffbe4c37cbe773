"""`for` and `while`.

Which slots a run-time loop carries is known only once its body has been traced. So the body is traced, the slots that
it changed are given variables, and it is traced again from the same state, until a trace changes nothing new.

That would double the work with each level of nesting. So a trace that is expected to be thrown away is a *draft*, and
the loops that lie deep inside one are only *sketched*: traced once, with what they changed taken as carried. A draft
with sketches in it never stands.

A `while` is first unrolled, to see whether it must be a run-time loop. Its `Visit` remembers that for later traces.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from cute_ir.errors import KernelError
from cute_ir.ir.core import emit, refuse
from cute_ir.ir.memory import Variable
from cute_ir.types import arithmetic
from cute_ir.types.dtypes import NUMBERS, Bool, Scalar

from . import chosen, limits
from .branches import truth
from .merging import Carrier, Dropped, common_scalar, put_back, slot_carrier
from .ranges import Range
from .snapshots import Snapshot
from .state import UNSET
from .trace import Construct, Join, PathEnded, current_trace
from .visits import Visit

MOST_UNROLLED_WHILE_ITERATIONS = 1024
_MOST_COMPILE_TIME_ITERATIONS = 1 << 17  # of a `while` that emits no op
_MOST_ENDLESS_ITERATIONS = 32  # of a generator's `while True` that its consumer leaves at run time
_MOST_TRACES = 32
_EXACT_LEVELS = 2  # of loops inside a draft, which are not sketched
_DEEPEST_NESTING = 32
_DEEPEST_LATE_NESTING = 5  # of `while` loops that unroll several turns in vain, which multiplies the work


class _Iteration:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def __enter__(self) -> None:
        self.loop.in_body = True

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        loop = self.loop
        loop.in_body = False
        if error is not None and not isinstance(error, PathEnded):
            return False
        loop.reached_end = error is None or bool(loop.continues.edges)
        loop.continues.finish(error)
        return True


class Loop(Construct):
    """An unrolled loop. Run-time jumps out of it meet at `breaks`, and at `continues` after each iteration."""

    item: Any = None

    def __init__(self, items: Iterator[Any] | None = None, iterable: Any = None) -> None:
        self.trace = current_trace()
        self.items, self.iterable = items, iterable
        self.breaks, self.continues = Join(), Join()
        self.in_body = False
        self.reached_end = True

    def roots(self) -> Iterator[Any]:
        """A list that is being looped over has the loop as one of its names."""
        if isinstance(self.iterable, list | dict):
            yield self.iterable

    def joins(self) -> tuple[Join, ...]:
        return self.breaks, self.continues

    def constructs_around_body(self) -> int:
        """From itself on."""
        return 1

    def iteration(self) -> _Iteration:
        return _Iteration(self)

    def advance(self) -> bool:
        """Whether to trace the body (again). False goes on to the loop's `else`."""
        assert self.items is not None
        if not self.reached_end:
            raise PathEnded
        limits.spend(limits.TURNS)
        self.item = next(self.items, UNSET)
        return self.item is not UNSET

    def __enter__(self) -> Loop:
        self.trace.open.append(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        resumes = bool(self.breaks.edges) and (error is None or isinstance(error, PathEnded))
        try:
            if resumes:
                self.breaks.finish(error)
        finally:
            self.trace.close(self, error)
        return resumes


class _RuntimeLoop(Loop):
    """A loop that can be traced again from the state in which it began."""

    unroll: int | None = None
    surely_runs = False

    def __init__(self) -> None:
        super().__init__()
        self.exits = Join()
        self.carried: dict[tuple[int, Any], tuple[Any, Carrier]] = {}
        self.at_header: Snapshot | None = None
        self.traces = 0
        self.is_draft = self.has_sketches = self.wants_exact = False
        loops = [loop for loop in self.trace.all_open() if isinstance(loop, _RuntimeLoop)]
        self.visit: Visit = loops[-1].visit.inner() if loops else Visit()

    def joins(self) -> tuple[Join, ...]:
        return self.breaks, self.continues, self.exits

    def mark_start(self) -> None:
        trace = self.trace
        self.around = [
            loop for loop in trace.open if isinstance(loop, _RuntimeLoop) and loop.entry and loop is not self
        ]
        if sum(loop.is_runtime for loop in self.around) >= _DEEPEST_NESTING:
            raise KernelError(f"run-time loops nest more than {_DEEPEST_NESTING} deep here, the limit for a kernel")
        self.entry = self.start = trace.snapshot()
        self.spent_before = trace.ops, trace.spent[limits.BRANCHES]
        self.outer, self.first_op = trace.block, len(trace.block)
        self.first_requirement = len(trace.module.requirements)
        self.edge_counts = [(join, len(join.edges)) for construct in trace.open for join in construct.joins()]

    def begin_trace(self) -> None:
        trace = self.trace
        self.traces += 1
        if self.traces > _MOST_TRACES:
            raise KernelError("what this loop carries changes its type or shape with every iteration")
        put_back(self.start)
        self.visit.begin_turn(1)
        trace.ops, trace.spent[limits.BRANCHES] = self.spent_before
        limits.spend(limits.BRANCHES)
        self.is_draft, self.has_sketches = not self.wants_exact, False
        del self.outer[self.first_op :], trace.module.requirements[self.first_requirement :]
        for join, count in self.edge_counts:
            del join.edges[count:]
        self.is_runtime = True
        trace.block = self.outer
        for (owner_id, key), (_, carrier) in self.carried.items():
            carrier.write(self.start.slots[owner_id].get(key, UNSET), self.start)
        # Each check of an index is a way out, and LLVM warns of a loop that it cannot unroll for those.
        unroll = min(self.unroll, 1) if trace.module.debug and type(self.unroll) is int else self.unroll
        op = emit("loop", unroll=unroll)
        op.regions = ([],)
        trace.block = op.regions[0]
        for (_, key), (owner, carrier) in self.carried.items():
            trace.set_slot(owner, key, carrier)
        self.at_header = trace.snapshot()

    def exit_unless(self, condition: Scalar, snapshot: Snapshot | None = None) -> None:
        op = emit("if", (condition,))
        op.regions = ([], [])
        with self.trace.inside(op.regions[1]):
            self.exits.arrive(None, snapshot)

    def may_sketch(self) -> bool:
        """Whether a draft lies far enough around this loop. If so, that draft will not stand."""
        draft = next((loop for loop in self.around[:-_EXACT_LEVELS] if loop.is_draft), None)
        if draft is not None:
            draft.has_sketches = True
        return draft is not None

    def sketch(self, header: Snapshot) -> None:
        """Gives the paths that leave the loop what a second trace would give them. Its ops are never used."""
        for (owner_id, key), (_, carrier) in self.carried.items():
            value, before = carrier.read(), header.slots[owner_id].get(key, UNSET)
            for edge in (edge for join, count in self.edge_counts for edge in join.edges[count:]):
                slots = edge.snapshot.slots.get(owner_id)
                if slots is not None and before is not UNSET and slots.get(key) is before:
                    slots[key] = value

    def end_trace(self) -> bool:
        """Whether to go on after the loop, and not trace it again."""
        if self.carries_all():
            self.wants_exact = self.has_sketches
            return not self.has_sketches
        self.wants_exact = False
        has_way_out = any(len(join.edges) > count for join, count in self.edge_counts)
        if not has_way_out or not self.may_sketch():
            return False
        assert self.at_header is not None
        self.sketch(self.at_header)
        for slot, value in self.set_first.items():
            self._keep_last_value(slot, value)
        return True

    def carries_all(self) -> bool:
        """Whether every slot that the trace changed was carried, in a variable that fits."""
        if not self.reached_end:
            return True
        assert self.at_header is not None
        end = self.trace.snapshot()
        snapshots = [self.start, self.at_header, end]
        changed = {(id(owner), key): (owner, values) for owner, key, values in self.start.differences(snapshots[1:])}
        stands = True
        for slot, (owner, values) in changed.items():
            previous = self.carried.get(slot, (None, None))[1]
            if isinstance(previous, Dropped):
                continue
            carrier = slot_carrier(owner, slot[1], values, snapshots, in_loop=True)
            if previous is None or carrier.signature != previous.signature:
                self.carried[slot] = owner, carrier
                # A variable that the body sets for the first time was as unset at the header as it will be.
                stands &= values[0] is UNSET
        self.set_first = {
            slot: values[2]
            for slot, (_, values) in changed.items()
            if self.surely_runs and values[0] is UNSET and isinstance(values[2], NUMBERS)
        }
        if stands:
            for slot, (_, values) in changed.items():
                self.carried[slot][1].write(values[2], end)
                if slot in self.set_first:
                    self._keep_last_value(slot, values[2])
        return stands

    def _keep_last_value(self, slot: tuple[int, Any], value: Any) -> None:
        """A number that the body sets for the first time is still there after a loop that runs at least once."""
        if chosen.with_own_arithmetic(chosen.classes_of(value)):
            return
        (exit_edge,) = self.exits.edges
        variable = Variable(common_scalar([value]))
        variable.set(value)
        with self.trace.inside(exit_edge.block):
            exit_edge.snapshot.slots[slot[0]][slot[1]] = chosen.remember(variable.get(), chosen.classes_of(value))

    def leave(self) -> None:
        self.trace.block = self.outer
        self.is_runtime, self.entry = False, None
        self.exits.meet()
        for owner, carrier in self.carried.values():
            self.trace.remember_why(owner, carrier)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if self.is_runtime:
            self.trace.block = self.outer
        return super().__exit__(kind, error, traceback)


class RangeLoop(_RuntimeLoop):
    def __init__(self, steps: Range) -> None:
        super().__init__()
        steps.begin()
        self.steps, self.unroll = steps, steps.unroll
        self.inside = steps.index_prototype()
        dtype = type(self.inside)
        self.stop, self.step = dtype(steps.stop), dtype(steps.step)
        start = dtype(steps.start)
        self.surely_runs = (
            start.high < self.stop.low if self.step.low > 0 else self.step.high < 0 and start.low > self.stop.high
        )
        self.index = Variable(dtype.unknown())
        self.index.set(steps.start)
        # Where stepping past the end could wrap around, count the trips instead of comparing the index.
        upward = self.step.low > 0 and self.inside.high + self.step.high <= dtype.max
        downward = self.step.high < 0 and self.inside.low + self.step.low >= dtype.min
        self.predicate = "lt" if upward else "gt" if downward else None
        if self.predicate is None:
            count = steps.trip_count()
            self.remaining = Variable(type(count).unknown())
            self.remaining.set(count)

    def roots(self) -> Iterator[Any]:
        yield self.steps.item

    def advance(self) -> bool:
        if not self.traces:
            self.mark_start()
        elif self.end_trace():
            self.leave()
            return False
        self.begin_trace()
        index: Any = self.index.get()
        if self.predicate:
            self.exit_unless(arithmetic.compare(self.predicate, index, self.stop), self.at_header)
        else:
            remaining: Any = self.remaining.get()
            self.exit_unless(remaining != 0, self.at_header)
            self.remaining.set(remaining - 1)
        self.index.set(index + self.step)
        index = arithmetic.assume(index, self.inside.divisor, self.inside.low, self.inside.high)
        self.item = self.steps.item(index) if self.steps.item else index
        return True


class WhileLoop(_RuntimeLoop):
    """Unrolled for as long as compile-time values alone decide when it ends, and otherwise a run-time loop."""

    def __init__(self, is_endless: bool) -> None:
        super().__init__()
        self.iterations, self.is_endless = 0, is_endless
        self.ended = self.needs_runtime = self.is_paused = False
        self.place = sys._getframe(1).f_code, sys._getframe(1).f_lasti

    def require(self, condition: Any) -> None:
        """The loop's test, which starts each iteration."""
        test = truth(condition)
        if test is True and not (self.is_runtime and self.visit.has_runtime_test):  # a sketch needs the exit
            return
        if not self.is_runtime:
            self.ended, self.needs_runtime = test is False, test is not False
            raise PathEnded
        self.exit_unless(Bool(test))

    def advance(self) -> bool:
        if self.is_runtime:
            if self.end_trace():
                self.leave()
                return False
        elif self.ended:
            self.entry = None
            return False
        elif self.visit.is_runtime:
            self.mark_start()
        elif self._goes_on_unrolled():
            return True
        else:
            self._give_up_unrolling()
        self.begin_trace()
        return True

    def _give_up_unrolling(self) -> None:
        self.visit.is_runtime, self.visit.has_runtime_test = True, self.needs_runtime
        self.trace.runtime_whiles.add(self.place)
        if self.iterations - self.needs_runtime > 2 and self.visit.count_late_loop() > _DEEPEST_LATE_NESTING:
            refuse(
                f"`while` loops that depend on a run-time value only after their first turn nest more than "
                f"{_DEEPEST_LATE_NESTING} deep here, the limit for a kernel",
                "Start their counters from a run-time value, or loop over `range`.",
            )

    def _begin_unrolled(self) -> None:
        trace = self.trace
        self.mark_start()
        self.in_generator = trace.generator_base is not None
        self.consumers_joins = sum(len(construct.joins()) for construct in trace.open[: trace.generator_base or 0])

    def _must_be_runtime(self) -> bool:
        jumped = [len(join.edges) > count for join, count in self.edge_counts]
        if self.needs_runtime or any(jumped[self.consumers_joins :]):
            return True
        if not self.in_generator:
            emits = len(self.outer) > self.first_op
            return self.iterations > (MOST_UNROLLED_WHILE_ITERATIONS if emits else _MOST_COMPILE_TIME_ITERATIONS)
        # Its consumer may need the items to be Python's, so it stays unrolled unless only that consumer can end it.
        limit = _MOST_ENDLESS_ITERATIONS if self.is_endless else MOST_UNROLLED_WHILE_ITERATIONS
        was_runtime = self.place in self.trace.runtime_whiles
        return any(jumped) and not self.is_paused and (was_runtime or self.iterations > limit)

    def _goes_on_unrolled(self) -> bool:
        if not self.iterations:
            self._begin_unrolled()
        self.iterations += 1
        if self._must_be_runtime():
            if not self.is_paused:
                return False
            refuse(
                "this `while` turns out to be a run-time loop, but its generator has been advanced by hand",
                "Give the generator to one `for` statement, from its start.",
            )
        if not self.reached_end:
            raise PathEnded
        limits.spend(limits.TURNS)
        self.visit.begin_turn(self.iterations)
        return True

    def pause(self) -> None:
        self.is_paused, self.entry = True, None
