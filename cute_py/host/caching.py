"""A cache for choices made on the host, which does not keep a call from being replayed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")

_MOST_RESULTS = 4096


class _Cached(functools.partial[object]):
    __replay_by_identity__ = True


def cached(function: Callable[P, R]) -> Callable[P, R]:
    """As `functools.lru_cache`, with a promise that lets `ctm.replayed` look no further.

    The result depends on the arguments alone, and nobody changes it.
    """
    return cast(
        Callable[P, R], functools.update_wrapper(_Cached(functools.lru_cache(_MOST_RESULTS)(function)), function)
    )
