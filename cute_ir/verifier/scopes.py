"""Nothing touches a scope's shared memory once it has ended: no later op, no work in flight, and no other block."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..errors import KernelError
from ..instructions import Action, wgmma
from ..ir.core import Module, Op, walk
from ..ir.memory import Origin, Pointer
from ..ir.scopes import Scope, Scopes, has_scopes
from ..ir.views import View
from .outline import INLINE
from .signals import pointer_behind, use_of

_ONLY_ADDRESSING = ("view", "transform", "slice", "advance", "alias", "set")


def _touched(op: Op, scopes: Scopes) -> Iterator[tuple[Origin, Scope]]:
    operands = map(pointer_behind, op.operands) if op.name == "instruction" else op.operands
    for memory in () if op.name in _ONLY_ADDRESSING else operands:
        if isinstance(memory, View | Pointer):
            origin = (memory.pointer if isinstance(memory, View) else memory).origin
            if origin in scopes.owner and scopes.owner[origin].begin:
                yield origin, scopes.owner[origin]


def _where(scope: Scope) -> str:
    return str(scope.begin and scope.begin.source)


def _reaches_other_blocks(op: Op) -> bool:
    atom = op.attrs.get("atom")
    if op.name == "instruction":
        return op.attrs["instruction"].rank is not None
    return any(getattr(atom, flag, False) for flag in ("multicast", "pair", "remote")) or getattr(atom, "blocks", 1) > 1


def _check_cluster(op: Op, origin: Origin, owner: Scope, scopes: Scopes) -> None:
    around = set(owner.outwards()) - {owner}
    for scope in (owner, *scopes.all):
        if scope.parent in around and scope not in around and not scope.spans_cluster:
            raise KernelError(
                f"this reaches `{origin}` in another block, which may be using those bytes for a different scope",
                op.source,
                f"Pass cluster=True to the scope at {_where(scope)}, so that it waits for the whole cluster.",
            )


def _unfinished(op: Op, origin: Origin, owner: Scope, what: str, remedy: str) -> KernelError:
    cause = f"this {what} may still be using `{origin}` when its scope, from {_where(owner)}, ends"
    return KernelError(cause, op.source, f"{remedy} inside the scope.")


def _check_finished(module: Module, scopes: Scopes) -> None:
    """For the work that only the kernel can wait for. The next scope waits for cp.async and TMA stores by itself."""
    waits: dict[Scope, set[Origin]] = {}
    opaque: set[Scope] = set()
    signalled: list[tuple[Op, Origin, Scope, Origin | None]] = []
    multiplying: dict[Scope, tuple[Op, Origin, int]] = {}
    commits = 0
    for op in walk(module.body):
        use, instruction = use_of(op), op.attrs.get("instruction")
        commits += instruction is wgmma.COMMIT
        for scope in scopes.at[op].outwards() if use or instruction or op.name == "wgmma_wait" else ():
            if use and use.action in (Action.WAIT, Action.TOUCH):
                waits.setdefault(scope, set()).add(use.barrier.origin)
            elif instruction and instruction.name == INLINE:
                opaque.add(scope)
            elif op.name == "wgmma_wait" and scope in multiplying:
                if op.attrs["pending"] < max(commits - multiplying[scope][2], 1):
                    del multiplying[scope]
        for origin, owner in _touched(op, scopes):
            if op.name == "gemm":
                multiplying[owner] = op, origin, commits
            elif scopes.is_reused(origin) and use and use.action is Action.BRING:
                signalled.append((op, origin, owner, use.barrier.origin))
            elif op.name in ("tcgen05_mma", "tmem_fill"):
                signalled.append((op, origin, owner, None))
    for owner, (op, origin, _) in multiplying.items():
        if owner not in opaque:
            raise _unfinished(op, origin, owner, "wgmma", "Call mma.wait() after it,")
    for op, origin, owner, barrier in signalled:
        if owner not in opaque and not (owner in waits and barrier in (None, *waits[owner])):
            what = "copy" if barrier else op.attrs["atom"].name
            raise _unfinished(op, origin, owner, what, "Wait for its mbarrier or its pipeline's stage")


def check_scopes(module: Module) -> None:
    if not has_scopes(module):
        return
    scopes, shared_with_cluster = Scopes(module), set()
    for op in walk(module.body):
        for origin, owner in _touched(op, scopes):
            if owner not in scopes.at[op].outwards():
                raise KernelError(
                    f"this uses `{origin}` after the end of its scope, which begins at {_where(owner)}",
                    op.source,
                    "Load what you need inside the scope, or allocate it before the scope.",
                )
            if math.prod(module.cluster) > 1 and scopes.is_reused(origin) and _reaches_other_blocks(op):
                if owner not in shared_with_cluster:
                    shared_with_cluster.add(owner)
                    _check_cluster(op, origin, owner, scopes)
    _check_finished(module, scopes)
