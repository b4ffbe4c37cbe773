"""Forward-mode differentiation: each op is followed by those of its tangent, and each variable gets a twin.

    set $y, %x                      set $y, %x;  set $dy, 1
    loop {                          loop {
      %1 = get $y                     %1 = get $y;  %d1 = get $dy
      %2 = mul %1, %x                 %2 = mul %1, %x;  %d2 = %d1 * %x + %1
      set $y, %2                      set $y, %2;  set $dy, %d2
    }                               }

So a branch or a loop needs no rule and no tape.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

from cute_ir.ir.core import Block, Op, builder
from cute_ir.ir.memory import Variable
from cute_ir.types.arithmetic import select
from cute_ir.types.dtypes import DType, Float32, Float64, Scalar

from .activity import Activity
from .rules import Partial, Rule, rule_of


class _Tangent(NamedTuple):
    """One that is `masked` is 0 on the paths where its value does not vary."""

    value: Partial
    masked: bool = False


def tangent_type(value: Scalar) -> DType:
    return Float64 if value.bits == 64 else Float32


def _chained(partial: Partial, tangent: _Tangent, flattens: bool) -> Partial:
    """Their product, in which 0 beats infinity: sqrt(max(x, 0)) and 1 / (1 + exp(-x)) are flat far to the left."""
    if isinstance(partial, Scalar) and partial.constant is not None and math.isfinite(partial.constant):
        partial = float(partial.constant)
    if not isinstance(partial, Scalar):
        return tangent.value if partial == 1 else partial * tangent.value
    if not isinstance(tangent.value, Scalar):
        return partial if tangent.value == 1 else partial * tangent.value
    zeros = [side == 0 for side, may in ((tangent.value, tangent.masked), (partial, flattens)) if may]
    product = partial * tangent.value
    return select(functools.reduce(operator.or_, zeros), 0, product) if zeros else product


class Tangents:
    """The derivatives of a trace's values by each of its `seeds`."""

    def __init__(self, activity: Activity, seeds: Sequence[Scalar]) -> None:
        self._varies = activity.varies
        self._known = {(seed.id, index): _Tangent(1.0) for index, seed in enumerate(seeds)}
        self._twins: dict[tuple[Hashable, int], Variable] = {}

    def of(self, value: Scalar, seed: int) -> Partial:
        return self._known.get((value.id, seed), _Tangent(0.0)).value

    def insert(self, block: Block) -> None:
        """Adds their ops to the block, at the lines of those that they follow."""
        current, ops = builder(), block.copy()
        block.clear()
        outer = current.source
        try:
            with current.inside(block):
                for op in ops:
                    block.append(op)
                    for region in op.regions:
                        self.insert(region)
                    current.source = op.source
                    self._differentiate(op)
        finally:
            current.source = outer

    def _twin(self, op: Op, seed: int) -> Variable:
        variable = op.attrs["variable"]
        if (variable, seed) not in self._twins:
            self._twins[variable, seed] = Variable(tangent_type(variable.prototype).unknown())
        return self._twins[variable, seed]

    def _differentiate(self, op: Op) -> None:
        if op.name == "set":
            for seed in sorted(self._varies.get(op.attrs["variable"], ())):
                self._twin(op, seed).set(self.of(op.operands[0], seed))
            return
        if len(op.results) != 1 or not (seeds := sorted(self._varies.get(op.results[0].id, ()))):
            return
        (result,) = op.results
        if op.name == "get":
            found = [_Tangent(cast(Scalar, self._twin(op, seed).get()), True) for seed in seeds]
        elif op.name == "select":
            test, a, b = op.operands
            found = [_Tangent(select(test, self.of(a, s), self.of(b, s), tangent_type(result)), True) for s in seeds]
        else:
            found = self._by_rule(cast(Rule, rule_of(op)), result, seeds)
        self._known |= {(result.id, seed): tangent for seed, tangent in zip(seeds, found, strict=True)}

    def _by_rule(self, rule: Rule, result: Scalar, seeds: Sequence[int]) -> list[_Tangent]:
        dtype = tangent_type(result)
        partials, found = rule.partials(*map(dtype, (result, *rule.operands))), []
        for seed in seeds:
            given = [self._known.get((operand.id, seed)) for operand in rule.operands]
            terms = [_chained(p, own, rule.flattens) for p, own in zip(partials, given, strict=True) if own]
            total = functools.reduce(operator.add, terms or [0.0])
            masked = rule.masks or any(own.masked for own in given if own)
            found.append(_Tangent(dtype(total) if isinstance(total, Scalar) else total, masked))
        return found
