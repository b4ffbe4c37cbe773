"""What a backend is: IR in, PTX and cubin out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from ..ir.core import Module

ENTRY_POINT_GROUP = "cute_py.backends"


@dataclass(frozen=True)
class Resources:
    """What one thread of the assembled kernel uses."""

    registers: int
    stack_bytes: int
    spill_bytes: int


@dataclass(frozen=True)
class Binary:
    """`cubin` is None where no assembler can make one, and `why_no_cubin` then gives the cause and the remedy.

    `stages` holds the backend's own intermediate texts by file extension. `source_paths` leads from the portable
    file names in the PTX to this machine's files, and is no part of a bundle.
    """

    ptx: str
    cubin: bytes | None
    resources: Resources | None = None
    warnings: tuple[str, ...] = ()
    stages: dict[str, str] = field(default_factory=dict)
    why_no_cubin: str = ""
    source_paths: dict[str, str] = field(default_factory=dict)


class Backend(Protocol):
    def compile(self, module: Module) -> Binary:
        """Compiles a verified module to one entry, named as the module is, with its parameters in order."""
