"""What an instruction does to a barrier, for the verifier."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Action(enum.Enum):
    INIT = enum.auto()
    ARRIVE = enum.auto()
    WAIT = enum.auto()
    BRING = enum.auto()  # a copy that counts its bytes on the barrier
    TOUCH = enum.auto()  # any other use that changes no count


class Signal(NamedTuple):
    """A use of an mbarrier. `barrier` and `amount` are positions among the operands.

    The amount is an init's count, a wait's parity, or bytes. A copy of a fixed size has `size_bytes` in its place.
    """

    action: Action
    barrier: int = 0
    amount: int | None = None
    size_bytes: int | None = None


class Sync(enum.Enum):
    """The ways in which threads may learn of each other's progress, besides mbarriers."""

    WARP = enum.auto()
    BLOCK = enum.auto()
    CLUSTER = enum.auto()
    NAMED = enum.auto()
    OTHER = enum.auto()
