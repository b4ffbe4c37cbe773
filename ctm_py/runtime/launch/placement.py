"""Where a launch runs, and so which target it is built for by default."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from cute_ir import Target

from ...errors import LaunchError
from ...interop.arrays import ArrayView, as_array_view
from .. import driver

SIMULATOR_TARGET = Target(120, "a")
SIMULATED_MULTIPROCESSORS = 4


def choose_device(named: Iterable[tuple[str, Any]], device: str | None) -> driver.Device | None:
    """The GPU, or None for the simulator."""
    if device not in (None, "gpu", "sim"):
        raise LaunchError(f'unknown device {device!r}. Choose "gpu" or "sim", or leave it out.')
    places = {view.device: name for name, view in named if type(view) is ArrayView}
    if len(places) > 1:
        where = (f"`{name}` is on {'the host' if place is None else f'GPU {place}'}" for place, name in places.items())
        raise LaunchError(f"the tensors are on different devices: {', and '.join(where)}")
    ordinal = next(iter(places), None)
    if ordinal is None:
        return driver.default_device() if device == "gpu" else None
    if device == "sim":
        raise LaunchError(f"`{places[ordinal]}` is on a GPU, and the simulator needs host arrays")
    return driver.device(ordinal)


def choose_target(gpu: driver.Device | None, arch: str | Target | None) -> Target:
    if arch is not None:
        return Target.parse(arch)
    return SIMULATOR_TARGET if gpu is None else gpu.target


class Placement(NamedTuple):
    target: Target
    multiprocessors: int


def placement(*arrays: Any, arch: str | Target | None = None, device: str | None = None, **options: Any) -> Placement:
    """What a launch with these arrays and options is built for, and runs on."""
    gpu = choose_device([(f"argument {index}", as_array_view(array)) for index, array in enumerate(arrays)], device)
    simulated = (options.get("simulator") or {}).get("multiprocessors", SIMULATED_MULTIPROCESSORS)
    return Placement(choose_target(gpu, arch), simulated if gpu is None else gpu.multiprocessors)
