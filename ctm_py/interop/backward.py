"""How a function states its gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Backward:
    """A function's backward.

    `gradients(gradient, arguments, needed)` gives a gradient for each name in `needed`, in a dictionary. `arguments`
    are the call's, by name. With several results `gradient` is a tuple, in which any may be None. `covers(arguments)`
    says whether a call has this backward. With `keeps_result`, the arguments include "result", or "result0" and on.
    """

    gradients: Callable[[Any, Arguments, Collection[str]], Arguments]
    covers: Callable[[Arguments], bool] = lambda arguments: True
    keeps_result: bool = False
