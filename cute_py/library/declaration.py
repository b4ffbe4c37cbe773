"""What is declared of a host function."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import ctm_py as ctm
from cute_ir.targets import FEATURES, Feature

_BACKWARD_OPTIONS = ("arch", "backend", "device", "debug", "simulator")  # autograd chooses the stream


def _like_first(first: Any, *rest: object, **named: object) -> object:
    return first.new_empty(first.shape)


@dataclass(frozen=True)
class Op:
    """A PyTorch custom op that calls the function, such as `Op("softmax(Tensor x, SymInt axis=-1) -> Tensor")`.

    Its parameters are some of the function's, with the same defaults unless an earlier op takes the calls that leave
    them out. `fake` takes them and makes results without values: by default one like the first argument.

    `Function` is the type of a Python function, and `Tensor[]` may be that of `*tensors`. If the results' types depend
    on the function, `variant(function, *dtypes)` tells them, from the types of those tensors.
    """

    schema: str
    fake: Callable[..., object] = _like_first
    variant: Callable[..., object] | None = None

    @property
    def name(self) -> str:
        return self.schema.partition("(")[0]


@dataclass(frozen=True)
class Declaration:
    """See `function`."""

    function: Callable[..., object]
    writes: tuple[str, ...] = ()
    needs: tuple[Feature, ...] = ()
    backward: ctm.Backward | None = None
    ops: tuple[Op, ...] = ()

    def serves(self, target: ctm.Target) -> bool:
        return not self.needs or any(map(target.supports, self.needs))


def namespace_of(function: Callable[..., object]) -> str:
    """Of its ops. Each package has its own, so that a copy of a kernel works beside the library's."""
    module = function.__module__
    if module.startswith("cute_py."):
        return "cute_py"
    package = module.rpartition(".")[0] or module
    return "cute_py_" + re.sub(r"\W", lambda odd: f"_{ord(odd[0]):x}_", package, flags=re.ASCII)


DECLARATIONS: dict[Callable[..., object], Declaration] = {}


def declaration_of(function: Callable[..., object]) -> Declaration:
    """One that was never declared serves every target, and has nothing else."""
    return DECLARATIONS.get(function) or Declaration(function)


def require_target(function: Callable[..., object], target: ctm.Target) -> None:
    """Refuses a target that the function's declaration does not serve."""
    if not (declared := declaration_of(function)).serves(target):
        choices = [FEATURES[feature].only[:1] or (str(FEATURES[feature]),) for feature in declared.needs]
        remedy = f"Build it for {' or '.join(first for (first,) in choices)}."
        raise ctm.KernelError(f"there is no {function.__name__} for {target}", remedy=remedy)


def launch_options(arguments: Mapping[str, Any]) -> ctm.LaunchOptions:
    """In a backward: those of the call's `**options` that its own launches should have."""
    given = arguments.get("options", {})
    return cast("ctm.LaunchOptions", {name: given[name] for name in _BACKWARD_OPTIONS if name in given})
