"""What the `cute-sim` command and the pytest plugin set for every launch of the process."""

from __future__ import annotations

import functools
import mmap
import os
import re
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from types import FrameType
from typing import Any, ParamSpec

from .errors import SimulationError
from .findings import Findings

DEFAULT_ARCH = "sm_100a"
MULTIPROCESSORS = 4
# Shared memory that one block may have, in KiB, by compute capability.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
_FRAMEWORKS = ("triton", "cutlass", "torch", "tvm_ffi")

Arguments = ParamSpec("Arguments")


def capability_of(arch: str) -> int:
    """90 for sm_90a."""
    match = re.fullmatch(r"(?:sm_?)?(\d+)[af]?", arch.strip().lower().replace(".", ""))
    if match is None or int(match[1]) not in SHARED_KIB:
        raise ValueError(f"unknown target {arch!r}. Choose one of {', '.join(map(arch_of, SHARED_KIB))}")
    return int(match[1])


def arch_of(capability: int) -> str:
    return f"sm_{capability}{'a' * (capability >= 90)}"


def is_ours(frame: FrameType) -> bool:
    package = sys.modules.get(frame.f_globals.get("__name__", "").partition(".")[0])
    return bool(getattr(package, "__dict__", {}).get("__cute_internal__"))


def is_users(frame: FrameType) -> bool:
    """Whether it is neither this library's, nor a framework's, nor Python's."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_known = package in _FRAMEWORKS or (package in sys.stdlib_module_names and package != "__main__")
    return not (is_known or is_ours(frame) or frame.f_code.co_filename.startswith("<"))


def user_frames() -> list[FrameType]:
    """From the inside out."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_users(frame)]


@dataclass
class Session:
    """`options` are defaults for `run`. With `every_config`, Triton's autotuner runs each configuration."""

    arch: str | None = None
    findings: Findings = field(default_factory=Findings)
    options: dict[str, Any] = field(default_factory=dict)
    every_config: bool = False
    launches: Counter[str] = field(default_factory=Counter)
    notes: dict[str, None] = field(default_factory=dict)  # for the user, each once
    refusals: dict[str, None] = field(default_factory=dict)  # what an adapter could not run, each once
    child_failed: mmap.mmap = field(default_factory=lambda: mmap.mmap(-1, 1))  # a byte shared with forked processes
    is_in_child: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)  # launches of several threads take turns

    @property
    def capability(self) -> int:
        return capability_of(self.arch or os.environ.get("CUTE_DSL_ARCH") or DEFAULT_ARCH)

    @property
    def multiprocessors(self) -> int:
        return int(self.options.get("multiprocessors", MULTIPROCESSORS))

    @property
    def shared_bytes(self) -> int:
        return SHARED_KIB[self.capability] * 1024

    def note(self, text: str) -> None:
        self.notes[text] = None

    def failures(self) -> list[str]:
        """Why the run fails even with no error among its findings."""
        in_child = "a kernel had an error in a forked process. For its report, launch it from the script's own"
        return [*self.refusals, *[in_child] * self.child_failed[0]]

    def forget(self) -> None:
        """Drops what has been met so far."""
        self.findings.found.clear()
        self.refusals.clear()
        self.child_failed[0] = 0

    def activate(self) -> None:
        global _active
        _active = self
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._enter_child)

    def _enter_child(self) -> None:
        """Nobody will read this process's list, so each error is raised."""
        self.is_in_child, self.findings.keep_going, self.lock = True, False, threading.Lock()


_active: Session | None = None


def active_session() -> Session | None:
    """The session of the `cute-sim` command or the pytest plugin, if this process runs under one."""
    return _active


def in_session(run: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Gives `run` the active session's options. A caller that brings `findings` of its own keeps them to itself."""

    @functools.wraps(run)
    def launch(*args: Any, **kwargs: Any) -> None:
        session = _active
        if session is None:
            return run(*args, **kwargs)
        options = {"findings": session.findings, **session.options, **kwargs}
        findings, names = options["findings"], options.get("names")
        if findings is None or findings.found is not session.findings.found:
            return run(*args, **options)
        site = next((f"{PurePath(each.f_code.co_filename).name}:{each.f_lineno}" for each in user_frames()), "")
        with session.lock:
            session.launches[(names and names.kernel) or (args[1] if len(args) > 1 else kwargs["entry"])] += 1
            before = len(findings.found)
            try:
                run(*args, **options)
            except SimulationError:
                session.child_failed[0] |= session.is_in_child
                if not findings.keep_going:
                    raise
            finally:
                for finding in list(findings.found.values())[before:]:
                    finding.launched_at = site

    return launch
