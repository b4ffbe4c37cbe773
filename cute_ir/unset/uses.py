"""An unset value may be loaded, computed with and dropped, as under a mask. It is a mistake only once it is used."""

from __future__ import annotations

from typing import Any

from ..dead_code import is_pure
from ..ir.core import Op
from ..ir.memory import Space
from .accesses import LOADS, STORES


def carries(op: Op) -> bool:
    """Whether the op only passes its operands on to its results."""
    return op.name not in LOADS and is_pure(op)


def stored_values(op: Op) -> tuple[Any, ...]:
    """Those that the op puts in a register tensor."""
    if op.name not in STORES or op.operands[0].space is not Space.REGISTER:
        return ()
    return op.operands[1:] if op.name == "store" else op.operands[1:2]


def used_operands(op: Op) -> tuple[Any, ...]:
    """Those that reach memory, an address, a branch, or an instruction that does more than compute."""
    if op.name == "set" or carries(op):
        return ()
    kept = len(stored_values(op))
    return op.operands[:1] + op.operands[1 + kept :]
