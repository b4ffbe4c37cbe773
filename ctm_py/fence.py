"""Fences."""

from __future__ import annotations

from cute_ir.instructions import barriers

__all__ = ["async_shared", "mbarrier_init"]


def async_shared() -> None:
    """Orders this thread's ordinary accesses to shared memory before later ones by TMA and the tensor cores."""
    barriers.FENCE_ASYNC_SHARED()


def mbarrier_init() -> None:
    """With a cluster barrier after it, shows the mbarriers that this thread initialised to the whole cluster."""
    barriers.FENCE_MBARRIER_INIT()
