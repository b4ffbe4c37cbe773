"""Warp specialisation: which warps do what, and how they share the SM's registers.

WarpRoles(consumer=8, producer=Role(warps=1, registers=32))

warps      0 to 7     8          9 to 11
role       consumer   producer   idle
registers  232        40         40
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import ctm_py as ctm
from cute_ir.ir.core import builder
from cute_ir.verifier.registers import MOST_PER_THREAD, REGISTER_FILE
from cute_layout import ceil_div

from ..cooperative.teams import sync_threads

_WARPGROUP = ctm.warpgroup.SIZE // ctm.warp.SIZE
_REGISTER_UNIT, _FEWEST_REGISTERS = 8, 24


@dataclass(frozen=True)
class Role:
    """So many warps, whose threads can do with so many `registers`. Roles that name none share all the others."""

    warps: int = 1
    registers: int | None = None

    def __post_init__(self) -> None:
        if type(self.warps) is not int or self.warps < 1:
            raise ctm.KernelError(f"a role has a compile-time number of warps, at least 1, not {self.warps!r}")
        if self.registers not in (None, *range(_FEWEST_REGISTERS, MOST_PER_THREAD + 1, _REGISTER_UNIT)):
            raise ctm.KernelError(f"a thread's registers are a multiple of 8 from 24 to 256, not {self.registers!r}")


class _Band(NamedTuple):
    """Neighbouring roles in whole warpgroups, the unit in which registers change hands."""

    names: tuple[str, ...]
    first_warpgroup: int
    warpgroups: int
    registers: int | None


def _round_down(registers: int) -> int:
    return min(registers - registers % _REGISTER_UNIT, MOST_PER_THREAD)


class WarpRoles:
    """Gives the block's warps to roles, in the order of the keywords, and sets the block's size.

    Each is a `Role` or a number of warps. A role of four warps or more starts a warpgroup. Registers move from role to
    role on the targets that have `setmaxnreg`.
    """

    def __init__(self, **roles: Role | int) -> None:
        if not roles:
            raise ctm.KernelError("WarpRoles needs a role", remedy="Write WarpRoles(consumer=4, producer=1).")
        self._roles = {name: role if isinstance(role, Role) else Role(role) for name, role in roles.items()}
        self._first_warp: dict[str, int] = {}
        warps = 0
        for name, role in self._roles.items():
            self._first_warp[name] = warps + (-warps % _WARPGROUP if role.warps >= _WARPGROUP else 0)
            warps = self._first_warp[name] + role.warps
        budgeted = any(role.registers for role in self._roles.values())
        self._moves_registers = budgeted and ctm.target().supports("setmaxnreg")
        self._warps = warps + (-warps % _WARPGROUP if self._moves_registers else 0)
        self.threads: int = self._warps * ctm.warp.SIZE
        ctm.launch_with(block=self.threads)

    def _check(self, name: str) -> None:
        if name not in self._roles:
            raise ctm.KernelError(f"there is no role `{name}`. The roles are {', '.join(self._roles)}.")

    def first_thread(self, role: str) -> int:
        self._check(role)
        return self._first_warp[role] * ctm.warp.SIZE

    def threads_of(self, role: str) -> int:
        self._check(role)
        return self._roles[role].warps * ctm.warp.SIZE

    def sync(self, role: str) -> None:
        """A barrier among the threads of one role."""
        sync_threads(self.threads_of(role), self.first_thread(role))

    def _bands(self) -> list[_Band]:
        starts = [first for first in self._first_warp.values() if first % _WARPGROUP == 0]
        bands = []
        for start, end in zip(starts, [*starts[1:], self._warps], strict=True):
            names = tuple(name for name, first in self._first_warp.items() if start <= first < end)
            asked = [self._roles[name].registers or 0 for name in names]
            count = ceil_div(end - start, _WARPGROUP)
            bands.append(_Band(names, start // _WARPGROUP, count, max(asked) if all(asked) else None))
        return bands

    def _at_launch(self) -> int:
        return _round_down(REGISTER_FILE // (self.threads * (builder().module.min_resident_blocks or 1)))

    def registers(self, role: str) -> int:
        """The most that each thread of the role may use."""
        self._check(role)
        bands, at_launch = self._bands(), self._at_launch()
        sharing = sum(band.warpgroups for band in bands if not band.registers)
        warpgroups = sum(band.warpgroups for band in bands)
        if not self._moves_registers or sharing == warpgroups or at_launch == MOST_PER_THREAD:
            return at_launch
        spare = at_launch * warpgroups - sum(band.warpgroups * (band.registers or 0) for band in bands)
        if spare < sharing * _FEWEST_REGISTERS:
            raise ctm.KernelError(
                f"these roles ask for more registers than the {at_launch} that each of their {self.threads} threads has"
            )
        share = _round_down(spare // sharing) if sharing else 0
        asked = next(band.registers for band in bands if role in band.names)
        return _round_down(asked + (spare - share * sharing) // (warpgroups - sharing)) if asked else share

    def run(self, **functions: Callable[[], object]) -> None:
        """Each role calls the function under its name. Every thread of the block must reach this, once."""
        for name in functions:
            self._check(name)
        if missing := [name for name in self._roles if name not in functions]:
            raise ctm.KernelError(f"the role `{missing[0]}` has nothing to run", remedy=f"Add {missing[0]}=function.")
        for name, first in self._first_warp.items():
            builder().module.roles[name] = range(first, first + self._roles[name].warps), self.registers(name)
        self._run_bands(self._bands(), functions)

    @ctm.traced
    def _run_bands(self, bands: list[_Band], functions: dict[str, Callable[[], object]]) -> None:
        *others, last = bands
        # The last role's code comes first. It is usually the producer, whose first load everything waits for.
        if not others or ctm.warpgroup.index() >= last.first_warpgroup:
            registers = self.registers(last.names[0])
            if registers < self._at_launch():
                ctm.warpgroup.shrink_registers(registers)
            elif registers > self._at_launch():
                ctm.warpgroup.grow_registers(registers)
            end = min((last.first_warpgroup + last.warpgroups) * _WARPGROUP, self._warps)
            self._run_roles(last.names, end, functions)
        else:
            self._run_bands(others, functions)

    @ctm.traced
    def _run_roles(self, names: tuple[str, ...], end: int, functions: dict[str, Callable[[], object]]) -> None:
        role_end = self._first_warp[names[0]] + self._roles[names[0]].warps
        if role_end == end or ctm.warp.index() < role_end:
            functions[names[0]]()
        elif names[1:]:
            self._run_roles(names[1:], end, functions)
