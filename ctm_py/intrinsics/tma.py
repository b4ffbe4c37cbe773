"""The groups in which TMA stores complete. A group belongs to the warp that issued its stores."""

from __future__ import annotations

from cute_ir.instructions import copies

__all__ = ["commit_stores", "wait_stores"]


def commit_stores() -> None:
    """Makes a group of the stores issued since the last one."""
    copies.BULK_COMMIT()


def wait_stores(pending: int = 0, reads_only: bool = False) -> None:
    """Waits until at most `pending` groups are unfinished, or with `reads_only` still reading shared memory."""
    copies.bulk_wait(pending.__index__(), reads_only)()
