"""Registers the declared ops with PyTorch. Importing this module registers those that were declared before torch."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

import ctm_py as ctm
from ctm_py.interop.torch_nodes import register_backward

from .declaration import DECLARATIONS, Declaration, Op, namespace_of

_TAKEN_AS: dict[str, tuple[type, ...]] = {
    "Tensor": (torch.Tensor,),
    "ScalarType": (torch.dtype,),
    "SymInt": (int, torch.SymInt),
    "SymInt[]": (tuple, list),
    "float": (float, int, torch.SymInt, torch.SymFloat),
    "bool": (bool, int),
    "str": (str,),
}
_DEFAULT_OPTIONS = {"arch": None, "backend": None, "device": None, "stream": None, "simulator": None, "debug": False}


class _Route(NamedTuple):
    """A function's positional parameters, its defaults that change nothing, and each op with the types it takes."""

    positional: tuple[str, ...]
    defaults: dict[str, object]
    ops: list[tuple[Callable[..., object], dict[str, tuple[type, ...]]]]


_routes: dict[str, _Route] = {}
_seen: set[Callable[..., object]] = set()


def call_as_op(key: str, args: tuple[object, ...], kwargs: Mapping[str, object]) -> object:
    """The call of the function "namespace::name" as one of an op, or NotImplemented if none takes its arguments."""
    positional, defaults, ops = _routes[key]
    if len(args) > len(positional):
        return NotImplemented
    taken = {}
    for name, value in [*[(positional[index], value) for index, value in enumerate(args)], *kwargs.items()]:
        if name in defaults and (value is None or value is False) and value is defaults[name]:
            continue
        if name in taken:
            return NotImplemented
        taken[name] = value
    for op, types in ops:
        if all(name in types and isinstance(value, types[name]) for name, value in taken.items()):
            return op(**taken)
    return NotImplemented


def op_of(function: Callable[..., object]) -> Callable[..., object]:
    """A declared function's op, or if it has several, what chooses among them."""
    key = f"{namespace_of(function)}::{function.__name__}"
    (only, _), *others = _routes[key].ops

    def choose(*args: object, **kwargs: object) -> object:
        if (result := call_as_op(key, args, kwargs)) is NotImplemented:
            raise TypeError(f"no op of {key} takes these arguments")
        return result

    return choose if others else only


def _types(op: Op, function: Callable[..., object]) -> dict[str, tuple[type, ...]]:
    types, own = {}, inspect.signature(function).parameters
    for kind, optional, name in re.findall(r"[(,] ?([A-Za-z][^ ,?]*)(\??) (\w+)", op.schema.partition("->")[0]):
        if kind not in _TAKEN_AS or name not in own:
            raise ctm.KernelError(
                f"the op {op.name} cannot take `{kind} {name}`",
                remedy=f"Give it parameters of {function.__name__}, each one of {', '.join(_TAKEN_AS)}.",
            )
        types[name] = _TAKEN_AS[kind] + ((type(None),) if optional else ())
    return types


def _register(declared: Declaration, op: Op) -> tuple[Callable[..., object], dict[str, tuple[type, ...]]]:
    function, types = declared.function, _types(op, declared.function)

    def run(*args: object) -> object:
        return function(**dict(zip(types, args, strict=False)))

    name, schema = f"{namespace_of(function)}::{op.name}", op.schema.removeprefix(op.name)
    registered = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
    registered.register_fake(op.fake)
    register_backward(registered, function.__name__, list(types), declared.backward)
    return registered, types


def register_new() -> None:
    for function, declared in list(DECLARATIONS.items()):
        if declared.ops and function not in _seen:
            _seen.add(function)
            own = inspect.signature(function).parameters.values()
            _routes[f"{namespace_of(function)}::{function.__name__}"] = _Route(
                tuple(p.name for p in own if p.kind is p.POSITIONAL_OR_KEYWORD),
                {**_DEFAULT_OPTIONS, **{p.name: p.default for p in own if p.default is None or p.default is False}},
                [_register(declared, op) for op in declared.ops],
            )


register_new()
