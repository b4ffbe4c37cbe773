"""What tracing, the verifier and the backends raise."""

from __future__ import annotations

from .source import SourceLine


class KernelError(Exception):
    """A kernel is refused. The message gives the line, the cause and, where there is one, the remedy."""

    def __init__(self, cause: str, source: SourceLine | None = None, remedy: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.source = source
        self.remedy = remedy

    def __str__(self) -> str:
        lines = [f"{self.source}: {self.cause}" if self.source else self.cause]
        if self.source and self.source.text:
            lines.append(f"    {self.source.text}")
        if self.remedy:
            lines.append(f"  {self.remedy}")
        return "\n".join(lines)


class KernelWarning(UserWarning):
    """A kernel is correct, but slower than its author is likely to expect."""
