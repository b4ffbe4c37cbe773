"""The way into a replayed function, written out for the outline of one call: its keywords, and its arguments' types.

A loop over them would double the host's time. For `f(function, x, grid=(m, n))`, shortened:

    def front(args, kwargs):
        if len(args) != 2 or len(kwargs) != 1 or "grid" not in kwargs: return OTHER
        (x0, x1), x2 = args, kwargs["grid"]
        if type(x0) is not FunctionType or type(x1) is not Tensor or type(x2) is not tuple or len(x2) != 2: return OTHER
        x3, x4 = x2
        if type(x3) is not int or type(x4) is not int: return OTHER
        key = signature, (k0 := function_key(x0)), x1.data_ptr(), x3, x4
        given, replay = (x0, x1, x2), latest(key)
        if replay and replay.guard(x1) and (result := replay.run(given, None)) is not STALE: return result
        return missed(key, (signature, k0, x3, x4), given, (x1,), args, kwargs)
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple

from ...interop.recorder import NotReplayable
from .replay_code import STALE, compiled
from .replay_keys import KEY_MAKERS, is_own_key, is_tensor_type, items_of, refuse

Front = Callable[[tuple[Any, ...], dict[str, Any]], Any]
KeyMakers = Mapping[type, Callable[[Any], Hashable]]

OTHER: Final = object()  # what a front returns, having done nothing, for a call of another outline
_A_STREAM = "a stream"  # in place of the call's, on which no recording depends
_MOST_ITEMS, _DEEPEST = 32, 3  # a tuple or a record beyond these is keyed whole


class Outline(NamedTuple):
    """Of one value. A tuple, a list or a record has those of its items, by index or name."""

    cls: type
    items: tuple[tuple[Hashable, Outline], ...] | None = None
    is_stream: bool = False

    def is_refused(self) -> bool:
        if self.items is None:
            return not self.is_stream and KEY_MAKERS[self.cls] is refuse
        return any(item.is_refused() for _, item in self.items)


def _outline(value: Any, depth: int = 0) -> Outline:
    cls, items = type(value), items_of(value)
    if items is None or len(items) > _MOST_ITEMS or depth == _DEEPEST:
        return Outline(cls)
    # A front must see all that the value holds, and all that another of its class could.
    is_whole = not cls.__dictoffset__ if isinstance(value, tuple | list) else items.keys() == _attributes(value)
    return Outline(cls, tuple((key, _outline(item, depth + 1)) for key, item in items.items()) if is_whole else None)


def _attributes(record: Any) -> Iterable[str] | None:
    return vars(record).keys() if hasattr(record, "__dict__") else None


def outline_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Outline, Outline]:
    named = [
        (name, Outline(type(value), is_stream=True) if name == "stream" and value is not None else _outline(value))
        for name, value in kwargs.items()
    ]
    return Outline(tuple, tuple(enumerate(map(_outline, args)))), Outline(dict, tuple(named))


def _listed(words: Sequence[str]) -> str:
    return f"({''.join(f'{word}, ' for word in words)})"


class _Writer:
    def __init__(self, class_key_makers: KeyMakers, namespace: dict[str, Any]) -> None:
        self._class_key_makers, self.namespace = class_key_makers, namespace
        self.lines: list[str] = []
        self.keys, self.class_keys = ["signature"], ["signature"]
        self.tensors: list[str] = []
        self.stream: str | None = None

    def _held(self, value: object) -> str:
        self.namespace[name := f"held{len(self.namespace)}"] = value
        return name

    def unpack(self, name: str, outline: Outline) -> list[str]:
        """Returns the variables of its items."""
        places, items = [place for place, _ in outline.items or ()], [item for _, item in outline.items or ()]
        names = [f"{name}_{index}" for index in range(len(items))]
        if issubclass(outline.cls, tuple | list):
            differs, values = f"len({name}) != {len(items)}", name
        else:
            table = name if outline.cls is dict else f"{name}.__dict__"
            differs, values = f"[*{table}] != {self._held(places)}" if places else table, f"{table}.values()"
            if len(places) == 1:  # as most calls' keywords are, and this takes half the time
                only = self._held(places[0])
                differs, values = f"len({table}) != 1 or {only} not in {table}", f"({table}[{only}],)"
        self.lines.append(f"if {differs}: return OTHER")
        self.lines += [f"{_listed(names)} = {values}"] if names else []
        for item_name, item in zip(names, items, strict=True):
            self.lines.append(f"if type({item_name}) is not {self._held(item.cls)}: return OTHER")
            if item.items is not None:
                self.unpack(item_name, item)
            elif item.is_stream:
                self.stream = item_name
            else:
                self._key(item_name, item.cls)
        return names

    def _key(self, name: str, cls: type) -> None:
        """The signature stands for every type, so a key need only tell apart the values of one."""
        own, of_class = KEY_MAKERS[cls], self._class_key_makers[cls]
        if is_tensor_type(cls):
            self.keys.append(f"{name}.data_ptr()")
            self.tensors.append(name)
        elif own is not type and cls is not type(None):
            self.keys.append(name if is_own_key(cls) else f"({name}_key := {self._held(own)}({name}))")
            if of_class is own:
                self.class_keys.append(name if is_own_key(cls) else f"{name}_key")
            elif of_class is not type:
                self.class_keys.append(f"{self._held(of_class)}({name})")


def make_front(outlines: tuple[Outline, Outline], class_key_makers: KeyMakers, **exits: Callable[..., Any]) -> Front:
    """`exits` are `latest`, `missed` and `unrecorded`."""
    namespace: dict[str, Any] = {**exits, "signature": object(), "STALE": STALE, "OTHER": OTHER, "A_STREAM": _A_STREAM}
    namespace["errors"] = NotReplayable, RuntimeError  # torch raises the second for a tensor without memory
    writer = _Writer(class_key_makers, namespace)
    names = [*writer.unpack("args", outlines[0]), *writer.unpack("kwargs", outlines[1])]
    given, tensors = _listed(["A_STREAM" if name == writer.stream else name for name in names]), _listed(writer.tensors)
    run = f"replay.on_stream(replay.run, given, {writer.stream})" if writer.stream else "replay.run(given, None)"
    lines = [
        "def front(args, kwargs):",
        *writer.lines,
        f"try: key = {_listed(writer.keys)}",
        "except errors: key = None",
        "if key is None: return unrecorded(args, kwargs)",
        f"given, replay = {given}, latest(key)",
        f"if replay and replay.guard{tensors} and (result := {run}) is not STALE: return result",
        f"return missed(key, {_listed(writer.class_keys)}, given, {tensors}, args, kwargs)",
    ]
    exec(compiled("\n    ".join(lines)), namespace)
    front: Front = namespace["front"]
    return front
