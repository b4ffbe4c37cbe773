"""What the simulator reports."""

from __future__ import annotations


class SimulationError(Exception):
    """`kind` is race, deadlock, out-of-bounds, misaligned, uninitialized, divergence, tmem, trap or unsupported."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"
