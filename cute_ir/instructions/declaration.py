"""What is stated once about each instruction, for both backends and for the target check."""

from __future__ import annotations

import enum
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import KernelError
from ..ir.core import Value, emit
from ..ir.spaces import Address, Space
from ..targets import EVERYWHERE, Availability
from ..types.arithmetic import bitcast, convert
from ..types.dtypes import DType, Scalar, Uint8, Uint16
from .roles import Signal, Sync

_MAY_SYNCHRONISE = re.compile(r"\bbar(rier)?\.|\batom\.|\.(acquire|relaxed|volatile)\.|mbarrier\.(try|test|init)")


class Effects(enum.Enum):
    PURE = "depends on its operands alone"
    ORDERED = "keeps its place among instructions with effects"
    MEMORY = "reads, writes or orders memory"


class Collective(enum.Enum):
    """Who must reach an instruction together."""

    WARP = "warp"
    WARPGROUP = "warpgroup"
    BLOCK = "block"
    CLUSTER = "cluster"


def _register_type(dtype: DType) -> DType:
    """PTX has no 8-bit registers for inline code, and takes 16-bit floats as their bits."""
    return Uint16 if 8 <= dtype.bits <= 16 and (dtype.is_float or dtype.bits == 8) else dtype


def _to_register(value: Scalar) -> Scalar:
    if value.bits == 8:
        return convert(bitcast(value, Uint8), Uint16)
    return bitcast(value, _register_type(type(value)))


def _from_register(register: Scalar, dtype: DType) -> Scalar:
    return bitcast(convert(register, Uint8) if dtype.bits == 8 else register, dtype)


def _constraint(value: Scalar) -> str:
    return ({32: "f", 64: "d"} if value.is_float else {1: "b", 16: "h", 32: "r", 64: "l"})[value.bits]


@dataclass(frozen=True)
class Instruction:
    """Calling it emits it.

    In `ptx`, `$0`, `$1`, ... are the results and then the operands. The first `in_place` operands share their
    registers with the results. An operand declared as a `Space` is a pointer into it. A `pairwise` one works
    on the two halves of each register apart.

    `signal` is what it does to an mbarrier, and `sync` the other kind of barrier that it is. `rank` is the position of
    the operand that names the block whose shared memory it reaches.
    """

    name: str
    ptx: str
    results: tuple[DType, ...] = ()
    operands: tuple[DType | Space, ...] = ()
    targets: Availability = EVERYWHERE
    effects: Effects = Effects.MEMORY
    collective: Collective | None = None
    in_place: int = 0
    pairwise: bool = False
    signal: Signal | None = None
    sync: Sync | None = None
    rank: int | None = None

    @property
    def may_synchronise(self) -> bool:
        """For a user's own PTX, which declares no role: whether the verifier must allow for any."""
        return self.collective is not Collective.CLUSTER and _MAY_SYNCHRONISE.search(self.ptx) is not None

    def __call__(self, *arguments: Any) -> Any:
        """The result, or a list where there is not exactly one."""
        if len(arguments) != len(self.operands):
            raise KernelError(f"{self.name} takes {len(self.operands)} operands, not {len(arguments)}")
        registers = [_register_type(dtype).unknown() for dtype in self.results]
        emit("instruction", list(map(self._operand, arguments, self.operands)), registers, instruction=self)
        results = list(map(_from_register, registers, self.results))
        return results[0] if len(results) == 1 else results

    def _operand(self, argument: Any, declared: DType | Space) -> Value:
        if not isinstance(declared, Space):
            return _to_register(convert(argument, declared))
        if not isinstance(argument, Address) or argument.space is not declared:
            raise KernelError(f"{self.name} needs a pointer to {declared} memory, not {argument!r}")
        return argument.address()

    def constraints(self, results: tuple[Scalar, ...], operands: tuple[Scalar, ...]) -> str:
        """In the notation of LLVM's inline assembly."""
        parts = [f"={_constraint(value)}" for value in results]
        parts += [str(index) if index < self.in_place else _constraint(value) for index, value in enumerate(operands)]
        return ",".join([*parts, "~{memory}"] if self.effects is Effects.MEMORY else parts)

    def __str__(self) -> str:
        return self.name


def in_sequence(
    instruction: Instruction, calls: Sequence[tuple[int, Sequence[Any]]], tiles: Sequence[Any]
) -> list[Any]:
    """Emits several calls of an instruction whose results are all in place, as one statement. Returns the new `tiles`.

    A call is the index of the tile that it updates, and its other operands, none of which may be in a tile. LLVM takes
    as long for each statement that has a tile's registers for operands as for hundreds of others.
    """
    size, count = instruction.in_place, instruction.in_place * len(tiles)
    others = instruction.operands[size:]
    lines = []
    for number, (tile, _) in enumerate(calls):
        results, first = range(tile * size, (tile + 1) * size), 2 * count + number * len(others)
        places = [*results, *(count + place for place in results), *range(first, first + len(others))]
        lines.append(_renumbered(instruction.ptx, places))
    results_of_all = instruction.results * len(tiles)
    operands = results_of_all + others * len(calls)
    whole = replace(instruction, ptx="\n\t".join(lines), results=results_of_all, operands=operands, in_place=count)
    made = whole(*itertools.chain(*tiles, *(rest for _, rest in calls)))
    return [made[start : start + size] for start in range(0, count, size)]


def _renumbered(ptx: str, places: Sequence[int]) -> str:
    return re.sub(r"\$(\d+)", lambda found: f"${places[int(found[1])]}", ptx)


def placeholders(first: int, count: int) -> str:
    """`{$3, $4}` for (3, 2)."""
    return "{" + ", ".join(f"${index}" for index in range(first, first + count)) + "}"


def ptx_type(dtype: DType) -> str:
    return dtype.short_name.replace("i", "s") if dtype.is_signed else dtype.short_name
