"""For a shared tensor with bank conflicts, a swizzle under which none of the accesses that a run made has one."""

from __future__ import annotations

from typing import Any

import numpy as np

from cute_layout import Layout, LayoutError, Swizzle
from cute_layout.arrays import Array
from cute_layout.proofs.tma import SWIZZLES
from cute_layout.proofs.traffic import swizzle_for_tables
from cute_sim.profiling.counts import KernelProfile, SharedUse
from cute_sim.profiling.traffic import IDLE


def _phases(use: SharedUse, width: int) -> Array:
    """An idle lane repeats a busy one, which costs nothing."""
    phases = np.array([np.frombuffer(offsets, np.int32) for each, offsets in use.phases if each == width], np.int64)
    return np.where(phases == IDLE, phases.max(axis=1, keepdims=True), phases)


def _search(use: SharedUse, size: int, present: Swizzle) -> Swizzle | None:
    """On bytes, in place of the present one. The search's elements are the narrowest accesses."""
    widths, tables = sorted({width for width, _ in use.phases}), []
    unit = widths[0]
    for width in widths:
        starts = present(_phases(use, width)) // unit
        tables.append((starts.reshape(-1, 1) + np.arange(width // unit), width // unit))
    found = swizzle_for_tables(Layout(size // unit), tables, 8 * unit).swizzle
    return found and found.on_bytes(8 * unit)


def _spelled(swizzle: Swizzle, bits: int) -> str:
    each = swizzle.on_elements(bits)
    return f"cute.Swizzle({each.bits}, {each.base}, {each.shift})"


def _advice(use: SharedUse, allocation: dict[str, Any]) -> str:
    name, bits, present = allocation["name"], allocation["bits"], Swizzle(*allocation["swizzle"] or (0, 0, 0))
    if not use.is_complete:
        return f"`{name}` is accessed in too many patterns to search for a swizzle."
    try:
        found = _search(use, allocation["bytes"], present)
        if found is None:
            return f"No swizzle frees `{name}` of conflicts. Pad its rows, or change which lane takes which element."
        remedy = f"the layout cute.ComposedLayout({_spelled(found, bits)}, 0, layout)" if found.bits else "no swizzle"
    except LayoutError as error:
        return f"No swizzle was found for `{name}`: {error}."
    instead = f", in place of {_spelled(present, bits)}" if present.bits else ""
    advice = f"Give `{name}` {remedy}{instead}. cute_layout proves that no access of this run then has a conflict."
    if use.is_asynchronous and found.bits:
        known = found in SWIZZLES[:3]
        needs = f"rows of {16 << found.bits} bytes" if known else "another tensor, as it does not know that swizzle"
        advice += f" TMA or an MMA also reaches `{name}`, and would need {needs}."
    return advice


def add_swizzles(kernel: KernelProfile) -> None:
    """Only our own compiler says what its allocations hold, and how they are swizzled already."""
    for allocation in kernel.allocations:
        use = kernel.shared.get((allocation["name"], allocation["start"]))
        if use and use.conflicts and "swizzle" in allocation:
            kernel.advice[_advice(use, allocation)] = tuple(sorted(use.conflicts))
