"""The GPU architectures that kernels are built for, and which of them an instruction needs."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .errors import KernelError

MAX_THREADS_PER_BLOCK = 1024
MAX_BLOCKS_PER_CLUSTER = 8

# Shared memory that one block may ask for, in KiB.
_SHARED_KIB = {
    70: 96,
    75: 64,
    80: 163,
    86: 99,
    87: 163,
    89: 99,
    90: 227,
    100: 227,
    103: 227,
    110: 227,
    120: 99,
    121: 99,
}


@dataclass(frozen=True)
class Target:
    """`Target(90, "a")` is sm_90a. "a" adds the instructions of that chip alone, and "f" those of its family."""

    number: int
    suffix: str = ""

    @staticmethod
    def parse(name: str | Target) -> Target:
        if isinstance(name, Target):
            return name
        if name in TARGETS:
            return TARGETS[name]
        match = re.fullmatch(r"sm_(\d+)", str(name))
        cause = f"{name} is older than sm_70" if match and int(match[1]) < 70 else f"unknown target {name!r}"
        raise KernelError(cause, remedy=f"Choose one of {', '.join(TARGETS)}.")

    @property
    def name(self) -> str:
        return f"sm_{self.number}{self.suffix}"

    @property
    def ptx_version(self) -> tuple[int, int]:
        return {70: (7, 0), 110: (9, 0)}.get(self.number, (8, 8))

    @property
    def max_shared_bytes(self) -> int:
        return _SHARED_KIB[self.number] * 1024

    def runs_on(self, device: Target) -> bool:
        """Whether a cubin for this target loads on that device."""
        if self.suffix == "a":
            return self.number == device.number
        return self.number // 10 == device.number // 10 and self.number <= device.number

    def __str__(self) -> str:
        return self.name


TARGETS = {
    target.name: target
    for number in _SHARED_KIB
    for target in (Target(number, suffix) for suffix in ("", "a", "f")[: 1 + (number >= 90) + (number >= 100)])
}


@dataclass(frozen=True)
class Availability:
    """The targets that have an instruction: all from `since` on, or `only` those named."""

    since: int = 70
    only: tuple[str, ...] = ()

    def __contains__(self, target: Target) -> bool:
        return target.name in self.only if self.only else target.number >= self.since

    def __str__(self) -> str:
        return " or ".join(self.only) if self.only else f"sm_{self.since} or newer"


EVERYWHERE = Availability()
SINCE_SM75 = Availability(75)
SINCE_SM80 = Availability(80)
SINCE_SM90 = Availability(90)
HOPPER_ONLY = Availability(only=("sm_90a",))
SPECIFIC_SINCE_SM90 = Availability(only=tuple(name for name, target in TARGETS.items() if target.suffix))
