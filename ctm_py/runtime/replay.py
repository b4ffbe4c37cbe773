"""Repeats a call's launches without the Python that chose them.

A host function's launches depend only on its constants and on the addresses, shapes and strides of its tensors. So a
call on torch tensors is recorded, and the next one with the same of each goes straight to the driver.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, TypeVar, cast

from ..tracing.state import slots_of
from .arrays import ArrayView, is_array, made_current
from .constants import constant_key
from .gpu import PreparedLaunch
from .recording import Recorder, current_recorder, recording

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_MOST_RECORDINGS = 4096
_MOST_PLACEMENTS = 256  # of one recording's new tensors


class _NotReplayable(Exception):
    pass


def _tensor_key(tensor: Any) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg()


_self_contained: dict[int, CodeType] = {}  # by id, which is far quicker to hash than the code


def _function_key(function: FunctionType) -> Hashable:
    code = function.__code__
    if id(code) not in _self_contained:
        if code.co_names or code.co_freevars or code.co_kwonlyargcount or CodeType in map(type, code.co_consts):
            return constant_key(function)
        _self_contained[id(code)] = code
    return constant_key(function) if function.__defaults__ else (FunctionType, id(code))


def _itself(value: Hashable) -> Hashable:
    return value


def _refuse(value: Any) -> Hashable:
    raise _NotReplayable


def _keys(values: Iterable[Any]) -> Hashable:
    return tuple([_KEY_MAKERS[type(value)](value) for value in values])


def _record_key(record: Any) -> Hashable:
    """The class's key covers the globals that its methods read."""
    slots = slots_of(record)
    return constant_key(type(record)), tuple(slots), _keys(slots.values())


class _KeyMakers(dict[type, Callable[[Any], Hashable]]):
    def __missing__(self, cls: type) -> Callable[[Any], Hashable]:
        torch = sys.modules.get("torch")
        if torch is not None and cls in (torch.Tensor, torch.nn.Parameter):
            self[cls] = _tensor_key
        elif issubclass(cls, dict) or is_array(cls):
            self[cls] = _refuse
        elif issubclass(cls, tuple | list):
            self[cls] = lambda items: (constant_key(cls), _keys(items))
        elif dataclasses.is_dataclass(cls):
            self[cls] = _record_key
        else:
            by_identity = cls is BuiltinFunctionType or hasattr(cls, "__replay_by_identity__")
            self[cls] = _itself if by_identity else constant_key
        return self[cls]


_KEY_MAKERS = _KeyMakers(
    {
        FunctionType: _function_key,
        tuple: _keys,
        int: _itself,
        type(None): _itself,
        **dict.fromkeys((float, bool, str), repr),
    }
)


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
            or any(view.device is None for view in views)
            or any(launch.stream is not None for launch in launches)
        ):
            raise _NotReplayable
        self.device = views[0].device
        self.current_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream
        self.allocators = [
            functools.partial(sys.modules["torch"].empty, tensor.shape, dtype=tensor.dtype, device=tensor.device)
            for tensor in made
        ]
        self._ranges = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in made]
        self.watches = [watch for watch in dict.fromkeys(recorder.watches) if watch.can_change]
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
            raise _NotReplayable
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

    def with_new_tensors(self, given: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[PreparedLaunch]]:
        made = tuple([allocate() for allocate in self.allocators])
        addresses = tuple([tensor.data_ptr() for tensor in made])
        return given + made, self._prepared.get(addresses) or self._prepare(addresses)

    def result(self, tensors: tuple[Any, ...]) -> Any:
        return tuple([None if place < 0 else tensors[place] for place in self.returns])


def replayed(function: FunctionT) -> FunctionT:
    """Makes repeated calls of a host function on torch tensors cost little more than their launches.

    The function must do nothing but launch kernels, make tensors with `ctm.empty`, and return those or its arguments.
    """
    replays: dict[Hashable, _Replay] = {}

    def record(key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with recording(dry=False) as recorder:
            result = function(*args, **kwargs)
        if len(replays) >= _MOST_RECORDINGS:
            replays.clear()
        with contextlib.suppress(_NotReplayable):
            replays[key] = _Replay(recorder, (*args, *kwargs.values()), result)
        return result

    # Written out in one piece: each Python call here is a twentieth of what torch takes for a whole launch.
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("stream") is not None:
            with made_current(kwargs["stream"], (*args, *kwargs.values())):
                return function(*args, **kwargs)
        if "torch" not in sys.modules or current_recorder.get() is not None:
            return function(*args, **kwargs)
        given = (*args, *kwargs.values())
        parts: Any = [*kwargs]
        try:
            for value in given:
                make_key = _KEY_MAKERS[type(value)]
                if make_key is _itself:
                    parts.append(value)
                elif make_key is _tensor_key:
                    stride = value.stride()  # only a complex tensor's imaginary part, of stride 2, is negated lazily
                    parts += (value.data_ptr(), value.shape, stride, value.dtype, 1 in stride or str(value.is_neg()))
                else:
                    parts.append(make_key(value))
        except (_NotReplayable, RuntimeError):  # torch raises the second for a tensor without strided memory
            parts = None
        if parts is None:
            return function(*args, **kwargs)
        key = len(args), *parts
        replay = replays.get(key)
        if replay is None:
            return record(key, args, kwargs)
        for watch in replay.watches:
            if not watch.is_current():
                return record(key, args, kwargs)
        launches = replay.launches
        if replay.allocators:
            given, launches = replay.with_new_tensors(given)
        stream = replay.current_stream(replay.device)
        for launch in launches:
            launch.enqueue(stream)
        place = replay.returns_one
        return replay.result(given) if place is None else None if place < 0 else given[place]

    return cast(FunctionT, call)
