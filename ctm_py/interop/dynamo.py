"""Keeps Dynamo, the front end of `torch.compile`, out of the compiler and the runtime.

Dynamo reaches a function in two ways. It inlines the calls of what it traces, which an attribute of the function
prevents. And it traces each frame that runs after a graph break, which a mark on the function's code prevents.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_opaque_code: set[CodeType] = set()
_REASON = "only a call that has a custom op joins a graph; see ctm.torch_op and docs/frameworks.md"


class _Attributes(dict[str, Any]):
    """Hides Dynamo's attributes from `functools.wraps`, or Dynamo would take a user's wrapper for what it wraps."""

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if not name.startswith("_torchdynamo"))

    def keys(self) -> Any:
        return list(self)


def _skip_frames(code: CodeType) -> None:
    """Those of the code, and of all that it calls."""
    frames = sys.modules["torch._C"]._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # since torch 2.7
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


class _DynamoImport:
    """An import finder that finds nothing. It learns that Dynamo is loaded, however long after us that is."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name == "torch._dynamo":
            for code in list(_opaque_code):
                _skip_frames(code)


sys.meta_path.insert(0, _DynamoImport)


def traced_as_of(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """What was given to `opaque_to_dynamo`, for a wrapper of ours that changes nothing of the function's meaning."""
    attributes = getattr(function, "__dict__", None)
    return attributes.get("_torchdynamo_inline") if type(attributes) is _Attributes else None


def opaque_to_dynamo(function: FunctionT, traced_as: Callable[..., Any] | None = None) -> FunctionT:
    """Makes a call of the function a graph break, or has `traced_as` traced in its place. It adds no frame."""
    _opaque_code.add(function.__code__)
    if "torch._dynamo" in sys.modules:
        _skip_frames(function.__code__)
    marks = {"_torchdynamo_disable": True, "_torchdynamo_disable_msg": _REASON}
    own = {name: value for name, value in vars(function).items() if not name.startswith("_torchdynamo")}
    function.__dict__ = _Attributes(own | ({"_torchdynamo_inline": traced_as} if traced_as else marks))
    return function
