"""`cute-build KERNEL --copy DIR`."""

from __future__ import annotations

import importlib.util
import keyword
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ..jobs import UsageError
from .extraction import extracted
from .recipes import Recipe


def _why_not_importable(folder: Path) -> str | None:
    name = folder.name
    if not name.isidentifier() or keyword.iskeyword(name):
        return f"{name!r} is no module name"
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    is_another = spec and spec.origin and Path(spec.origin).resolve().parent != folder
    return f"another module is called {name}" if is_another or name in sys.modules else None


def write_copy(recipe: Recipe, folder: Path, options: Sequence[str]) -> None:
    """Writes every file or none, and says how to use them with these `options`."""
    files, name = extracted(recipe), recipe.function.__name__
    if taken := [file for file in files if os.path.lexists(folder / file)]:
        raise UsageError(
            f"--copy would overwrite {', '.join(taken)} in {folder}. Choose another folder, or remove those."
        )
    written: list[Path] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            with open(folder / file, "x", encoding="utf-8") as stream:
                written.append(folder / file)
                stream.write(text)
    except OSError as error:
        for partial in written:
            partial.unlink()
        raise UsageError(f"cannot write to {folder}: {error.strerror}.") from None

    path, package = os.path.join(os.curdir, folder), folder.resolve()
    print(f"wrote {name} to {folder}: {', '.join(files)}")
    print(f"  run and check it:  {shlex.join(['python', path, *options])}")
    print(f"  build it:          {shlex.join(['cute-build', path, *options])}")
    if reason := _why_not_importable(package):
        print(f"  to import it, rename the folder: {reason}")
    else:
        print(f"  call it:           from {package.name} import {name}  # with {package.parent} on sys.path")
