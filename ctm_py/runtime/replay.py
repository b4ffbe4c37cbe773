"""Repeats a call's launches without the Python that chose them.

A host function's launches depend only on its constants and on the addresses, shapes and strides of its tensors. So a
call on torch tensors is recorded, and the next one with the same of each goes straight to the driver.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from ..interop.dynamo import opaque_to_dynamo, traced_as_of
from .arrays import ArrayView, made_current
from .gpu import PreparedLaunch
from .recording import Recorder, current_recorder, recording
from .replay_keys import KEY_MAKERS, NotReplayable, guards_of, is_strided, is_tensor_type, layout_of

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_MOST_RECORDINGS = 4096
_MOST_PLACEMENTS = 256  # of one recording's new tensors
_recorder = current_recorder.get


def _shifted(value: Any, moves: list[tuple[int, int, int]]) -> Any:
    if type(value) is ArrayView:
        for start, end, shift in moves:
            if start <= value.address < end:
                return value._replace(address=value.address + shift)
    return value


class _Replay:
    """The launches of one call, the tensors that it made, and which tensors it returned."""

    def __init__(self, recorder: Recorder, given: tuple[Any, ...], result: Any) -> None:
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
        self.captured = [pair for watch in dict.fromkeys(recorder.watches) for pair in watch.captured]
        self.captured += recorder.conditions.items()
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

    def run(self, tensors: tuple[Any, ...]) -> Any:
        launches = self.launches
        if self.allocators:
            made = [allocate() for allocate in self.allocators]
            addresses = tuple([tensor.data_ptr() for tensor in made])
            tensors, launches = (*tensors, *made), self._prepared.get(addresses) or self._prepare(addresses)
        stream = self.current_stream(self.device)
        for launch in launches:
            launch.enqueue(stream)
        if (place := self.returns_one) is not None:
            return None if place < 0 else tensors[place]
        return tuple([None if place < 0 else tensors[place] for place in self.returns])


def replayed(function: FunctionT) -> FunctionT:
    """Makes repeated calls of a host function on torch tensors cost little more than their launches.

    The function must do nothing but launch kernels, make tensors with `ctm.empty`, and return those or its arguments.
    """
    replays: dict[Hashable, _Replay] = {}  # by key and layouts
    latest: dict[Hashable, _Replay] = {}  # by key alone

    def unrecorded(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("stream") is None:
            return function(*args, **kwargs)
        with made_current(kwargs["stream"], (*args, *kwargs.values())):
            return function(*args, **kwargs)

    def find_or_record(key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = (*args, *kwargs.values())
        tensors = [value for value in given if is_tensor_type(type(value))]
        if "torch" not in sys.modules or kwargs.get("stream") is not None or not all(map(is_strided, tensors)):
            return unrecorded(args, kwargs)
        whole_key = key, *map(layout_of, tensors)
        replay = replays.get(whole_key)
        if replay and all(read() is value for read, value in replay.captured):
            latest[key] = replay
            return replay.run(given)
        with recording(dry=False) as recorder:
            result = function(*args, **kwargs)
        if len(replays) >= _MOST_RECORDINGS:
            replays.clear()
            latest.clear()
        with contextlib.suppress(NotReplayable):
            replays[whole_key] = latest[key] = _Replay(recorder, given, result)
        return result

    # Written out in one piece: each Python call here is a twentieth of what torch takes for a whole launch.
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _recorder() is not None:
            return unrecorded(args, kwargs)
        given = (*args, *kwargs.values())
        parts: Any = [len(args), *kwargs]
        try:
            for value in given:
                parts.append(KEY_MAKERS[type(value)](value))
        except (NotReplayable, RuntimeError):  # torch raises the second for a tensor without memory
            parts = None
        if parts is None:
            return unrecorded(args, kwargs)
        key = tuple(parts)
        replay = latest.get(key)
        if replay is None:
            return find_or_record(key, args, kwargs)
        for guard, tensors_of in replay.guards:
            if not guard(*tensors_of(given)):
                return find_or_record(key, args, kwargs)
        for read, value in replay.captured:
            if read() is not value:
                return find_or_record(key, args, kwargs)
        return replay.run(given)

    return cast(FunctionT, opaque_to_dynamo(call, traced_as_of(function)))
