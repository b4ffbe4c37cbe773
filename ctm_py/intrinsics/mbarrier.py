"""mbarriers: counters in shared memory that threads and asynchronous copies arrive on."""

from __future__ import annotations

from dataclasses import dataclass

from cute_ir import KernelError
from cute_ir.instructions import barriers
from cute_ir.ir.core import builder
from cute_ir.ir.memory import Pointer
from cute_ir.types.dtypes import Bool, Uint64
from cute_ir.types.hints import Index

from .memory import allocate_shared

_LARGEST_COUNT = (1 << 20) - 1


def _spans_cluster(scope: str) -> bool:
    if scope not in ("block", "cluster"):
        raise KernelError(f"an mbarrier's scope is 'block' or 'cluster', not {scope!r}")
    return scope == "cluster"


@dataclass(frozen=True, eq=False)
class Mbarrier:
    """A phase ends when its arrivals and the bytes that it expects are all in. `barrier[i]` is one of an array."""

    pointer: Pointer

    @staticmethod
    def allocate(count: int = 1, name: str | None = None) -> Mbarrier:
        return Mbarrier(allocate_shared(Uint64, count, 8, name))

    def __getitem__(self, index: Index) -> Mbarrier:
        return Mbarrier(self.pointer + index)

    __iter__ = None

    def init(self, arrivals: Index) -> None:
        """One thread calls it, and a block or cluster barrier then shows it to the others."""
        if type(arrivals) is int and not 1 <= arrivals <= _LARGEST_COUNT:
            raise KernelError(f"an mbarrier counts 1 to {_LARGEST_COUNT} arrivals, not {arrivals}")
        barriers.MBARRIER_INIT(self.pointer, arrivals)

    def invalidate(self) -> None:
        """Frees its memory for another `init`, or for data. One thread calls it, once all have finished with it."""
        barriers.MBARRIER_INVALIDATE(self.pointer)

    def arrive(self, expect_bytes: Index | None = None) -> None:
        if expect_bytes is None:
            barriers.MBARRIER_ARRIVE(self.pointer)
        else:
            barriers.MBARRIER_ARRIVE_EXPECT(self.pointer, expect_bytes)

    def arrive_in_block(self, rank: Index, scope: str = "block") -> None:
        """Arrives on this barrier's twin in a block of the cluster, which is enough to free a buffer.

        To publish this thread's writes to that block, both this and its wait need `scope="cluster"`.
        """
        (barriers.MBARRIER_PUBLISH_REMOTE if _spans_cluster(scope) else barriers.MBARRIER_ARRIVE_REMOTE)(
            self.pointer, rank
        )

    def wait(self, parity: Index, scope: str = "block") -> None:
        """Waits for the end of the phase with this parity. The first is 0, and a wait for 1 passes until it ends."""
        if _spans_cluster(scope):
            barriers.MBARRIER_WAIT_CLUSTER(self.pointer, parity)
        elif builder().module.target in barriers.MBARRIER_WAIT.targets:
            barriers.MBARRIER_WAIT(self.pointer, parity)
        else:
            barriers.MBARRIER_POLL(self.pointer, parity)

    def test(self, parity: Index) -> Bool:
        """Whether `wait(parity)` would pass now. A true answer counts as that wait."""
        passed: Bool = barriers.MBARRIER_TEST(self.pointer, parity)
        return passed
