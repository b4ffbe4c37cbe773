"""Runs builds side by side. Traces take turns, but LLVM and ptxas run beside them."""

from __future__ import annotations

import concurrent.futures
import os
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


def build_each(build: Callable[[ItemT], ResultT], items: Sequence[ItemT], title: str) -> list[ResultT]:
    """With a progress bar in a terminal or a notebook."""
    from rich.console import Console
    from rich.progress import track

    console = Console(file=sys.stderr)
    with concurrent.futures.ThreadPoolExecutor(max(min(len(items), os.cpu_count() or 1), 1)) as pool:
        outcomes, hidden = pool.map(build, items), not (console.is_terminal or console.is_jupyter)
        return list(track(outcomes, title, total=len(items), console=console, transient=True, disable=hidden))
