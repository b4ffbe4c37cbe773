"""The way into a replayed function, written out for the types of one call's arguments.

A loop over them would add a tenth to the host's time. For `f(function, x, out=y)`, shortened:

    def front(args, kwargs):
        x0, x1, x2 = given = *args, *kwargs.values()
        if type(x0) is not FunctionType or type(x1) is not Tensor or type(x2) is not Tensor: return other(args, kwargs)
        k0 = function_key(x0)
        key = signature, k0, x1.data_ptr(), x2.data_ptr()
        replay = latest(key)
        if replay and replay.guard(x1, x2) and (result := replay.run(given, None)) is not STALE: return result
        return missed(key, (signature, k0), given, args, kwargs)
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from ...interop.recorder import NotReplayable
from .replay_code import STALE, compiled
from .replay_keys import KEY_MAKERS, is_tensor_type

Front = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_A_STREAM = "a stream"  # in place of the call's, on which no recording depends


def _listed(words: Sequence[str]) -> str:
    return f"({''.join(f'{word}, ' for word in words)})"


def make_front(
    types: Sequence[type],
    positional: int,
    stream: int | None,
    class_key_makers: Mapping[type, Callable[[Any], Hashable]] | None,
    **exits: Callable[..., Any],
) -> Front:
    """`stream` is that argument's place, if one is given. `exits` are `latest`, `missed`, `other` and `unrecorded`."""
    namespace: dict[str, Any] = {**exits, "signature": object(), "STALE": STALE, "A_STREAM": _A_STREAM}
    namespace["errors"] = NotReplayable, RuntimeError  # torch raises the second for a tensor without memory
    names = [f"x{place}" for place in range(len(types))]
    keys, class_keys, tensors = [], [], []
    for place, (name, cls) in enumerate(zip(names, types, strict=True)):
        namespace[f"type{place}"] = cls
        if place == stream:
            keys.append(repr(KEY_MAKERS[str](_A_STREAM)))
        elif is_tensor_type(cls):
            keys.append(f"{name}.data_ptr()")
            tensors.append(name)
        else:
            keys.append(f"(k{place} := key{place}({name}))")
            own = namespace[f"key{place}"] = KEY_MAKERS[cls]
            of_class = namespace[f"class_key{place}"] = class_key_makers[cls] if class_key_makers is not None else own
            class_keys.append(f"k{place}" if of_class is own else f"class_key{place}({name})")
    given = _listed(["A_STREAM" if place == stream else name for place, name in enumerate(names)])
    run = "replay.run(given, None)" if stream is None else f"replay.on_stream(replay.run, given, x{stream})"
    differs = " or ".join(f"type({name}) is not type{place}" for place, name in enumerate(names))
    lines = [
        "def front(args, kwargs):",
        f"{_listed(names[:positional])} = args",
        *([f"{_listed(names[positional:])} = kwargs.values()"] if names[positional:] else []),
        f"if {differs or False}: return other(args, kwargs)",
        f"try: key = {_listed(['signature', *keys])}",
        "except errors: key = None",
        "if key is None: return unrecorded(args, kwargs)",
        f"given, replay = {given}, latest(key)",
        f"if replay and replay.guard{_listed(tensors)} and (result := {run}) is not STALE: return result",
        f"return missed(key, {_listed(['signature', *class_keys])}, given, args, kwargs)",
    ]
    exec(compiled("\n    ".join(lines)), namespace)
    front: Front = namespace["front"]
    return front
