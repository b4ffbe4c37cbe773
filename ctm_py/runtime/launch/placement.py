"""Where a launch runs, and so which target it is built for by default."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import cute_sim
from cute_ir import KernelError, Target

from ...errors import LaunchError
from ...hints import Array
from ...interop import driver
from ...interop.arrays import ArrayView, as_array_view, is_array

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
        return driver.default_device() if device == "gpu" and cute_sim.active_session() is None else None
    if device == "sim":
        raise LaunchError(f"`{places[ordinal]}` is on a GPU, and the simulator needs host arrays")
    return driver.device(ordinal)


def choose_target(gpu: driver.Device | None, arch: str | Target | None) -> Target:
    if arch is not None:
        return Target.parse(arch)
    if gpu is not None:
        return gpu.target
    session = cute_sim.active_session()
    return Target.parse(session.arch) if session and session.arch else SIMULATOR_TARGET


def simulator_options(given: dict[str, Any] | None) -> dict[str, Any]:
    """The options of `cute_sim.run`. Under the `cute-sim` command too, our own kernels are held to every rule."""
    session = cute_sim.active_session()
    chosen = {} if session is None else {**session.options, "findings": session.findings.strictly()}
    return {"multiprocessors": SIMULATED_MULTIPROCESSORS, **chosen, **(given or {})}


def note_default_target(error: Exception, arguments: Iterable[object], arch: object, device: Any) -> None:
    """Adds to an error that names the target where that came from, if the caller did not choose it."""
    if arch is not None or "sm_" not in str(error) or "`arch=`" in str(error):
        return
    try:
        gpu = choose_device([("an argument", as_array_view(array)) for array in _arrays_in(arguments)], device)
    except LaunchError:  # the call failed before any target was chosen
        return
    target = choose_target(gpu, None)
    if not re.search(rf"\b{target}\b", error.cause if isinstance(error, KernelError) else str(error)):
        return
    if gpu is None:
        note = f"{target} is only the simulator's default target: choose another with `arch=`."
    else:
        note = f"{target} is the default target, being this GPU's: with `arch=`, host arrays simulate another."
    if isinstance(error, KernelError):
        error.remedy = f"{error.remedy} {note}".lstrip()
    else:
        error.args = (f"{str(error).rstrip('.')}. {note}",)


def _arrays_in(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        if isinstance(value, tuple | list) and type(value) is not ArrayView:
            yield from _arrays_in(value)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            yield from _arrays_in(getattr(value, field.name, None) for field in dataclasses.fields(value))
        elif is_array(value) and not isinstance(value, type):
            yield value


class Placement(NamedTuple):
    target: Target
    multiprocessors: int


def placement(*arrays: Array, arch: str | Target | None = None, device: str | None = None, **options: Any) -> Placement:
    """What a launch with these arrays and options is built for, and runs on."""
    gpu = choose_device([(f"argument {index}", as_array_view(array)) for index, array in enumerate(arrays)], device)
    simulated = simulator_options(options.get("simulator"))["multiprocessors"]
    return Placement(choose_target(gpu, arch), simulated if gpu is None else gpu.multiprocessors)
