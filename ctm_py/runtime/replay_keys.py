"""What a repeated call is recognised by: a key of its constants and addresses, then a guard of each tensor's layout."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from operator import itemgetter
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

from ..tracing.state import slots_of
from .arrays import is_array
from .constants import constant_key

Guard = Callable[..., bool]


class NotReplayable(Exception):
    pass


def is_tensor_type(cls: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and cls in (torch.Tensor, torch.nn.Parameter)


def is_strided(tensor: Any) -> bool:
    return tensor.layout is sys.modules["torch"].strided and not tensor.is_nested


def layout_of(tensor: Any) -> Hashable:
    """All that a launch takes from a tensor, but for its address."""
    modes = sys.modules["torch"]._C._len_torch_dispatch_stack()  # under one of these, torch may be tracing
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg(), tensor.requires_grad, modes


def _native_guard(*tensors: Any) -> Guard:
    guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
    check: Guard = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


def _plain_guard(*tensors: Any) -> Guard:
    layouts = [*map(layout_of, tensors)]
    return lambda *others: all(map(is_strided, others)) and [*map(layout_of, others)] == layouts


@functools.cache
def _guard_maker() -> Callable[..., Guard]:
    """torch.compile's check is thrice as quick as reading the layouts. It is private, so it is first tried out."""
    with contextlib.suppress(AttributeError, TypeError, RuntimeError):
        tensor = sys.modules["torch"].empty(2, 2, device="cpu").float()
        check, others = _native_guard(tensor), (tensor[:1], tensor.T, tensor.int(), tensor._neg_view())
        if check(tensor) and not any(map(check, others)):
            return _native_guard
    return _plain_guard


def guards_of(given: tuple[Any, ...]) -> list[tuple[Guard, Callable[[Any], Any]]]:
    """Guards, each with what picks its tensors from a call's arguments. They keep no tensor alive.

    They pass no tensors of other layouts, but may fail some of the same, such as in another mode of torch.
    """
    groups: dict[int, list[int]] = {}  # torch's guard fails on meeting one tensor twice
    for place, value in enumerate(given):
        if is_tensor_type(type(value)):
            groups.setdefault(sum(value is other for other in given[:place]), []).append(place)
    pickers = [
        itemgetter(first, *rest) if rest else itemgetter(slice(first, first + 1)) for first, *rest in groups.values()
    ]
    return [(_guard_maker()(*pick(given)), pick) for pick in pickers]


_self_contained: dict[CodeType, object] = {}  # each with a key that is quicker to hash


def _function_key(function: FunctionType) -> Hashable:
    """`id`, `__code__` and `__defaults__` each call the process's audit hooks, and torch.compile brings one in."""
    code = function.__code__
    key = _self_contained.get(code)
    if key is None:
        if code.co_names or code.co_freevars or code.co_kwonlyargcount or CodeType in map(type, code.co_consts):
            return constant_key(function)
        key = _self_contained[code] = object()
    return constant_key(function) if function.__defaults__ else key


def _itself(value: Hashable) -> Hashable:
    return value


def _refuse(value: Any) -> Hashable:
    raise NotReplayable


def whole_keys(values: Iterable[Any]) -> Hashable:
    """For values that no guard sees, so with the layouts of their tensors."""
    keys = [(KEY_MAKERS[type(value)](value), value) for value in values]
    return tuple([(key, layout_of(value)) if type(key) is int else key for key, value in keys])


def _record_key(record: Any) -> Hashable:
    """The class's key covers the globals that its methods read."""
    slots = slots_of(record)
    return constant_key(type(record)), tuple(slots), whole_keys(slots.values())


class _KeyMakers(dict[type, Callable[[Any], Hashable]]):
    """A tensor's key is its address, and no other key is an integer."""

    def __missing__(self, cls: type) -> Callable[[Any], Hashable]:
        if is_tensor_type(cls):
            self[cls] = sys.modules["torch"].Tensor.data_ptr
        elif issubclass(cls, dict) or is_array(cls):
            self[cls] = _refuse
        elif issubclass(cls, tuple | list):
            self[cls] = lambda items: (constant_key(cls), whole_keys(items))
        elif hasattr(cls, "__dataclass_fields__"):
            self[cls] = _record_key
        else:
            by_identity = cls is BuiltinFunctionType or hasattr(cls, "__replay_by_identity__")
            self[cls] = _itself if by_identity else constant_key
        return self[cls]


KEY_MAKERS = _KeyMakers(
    {
        FunctionType: _function_key,
        tuple: whole_keys,
        int: hex,
        **dict.fromkeys((float, bool, str, type(None)), repr),
    }
)
