"""Which objects the tracer can see into. A class that is not known here is *sealed*.

| Kind      | Such as                             | Under run-time control flow                               |
| opaque    | a number, a layout, a path          | is never looked into                                      |
| open      | a list, a dict, any Python class    | has all its state in slots, which are carried             |
| witnessed | a set, an array, an iterator        | may be read, and a change is seen and refused             |
| sealed    | a file, a hash, any other C object  | counts as changed by all code that it is handed to        |
"""

from __future__ import annotations

import enum
import functools
import gc
import operator
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, Final

import numpy as np

from cute_ir.ir.core import Builder, Value
from cute_ir.source import is_user_module

from .records import records

ATOMS = {int, float, bool, str, bytes, complex, type(None), range, CodeType}
SEALED: Final = object()
_LARGEST_SUMMED_TENSOR = 1 << 16  # elements; a larger one is known by its version counter


def _names(module: str, names: str) -> set[str]:
    return {f"{module}.{name}" for name in names.split()}


_OPAQUE_PACKAGES = ("cute_layout", "cute_ir", "jax", "jaxlib", "logging", "typing", "_pytest")
# These never change, though some fill a cache when they are read.
_OPAQUE = {
    *("fractions.Fraction", "decimal.Decimal", "pathlib.PurePath", "pathlib._local.PurePath", "sympy.core.basic.Basic"),
    *("_struct.Struct", "numpy.ufunc", "numpy.finfo", "numpy.iinfo", "_contextvars.Token"),
    *_names("re", "Pattern Match"),
    *_names("datetime", "date time timedelta tzinfo"),
    *_names("torch", "dtype device layout memory_format finfo iinfo"),
}
# The C classes whose objects can be made anew from their slots.
_COPYABLE = {
    *("types.SimpleNamespace", "typing.Generic", "collections.OrderedDict", "collections.defaultdict"),
    *_names("builtins", "object list dict"),
}
# The other C classes that hide nothing which can change.
_OPEN = {
    *_COPYABLE,
    *_names("builtins", "int float complex str bytes tuple frozenset slice ellipsis NotImplementedType type super"),
    *_names("builtins", "function builtin_function_or_method method-wrapper property staticmethod classmethod"),
    *_names("builtins", "method_descriptor wrapper_descriptor getset_descriptor member_descriptor mappingproxy"),
    *_names("builtins", "dict_keys dict_values dict_items odict_keys odict_values odict_items"),
    *_names("operator", "itemgetter attrgetter methodcaller"),
    *_names("functools", "partial _lru_cache_wrapper"),
    *_names("types", "GenericAlias UnionType"),
    *("_thread._local", "weakref.ReferenceType"),
}


class Immutable:
    """A library value that never changes, and that snapshots need not look into.

    One that can differ by path says what it is made of, with `__parts__()` and `__from_parts__(parts)`.
    """

    __slots__ = ()


class Holder:
    """A library object that leads to more state than is in its slots."""

    __slots__ = ()

    def held(self) -> Iterator[Any]:
        raise NotImplementedError


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


@functools.cache
def _is_native(cls: Any) -> bool:
    own = (item for item in vars(cls).values() if isinstance(item, WrapperDescriptorType | MethodDescriptorType))
    return isinstance(vars(cls).get("__new__"), BuiltinFunctionType) or any(item.__objclass__ is cls for item in own)


def _native_bases(cls: type) -> set[str]:
    return {_name(base) for base in cls.__mro__ if _is_native(base)}


@functools.cache
def is_opaque(cls: Any) -> bool:
    if cls in ATOMS or issubclass(cls, Value | Builder | Immutable | enum.Enum | np.generic | np.dtype):
        return True
    module = str(cls.__module__)
    is_known = any(_name(base) in _OPAQUE for base in cls.__mro__) and not is_user_module(module)
    return is_known or module.partition(".")[0] in _OPAQUE_PACKAGES


@functools.cache
def is_copyable(cls: Any) -> bool:
    return _native_bases(cls) <= _COPYABLE


def _array(array: np.ndarray[Any, Any]) -> Any:
    return array.shape, str(array.dtype), zlib.crc32(array.tobytes())


def _tensor(tensor: Any) -> Any:
    """Its bytes too where that is cheap, since a write through `.data` or NumPy leaves the version as it was."""
    version = None if tensor.is_inference() else tensor._version
    if not tensor.is_cpu or (version is not None and tensor.numel() > _LARGEST_SUMMED_TENSOR):
        return SEALED if version is None else version
    flat = tensor.detach().contiguous().view(-1).view(sys.modules["torch"].uint8)
    return version, tuple(tensor.shape), zlib.crc32(flat.numpy(force=True))


def _generator(generator: Any) -> Any:
    frame = generator.gi_frame
    return frame and (frame.f_lasti, *frame.f_locals.values())


def _position(iterator: Any, held: frozenset[int] = frozenset()) -> Any:
    """What pickling keeps of one of Python's own iterators. What it holds is watched by itself."""
    if hasattr(iterator, "__length_hint__"):
        return operator.length_hint(iterator)
    held |= set(map(id, gc.get_referents(iterator)))

    def settled(part: Any) -> Any:
        if id(part) in held or not isinstance(part, tuple | list | Iterator):
            return part
        return _position(part, held) if isinstance(part, Iterator) else tuple(map(settled, part))

    with warnings.catch_warnings(action="ignore"):  # itertools can be pickled up to Python 3.13, and is sealed after
        return settled(iterator.__reduce__()[1:])


# For each, something that stays alike for as long as the object stays the same.
_WITNESSES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("builtins.set", "collections.deque"), tuple),
    **dict.fromkeys(("builtins.bytearray", "builtins.memoryview", "array.array", "_ctypes._CData"), bytes),
    **dict.fromkeys(("_io.StringIO", "_io.BytesIO"), lambda file: file.closed or (file.tell(), file.getvalue())),
    **dict.fromkeys(("_thread.lock", "_thread.RLock"), repr),
    "builtins.generator": _generator,
    "_contextvars.ContextVar": lambda variable: (variable.get(_WITNESSES),),
    "random.Random": lambda generator: hash(generator.getstate()[1:]),
    "decimal.Context": lambda context: (context.prec, context.rounding, context.Emin, context.Emax),
    "numpy.ndarray": _array,
    "numpy.random._generator.Generator": lambda generator: str(generator.bit_generator.state),
    "numpy.random.mtrand.RandomState": lambda generator: (_array((state := generator.get_state())[1]), state[2:]),
    "torch.Tensor": _tensor,
    "torch._C.Generator": lambda generator: zlib.crc32(generator.get_state().numpy()),
}


def _unseen(thing: Any) -> Any:
    return SEALED


@functools.cache
def witness_for(cls: Any) -> Callable[[Any], Any] | None:
    """None for a class that hides nothing."""
    if own := next((_WITNESSES[name] for name in map(_name, cls.__mro__) if name in _WITNESSES), None):
        return own
    hiding = _native_bases(cls) - _OPEN
    if not hiding or is_opaque(cls) or issubclass(cls, BaseException):
        return None
    is_pythons = all(name.startswith(("builtins.", "itertools.", "collections.", "_collections.")) for name in hiding)
    return _position if is_pythons and issubclass(cls, Iterator) else _unseen


def _witness(thing: Any) -> Any:
    witness = witness_for(thing.__class__)
    try:
        return witness and witness(thing)
    except (TypeError, ValueError, RuntimeError):  # such as SystemRandom, or a sparse tensor
        return SEALED


def is_sealed(thing: Any) -> bool:
    return _witness(thing) is SEALED


def hidden_state(thing: Any) -> Any:
    state = _witness(thing)
    if state is not SEALED:
        return state
    trace = records()
    return SEALED, trace.uses.get(id(thing), (thing, 0))[1] if trace else 0
