"""Scopes of shared memory. Like frames of a stack, a scope lies above those around it, and shares bytes with the rest.

    kept = allocate            kept
    scope { a = allocate       kept | a
      scope { b = allocate } } kept | a | b
    scope { c = allocate }     kept | c

In the IR a scope is `shared_scope_join`, a barrier, `shared_scope`, and a `shared_scope_end` on each path out of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..errors import KernelError
from .core import Block, Label, Module, Op, walk

JOIN, BEGIN, END = "shared_scope_join", "shared_scope", "shared_scope_end"


@dataclass(eq=False)
class Scope:
    """`pointers` are its own allocations. The kernel as a whole is the scope with no `begin`."""

    begin: Op | None = None
    parent: Scope | None = None
    pointers: list[Any] = field(default_factory=list)

    @property
    def spans_cluster(self) -> bool:
        return bool(self.begin and self.begin.attrs["cluster"])

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


class Scopes:
    """`all` has each scope after those around it. `at` has the scope of each op, and `owner` that of each origin.

    An allocation that holds an mbarrier is `kept`: the hardware wants one invalidated before its bytes are reused, and
    other blocks may still arrive on it.
    """

    def __init__(self, module: Module) -> None:
        self.all = [Scope()]
        self.at: dict[Op, Scope] = {}
        self.owner: dict[Any, Scope] = {}
        self.kept: set[Any] = set()
        self._at_label: dict[Label, Scope | None] = {}
        self._follow(module.body, self.all[0])

    def is_reused(self, origin: Any) -> bool:
        return origin in self.owner and self.owner[origin].parent is not None and origin not in self.kept

    def _follow(self, block: Block, scope: Scope | None) -> Scope | None:
        """Returns the scope at the block's end, or None if no path gets there."""
        for op in block:
            if op.name == "label":
                scope = _same(scope, self._at_label.pop(op.attrs["label"], None))
            here = self.at[op] = scope or self.all[0]
            if op.name == "goto":
                self._at_label[op.attrs["label"]] = _same(scope, self._at_label.get(op.attrs["label"]))
                scope = None
            elif op.name == "if":
                scope = _same(*(self._follow(region, scope) for region in op.regions))
            elif op.name == "loop":
                _same(scope, self._follow(op.regions[0], scope))
                scope = None
            elif op.name == BEGIN and scope:
                scope = Scope(op, scope)
                self.all.append(scope)
            elif op.name == END and scope:
                scope = scope.parent or scope
            else:
                self._note(op, here)
        return scope

    def _note(self, op: Op, scope: Scope) -> None:
        if op.name == "allocate" and str(op.results[0].space) == "shared":
            scope.pointers.append(op.results[0])
            self.owner[op.results[0].origin] = scope
        elif op.name == "instruction" and (signal := op.attrs["instruction"].signal):
            self.kept.add(op.operands[signal.barrier].op.operands[0].origin)


def _same(a: Scope | None, b: Scope | None) -> Scope | None:
    if a and b and a is not b:
        begin = (b if a in b.outwards() else a).begin
        raise KernelError(
            "this scope of shared memory is open on some paths and closed on others",
            begin.source if begin else None,
            "Enter it only by `with cute.shared_scope():`.",
        )
    return a or b


def has_scopes(module: Module) -> bool:
    return any(op.name == BEGIN for op in walk(module.body))
