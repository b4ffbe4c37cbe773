"""Notes to the simulator. Each is a comment in the PTX, so ptxas drops it, and all that only it uses.

The simulator keeps a state for each cell of a watched register tensor: 0 once it holds a proper value.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..types.dtypes import Int32, Scalar, Uint32
from .declaration import Effects, Instruction


def _text(name: str) -> str:
    """A user's name as one token."""
    return "x" + name.encode(errors="replace").hex()


def _note(opcode: str, *operands: int | str | Scalar, returns: bool = False) -> Scalar:
    values = [operand for operand in operands if isinstance(operand, Scalar)]
    numbers = iter(range(returns, returns + len(values)))
    texts = ["$0"] * returns + [f"${next(numbers)}" if isinstance(o, Scalar) else str(o) for o in operands]
    ptx = f"{'mov.u32 $0, 0; ' * returns}// cute_sim: {opcode} {', '.join(texts)};"
    types = tuple(Int32 if value.is_signed else Uint32 for value in values)
    result: Scalar = Instruction("note", ptx, (Uint32,) * returns, types, effects=Effects.ORDERED)(*values)
    return result


def declare_registers(tensor: int, cells: int, name: str) -> None:
    """All its cells are unset from here on."""
    _note("unset.declare", tensor, cells, _text(name))


def mark_registers(tensor: int, first: int | Scalar, count: int, state: int | Scalar) -> None:
    _note("unset.mark", tensor, first, count, state)


def query_register(tensor: int, cell: int | Scalar) -> Scalar:
    """The cell's state. That of an unset one names this read."""
    return _note("unset.query", tensor, cell, returns=True)


def require_set(states: Iterable[Scalar]) -> None:
    _note("unset.check", *states)


def begin_scope(spans_cluster: bool, allocations: Iterable[tuple[str, int, int]]) -> None:
    """These (name, start, bytes) of shared memory are new, and hold nothing yet."""
    fields = (field for name, start, size in allocations for field in (_text(name), start, size))
    _note("shared.scope", int(spans_cluster), *fields)
