"""Fences."""

from __future__ import annotations

from cute_ir.instructions import barriers

from .ordering import ptx_order, ptx_scope

__all__ = ["async_all", "async_global", "async_shared", "mbarrier_init", "memory"]


def memory(scope: str = "gpu", order: str = "acq_rel") -> None:
    """Orders this thread's accesses before it and after it, as the threads in `scope` see them."""
    barriers.fence(ptx_order(order, ("acq_rel", "sc")), ptx_scope(scope))()


def async_global() -> None:
    """Orders this thread's ordinary accesses to global memory before later ones by TMA."""
    barriers.FENCE_ASYNC_GLOBAL()


def async_all() -> None:
    """As `async_shared` and `async_global` together, and for other blocks' shared memory too."""
    barriers.FENCE_ASYNC()


def async_shared() -> None:
    """Orders this thread's ordinary accesses to shared memory before later ones by TMA and the tensor cores."""
    barriers.FENCE_ASYNC_SHARED()


def mbarrier_init() -> None:
    """With a cluster barrier after it, shows the mbarriers that this thread initialised to the whole cluster."""
    barriers.FENCE_MBARRIER_INIT()
