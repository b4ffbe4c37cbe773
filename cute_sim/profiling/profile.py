"""The counts of any number of launches, and their three forms."""

from __future__ import annotations

import os
from importlib.metadata import entry_points
from pathlib import Path

from .counts import KernelProfile
from .page import page
from .table import table


class Profile:
    """Collects the counts of each launch that is given it as `profile=`. Those of one kernel are added up."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[str, str], KernelProfile] = {}

    def kernel(self, ptx: str, entry: str, name: str = "") -> KernelProfile:
        return self._kernels.setdefault((ptx, entry), KernelProfile(name or entry, entry, ptx))

    @property
    def kernels(self) -> list[KernelProfile]:
        """In the order of their first launches."""
        return [kernel for kernel in self._kernels.values() if kernel.launches]

    def table(self) -> str:
        return "\n\n".join(map(table, self.kernels)) or "No kernel was launched, so there is no profile."

    def html(self) -> str:
        """One page, which needs no other file."""
        return page(self.kernels)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(self.html(), encoding="utf-8", errors="backslashreplace")

    def to_json(self) -> list[dict[str, object]]:
        return [kernel.to_json() for kernel in self.kernels]


def installed_profile() -> Profile:
    """A package above this one may offer a subclass that knows more, such as spills."""
    offered = entry_points(group="cute_sim", name="profile")
    profile: Profile = next((each.load() for each in offered), Profile)()
    return profile
