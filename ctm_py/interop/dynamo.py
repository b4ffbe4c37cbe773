"""Keeps Dynamo, the front end of `torch.compile`, out of the compiler and the runtime.

Dynamo reaches a function in two ways. It inlines the calls of what it traces, which an attribute of the function
prevents. And it traces each frame that runs after a graph break, which a mark on the function's code prevents.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..errors import LaunchError

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_opaque: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()
_REASON = "only a call that has a custom op joins a graph; see ctm.torch_op and docs/frameworks.md"


class _Attributes(dict[str, Any]):
    """Hides Dynamo's attributes from `functools.wraps`, or Dynamo would take a user's wrapper for what it wraps."""

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if not name.startswith("_torchdynamo"))

    def keys(self) -> Any:
        return list(self)


def _refuse_old_torch(context: Any) -> None:
    version = sys.modules["torch"].__version__
    raise LaunchError(f"cute-py needs torch 2.7 or later under torch.compile, and this is {version}")


def _traced_by_old_torch(*args: Any, **kwargs: Any) -> None:
    from torch._dynamo.comptime import comptime

    comptime(_refuse_old_torch)  # a plain `raise` would only break the graph


def _skip_frames(function: Callable[..., Any]) -> None:
    """Those of the function, and of all that it calls."""
    torch = sys.modules["torch"]
    if torch.__version__ >= (2, 7):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    elif traced_as_of(function) is None or torch.__version__ < (2, 5):
        vars(function).pop("_torchdynamo_disable", None)
        vars(function)["_torchdynamo_inline"] = _traced_by_old_torch


class _DynamoImport:
    """An import finder that finds nothing. It learns that Dynamo is loaded, however long after us that is."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name == "torch._dynamo":
            for function in list(_opaque):
                _skip_frames(function)


sys.meta_path.insert(0, _DynamoImport)


def traced_as_of(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """What was given to `opaque_to_dynamo`, for a wrapper of ours that changes nothing of the function's meaning."""
    attributes = getattr(function, "__dict__", None)
    return attributes.get("_torchdynamo_inline") if type(attributes) is _Attributes else None


def opaque_to_dynamo(function: FunctionT, traced_as: Callable[..., Any] | None = None) -> FunctionT:
    """Makes a call of the function a graph break, or has `traced_as` traced in its place. It adds no frame."""
    marks = {"_torchdynamo_disable": True, "_torchdynamo_disable_msg": _REASON}
    own = {name: value for name, value in vars(function).items() if not name.startswith("_torchdynamo")}
    function.__dict__ = _Attributes(own | ({"_torchdynamo_inline": traced_as} if traced_as else marks))
    _opaque.add(function)
    if "torch._dynamo" in sys.modules:
        _skip_frames(function)
    return function
