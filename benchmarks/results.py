"""One measurement beside its peer's."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """Times are seconds per call. `work` is what one call does, in the `unit` per second."""

    name: str
    peer: str
    seconds: float
    peer_seconds: float
    work: float = 0
    unit: str = ""

    @property
    def ratio(self) -> float:
        """Above 1, ours is faster."""
        return self.peer_seconds / self.seconds

    def figure(self, seconds: float) -> str:
        if not self.unit:
            return f"{seconds * 1e6:,.1f} µs"
        rate = self.work / seconds
        return f"{rate:,.{0 if rate >= 100 else 2}f} {self.unit}"

    def __str__(self) -> str:
        peer = f"{self.peer:>22} {self.figure(self.peer_seconds):>14}"
        return f"{self.name:56} {self.figure(self.seconds):>14}  {peer}  ratio {self.ratio:.3f}"
