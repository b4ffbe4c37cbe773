"""What the simulator reports."""

from __future__ import annotations


class SimulationError(Exception):
    """`kind` is race, deadlock, out-of-bounds, misaligned, uninitialized, divergence, tmem, trap or unsupported.

    `rule` is the kind, or the name of a narrower rule. `places` are the lines involved, such as `gemm.py:41`, and
    `sources` their paths and numbers.
    """

    def __init__(
        self,
        kind: str,
        message: str,
        rule: str = "",
        places: tuple[str, ...] = (),
        sources: tuple[tuple[str, int], ...] = (),
    ) -> None:
        super().__init__(kind, message, rule, places, sources)
        self.sources = sources
        self.kind, self.message, self.rule, self.places = kind, message, rule or kind, places

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class Fault(Exception):
    """What an instruction raises. The scheduler adds its line, and turns it into a `SimulationError`.

    `what` continues a sentence that starts with the thread. `other` is the second side: a statement and what it did.
    `rule` names a rule that is narrower than the kind, such as one of `findings.LENIENT_RULES`.
    """

    def __init__(
        self,
        kind: str,
        what: str,
        thread: int | None = None,
        other: tuple[int, str] | None = None,
        remedy: str = "",
        rule: str = "",
    ) -> None:
        super().__init__(what)
        self.kind, self.what, self.thread, self.other, self.remedy = kind, what, thread, other, remedy
        self.rule = rule or kind


def unsupported(what: str) -> Fault:
    return Fault("unsupported", f"the simulator does not model {what}")
