"""A cache for choices made on the host, which does not keep a call from being replayed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from ctm_py.symbolic.calls import call_unfollowed

P = ParamSpec("P")
R = TypeVar("R")

_MOST_RESULTS = 4096


class _Cached(functools.partial[object]):
    __replay_by_identity__ = True


def cached(function: Callable[P, R]) -> Callable[P, R]:
    """As `functools.lru_cache`, with a promise that lets `ctm.replayed` look no further.

    The result depends on the arguments alone, and nobody changes it. A replay on new sizes calls the function again.
    An int that it returns, alone or in a NamedTuple, may then differ freely, and all else selects the recording.
    """
    remembered = functools.lru_cache(_MOST_RESULTS)(function)
    return cast(Callable[P, R], functools.update_wrapper(_Cached(call_unfollowed, remembered), function))
