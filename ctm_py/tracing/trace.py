"""The state of one trace: the constructs that are open, and the places where paths meet."""

from __future__ import annotations

import inspect
import itertools
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import CellType, GeneratorType, ModuleType
from typing import Any

from cute_ir.errors import KernelError
from cute_ir.ir.core import Block, Label, Module, Op, builder, emit, refuse
from cute_ir.source import SourceLine, current_source

from ..errors import BrokenContract
from . import limits
from .kinds import is_opaque
from .merging import CannotCarry, Carrier, Dropped, carrier, put_back, slot_carrier
from .records import Records
from .snapshots import Snapshot
from .state import assign, can_change, sealed_parts

_NAMELESS = ""  # in `Trace.dropped`, for the variables of functions that have returned


class PathEnded(BaseException):
    """The path being traced has jumped away. The innermost run-time construct goes on with the next one."""


class Construct:
    """An open function, arm, loop or `with`."""

    is_runtime = False
    entry: Snapshot | None = None

    def roots(self) -> Iterator[Any]:
        """The Python state that it keeps alive."""
        return iter(())

    def given(self) -> Iterator[Any]:
        """The state that a function got from outside."""
        return iter(())

    def joins(self) -> tuple[Join, ...]:
        return ()

    def unwind(self) -> None:
        """Does what Python does when a jump leaves it."""

    def suspended(self) -> Iterator[Construct]:
        """The constructs of the generator that it loops over, if they are not on the stack."""
        return iter(())

    def pause(self) -> None:
        """Its generator has yielded to code that cannot be traced again."""

    def cleans_up(self) -> bool:
        """Whether closing its generator would run code."""
        return False

    def is_conditional(self) -> bool:
        """Whether some paths through it skip the code that is being traced."""
        return self.is_runtime or any(join.edges for join in self.joins())

    def catches(self, error: type[Exception]) -> bool:
        return False

    def name_of(self, cell: CellType) -> str | None:
        return None


class Run:
    """A generator that has been started. Its constructs are on the stack while it runs, or if they are conditional."""

    def __init__(self, steps: GeneratorType[Any, Any, Any], is_users: bool) -> None:
        self.trace, self.steps, self.is_users = current_trace(), steps, is_users
        self.constructs: list[Construct] = []
        self.on_stack = self.is_looped_over = False
        self.trace.runs.append(self)

    def step(self, method: str, *args: Any, reads_result: bool = True) -> Any:
        """Calls `send`, `throw` or `close`. What the generator returns need not be carried unless it is read."""
        trace = self.trace
        if not self.on_stack:
            trace.open += self.constructs
        base = len(trace.open) - len(self.constructs)
        self.constructs, self.on_stack = [], False
        outer = trace.generator_base, trace.unread_frame
        trace.generator_base, trace.unread_frame = base if self.is_users else None, None if reads_result else base
        try:
            return getattr(self.steps, method)(*args)
        finally:
            trace.generator_base, trace.unread_frame = outer
            self.constructs, self.on_stack = trace.open[base:], True
            if not any(construct.is_conditional() for construct in self.constructs):
                self.shelve()

    def shelve(self) -> None:
        del self.trace.open[len(self.trace.open) - len(self.constructs) :]
        self.on_stack = False

    def pause(self) -> None:
        for construct in self.constructs:
            construct.pause()

    def cleans_up(self) -> bool:
        return any(construct.cleans_up() for construct in self.constructs)

    def roots(self) -> Iterator[Any]:
        return (root for construct in self.constructs if not self.on_stack for root in construct.roots())

    def close_late(self) -> None:
        """Python would have closed it when its last name went, which snapshots hide. That must make no difference."""
        frame, ops = self.steps.gi_frame, list[Op]()
        assert frame is not None
        source = SourceLine(frame.f_code.co_filename, frame.f_lineno)
        before = Snapshot(self.constructs[0].given() if self.cleans_up() else ())
        with self.trace.inside(ops):
            self.step("close")
        if ops or any(before.differences([Snapshot((), before)])):
            raise KernelError(
                "this generator is left unfinished in a `try` or a `with`, and a kernel cannot tell when that ends",
                source,
                "Call its close().",
            )


class Trace(Records):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.open: list[Construct] = []
        self.dropped: dict[str, tuple[CannotCarry, SourceLine | None]] = {}
        self.failure: BaseException | None = None
        self.carried_slots: set[tuple[int, Any]] = set()
        self.ops = 0
        self.filled_caches: list[Any] = []
        self.runtime_whiles: set[Any] = set()  # the places of those that have become run-time loops
        self.runs: list[Run] = []  # of the generators that have been started
        self.positions: dict[int, Run] = {}
        self.new_positions = itertools.count(1)
        self.watched: set[int] = set()  # by id, the generators that a snapshot keeps alive
        self.generator_base: int | None = None  # while a user's generator runs, where its constructs start in `open`
        self.unread_frame: int | None = None  # where in `open` a running generator is whose result nothing reads
        self._adopted: dict[int, Any] = {}
        self._snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()

    def append(self, op: Op) -> None:
        self.ops += 1
        if self.ops > limits.LIMITS[limits.OPS]:
            limits.exceeded(limits.OPS)
        self.block.append(op)

    def all_open(self) -> list[Construct]:
        return [part for construct in self.open for part in (construct, *construct.suspended())]

    def kept(self, snapshot: Snapshot) -> Snapshot:
        """Gives it the objects that have been adopted, and those that will be."""
        for thing in self._adopted.values():
            snapshot.include(thing)
        self._snapshots.add(snapshot)
        return snapshot

    def snapshot(self, *extra: Any, earlier: Snapshot | None = None, outside: Construct | None = None) -> Snapshot:
        constructs = self.open[: self.open.index(outside)] if outside else self.open
        earlier = earlier or next((construct.entry for construct in reversed(constructs) if construct.entry), None)
        return self.kept(Snapshot([*extra, *(root for construct in constructs for root in construct.roots())], earlier))

    def snapshot_after(self, frame: Construct, result: Any) -> Snapshot:
        """Of what outlives a function. Its own variables do not, so they need no carrying and are no other name."""
        roots = (root for construct in self.open[: self.open.index(frame)] for root in construct.roots())
        return self.kept(Snapshot([result, *roots], None, frame.given()))

    def adopt(self, thing: Any) -> None:
        """Watches an object from a place that snapshots do not look into, such as `os.environ` or a cache."""
        if isinstance(thing, ModuleType):
            has_state = can_change(thing.__name__)
        elif inspect.isroutine(thing):
            has_state = not isinstance(getattr(thing, "__self__", None), ModuleType | None)
        else:
            has_state = not is_opaque(thing.__class__)
        if has_state and id(thing) not in self._adopted and self.is_conditional():
            self._adopted[id(thing)] = thing
            for snapshot in self._snapshots:
                snapshot.include(thing)

    def hand_over(self, thing: Any) -> None:
        """Code that is not traced gets an object. The sealed ones that it may change through that count as changed."""
        if not isinstance(thing, tuple | list | dict) and self.is_conditional():
            for part in sealed_parts(thing):
                self.uses[id(part)] = part, self.uses.get(id(part), (part, 0))[1] + 1

    def dropped_variable(self, error: BaseException) -> str | None:
        """The variable that the error misses, if that is because of the paths which met."""
        name = re.search(r"(?:variable|name) '(\w+)'", str(error)) if isinstance(error, NameError) else None
        if name and name[0].startswith("variable") and name[1] not in self.dropped and _NAMELESS in self.dropped:
            self.dropped[name[1]] = self.dropped[_NAMELESS]
        return name[1] if name and name[1] in self.dropped else None

    def note_refusal(self, error: BaseException | None) -> None:
        """For an error that the user's code may be about to swallow."""
        is_ours = isinstance(error, KernelError | BrokenContract | RecursionError)
        if error is not None and (is_ours or self.dropped_variable(error)):
            self.refusals.append(error)

    def may_raise(self, error: type[Exception]) -> None:
        if any(construct.catches(error) for construct in self.open):
            self.failure = KernelError(
                f"this may raise {error.__name__} while the kernel runs, where no `except` can catch it",
                current_source(),
                "Test for the case with `if`.",
            )
            raise self.failure

    def raises_only_in_python(self, error: type[Exception]) -> None:
        """For an operation that gives infinity or NaN instead. A handler that names the error counts on it."""
        if any(construct.catches(error) and not construct.catches(Exception) for construct in self.open):
            refuse(
                f"a kernel gives infinity or NaN where Python raises {error.__name__}, so no `except` can catch it",
                "Test for the case with `if`.",
            )

    def is_conditional(self) -> bool:
        return any(construct.is_conditional() for construct in self.open)

    def remember_why(self, owner: Any, carried: Carrier) -> None:
        """Keeps the reason that a variable is dropped, for the error if it is read."""
        if isinstance(carried, Dropped):
            for name in [*filter(None, (construct.name_of(owner) for construct in self.open))] or [_NAMELESS]:
                self.dropped[name] = carried.reason, current_source()

    def set_slot(self, owner: Any, key: Any, carried: Carrier) -> None:
        self.remember_why(owner, carried)
        self.carried_slots.add((id(owner), key))
        assign(owner, key, carried.read())

    def close(self, construct: Construct, error: BaseException | None) -> None:
        """An exception cannot be raised on one path alone, so one that leaves a run-time construct ends the trace."""
        self.open.pop()
        if construct.is_conditional() and error is not None and not isinstance(error, PathEnded):
            self.failure = self.failure or error


def current_trace() -> Trace:
    trace = builder()
    assert isinstance(trace, Trace)
    return trace


@dataclass
class Edge:
    """A path that has reached a join: where its ops end, and the state and value that it brings."""

    block: Block
    snapshot: Snapshot
    value: Any


class Join:
    """A place where paths meet: after the function that they are `leaving`, or `outside` a loop over a generator."""

    def __init__(
        self, subject: str = "the result", leaving: Construct | None = None, outside: Construct | None = None
    ) -> None:
        self.edges: list[Edge] = []
        self.subject, self.leaving, self.outside = subject, leaving, outside

    def arrive(self, value: Any = None, snapshot: Snapshot | None = None) -> None:
        """The caller may have a `snapshot` that is current."""
        trace = current_trace()
        if self.leaving:
            snapshot = trace.snapshot_after(self.leaving, value)
        elif snapshot is None:
            earlier = self.edges[0].snapshot if self.edges else None
            snapshot = trace.snapshot(value, earlier=earlier, outside=self.outside)
        self.edges.append(Edge(trace.block, snapshot, value))

    def arrive_and_jump(self, value: Any = None) -> None:
        """Ends the path here. Its assignments and its jump are filled in later, in a block kept for them."""
        op = emit("edge")
        op.regions = ([],)
        with current_trace().inside(op.regions[0]):
            self.arrive(value)

    def meet(self, jumps: bool = True, is_in_place: bool = False) -> Any:
        """Continues as all the paths that arrived, and returns their value. `is_in_place` if the state is theirs."""
        trace, edges = current_trace(), self.edges
        self.edges = []
        if not edges:
            raise PathEnded
        snapshots = [edge.snapshot for edge in edges]
        slots = [
            (owner, key, values, slot_carrier(owner, key, values, snapshots))
            for owner, key, values in snapshots[0].differences(snapshots[1:])
        ]
        try:
            result = carrier([edge.value for edge in edges], snapshots)
        except CannotCarry as error:
            raise KernelError(
                f"{self.subject} {error}", remedy="Give it the same kind of value on every path."
            ) from None
        label = Label()
        for index, edge in enumerate(edges):
            with trace.inside(edge.block):
                for _, _, values, carried in slots:
                    carried.write(values[index], edge.snapshot)
                result.write(edge.value, edge.snapshot)
                if jumps:
                    emit("goto", label=label)
        if jumps:
            emit("label", label=label)
        if not is_in_place:
            for snapshot in snapshots[:0:-1]:
                snapshot.restore()
            put_back(snapshots[0], snapshots[1:])
        for owner, key, _, carried in slots:
            trace.set_slot(owner, key, carried)
        return result.read()

    def finish(self, error: BaseException | None, value: Any = None) -> Any:
        """Ends the construct that leads here. Without run-time jumps, Python's own flow simply goes on."""
        if error is None and self.edges:
            self.arrive_and_jump(value)
        return self.meet() if self.edges else value


def without_edges(block: Block) -> Block:
    """Splices the finished edges into their blocks."""
    spliced = []
    for op in block:
        op.regions = tuple(map(without_edges, op.regions))
        spliced += op.regions[0] if op.name == "edge" else [op]
    return spliced
