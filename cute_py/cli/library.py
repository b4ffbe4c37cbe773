"""The library kernels, by name."""

from __future__ import annotations

import difflib

from .. import kernels
from ..jobs import UsageError
from .recipes import Recipe, recipes_of

LIBRARY = recipes_of(kernels)


def library_recipe(name: str) -> Recipe:
    if name not in LIBRARY:
        guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, LIBRARY, 1))
        raise UsageError(f"unknown kernel {name!r}.{guess} Choose from {', '.join(LIBRARY)}, or give file.py:name.")
    return LIBRARY[name]
