"""Before a scope takes shared memory over, each thread finishes its own copies to and from the scopes before it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..instructions import barriers, copies, notes
from ..ir.core import Module, Op, builder, walk
from ..ir.memory import shared_offsets
from ..ir.scopes import BEGIN, END, JOIN, Scopes, has_scopes
from ..ir.views import View

_BULK_STORES = {"tma_store", "bulk_store"}
_IN_ASYNC_PROXY = {*_BULK_STORES, "tma_load", "bulk_load", "gemm", "tcgen05_mma", "tmem_fill"}


def rules(module: Module) -> dict[str, Callable[[Op], None]]:
    if not has_scopes(module):
        return {}
    scopes, offsets = Scopes(module), shared_offsets(module)
    scope_of = {scope.begin: scope for scope in scopes.all}
    users = {
        op.name
        for op in walk(module.body)
        if any(isinstance(view, View) and scopes.is_reused(view.pointer.origin) for view in op.operands)
    }

    def join(op: Op) -> None:
        if "copy_async" in users:
            copies.ASYNC_COMMIT()
            copies.async_wait(0)()
        if users & _BULK_STORES:
            copies.BULK_COMMIT()
            copies.bulk_wait(0, reads_only=True)()
        if users & _IN_ASYNC_PROXY:
            (barriers.FENCE_ASYNC if op.attrs["cluster"] else barriers.FENCE_ASYNC_SHARED)()

    def begin(op: Op) -> None:
        origins = [pointer.origin for pointer in scope_of[op].pointers] if op in scope_of else []
        fresh = [(origin.name, offsets[origin], origin.size_bytes) for origin in origins if scopes.is_reused(origin)]
        notes.begin_scope(op.attrs["cluster"], fresh)

    def allocate(op: Op) -> None:
        """The backends see no scopes, so each allocation carries its place."""
        start = offsets.get(op.results[0].origin)
        builder().block.append(op if start is None else replace(op, attrs={**op.attrs, "start": start}))

    return {JOIN: join, BEGIN: begin, END: lambda op: None, "allocate": allocate}
