"""Which values of a trace vary with which arguments, and where a derivative is lost."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from cute_ir.errors import KernelError
from cute_ir.instructions import Effects
from cute_ir.ir.core import Block, Op, Value, walk
from cute_ir.ir.memory import Pointer
from cute_ir.ir.views import View
from cute_ir.types.dtypes import Scalar

from .rules import is_flat, name_of, rule_of

_REMEDY = "If no gradient should pass here, wrap the value in ctm.stop_gradient."


def _place(value: Value) -> Hashable:
    """All pointers into one allocation share a place, so that what is stored is followed to its loads."""
    pointer = value.pointer if isinstance(value, View) else value
    return pointer.origin if isinstance(pointer, Pointer) else value.id


def _refusal(op: Op) -> KernelError:
    if op.name in ("bitcast", "pack"):
        what = "the bits of a float"
    elif any(isinstance(operand, View | Pointer) for operand in op.operands):
        what = "a value that passes through memory"
    else:
        what = f"`{name_of(op)}`"
    return KernelError(f"cannot differentiate {what}", op.source, _REMEDY)


class Activity:
    """`varies` has, for a value's id or a variable, the indices of the seeds that it depends on.

    Whatever an op without a rule makes of such a value is `lost`, and so is all that is computed from that.
    """

    def __init__(self, ops: Block, seeds: Sequence[Scalar]) -> None:
        self.varies: dict[Hashable, set[int]] = {seed.id: {index} for index, seed in enumerate(seeds)}
        self.lost: dict[Hashable, Op] = {}
        flat = [op for op in walk(ops) if not op.regions and not is_flat(op)]
        while sum(map(self._spread, flat)):  # a loop's later ops reach its earlier ones
            pass

    def require_derivative(self, value: Scalar) -> None:
        if value.id in self.lost:
            raise _refusal(self.lost[value.id])

    def _spread(self, op: Op) -> bool:
        """Whether it learned anything."""
        if op.name == "set":
            return self._follow([_place(op.operands[0])], op.attrs["variable"])
        if op.name == "get":
            return self._follow([op.attrs["variable"]], _place(op.results[0]))
        if op.name == "select":
            return self._follow([operand.id for operand in op.operands[1:]], op.results[0].id)
        if rule := rule_of(op):
            return self._follow([operand.id for operand in rule.operands], op.results[0].id)
        places = list(map(_place, op.operands))
        cause = next((self.lost[place] for place in places if place in self.lost), None)
        if cause is None and not any(place in self.varies for place in places):
            return False
        if op.name == "instruction" and op.attrs["instruction"].effects is Effects.MEMORY:
            raise _refusal(op)  # nothing says which memory it writes
        written = [operand for operand in op.operands if isinstance(operand, View | Pointer) and not op.results]
        new = {_place(value) for value in (*op.results, *written)} - self.lost.keys()
        self.lost |= dict.fromkeys(new, cause or op)
        return bool(new)

    def _follow(self, sources: Sequence[Hashable], result: Hashable) -> bool:
        cause = next((self.lost[source] for source in sources if source in self.lost), None)
        if cause is not None and result not in self.lost:
            self.lost[result] = cause
            return True
        seeds = {seed for source in sources for seed in self.varies.get(source, ())}
        if seeds.issubset(self.varies.get(result, ())):
            return False
        self.varies.setdefault(result, set()).update(seeds)
        return True
