"""The names of memory orders and scopes."""

from __future__ import annotations

from cute_ir import KernelError

_SCOPES = {"block": "cta", "cluster": "cluster", "gpu": "gpu", "system": "sys"}


def ptx_scope(scope: str) -> str:
    if scope not in _SCOPES:
        raise KernelError(f"unknown scope {scope!r}", remedy=f"Use one of {', '.join(_SCOPES)}.")
    return _SCOPES[scope]


def ptx_order(order: str, allowed: tuple[str, ...] = ("relaxed", "acquire", "release", "acq_rel")) -> str:
    if order not in allowed:
        raise KernelError(f"this cannot have the order {order!r}", remedy=f"Use one of {', '.join(allowed)}.")
    return order
