"""`file.py:name` as a job, or a package's folder, such as `--copy` writes.

A tensor parameter is given as `-D a=f16[64,128]`, and is f32[1024] otherwise. A function `name_reference` in the file,
if there is one, takes the same arguments with NumPy arrays for tensors, and writes what the kernel should.
"""

from __future__ import annotations

import importlib.util
import inspect
import math
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import ctm_py as ctm

from ..jobs import Job, RandomInput, UsageError
from .recipes import recipe_of, recipes_of

_DEFAULT_TENSOR = "f32[1024]"
_MOST_ELEMENTS = 1 << 30


def _load(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise UsageError(f"{file} is not a Python file.")
    for stale in [known for known in sys.modules if known.startswith(f"{name}.")]:
        del sys.modules[stale]
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import(path: Path) -> ModuleType:
    """Under a name of our own, since that of a file or a folder may be taken, or be none that Python allows."""
    file = path.resolve() / "__init__.py" if path.is_dir() else path.resolve()
    if not file.is_file():
        raise UsageError(
            f"{path} is no package: it has no __init__.py." if path.is_dir() else f"there is no file {path}."
        )
    init = file.with_name("__init__.py")
    if file != init and not (init.is_file() and re.search(rb"^from \.", file.read_bytes(), re.MULTILINE)):
        sys.path.insert(0, str(file.parent))  # as when the file is run
        return _load(f"kernel_file_{path.stem}", file)
    package = _load(f"kernel_package_{file.parent.name.replace('.', '_')}", init)
    return package if file == init else importlib.import_module(f"{package.__name__}.{file.stem}")


def _describe_failure(error: Exception, path: Path) -> str:
    """At the last line that is in the file or beside it."""
    folder = path if path.is_dir() else path.parent
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).parent == folder.resolve()]
    place = f"{folder / Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else path
    return f"{place} raised {type(error).__name__}: {error}"


def _tensor(name: str, text: Any, random: RandomInput) -> Any:
    match = re.fullmatch(r"(\w+)\[\s*(\d{1,18}(?:\s*[,x]\s*\d{1,18}){0,31})\s*\](\.T)?", str(text))
    if match is None:
        raise UsageError(f"-D {name} takes a type and a shape, as f16[64,128] or f16[128,64].T, not {text!r}.")
    shape = tuple(map(int, re.findall(r"\d+", match[2])))
    if math.prod(extent or 1 for extent in shape) > _MOST_ELEMENTS:
        raise UsageError(f"-D {name} has more than 2^30 elements. Choose fewer: a build does not depend on sizes.")
    array = random(shape, match[1])
    return array.T if match[3] else array


def _arguments(kernel: ctm.Kernel, defines: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """By name, and the names of those that the kernel writes."""
    signature, random = kernel.signature, RandomInput()
    names = [name for name in signature.declared if name != signature.variadic]
    if unknown := set(defines) - {*names, "grid", "block"}:
        raise UsageError(
            f"{kernel.name} has no parameter {min(unknown)!r}. It has {', '.join(names)}; also grid and block."
        )
    arguments = {}
    for name in names:
        default = signature.python.parameters[name].default
        if hasattr(signature.declared[name].type, "__from_view__") and (name in defines or default is not None):
            arguments[name] = _tensor(name, defines.get(name, _DEFAULT_TENSOR), random)
        elif name in defines or default is not inspect.Parameter.empty:
            arguments[name] = defines.get(name, default)
        else:
            raise UsageError(f"{kernel.name} needs a value for `{name}`. Add -D {name}=VALUE.")
    return arguments, [
        n for n in names if getattr(signature.declared[n].type, "writable", False) and arguments[n] is not None
    ]


def user_job(path: Path, name: str, target: ctm.Target, defines: dict[str, Any]) -> Job:
    """A package with one recipe needs no name."""
    try:
        module = _import(path)
        kernel, recipes = getattr(module, name, None), recipes_of(module)
        recipe = recipe_of(kernel) if name or len(recipes) != 1 else next(iter(recipes.values()))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"importing {_describe_failure(error, path)}") from None
    if recipe:
        return recipe.job(target, defines)
    if not isinstance(kernel, ctm.Kernel):
        found = [
            f"{path}:{own}" for own, value in vars(module).items() if isinstance(value, ctm.Kernel) or own in recipes
        ]
        raise UsageError(
            f"{path}{name and ':'}{name} is not a kernel. "
            + (f"Choose from {', '.join(found)}." if found else "Mark it @ctm.kernel.")
        )
    arguments, written = _arguments(kernel, defines)
    before = {key: value.copy() if isinstance(value, np.ndarray) else value for key, value in arguments.items()}
    shape = {key: defines[key] for key in ("grid", "block") if key in defines and key not in arguments}
    reference = getattr(module, f"{name}_reference", None)

    def call(**options: Any) -> list[Any]:
        by_position = [arguments[declared.name] for declared in kernel.signature.positional]
        by_name = {key: arguments[key] for key in kernel.signature.keywords}
        building = {key: value for key, value in options.items() if key != "simulator"}
        if (
            "device" in options
            and "grid" not in shape
            and kernel.compile(*by_position, **by_name, **shape, **building).manifest.grid is None
        ):
            raise UsageError(f"a run needs -D grid=N, since {name} does not call ctm.launch_with(grid=...).")
        kernel.launch(*by_position, **by_name, **shape, **options)
        return [arguments[key] for key in written]

    def expected() -> list[Any]:
        try:
            reference(**before)  # type: ignore[misc]
        except Exception as error:
            raise UsageError(f"the reference at {_describe_failure(error, path)}") from None
        return [before[key] for key in written]

    return Job(name, call, expected if reference else None, roundings=8)
