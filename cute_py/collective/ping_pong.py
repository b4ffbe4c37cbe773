"""Ping-pong between warpgroups: one uses the tensor cores while the others do everything else."""

from __future__ import annotations

from types import TracebackType

import ctm_py as ctm

_MOST_WARPGROUPS = 7


@ctm.traced
class PingPong:
    """The block's first `warpgroups` warpgroups run `with ping_pong:` blocks one at a time, in order and round again.

    Each of them calls the constructor, runs as many blocks as the others, and ends with `finish`. Warpgroup g waits
    at the named barrier g + 1.
    """

    def __init__(self, warpgroups: int) -> None:
        if type(warpgroups) is not int or not 1 <= warpgroups <= _MOST_WARPGROUPS:
            raise ctm.KernelError(f"1 to {_MOST_WARPGROUPS} warpgroups can ping-pong, not {warpgroups!r}")
        self.warpgroups, self.group = warpgroups, ctm.warpgroup.index()
        following = ctm.where(self.group == warpgroups - 1, 0, self.group + 1)
        self.own, self.next = (ctm.NamedBarrier(g + 1, 2 * ctm.warpgroup.SIZE) for g in (self.group, following))
        if self.group == warpgroups - 1:
            self.give()

    def take(self) -> None:
        """Waits until the warpgroup before this one has handed over."""
        if self.warpgroups > 1:
            self.own.sync()

    def give(self) -> None:
        if self.warpgroups > 1:
            self.next.arrive()

    def finish(self) -> None:
        """Leaves no barrier half full."""
        if self.group == 0:
            self.take()

    def __enter__(self) -> None:
        self.take()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.give()


WarpgroupTurns = PingPong
