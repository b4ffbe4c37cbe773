"""Repeats a call's launches without the Python that chose them.

A host function's launches depend only on its constants and on the addresses, shapes and strides of its tensors. So a
call on torch tensors is recorded, and the next one with the same of each goes straight to the driver.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, TypeVar, cast

from cute_ir.errors import KernelWarning

from ...interop.arrays import ArrayView, made_current
from ...interop.dynamo import opaque_to_dynamo, traced_as_of
from ...interop.recorder import Recorder, current_recorder
from ..cache.reads import Check, Reads
from .gpu import PreparedLaunch
from .recording import Launch, recording
from .replay_keys import (
    KEY_MAKERS,
    NotReplayable,
    guards_of,
    has_twins,
    is_strided,
    is_tensor_type,
    layout_of,
    parts_of,
    reads_behind,
)

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_MOST_RECORDINGS = 4096
_MOST_PLACEMENTS = 256  # of one recording's new tensors
_recorder, _key_maker = current_recorder.get, KEY_MAKERS.__getitem__  # each quicker than its plain spelling


def _shifted(value: Any, moves: list[tuple[int, int, int]]) -> Any:
    if type(value) is ArrayView:
        for start, end, shift in moves:
            if start <= value.address < end:
                return value._replace(address=value.address + shift)
    return value


@functools.cache
def _version_raiser() -> Callable[[Sequence[Any]], None]:
    """What tells autograd that tensors were written. Tensors made in inference mode have no version."""
    increment: Callable[[Any], None] = sys.modules["torch"]._C._increment_version

    def one_by_one(tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            if not tensor.is_inference():
                increment(tensor)

    try:
        increment(())
    except (TypeError, RuntimeError):  # torch 2.4 takes one tensor
        return one_by_one
    return increment


def _written_picker(recorder: Recorder[Launch], given: tuple[Any, ...]) -> Callable[[Any], Sequence[Any]] | None:
    """What picks from a call's arguments the tensors that its launches write, if there are any."""
    owners = {
        id(view.owner): view.owner for launch in recorder.launches for view in launch.kernel._written(launch.arguments)
    }
    for tensor in recorder.allocations:
        owners.pop(id(tensor), None)
    if not owners:
        return None
    parts = parts_of(given)
    identities = [*map(id, parts)]
    # The host function may have launched on a view of an argument, which shares that argument's version.
    views = [owner for key, owner in owners.items() if key not in identities and is_tensor_type(type(owner))]
    if storages := {view.untyped_storage().data_ptr() for view in views}:
        tensors = [part for part in parts if is_tensor_type(type(part))]
        owners |= {id(tensor): tensor for tensor in tensors if tensor.untyped_storage().data_ptr() in storages}
    places = [place for place, identity in enumerate(identities) if identity in owners]
    if not places:
        return None
    top = [place for place, value in enumerate(given) if id(value) in owners]
    is_flat = len(top) == len(places)
    first, *rest = top if is_flat else places
    pick: Callable[[Any], Sequence[Any]] = itemgetter(first, *rest) if rest else itemgetter(slice(first, first + 1))
    return pick if is_flat else lambda arguments: pick(parts_of(arguments))


def _has_memory(tensor: Any) -> bool:
    """One whose storage was freed has its offset for an address."""
    return bool(tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize or not tensor.numel())


class _Replay:
    """The launches of one call, the tensors that it made, and which tensors it returned."""

    def __init__(self, recorder: Recorder[Launch], given: tuple[Any, ...], result: Any, checks: list[Check]) -> None:
        made, launches = recorder.allocations, recorder.launches
        views = [view for launch in launches for view in launch.arguments if type(view) is ArrayView]
        if (
            not views
            or recorder.seen_by_autograd
            or any(view.device is None for view in views)
            or any(launch.stream is not None for launch in launches)
        ):
            raise NotReplayable
        self.device = views[0].device
        self.current_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream
        self.allocators = [
            functools.partial(sys.modules["torch"].empty, tensor.shape, dtype=tensor.dtype, device=tensor.device)
            for tensor in made
        ]
        self._ranges = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in made]
        self.guards = guards_of(given)
        self.checks = [*checks, *recorder.conditions.items()]
        self.written, self.raise_versions = _written_picker(recorder, given), _version_raiser()
        # No tensor is kept alive: a later call with the same key brings the same memory.
        self._launches = [
            (
                launch.kernel._on(launch.gpu),
                [a._replace(owner=None) if type(a) is ArrayView else a for a in launch.arguments],
                launch.grid,
            )
            for launch in launches
            if launch.gpu
        ]
        self._prepared: dict[tuple[int, ...], list[PreparedLaunch]] = {}
        places = {id(value): place for place, value in enumerate((None, *given, *made))}
        returned = result if type(result) is tuple else (result,)
        if any(id(value) not in places for value in returned):
            raise NotReplayable
        self.returns = [places[id(value)] - 1 for value in returned]
        self.returns_one = None if type(result) is tuple else self.returns[0]
        self.launches = [] if made else self._prepare(())

    def _prepare(self, addresses: tuple[int, ...]) -> list[PreparedLaunch]:
        if len(self._prepared) >= _MOST_PLACEMENTS:
            self._prepared.clear()
        moves = [(start, end, address - start) for (start, end), address in zip(self._ranges, addresses, strict=True)]
        launches = (
            loaded.prepare([_shifted(a, moves) for a in arguments], grid) for loaded, arguments, grid in self._launches
        )
        prepared = self._prepared[addresses] = [launch for launch in launches if launch]
        return prepared

    def allocate(self, given: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[PreparedLaunch]]:
        """The arguments followed by the new tensors, and the launches on those."""
        made = [allocate() for allocate in self.allocators]
        addresses = tuple([tensor.data_ptr() for tensor in made])
        return (*given, *made), self._prepared.get(addresses) or self._prepare(addresses)


def replayed(function: FunctionT) -> FunctionT:
    """Makes repeated calls of a host function on torch tensors cost little more than their launches.

    The function must do nothing but launch kernels, make tensors with `ctm.empty`, and return those or its arguments.
    Of a tensor it may read the shape, the strides and the type, but not the contents.
    """
    replays: dict[Hashable, _Replay] = {}  # by key and layouts
    latest: dict[Hashable, _Replay] = {}  # by key alone
    host: Reads | None = None
    has_warned = False

    def unrecorded(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("stream") is None:
            return function(*args, **kwargs)
        with made_current(kwargs["stream"], (*args, *kwargs.values())):
            return function(*args, **kwargs)

    def find(key: Hashable, given: tuple[Any, ...]) -> _Replay | None:
        if key not in latest:
            return None
        tensors = [value for value in given if is_tensor_type(type(value))]
        replay = replays.get((key, *map(layout_of, tensors))) if all(map(is_strided, tensors)) else None
        if replay is None or not all(read() is value for read, value in replay.checks):
            return None
        latest[key] = replay
        return replay

    def record(key: tuple[Hashable, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal host, has_warned
        given = (*args, *kwargs.values())
        parts = parts_of(given)
        tensors = [part for part in parts if is_tensor_type(type(part))]
        can_replay = "torch" in sys.modules and kwargs.get("stream") is None
        if not can_replay or not all(is_strided(tensor) and _has_memory(tensor) for tensor in tensors):
            return unrecorded(args, kwargs)
        own = host = host if host and host.is_current() else Reads([function])
        if own.unknown and not has_warned and any(tensor.is_cuda for tensor in tensors):
            has_warned = True
            remedy = "Read that outside, and pass the result as an argument."
            message = f"{function.__name__} is not replayed, because it reads {own.unknown}. {remedy}"
            warnings.warn(message, KernelWarning, stacklevel=3)
        reads = reads_behind(parts, own)
        if own.unknown or (reads and reads.unknown):
            return unrecorded(args, kwargs)  # so the launches within it may be replayed one by one
        with recording(dry=False) as recorder:
            result = function(*args, **kwargs)
        if len(replays) >= _MOST_RECORDINGS:
            replays.clear()
            latest.clear()
        with contextlib.suppress(NotReplayable):
            # A call that changed what it read, such as a counter, would not do the same again.
            is_repeatable = recorder.is_replayable and own.is_current() and (reads is None or reads.is_current())
            if is_repeatable and len(parts) > len(tensors):
                keys = tuple([KEY_MAKERS[type(value)](value) for value in given])
                is_repeatable = key[-len(keys) :] == keys and not has_twins(parts, reads or Reads((), own))
            if is_repeatable:
                checks = own.checks + reads.checks if reads else own.checks
                layouts = [layout_of(value) for value in given if is_tensor_type(type(value))]
                replays[(key, *layouts)] = latest[key] = _Replay(recorder, given, result, checks)
        return result

    # Written out in one piece: each Python call here is a twentieth of what torch takes for a whole launch.
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _recorder() is not None:
            return unrecorded(args, kwargs)
        given = (*args, *kwargs.values()) if kwargs else args
        parts: Any = [len(args), *kwargs]
        try:
            for value in given:
                parts.append(_key_maker(type(value))(value))
        except (NotReplayable, RuntimeError):  # torch raises the second for a tensor without memory
            parts = None
        if parts is None:
            return unrecorded(args, kwargs)
        key = tuple(parts)
        replay = latest.get(key)
        if replay is not None:
            for guard, tensors_of in replay.guards:
                if not guard(*tensors_of(given)):
                    replay = None
                    break
            else:
                for read, value in replay.checks:
                    if read() is not value:
                        replay = None
                        break
        if replay is None and (replay := find(key, given)) is None:
            return record(key, args, kwargs)
        if replay.written:
            replay.raise_versions(replay.written(given))
        launches = replay.launches
        if replay.allocators:
            given, launches = replay.allocate(given)
        stream = replay.current_stream(replay.device)
        for launch in launches:
            launch.enqueue(stream)
        if (place := replay.returns_one) is not None:
            return None if place < 0 else given[place]
        return tuple([None if place < 0 else given[place] for place in replay.returns])

    return cast(FunctionT, opaque_to_dynamo(call, traced_as_of(function)))
