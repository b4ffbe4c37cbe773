"""What becomes of a fault: an error that ends the run, an entry in a list, a warning, or nothing."""

from __future__ import annotations

import copy
import linecache
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .errors import Fault, SimulationError

# Rules of the PTX manual that shipped kernels break, and work. Each has the sentence that its warning ends with.
LENIENT_RULES = {
    "tcgen05-fence": "tensor memory passes between threads with no tcgen05.fence",
    "tcgen05-wait-ld": "a load from tensor memory has no tcgen05.wait::ld",
    "tcgen05-overwrite": "an MMA or a copy overwrites an operand of an earlier MMA, with no wait between",
    "repeated-tma-store": "several lanes of a warp issue the same TMA store",
    "proxy-fence-after-read": "no proxy fence stands between an ordinary read and an asynchronous write",
    "ldmatrix-release": "one lane frees a buffer that its whole warp has read, with no bar.warp.sync between",
}
_COMMENT = re.compile(r"#\s*cute-sim:\s*ignore(?:\s*\[([^\]]*)\])?")
_FOLDERS = re.compile(r"[^@]*[/\\]")


@dataclass
class Finding:
    """One distinct fault. `level` is error, warning or ignored, and `launches` counts those in which it was met."""

    error: SimulationError
    level: str
    kernel: str
    launches: int = 1
    launched_at: str = ""  # the script's line, under the `cute-sim` command


class Findings:
    """The policy for faults, and the list of those that were met, over any number of launches.

    Without `strict`, the `LENIENT_RULES` only warn. With `keep_going`, a run goes on after each error that leaves it a
    way on. `ignore` silences such faults: each entry is a rule or a kind, a place (`file.py:12`), or `rule@place`.
    So does `# cute-sim: ignore` or `# cute-sim: ignore[rule]` on a line that the fault names.
    """

    def __init__(self, *, strict: bool = True, keep_going: bool = False, ignore: Iterable[str] = ()) -> None:
        self.strict, self.keep_going, self.ignore = strict, keep_going, tuple(ignore)
        self.found: dict[tuple[str, ...], Finding] = {}
        self._used: set[str] = set()

    def strictly(self) -> Findings:
        """The same list, for a kernel that is held to every rule."""
        other = copy.copy(self)
        other.strict = True
        return other

    def at_level(self, level: str) -> list[Finding]:
        return [finding for finding in self.found.values() if finding.level == level]

    def unused_ignores(self) -> list[str]:
        return [entry for entry in self.ignore if entry not in self._used]

    def _is_ignored(self, error: SimulationError) -> bool:
        names = {error.kind, error.rule}
        spellings = {*names, *error.places, *(f"{name}@{place}" for name in names for place in error.places)}
        matching = [entry for entry in self.ignore if _FOLDERS.sub("", entry.strip()) in spellings]
        self._used.update(matching)
        comments = filter(None, (_COMMENT.search(linecache.getline(*source)) for source in error.sources))
        return bool(matching) or any(not each[1] or names & set(re.split(r"[\s,]+", each[1])) for each in comments)

    def level(self, error: SimulationError) -> str:
        if self._is_ignored(error):
            return "ignored"
        return "warning" if error.rule in LENIENT_RULES and not self.strict else "error"

    def add(self, error: SimulationError, kernel: str, level: str) -> None:
        key = level, kernel, error.rule, *error.places
        if key in self.found:
            self.found[key].launches += 1
        else:
            self.found[key] = Finding(error, level, kernel)


class Reporter:
    """Takes the faults of one launch. The scheduler sets `word`, which puts a fault at a statement into words."""

    word: Callable[[int, Fault], SimulationError]
    current: Callable[[], int]

    def __init__(self, findings: Findings, kernel: str) -> None:
        self.findings, self.kernel = findings, kernel
        self._statements: set[tuple[str, int, int | None]] = set()
        self._places: set[tuple[str, ...]] = set()

    def report(self, fault: Fault, pc: int | None = None) -> None:
        """For a fault that the run can go on from: raises it, or lists it and returns.

        `pc` is its statement, if not the current one. A fault with no way on is raised instead.
        """
        at = self.current() if pc is None else pc
        statements = fault.rule, at, None if fault.other is None else fault.other[0]
        if statements in self._statements:
            return
        error = self.word(at, fault)
        level = self.findings.level(error)
        if level == "error" and not self.findings.keep_going:
            raise error
        self._statements.add(statements)
        if (places := (error.rule, *error.places)) not in self._places:
            self._places.add(places)
            self.findings.add(error, self.kernel, level)
