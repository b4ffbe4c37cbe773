"""setp, set and slct."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..decoding import FLOATS, INTEGERS, Decoder, instruction, literal
from ..formats import flush, to_values, unpack
from ..machine import Step
from ..program import Array, Pair, type_bits
from ..threads import Group
from .floats import format_of

Function = Callable[..., Any]

_ORDERED: dict[str, Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}
_OPPOSITE_OF = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_COMBINE: dict[str, Function] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _numbers(decoder: Decoder, name: str) -> Function:
    """From bits to comparable numbers. A packed type gets an axis for its halves."""
    if name in INTEGERS:
        return lambda bits: bits
    form, flushes = format_of(name), decoder.flag("ftz")

    def numbers(bits: Array) -> Array:
        bits = unpack(bits[:, None], form.bits).T if name.endswith("x2") else bits
        return to_values(flush(bits, form) if flushes else bits, form)

    return numbers


def _comparison(decoder: Decoder, name: str) -> tuple[Callable[[Group], Array], Callable[[Array, Group], Array]]:
    """The comparison, and what combines an outcome with the last operand."""
    relation = decoder.need(*_ORDERED, *_OPPOSITE_OF, *_UNSIGNED)
    test, opposite = _ORDERED[_OPPOSITE_OF.get(relation) or _UNSIGNED.get(relation, relation)], relation in _OPPOSITE_OF
    numbers, logic = _numbers(decoder, name), decoder.take(*_COMBINE)
    a, b = (decoder.source(operand, name) for operand in decoder.operands[1:3])

    def compare(group: Group) -> Array:
        outcome: Array = test(numbers(a[group.at]), numbers(b[group.at]))
        return ~outcome if opposite else outcome

    if not logic:
        return compare, lambda outcome, group: outcome
    other = decoder.predicate(decoder.operands[3])
    return compare, lambda outcome, group: _COMBINE[logic](outcome, other(group))


@instruction("setp")
def _set_predicate(decoder: Decoder) -> Step:
    name, result = decoder.need(*INTEGERS, *FLOATS), decoder.operands[0]
    compare, combine = _comparison(decoder, name)
    if not isinstance(result, Pair):
        target = decoder.target(result, "pred")
        return lambda group: target.__setitem__(group.at, combine(compare(group), group))
    write = decoder.scatter((result.first, result.second), "pred")

    def step(group: Group) -> None:
        outcome = compare(group)
        write(group.at, combine(outcome if outcome.ndim == 2 else np.stack([outcome, ~outcome]), group).T)

    return step


@instruction("set")
def _set(decoder: Decoder) -> Step:
    result, name = decoder.need(*INTEGERS, *FLOATS), decoder.need(*INTEGERS, *FLOATS)
    compare, combine = _comparison(decoder, name)
    width = type_bits(result) // (2 if name.endswith("x2") else 1)
    true = literal(-1, f"b{width}") if result in INTEGERS else literal(1.0, result.removesuffix("x2"))
    target = decoder.target(decoder.operands[0], "b32")

    def step(group: Group) -> None:
        values = combine(compare(group), group) * true
        target[group.at] = unpack(values.T, 32)[:, 0] if values.ndim == 2 else values

    return step


@instruction("slct")
def _select_by_sign(decoder: Decoder) -> Step:
    name, selector = decoder.need(*INTEGERS, *FLOATS), decoder.need("s32", "f32")
    numbers = _numbers(decoder, selector)
    return decoder.compute(lambda a, b, c: np.where(numbers(c) >= 0, a, b), name, [name, name, selector])
