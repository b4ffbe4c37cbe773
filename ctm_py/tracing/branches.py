"""`if`, and the expressions that branch: `x if c else y`, `and`, `or` and chained comparisons."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from cute_ir.instructions import Effects
from cute_ir.ir.core import Op, emit
from cute_ir.types import arithmetic
from cute_ir.types.dtypes import NUMBERS, Bool, Scalar

from . import chosen, limits
from .kinds import is_opaque
from .merging import put_back
from .methods import special_method
from .ranges import Range
from .trace import Construct, Join, PathEnded, current_trace

_HARMLESS_OPS = {"add", "sub", "mul", "neg", "and", "or", "xor", "cmp", "select", "convert", "bitcast", "alias"}


def truth(value: Any) -> bool | Scalar:
    """A Python bool where that is known now, else a Bool."""
    if isinstance(value, Range):
        return truth(value.has_items())
    if not isinstance(value, Scalar):
        own = special_method(value, "bool")
        return truth(own(value)) if own else bool(value)
    return Bool(value) if value.constant is None else bool(value.constant)


def negation(value: Any) -> bool | Scalar:
    test = truth(value)
    return not test if isinstance(test, bool) else ~test


class _KnownBranch:
    def __init__(self, taken: bool) -> None:
        self.taken = taken

    def takes(self, side: bool) -> bool:
        return side == self.taken

    def __enter__(self) -> None: ...

    def __exit__(self, *error: Any) -> None: ...

    def finish(self) -> None: ...

    finish_without_else = finish


class _RuntimeBranch(Construct):
    is_runtime = True

    def __init__(self, condition: Scalar, *held: Any) -> None:
        limits.spend(limits.BRANCHES)
        self.trace = current_trace()
        self.held = held
        self.entry = self.before = self.trace.snapshot(*held)
        self.outer = self.trace.block
        self.op = emit("if", (condition,))
        self.op.regions = ([], [])
        self.after = Join("the value of this expression")
        self.value: Any = None
        self.is_unchanged = True  # by the arms so far, as Python's state is by most: they only emit ops

    def roots(self) -> Iterator[Any]:
        return iter(self.held)

    def takes(self, side: bool) -> bool:
        if not side and not self.is_unchanged:
            put_back(self.before)
        self.trace.block = self.op.regions[not side]
        return True

    def __enter__(self) -> None:
        self.trace.open.append(self)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        is_plain = error is None and is_opaque(self.value.__class__)
        self.is_unchanged = self.is_unchanged and is_plain and self.before.is_current()
        if error is None:
            self.after.arrive(self.value, self.before if self.is_unchanged else None)
        self.trace.close(self, error)
        self.trace.block = self.outer
        return isinstance(error, PathEnded)

    def finish(self) -> Any:
        return self.after.meet(jumps=False, is_in_place=self.is_unchanged)

    def finish_without_else(self) -> None:
        self.takes(False)
        self.after.arrive(None, self.before)
        self.trace.block = self.outer
        self.finish()


_KNOWN = {side: _KnownBranch(side) for side in (False, True)}


def branch(condition: Any) -> _KnownBranch | _RuntimeBranch:
    test = truth(condition)
    return _KNOWN[test] if isinstance(test, bool) else _RuntimeBranch(test)


def is_harmless(op: Op) -> bool:
    """Whether the op may as well run when its arm is not taken."""
    if op.name in ("udiv", "urem", "shl", "shr"):
        return op.operands[1].constant is not None
    return op.name in _HARMLESS_OPS or (op.name == "instruction" and op.attrs["instruction"].effects is Effects.PURE)


def choose(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    test = truth(condition)
    if isinstance(test, bool):
        return if_true() if test else if_false()
    arms = _RuntimeBranch(test, if_true, if_false)
    for side, arm in ((True, if_true), (False, if_false)):
        arms.takes(side)
        with arms:
            arms.value = arm()
    edges, ops = arms.after.edges, [op for region in arms.op.regions for op in region]
    plain = len(edges) == 2 and all(isinstance(edge.value, NUMBERS) for edge in edges) and all(map(is_harmless, ops))
    values = [edge.value for edge in edges]
    plain = plain and not chosen.with_own_arithmetic(chosen.classes_of(*values))
    if plain and not any(edges[0].snapshot.differences([edges[1].snapshot])):
        # With no branch, the launcher can evaluate it too: see ctm.require.
        arms.outer[-1:] = ops
        selected = arithmetic.select(test, values[0], values[1], arithmetic.merged_type(*values))
        result = chosen.remember(selected, chosen.classes_of(*values))
    else:
        result = arms.finish()
    return _foregone(condition, values, result)


def _foregone(condition: Any, values: list[Any], result: Any) -> Any:
    """`i < n and bias is not None` is known to be false without a bias, so the code that it guards is not traced."""
    if len(values) == 2 and isinstance(condition, Bool):
        for side, own, other in ((True, *values), (False, *values[::-1])):
            if own is condition and isinstance(other, bool | Bool) and truth(other) is side:
                return Bool(side)
    return result


def all_of(first: Any, *rest: Callable[[], Any]) -> Any:
    return choose(first, lambda: all_of(rest[0](), *rest[1:]), lambda: first) if rest else first


def any_of(first: Any, *rest: Callable[[], Any]) -> Any:
    return choose(first, lambda: first, lambda: any_of(rest[0](), *rest[1:])) if rest else first
