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


class Fault(Exception):
    """What an instruction raises. The scheduler adds its line, and turns it into a `SimulationError`.

    `what` continues a sentence that starts with the thread. `other` is the second side: a statement and what it did.
    """

    def __init__(
        self, kind: str, what: str, thread: int | None = None, other: tuple[int, str] | None = None, remedy: str = ""
    ) -> None:
        super().__init__(what)
        self.kind, self.what, self.thread, self.other, self.remedy = kind, what, thread, other, remedy


def unsupported(what: str) -> Fault:
    return Fault("unsupported", f"the simulator does not model {what}")
