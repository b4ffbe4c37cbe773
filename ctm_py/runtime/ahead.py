"""Builds ahead of time, for programs that must not stop to compile."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from cute_ir import KernelError

from .compiled import CompiledKernel
from .launch.recording import recording
from .parallel import build_each

CaseT = TypeVar("CaseT")

_bans: list[object] = []  # of every thread, since a server's requests have their own


class BuildForbidden(KernelError):
    """It says nothing against the kernel."""


def prebuild(function: Callable[[CaseT], object], cases: Iterable[CaseT], *, run: bool = False) -> list[CompiledKernel]:
    """Builds, in parallel, every kernel that `function(case)` would launch, and loads those that are for a GPU.

    Meanwhile no launch runs, so the function must not decide anything by a kernel's result. With `run`, each case
    is then called in earnest, which also records its class of shapes.
    """
    cases = list(cases)
    with recording(dry=True) as recorder:
        recorder.postponed = {}
        for case in cases:
            function(case)
            recorder.allocations.clear()
            recorder.launches.clear()
    built = build_each(operator.call, [*recorder.postponed.values()], "Building kernels")
    for case in cases if run else ():
        function(case)
    return [*dict.fromkeys(built)]


@contextlib.contextmanager
def forbid_builds() -> Iterator[None]:
    """Meanwhile a launch in any thread raises `KernelError` if its kernel is neither in memory nor on disk."""
    _bans.append(None)
    try:
        yield
    finally:
        _bans.pop()


def check_may_build(name: str) -> None:
    if _bans:
        raise BuildForbidden(
            f"{name} would have to be built, within `ctm.forbid_builds()`",
            remedy="Add a case like this call to `ctm.prebuild`.",
        )
