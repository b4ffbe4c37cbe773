"""A package's public functions as jobs.

The recipe of `name` is `name_recipe`, in the `recipes.py` beside it. It takes the target, and then its -D options.
"""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import NamedTuple

import ctm_py as ctm

from ..jobs import Job, UsageError
from ..library import require_target

_KINDS: dict[type, str] = {
    int: "a whole number",
    tuple: "a shape such as 2x1",
    bool: "true or false",
    float: "a number",
}


class Recipe(NamedTuple):
    function: Callable[..., object]
    make: Callable[..., Job]

    @property
    def options(self) -> dict[str, object]:
        return {
            name: parameter.default for name, parameter in list(inspect.signature(self.make).parameters.items())[1:]
        }

    def describe(self) -> str:
        options = (f"{name}={'false' if value is False else value or '...'}" for name, value in self.options.items())
        return f"{self.function.__name__}: {self.make.__doc__}\n    -D {' '.join(options)}"

    def job(self, target: ctm.Target, defines: Mapping[str, object]) -> Job:
        name, options = self.function.__name__, self.options
        given = {option if option in options else option.lower(): value for option, value in defines.items()}
        for option, value in given.items():
            if option not in options:
                raise UsageError(f"{name} has no option {option!r}. It has {', '.join(options)}.")
            wanted = type(options[option])
            numbers = value if isinstance(value, tuple) else [value] if wanted is int else []
            is_kind = isinstance(value, (int, float) if wanted is float else wanted)
            if not is_kind or not all(type(n) is int and n >= 0 for n in numbers):
                raise UsageError(f"-D {option} takes {_KINDS.get(wanted, 'a name')}, not {value!r}.")
        require_target(self.function, target)
        return dataclasses.replace(self.make(target, **given), name=name)


def recipe_of(function: object) -> Recipe | None:
    if not inspect.isfunction(function) or "." not in function.__module__:
        return None
    home = f"{function.__module__.rpartition('.')[0]}.recipes"
    make = importlib.util.find_spec(home) and getattr(
        importlib.import_module(home), f"{function.__name__}_recipe", None
    )
    return Recipe(function, make) if make else None


def recipes_of(package: ModuleType) -> dict[str, Recipe]:
    names = getattr(package, "__all__", ())
    return {name: recipe for name in names if (recipe := recipe_of(getattr(package, name, None)))}
