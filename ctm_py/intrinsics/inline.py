"""Inline PTX, for the instruction that the language lacks."""

from __future__ import annotations

import re
from typing import Any, overload

from cute_ir import KernelError
from cute_ir.instructions import Effects, Instruction
from cute_ir.ir.memory import Pointer
from cute_ir.targets import Availability
from cute_ir.types.arithmetic import as_scalar
from cute_ir.types.dtypes import Scalar, as_dtype
from cute_ir.types.hints import DTypeLike, NumberLike, ScalarT

_REGISTER = re.compile(r"\$(\d+)")


@overload
def inline_ptx(
    ptx: str, *operands: NumberLike | Pointer, returns: tuple[()] = (), pure: bool = False, since: int = 70
) -> None: ...
@overload
def inline_ptx(
    ptx: str, *operands: NumberLike | Pointer, returns: type[ScalarT], pure: bool = False, since: int = 70
) -> ScalarT: ...
@overload
def inline_ptx(
    ptx: str, *operands: NumberLike | Pointer, returns: DTypeLike, pure: bool = False, since: int = 70
) -> Scalar: ...
@overload
def inline_ptx(
    ptx: str,
    *operands: NumberLike | Pointer,
    returns: tuple[DTypeLike, *tuple[DTypeLike, ...]] | list[DTypeLike],
    pure: bool = False,
    since: int = 70,
) -> tuple[Scalar, ...]: ...
def inline_ptx(
    ptx: str,
    *operands: NumberLike | Pointer,
    returns: DTypeLike | tuple[DTypeLike, ...] | list[DTypeLike] = (),
    pure: bool = False,
    since: int = 70,
) -> Any:
    """Emits PTX in which `$0`, `$1`, ... are the results and then the operands.

    `returns` is a type or a tuple of types, and the result is a value or a tuple to match. A pointer becomes its
    address in its own space. `pure` lets the compiler move, merge or drop the code. `since` is the oldest target that
    has it. Read every operand before writing a result, since they may share a register.
    """
    results = tuple(map(as_dtype, returns if isinstance(returns, tuple | list) else (returns,)))
    values = [operand if isinstance(operand, Pointer) else as_scalar(operand) for operand in operands]
    used, count = set(map(int, _REGISTER.findall(ptx))), len(results) + len(values)
    problems = {
        "is not ASCII": not ptx.isascii(),
        "names its registers as %0, but here they are $0, $1 and so on": re.search(r"%\d", ptx),
        f"uses ${max(used, default=0)}, but has only {count} results and operands": used - set(range(count)),
        "does not write each of its results": set(range(len(results))) - used,
        "has unbalanced braces": ptx.count("{") != ptx.count("}"),
        "is pure but has no result": pure and not results,
        "cannot take or return a 4-bit value": any(
            t.bits == 4 for t in (*results, *values) if not isinstance(t, Pointer)
        ),
    }
    for problem in filter(problems.get, problems):
        raise KernelError(f"this inline PTX {problem}")
    instruction = Instruction(
        "inline PTX",
        re.sub(r"\$(?!\d)", "$$", ptx),
        results,
        tuple(value.space if isinstance(value, Pointer) else type(value) for value in values),
        Availability(since),
        Effects.PURE if pure else Effects.MEMORY,
    )
    made = instruction(*values)
    return tuple(made if len(results) != 1 else [made]) or None if isinstance(returns, tuple | list) else made
