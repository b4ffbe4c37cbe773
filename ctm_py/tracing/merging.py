"""Carries values that differ between the paths that meet at one place.

For the values that one slot has on each path, `carrier` makes a tree of their shape, with an IR variable wherever they
differ. Each path `write`s its value into the tree, and the code after the meeting `read`s one back.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from types import CellType, SimpleNamespace
from typing import Any

from cute_ir.errors import KernelError
from cute_ir.ir.memory import Pointer, Space, Variable
from cute_ir.ir.views import View, make_view
from cute_ir.types import arithmetic
from cute_ir.types.dtypes import NUMBERS, Float32, Int32, PythonFloat, Scalar
from cute_layout import Layout, ScaledBasis

from . import chosen
from .kinds import is_copyable
from .records import records
from .snapshots import Snapshot
from .state import ORDER, UNSET, Immutable, Witness, assign, same, slots_of

HIDDEN_CHANGE = "changes, and a kernel cannot carry its contents"


class CannotCarry(Exception):
    """Its message completes "`x` ..."."""


class DifferentMemory(CannotCarry):
    """A tensor or a pointer that would lead into one allocation or another."""

    def __init__(self, pointers: Sequence[Pointer]) -> None:
        self.in_registers = any(pointer.space is Space.REGISTER for pointer in pointers)
        names = " or ".join(dict.fromkeys(f"`{pointer.origin}`" for pointer in pointers))
        why = ", and registers are chosen at compile time" if self.in_registers else ""
        super().__init__(f"refers to {names}, depending on the path{why}")

    def remedy(self, name: str) -> str:
        if self.in_registers:
            return (
                f"Copy the values with {name}.store(other.load()), or carry a fragment in place of the tensor, "
                "or unroll the loop with ctm.static_range."
            )
        return "Make the buffers the stages of one tensor and carry the index, or use each in a branch of its own."


class Carrier:
    signature: Hashable = None

    def __init__(self, value: Any) -> None:
        self.value = value

    def write(self, value: Any, snapshot: Snapshot) -> None:
        """A value that is the same on every path needs nothing written."""

    def read(self) -> Any:
        return self.value


class Dropped(Carrier):
    """A variable that has no usable value after the meeting. That is an error only if it is read."""

    signature = "dropped"

    def __init__(self, reason: CannotCarry) -> None:
        super().__init__(UNSET)
        self.reason = reason


class _InVariable(Carrier):
    def __init__(self, prototype: Scalar | Pointer, classes: frozenset[type] = frozenset()) -> None:
        self.variable, self.classes = Variable(prototype), classes
        if isinstance(prototype, Pointer):
            self.signature = prototype.alignment
        else:
            self.signature = type(prototype), prototype.divisor, prototype.low, prototype.high, classes

    def write(self, value: Any, snapshot: Snapshot) -> None:
        self.variable.set(value)

    def read(self) -> Any:
        return chosen.remember(self.variable.get(), self.classes) if self.classes else self.variable.get()


class _ByParts(Carrier):
    def __init__(self, parts: list[Carrier], rebuild: Callable[[list[Any]], Any]) -> None:
        self.parts, self.rebuild = parts, rebuild
        self.signature = tuple(part.signature for part in parts)

    def write(self, value: Any, snapshot: Snapshot) -> None:
        for carrier, part in zip(self.parts, _parts(value, snapshot).values(), strict=True):
            carrier.write(part, snapshot)

    def read(self) -> Any:
        rebuilt = self.rebuild([part.read() for part in self.parts])
        if trace := records():
            trace.copies[id(rebuilt)] = rebuilt
        return rebuilt


def _is_frozen(value: Any) -> bool:
    frozen_dataclass = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    return frozen_dataclass or isinstance(value, tuple | Immutable | View | Layout | ScaledBasis)


def _parts(value: Any, snapshot: Snapshot) -> dict[Any, Any]:
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if isinstance(value, View):
        return dict(enumerate((value.pointer, value.layout, value.swizzle, value.offset)))
    if isinstance(value, Layout):
        return dict(enumerate((value.shape, value.stride)))
    if isinstance(value, ScaledBasis):
        return {"scale": value.scale, ("axis", value.axis): None}
    if hasattr(value, "__parts__"):
        return dict(enumerate(value.__parts__()))
    has_more_than_items = isinstance(value, list | dict) and getattr(value, "__dict__", None)
    if id(value) in snapshot.slots and is_copyable(value.__class__) and not has_more_than_items:
        return snapshot.slots[id(value)]
    raise CannotCarry(f"holds a different {type(value).__name__} on different paths")


def _rebuild(like: Any, keys: list[Any], parts: list[Any]) -> Any:
    if isinstance(like, tuple):
        return tuple.__new__(type(like), parts)
    if isinstance(like, View):
        return make_view(*parts)
    if isinstance(like, Layout):
        return Layout(*parts)
    if isinstance(like, ScaledBasis):
        return ScaledBasis(parts[0], like.axis)
    if hasattr(like, "__parts__"):
        return like.__from_parts__(parts)
    if isinstance(like, list):
        return type(like)(parts)
    rebuilt = copy.copy(like) if isinstance(like, dict | SimpleNamespace) else object.__new__(type(like))
    for key in slots_of(rebuilt).keys() - set(keys):
        assign(rebuilt, key, UNSET)
    for key, part in zip(keys, parts, strict=True):
        if part is not UNSET:
            assign(rebuilt, key, part)
    return rebuilt


def common_scalar(values: Sequence[Any], in_loop: bool = False) -> Scalar:
    """A value that stands for any of these numbers."""
    dtype = arithmetic.merged_type(*values)
    if in_loop and dtype.bits < 32 and any(type(value) in (int, float, PythonFloat) for value in values):
        dtype = Float32 if dtype.is_float else Int32
    if dtype.is_float:
        return dtype.unknown()
    known = [value if isinstance(value, Scalar) else arithmetic.constant(value, dtype) for value in values]
    divisor = math.gcd(*(value.divisor for value in known)) or 1
    low, high = min(value.low for value in known), max(value.high for value in known)
    if in_loop:  # bounds would creep outwards with every trace of the body
        return dtype.unknown(divisor & -divisor)
    return dtype.unknown(divisor, low, high)


def _describe(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _has_another_name(values: Sequence[Any], snapshots: Sequence[Snapshot]) -> bool:
    paths = list(zip(values, snapshots, strict=True))
    return any(snapshot.references[id(value)] > (other is value) for value in values for other, snapshot in paths)


def carrier(
    values: Sequence[Any], snapshots: Sequence[Snapshot], in_loop: bool = False, shared: bool = False
) -> Carrier:
    """`shared` says that the values are parts of something that has another name."""
    first = values[0]
    if all(same(first, value) for value in values[1:]):
        return Carrier(first)
    if any(value is UNSET for value in values):
        raise CannotCarry("is not set on every path")
    if any(type(value) is Witness for value in values):
        raise CannotCarry(HIDDEN_CHANGE)
    if all(isinstance(value, NUMBERS) for value in values):
        classes = chosen.classes_of(*values)
        if cls := chosen.with_own_arithmetic(classes):
            raise CannotCarry(f"differs by path, and a kernel would carry a {cls.__name__} without its operators")
        try:
            return _InVariable(common_scalar(values, in_loop), classes)
        except KernelError as error:
            raise CannotCarry(f"differs by path, and {error.cause}") from None
    for value in values:
        if type(value) is not type(first):
            raise CannotCarry(f"is {_describe(first)} on one path and {_describe(value)} on another")
    if isinstance(first, Pointer):
        if any((value.origin, value.dtype) != (first.origin, first.dtype) for value in values):
            raise DifferentMemory(values)
        return _InVariable(Pointer.unknown(first.dtype, first.origin, min(value.alignment for value in values)))
    if type(first).__module__.startswith(("cute_layout.swizzle", "cute_ir.atoms.warps")) and all(
        first == v for v in values
    ):
        return Carrier(first)
    tables = [_parts(value, snapshot) for value, snapshot in zip(values, snapshots, strict=True)]
    keys = list(tables[0])
    if any(list(table) != keys for table in tables):
        raise CannotCarry(f"is {_describe(first)} of a different length or make on different paths")
    for table, value in zip(tables, values, strict=True) if hasattr(first, "__parts__") else ():
        if any(type(part) is str and part != tables[0][key] for key, part in table.items()):  # such as a shape
            raise CannotCarry(f"is {first!r} on one path and {value!r} on another")
    shared = shared or _has_another_name(values, snapshots)
    if shared and not _is_frozen(first):  # it is carried as a copy, which a write through the other name would miss
        raise CannotCarry(
            f"is bound to a different {type(first).__name__} on different paths, and one has another name"
        )
    parts = [carrier([table[key] for table in tables], snapshots, in_loop, shared) for key in keys]
    return _ByParts(parts, lambda read: _rebuild(first, keys, read))


def slot_carrier(
    owner: Any, key: Any, values: Sequence[Any], snapshots: Sequence[Snapshot], in_loop: bool = False
) -> Carrier:
    """A variable that cannot be carried is dropped. Any other slot is refused."""
    try:
        return carrier(values, snapshots, in_loop)
    except CannotCarry as error:
        if isinstance(owner, CellType):
            return Dropped(error.with_traceback(None))
        kind = type(owner).__name__
        if isinstance(owner, list) and any(value is UNSET for value in values):
            cause = "the length of a list changes"
        elif key is ORDER:
            cause = f"the order of a {kind}'s keys changes"
        elif type(values[0]) is Witness:
            cause = f"a {kind} {error}"
        else:
            cause = f"item {key!r} of a {kind} {error}" if isinstance(owner, list | dict) else f"`{kind}.{key}` {error}"
        refusal = cannot_carry(cause)
        if isinstance(error, DifferentMemory):
            refusal.remedy = error.remedy("tensor")
        raise refusal from None


def put_back(snapshot: Snapshot, others: Sequence[Snapshot] = ()) -> None:
    """Restores a snapshot, or refuses if that cannot be done for an object which the others have too."""
    for lost in snapshot.restore():
        if all(id(lost) in other.owners for other in others):
            raise cannot_carry(f"a {type(lost).__name__} {HIDDEN_CHANGE}")


def cannot_carry(cause: str) -> KernelError:
    return KernelError(
        f"under this run-time control flow, {cause}",
        remedy="Give it a value of the same kind beforehand, or make the control flow compile-time "
        "(ctm.static_range, ctm.Const).",
    )
