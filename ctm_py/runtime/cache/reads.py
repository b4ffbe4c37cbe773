"""All that a trace could read, starting from some values: as a key, and as quick checks that it is still the same.

    SCALE, args = 2, argparse.Namespace(bias=1.0)
    def f(x):
        return x * SCALE + args.bias

`Reads([f])` has a key that holds f's code, 2 and 1.0. Its checks look up `SCALE`, `args` and `bias` again. Had `f`
named `os.environ`, which is of no kind known here, it would have no key, and its `unknown` would say so.
"""

from __future__ import annotations

import abc
import collections
import enum
import functools
import hashlib
import inspect
import operator
import struct
import sys
import types
from collections.abc import Callable, Hashable, Iterable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Final, cast

import numpy as np

from ...symbolic.symbols import FloatSymbol, Symbol
from ...tracing.calls import undecorated
from .bytecode import Path, names_of
from .known import (
    added_methods,
    fixed_name,
    is_installed,
    is_our_wrapper,
    is_ours,
    is_trusted_code,
    only_reports,
    reads_files,
)

Check = tuple[Callable[[], Any], Any]  # the function must still return that very object

MISSING: Final = object()

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_MOST_NAMES = 1 << 14
_MOST_TOKENS = 1 << 20
# No trace reads these but through `known.is_reflective` names, and annotations may hold anything.
_CLASS_NOTES = {
    *("__annotations__", "__annotations_cache__", "__annotate_func__", "__dataclass_fields__", "__dataclass_params__"),
    *("__dict__", "__doc__", "__orig_bases__", "__parameters__", "__slotnames__", "__type_params__", "__weakref__"),
    *("_abc_impl", "_value2member_map_"),
}


def _float_bits(value: float) -> bytes:
    return struct.pack("d", float.__float__(value))


_ATOMS: dict[type, Callable[[Any], Hashable]] = {
    **dict.fromkeys((bool, type(None), type(...), type(NotImplemented), range), repr),
    int: int.__index__,
    float: _float_bits,
    complex: lambda value: _float_bits(value.real) + _float_bits(value.imag),
    str: str.__str__,
    bytes: bytes.__bytes__,
}


def _entries(mapping: Any) -> tuple[Any, ...]:
    return *mapping, *mapping.values()


def _parts(*names: str) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple([getattr(value, name) for name in names])


# The classes written in C whose instances are understood, each with all that one holds besides its attributes.
_CONTENTS: dict[type, Callable[[Any], Iterable[Any]]] = {
    **{kind: kind.__iter__ for kind in (tuple, list, set, frozenset)},
    dict: lambda value: (*dict.keys(value), *dict.values(value)),
    types.MappingProxyType: _entries,
    collections.OrderedDict: collections.OrderedDict.__iter__,
    collections.defaultdict: _parts("default_factory"),
    collections.deque: lambda value: (value.maxlen, *collections.deque.__iter__(value)),
    slice: _parts("start", "stop", "step"),
    types.MethodType: _parts("__func__", "__self__"),
    functools.partial: _parts("func", "args", "keywords"),
    property: _parts("fget", "fset", "fdel"),
    staticmethod: _parts("__func__"),
    classmethod: _parts("__func__"),
    object: _parts(),
    types.SimpleNamespace: _parts(),
    types.GenericAlias: _parts("__origin__", "__args__"),
    types.UnionType: _parts("__args__"),
}
_PRINTED_WHOLE = {("torch", "dtype"), ("torch", "device"), ("torch", "Size"), ("sys", "float_info")}
_PLAIN_LOOKUPS = (object.__getattribute__, types.SimpleNamespace.__getattribute__)
_C_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)
_C_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_FIELD_DESCRIPTORS = (types.MemberDescriptorType, type(vars(collections.namedtuple("Row", "field"))["field"]))

_fixed: dict[int, tuple[str, Any]] = {}  # by id, with the object to keep that from being reused


class _Unknown(Exception):
    def __init__(self, what: str) -> None:
        self.what, self.name, self.where = what, "", ""

    def __str__(self) -> str:
        return (f"`{self.name}`, which is or holds {self.what}" if self.name else self.what) + self.where


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _is_written_in_python(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


@functools.lru_cache(maxsize=1024)
def _state_reader(cls: type) -> tuple[Callable[[Any], list[Any]], bool]:
    """What lists all that an instance holds, and whether that can change."""
    if is_ours(cls.__module__) and issubclass(cls, enum.Enum):
        return lambda member: [member._name_], False
    if cls is functools.cached_property:  # not its lock
        return lambda value: [value.func, value.attrname], False
    if cls is np.vectorize:  # nor the ufuncs that this makes
        return lambda value: [value.pyfunc, value.otypes], False
    native = [base for base in cls.__mro__ if not _is_written_in_python(base)]
    if any(base not in _CONTENTS and base not in _ATOMS and base.__name__ != "Generic" for base in native):
        raise _Unknown(f"a {cls.__module__}.{cls.__qualname__}")
    contents = [_CONTENTS[base] for base in native if base in _CONTENTS and base is not object]
    written = [vars(base) for base in cls.__mro__ if base not in native]
    slots = [item for members in written for item in members.values() if type(item) is types.MemberDescriptorType]

    is_library = is_ours(cls.__module__)
    # The library's cached properties follow from the rest, and a trace fills them.
    entries = (entry for members in written for entry in members.items()) if is_library else ()
    cached = {name for name, item in entries if type(item) is functools.cached_property}

    def state(value: Any) -> list[Any]:
        items: list[Any] = []
        for content in contents:
            items += *content(value), MISSING
        for slot in slots:
            try:
                items.append(slot.__get__(value))
            except AttributeError:
                items.append(MISSING)
        if cls.__dictoffset__:
            own = object.__getattribute__(value, "__dict__")
            items += _entries({name: item for name, item in own.items() if name not in cached} if cached else own)
        return items

    if is_library and getattr(vars(cls).get("__dataclass_params__"), "frozen", False):
        return state, False
    is_constant = native[0] in (tuple, frozenset, slice, types.MethodType, property, object)
    return state, bool(slots or cls.__dictoffset__ or not is_constant)


def _class_state(cls: type) -> list[Any]:
    members = vars(cls).copy()
    members.pop("__slotnames__", None)  # which `copy` adds
    return [cls.__name__, *cls.__bases__, *members, *members.values()]


def _are_same(read: Callable[[Any], Any], owner: Any, kind: type, before: Any) -> bool:
    if type(owner) is not kind:
        return False
    now = read(owner)
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _holds_itself(owner: Any, name: str) -> bool:
    """Whether `owner.name` is an entry of the object's own dict, which is found without running any code."""
    kind: Any = type(owner)
    if kind.__getattribute__ not in _PLAIN_LOOKUPS or not kind.__dictoffset__ or is_ours(kind.__module__):
        return False
    is_shadowed = any(inspect.isdatadescriptor(vars(base).get(name)) for base in kind.__mro__)
    return name in vars(owner) and not is_shadowed


def _array_state(array: np.ndarray[Any, Any]) -> Hashable:
    return array.dtype, array.shape, array.strides, array.tobytes()


@functools.lru_cache(maxsize=4096)
def _code_name(code: CodeType, file: str) -> str:
    """Its columns tell apart two lambdas of one line."""
    return f"{file}:{code.co_qualname}:{hashlib.sha256(repr([*code.co_positions()]).encode()).hexdigest()}"


class Reads:
    """`key` is equal only for values that trace alike. It is None if `unknown` names something that cannot be compared.

    Objects that `outer` has met stand in the key by their place in that, which the caller keys too. An object that
    keeps its own `Reads`, as a kernel does, returns it from `__reads__()`.
    """

    def __init__(self, roots: Iterable[Any], outer: Reads | None = None) -> None:
        self.checks: list[Check] = []
        self.met: dict[int, tuple[int, Any]] = {}
        self.is_shareable = True  # with other processes: it holds plain values and the library's code alone
        self.unknown: str | None = None
        self.inner: list[Reads] = [outer, *outer.inner] if outer else []
        self._tokens: list[Hashable] = []
        self._looked_up: set[tuple[int, str]] = set()
        try:
            for root in roots:
                self._visit(root)
        except _Unknown as unknown:
            self.unknown = str(unknown)
        except (AttributeError, TypeError, RuntimeError) as error:  # such as a proxy, or nesting without end
            self.unknown = f"a value that cannot be compared ({type(error).__name__}: {error})"
        self.key = None if self.unknown else tuple(self._tokens)

    def is_current(self) -> bool:
        for read, value in self.checks:
            if read() is not value:
                return False
        return self.key is not None

    def _visit(self, value: Any) -> None:
        kind, tokens = type(value), self._tokens
        if kind in _ATOMS:
            tokens += kind.__name__, _ATOMS[kind](value)
        elif kind is tuple:
            self._visit_all(value)
        elif kind is Symbol or kind is FloatSymbol:
            self._visit(value.pinned())
        elif value is MISSING:
            tokens.append("missing")
        elif (identity := id(value)) in _fixed:
            tokens.append(_fixed[identity][0])
        else:
            for depth, reads in enumerate((self, *self.inner)):
                if identity in reads.met:
                    tokens += "again", depth, reads.met[identity][0]
                    return
            is_code = (
                kind is FunctionType or issubclass(kind, type) or (callable(value) and is_installed(kind.__module__))
            )
            if is_code and (name := fixed_name(value)):
                if len(_fixed) < _MOST_NAMES:
                    _fixed[identity] = name, value
                tokens.append(name)
            else:
                self.met[identity] = len(self.met), value
                self._visit_new(value, kind)

    def _visit_all(self, items: Any) -> None:
        tokens = self._tokens
        tokens += "items", len(items)
        if len(tokens) + len(items) > _MOST_TOKENS:
            raise _Unknown("too many values to compare")
        for item in items:
            kind = type(item)
            if kind in _ATOMS:  # most are, and a new shape's launch comes this way
                tokens += kind.__name__, _ATOMS[kind](item)
            else:
                self._visit(item)

    def _visit_new(self, value: Any, kind: type) -> None:
        if kind is FunctionType:
            self._visit_function(value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, ModuleType):
            raise _Unknown(f"the module {value.__name__} as a whole")
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._visit_array(value)
        elif issubclass(kind, np.generic) and kind.__module__ in ("numpy", "ml_dtypes") and kind is not np.void:
            self._tokens += "scalar", repr(value.dtype), value.tobytes()
        elif issubclass(kind, np.dtype) or (kind.__module__, kind.__name__) in _PRINTED_WHOLE:
            self._tokens += "printed", kind.__name__, repr(value)
        elif kind in _FIELD_DESCRIPTORS:
            self._tokens += "field", repr(value)
        elif kind in _C_DESCRIPTORS and fixed_name(value.__objclass__):
            self._visit_all((kind.__name__, value.__name__, value.__objclass__))
        elif kind in _C_METHODS and not isinstance(value.__self__, ModuleType | None):
            self._visit_all((kind.__name__, value.__name__, value.__self__))
        elif kind in _C_METHODS:
            raise _Unknown(f"the function {value.__module__}.{value.__name__}")
        elif hasattr(kind, "__reads__"):
            if self.met.get(id(vars(value).get("function")), (None,))[0] == 0:
                raise _Unknown("the kernel itself")
            self._include(value, value.__reads__())
        elif hasattr(kind, "__replay_by_identity__"):
            self.is_shareable = False
            self._tokens.append(_Identity(value))
        else:
            self._visit_instance(value, kind)

    def _include(self, owner: Any, reads: Reads) -> None:
        if reads.unknown:
            raise _Unknown(reads.unknown)
        self.is_shareable = False
        self._tokens += owner, reads.key
        self.checks += reads.checks
        self.inner += reads, *reads.inner

    def _expect_same(self, read: Callable[[Any], Any], owner: Any, state: Any) -> None:
        self.checks.append((functools.partial(_are_same, read, owner, type(owner), state), True))

    def _visit_instance(self, value: Any, kind: type) -> None:
        read, can_change = _state_reader(kind)
        self._tokens += "instance", *(_ATOMS[base](value) for base in kind.__mro__ if base in _ATOMS)
        if kind in _CONTENTS:
            self._tokens.append(kind.__name__)
        else:
            self._visit(kind)
        state = read(value)
        if can_change:
            self._expect_same(read, value, state)
        self._visit_all(state)

    def _visit_array(self, array: np.ndarray[Any, Any]) -> None:
        state = _array_state(array)
        self.checks.append((lambda: _array_state(array) == state, True))
        self._tokens += "array", repr(array.dtype), array.shape, array.strides, hashlib.sha256(array.tobytes()).digest()

    def _visit_class(self, cls: type) -> None:
        if not _is_written_in_python(cls) or (is_installed(str(cls.__module__)) and _is_importable(cls)):
            raise _Unknown(f"a {cls.__module__}.{cls.__qualname__}")
        self.is_shareable = False
        self._tokens += "class", _Identity(cls)
        self._expect_same(_class_state, cls, _class_state(cls))
        members = [item for entry in vars(cls).items() if entry[0] not in _CLASS_NOTES for item in entry]
        self._visit_all((type(cls), cls.__name__, cls.__bases__, *members))
        if isinstance(cls, abc.ABCMeta):  # `register` changes what `isinstance` says
            registrations = abc.get_cache_token()
            self._tokens.append(registrations)
            self.checks.append((lambda: abc.get_cache_token() == registrations, True))

    def _visit_function(self, function: FunctionType) -> None:
        code, attributes = function.__code__, vars(function)
        if undecorated(function) is not function:
            self._visit_all((code.co_qualname, attributes))  # `__wrapped__` is among them
            return
        if is_our_wrapper(function):
            self._visit_all((code.co_qualname, attributes["__wrapped__"]))
            return
        is_trusted = is_trusted_code(function)
        if is_trusted and not reads_files(function):
            self._tokens.append(_code_name(code, code.co_filename))
            captured = map(cell_value, function.__closure__ or ())
            keywords = _entries(function.__kwdefaults__ or {})
            self._visit_all((function.__defaults__, keywords, _entries(attributes), *captured))
            return
        module = str(function.__globals__.get("__name__"))
        if is_trusted or (is_installed(module) and module in sys.modules):
            raise _Unknown(f"the function {module}.{function.__name__}")
        self.is_shareable = False
        self._tokens += code, code.co_filename, function.__name__, module
        self.checks.append((functools.partial(getattr, function, "__code__"), code))  # autoreload swaps it
        for name in ("__defaults__", "__kwdefaults__"):
            if (defaults := getattr(function, name)) is not None:
                self.checks.append((functools.partial(getattr, function, name), defaults))
            self._visit(defaults)
        if attributes:
            self._visit(attributes)
        else:
            self.checks.append((attributes.__len__, 0))
            self._visit(None)
        try:
            self._visit_names(function)
        except _Unknown as unknown:
            unknown.where = unknown.where or f" (in `{function.__name__}`, {code.co_filename}:{code.co_firstlineno})"
            raise

    def _visit_names(self, function: FunctionType) -> None:
        names = names_of(function.__code__)
        if names.hazard:
            raise _Unknown(names.hazard)
        builtins = cast(Any, function).__builtins__
        for path in names.globals:
            value = self._look_up(function.__globals__, path[0])
            self._follow(self._look_up(builtins, path[0]) if value is MISSING else value, path)
        for members, name in added_methods(names.attributes) if names.attributes else ():
            self._visit_patch(members, name)
        if names.captured:
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            for name in dict.fromkeys(path[0] for path in names.captured):
                self.checks.append((functools.partial(cell_value, cells[name]), cell_value(cells[name])))
            for path in names.captured:
                self._follow(cell_value(cells[path[0]]), path)

    def _look_up(self, namespace: Any, name: str) -> Any:
        value = namespace.get(name, MISSING)
        if (id(namespace), name) not in self._looked_up:
            self._looked_up.add((id(namespace), name))
            self.checks.append((functools.partial(namespace.get, name, MISSING), value))
        return value

    def _follow(self, value: Any, path: Path) -> None:
        """Of a module or a plain object, only the attribute that the path names is read."""
        depth = 1
        try:
            while depth < len(path) and (type(value) is ModuleType or _holds_itself(value, path[depth])):
                owner, name, depth = value, path[depth], depth + 1
                if type(owner) is ModuleType:
                    value = self._look_up(vars(owner), name)
                    if value is MISSING and "__getattr__" in vars(owner):
                        raise _Unknown(f"an attribute that the module {owner.__name__} computes")
                else:
                    value = vars(owner)[name]
                    self.checks.append((functools.partial(getattr, owner, name, MISSING), value))
            if only_reports(value, path[depth:]):
                self._tokens.append("reports")
                return
            self._visit(value)
            for members, name in added_methods(frozenset(path[depth:])) if depth < len(path) else ():
                self._visit_patch(members, name)
            if depth < len(path) and id(value) in _fixed and path[depth] in getattr(value, "__dict__", ()):
                self._visit_patch(vars(value), path[depth])
        except _Unknown as unknown:
            unknown.name = unknown.name or ("" if unknown.where else ".".join(path[:depth]))
            raise

    def _visit_patch(self, members: Any, name: str) -> None:
        """A user may set an attribute of one of the library's classes or functions."""
        self.checks.append((functools.partial(members.get, name), members[name]))
        self._visit(members[name])


def _is_importable(cls: type) -> bool:
    """`make_dataclass` and its like put a user's class in a module of the standard library, by name only."""
    return getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls


class _Identity:
    """Equal for one object only, whatever its own `==` says. It keeps that alive, so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other.value is self.value
