"""Shared memory that is handed back at the end of a `with` block."""

from __future__ import annotations

from types import TracebackType

from cute_ir import KernelError
from cute_ir.ir.core import emit
from cute_ir.ir.scopes import BEGIN, END, JOIN

from ..tracing.state import Immutable
from . import block
from . import cluster as clusters


class SharedScope(Immutable):
    def __init__(self, cluster: bool) -> None:
        self._cluster = cluster

    def __enter__(self) -> None:
        spans_cluster = self._cluster and clusters.size() > 1
        emit(JOIN, cluster=spans_cluster)
        (clusters if spans_cluster else block).sync()
        emit(BEGIN, cluster=spans_cluster)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        emit(END)


def shared_scope(*, cluster: bool = False) -> SharedScope:
    """Shared memory allocated inside `with shared_scope():` lasts to its end, and later scopes reuse the bytes.

    The whole block enters together, through a barrier. With `cluster` the whole cluster does, which is needed where
    blocks reach into each other's scopes.
    """
    if type(cluster) is not bool:
        raise KernelError(f"`cluster` is a compile-time True or False, not {cluster!r}")
    return SharedScope(cluster)
