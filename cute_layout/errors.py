"""The one exception of the layout algebra."""

from __future__ import annotations


class LayoutError(ValueError):
    """An operation has no lawful answer, or its input is no layout.

    `index` is an index at which the operation's law fails, where there is one. `assumption` is what would have to be
    known of a symbol or a run-time integer for the operation to go through.
    """

    def __init__(self, message: str, index: int | None = None, assumption: str | None = None) -> None:
        super().__init__(message)
        self.index = index
        self.assumption = assumption

    def within(self, context: str) -> LayoutError:
        """The same failure, as part of a larger operation."""
        return LayoutError(f"{context}: {self}", self.index, self.assumption)


def unproved(assumption: str) -> LayoutError:
    return LayoutError(f"this needs the assumption that {assumption}, which is not proved", assumption=assumption)
