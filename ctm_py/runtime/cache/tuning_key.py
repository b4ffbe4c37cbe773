"""The name of a tuning record of version 1. Saved records are found by it, so it must never change.

It ignores line numbers and knows an opaque object by its type. That is harmless: a wrong match picks a configuration
that may be slower, and the build itself is found by other means.
"""

from __future__ import annotations

import dataclasses
import dis
import enum
import functools
import hashlib
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from cute_ir import Target
from cute_ir.moved import released_name
from cute_ir.source import is_user_module

from ...tracing.calls import undecorated
from .reads import MISSING, cell_value

_PLAIN = {int, bool, str, bytes, type(None), range, object}
_RENAMED = {
    "ctm_py.runtime.compiled.kernels_of": "ctm_py.runtime.recording.kernels_of",
    "cute_layout.coordinates.crd2idx": "cute_layout.int_tuple.crd2idx",
    "cute_ir.ir.spaces.Space": "cute_ir.memory.Space",
    **{
        f"cute_ir.types.bits.{name}": f"cute_ir.memory.{name}"
        for name in ("Vector", "code_of", "from_code", "pack", "reinterpret", "unpack")
    },
    "cute_layout.coordinates.idx2crd": "cute_layout.int_tuple.idx2crd",
    "cute_py.mma.interface.Subtile": "cute_py.mma.Piece",
    "cute_py.kernels.row.RowTile": "cute_py.kernels.row.Piece",
    "cute_py.turns.PingPong": "cute_py.turns.WarpgroupTurns",
    "cute_py.collective.dependent_launch.follow_previous_kernel": "cute_py.kernels.overlap.follow_previous_kernel",
}


def _can_change(module: str) -> bool:
    return is_user_module(module) and not module.startswith("cute_py.")


def _is_opaque(cls: type) -> bool:
    return any(base.__name__ == "Immutable" for base in cls.__mro__)


def _is_fixed(value: Any) -> bool:
    if type(value) in _PLAIN or isinstance(value, float | np.generic | enum.Enum | np.dtype):
        return True
    if isinstance(value, type | ModuleType):
        return not _can_change(value.__module__ if isinstance(value, type) else value.__name__)
    if isinstance(value, FunctionType):
        return not value.__closure__ and not _can_change(value.__globals__.get("__name__", ""))
    return type(value).__module__.startswith("cute_layout")


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType, only_globals: bool) -> tuple[str, ...]:
    variables = (item.argval for item in dis.get_instructions(code) if item.opname.endswith(("_GLOBAL", "_NAME")))
    nested = (name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part, only_globals))
    return tuple(dict.fromkeys((*(variables if only_globals else code.co_names), *nested)))


def _attributes(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return dict(value)
    members = (entry for base in type(value).__mro__ if "__slots__" in vars(base) for entry in vars(base).items())
    slots = {name: getattr(value, name, MISSING) for name, item in members if isinstance(item, MemberDescriptorType)}
    found = slots | getattr(value, "__dict__", {})
    for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
        # A field that a released configuration has gained counts only where it is set.
        if field.metadata.get("added_later") and found.get(field.name) == field.default:
            del found[field.name]
    return found


def _text(value: Any) -> str:
    if value is MISSING:
        return "unset"
    if isinstance(value, tuple | list):
        return _joined(map(_text, value))
    if isinstance(value, frozenset):
        return "{" + ",".join(sorted(map(_text, value))) + "}"
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars
        return _text((value.co_code, value.co_consts, *names, value.co_exceptiontable))
    if isinstance(value, ModuleType):
        return f"{released_name(value.__name__)}."
    if isinstance(value, type | FunctionType | BuiltinFunctionType | np.ufunc):
        module = released_name(getattr(value, "__module__", "numpy"))
        name = f"{module}.{getattr(value, '__qualname__', value.__name__)}"
        return _RENAMED.get(name, name)
    plain = int | float | complex | str | bytes | range | enum.Enum | np.dtype | np.generic | Target
    if value is None or value is ... or isinstance(value, plain) or type(value).__module__.startswith("cute_layout"):
        return repr(value)
    return type(value).__qualname__


def _joined(texts: Iterable[str]) -> str:
    return f"({','.join(texts)})"


def _constant(value: Any, seen: dict[int, int], names: tuple[str, ...]) -> str:
    def one(item: Any, names: tuple[str, ...] = ()) -> str:
        return _constant(item, seen, names)

    def each(items: Iterable[Any], names: tuple[str, ...] = ()) -> str:
        return _joined([one(item, names) for item in items])

    value = undecorated(value) if isinstance(value, FunctionType) else value
    kind = type(value)
    if _is_fixed(value):
        return _text((kind, repr(value) if isinstance(value, float | np.generic) else value))
    if not isinstance(value, tuple | ModuleType):
        if id(value) in seen:
            return str(seen[id(value)])
        seen[id(value)] = len(seen)
    if isinstance(value, FunctionType):
        code = value.__code__
        held = [*map(cell_value, value.__closure__ or ()), value.__defaults__, *(value.__kwdefaults__ or {}).values()]
        if _can_change(value.__globals__.get("__name__", "")):
            held += [value.__globals__.get(name, MISSING) for name in _names(code, True)]
        return _joined((_text(code), repr(code.co_filename), each(held, _names(code, False))))
    if isinstance(value, ModuleType):
        named = [name for name in names if name in vars(value)]
        members = [one(vars(value)[name], tuple(other for other in names if other != name)) for name in named]
        return _joined((_text(value), _joined(members)))
    if isinstance(value, tuple | list):
        return _joined((one(kind), each(value, names)))
    if isinstance(value, set | frozenset):
        return _joined((_text(kind), each(value)))
    if isinstance(value, np.ndarray):
        return _text((value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()))
    if isinstance(value, MethodType):
        return each((value.__self__, value.__func__))
    if isinstance(value, functools.partial):
        return each((value.func, value.args, value.keywords))
    if isinstance(value, property | staticmethod | classmethod):
        return one(value.fget if isinstance(value, property) else value.__func__)
    if isinstance(value, type):
        entries = [entry for entry in vars(value).items() if not entry[0].startswith("_abc")]
        own = [item for name, item in entries if not name.startswith("__") or callable(item)]
        return _joined((_text(value), each(own), each(value.__bases__)))
    is_ours = kind.__module__.partition(".")[0] in ("cute_ir", "ctm_py", "cute_py") and not _is_opaque(kind)
    if isinstance(value, dict) or is_ours or is_user_module(kind.__module__) or kind.__name__ == "SimpleNamespace":
        attributes = _attributes(value)
        return _joined((one(kind), each(attributes), each(attributes.values(), names)))
    is_function = isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType)
    return _text(value) if is_function or isinstance(value, np.ufunc) else kind.__qualname__


def tuning_key(
    function: Any, configs: Any, place: Any, kinds: list[Any], constants: list[Any], size_classes: list[Any]
) -> str:
    """`kinds` and `constants` are those of a `Bound`."""
    remaining = iter(constants)

    def constant(value: Any) -> str:
        return _constant(value, {}, ())

    def argument(kind: Any) -> str:
        if kind is None:
            return constant(next(remaining))
        return _joined((str(kind), constant(next(remaining)))) if type(kind) is int else _text(kind)

    parts = constant(function), constant(configs), _text(place), *map(argument, kinds), *map(_text, size_classes)
    return hashlib.sha256(_joined(parts).encode()).hexdigest()
