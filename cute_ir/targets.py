"""The GPU architectures that kernels are built for, and which of them an instruction needs."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from .errors import KernelError

MAX_THREADS_PER_BLOCK = 1024
MAX_BLOCKS_PER_CLUSTER = 8  # that every GPU with clusters takes

# Shared memory that one block may ask for, in KiB.
_SHARED_KIB = {
    70: 96,
    75: 64,
    80: 163,
    86: 99,
    87: 163,
    88: 99,
    89: 99,
    90: 227,
    100: 227,
    103: 227,
    107: 227,  # its 327 need a launch mode that leaves 8 KiB of L1
    110: 227,
    120: 99,
    121: 99,
}
_PTX_VERSIONS = {70: (7, 0), 88: (9, 0), 107: (9, 4), 110: (9, 0)}
# Chips that a backend's compiler or an older ptxas may not know, and the chip whose code they run.
_BASELINES = {88: 86, 107: 100}


@dataclass(frozen=True)
class Target:
    """`Target(90, "a")` is sm_90a. "a" adds the instructions of that chip alone, and "f" those of its family."""

    number: int
    suffix: str = ""

    @staticmethod
    def parse(name: str | Target) -> Target:
        if (known := TARGETS.get(str(name))) is not None:
            return known
        match = re.fullmatch(r"sm_(\d{1,4})", str(name))
        cause = f"{name} is older than sm_70" if match and int(match[1]) < 70 else f"unknown target {name!r:.60}"
        raise KernelError(cause, remedy=f"Choose one of {', '.join(TARGETS)}.")

    @staticmethod
    def of_card(number: int) -> Target | None:
        """The richest target that a card of this compute capability runs: its own, its family's, or an older chip's."""
        older = [known for known in _SHARED_KIB if Target(known).runs_on(Target(number))]
        names = [f"sm_{number}a", f"sm_{number}", f"sm_{number // 10}0f", *(f"sm_{known}" for known in older[::-1])]
        return next((TARGETS[name] for name in names if name in TARGETS), None)

    @property
    def baseline(self) -> Target:
        """What the backends generate code for: this target, or an older one with every instruction that we use."""
        number = _BASELINES.get(self.number)
        return self if number is None else Target(number, "f" if self.suffix else "")

    @property
    def name(self) -> str:
        return f"sm_{self.number}{self.suffix}"

    @property
    def ptx_version(self) -> tuple[int, int]:
        return _PTX_VERSIONS.get(self.number, (8, 8))

    @property
    def max_shared_bytes(self) -> int:
        return _SHARED_KIB[self.number] * 1024

    @property
    def max_cluster_blocks(self) -> int:
        """Past 8 a cluster is not portable: a part of such a GPU may have no room for it."""
        return 16 if self.number // 10 in (9, 10) else MAX_BLOCKS_PER_CLUSTER

    def supports(self, feature: Feature | HasTargets) -> bool:
        """Whether kernels for this target can use a feature, by its name, or an instruction or an atom."""
        if not isinstance(feature, str):
            return self in feature.targets
        if feature not in FEATURES:
            raise KernelError(f"unknown feature {feature!r}", remedy=f"Ask for one of {', '.join(FEATURES)}.")
        return self in FEATURES[feature]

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
SINCE_SM100 = Availability(100)
HOPPER_ONLY = Availability(only=("sm_90a",))
SPECIFIC_SINCE_SM90 = Availability(only=tuple(name for name, target in TARGETS.items() if target.suffix))
SPECIFIC_SINCE_SM100 = Availability(only=tuple(name for name, t in TARGETS.items() if t.suffix and t.number >= 100))
TCGEN05 = Availability(only=tuple(name for name, t in TARGETS.items() if t.suffix and t.number // 10 in (10, 11)))
SM100_FAMILY = Availability(only=tuple(name for name, t in TARGETS.items() if t.suffix and t.number // 10 == 10))
SM120_FAMILY = Availability(only=tuple(name for name, t in TARGETS.items() if t.suffix and t.number // 10 == 12))


class HasTargets(Protocol):
    @property
    def targets(self) -> Availability: ...


Feature: TypeAlias = Literal[
    "cluster_launch_control",
    "clusters",
    "cp.async",
    "mma.sync",
    "mma.sync.block_scale",
    "mma.sync.full_fp8_accumulation",
    "multicast",
    "pdl",
    "setmaxnreg",
    "tcgen05",
    "tma",
    "wgmma",
]
FEATURES: dict[Feature, Availability] = {
    "cluster_launch_control": SPECIFIC_SINCE_SM100,
    "clusters": SINCE_SM90,
    "cp.async": SINCE_SM80,
    "mma.sync": SINCE_SM80,  # of 16 × 8 × 16
    "mma.sync.block_scale": SM120_FAMILY,
    "mma.sync.full_fp8_accumulation": SINCE_SM90,
    # sm_12x multicasts only through a function call.
    "multicast": Availability(only=tuple(name for name, t in TARGETS.items() if 90 <= t.number < 120)),
    "pdl": SINCE_SM90,
    "setmaxnreg": SPECIFIC_SINCE_SM90,
    "tcgen05": TCGEN05,
    "tma": SINCE_SM90,
    "wgmma": HOPPER_ONLY,
}
