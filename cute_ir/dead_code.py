"""Removes the ops whose results nothing uses. The layout algebra leaves many behind."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .instructions import Effects
from .ir.core import Block, Module, Op, walk
from .ir.views import View, runtime_leaves


def is_pure(op: Op) -> bool:
    """Whether the op matters only through its results."""
    if op.name == "instruction":
        return op.attrs["instruction"].effects is Effects.PURE
    return bool(op.results) and "library" not in op.attrs and not op.attrs.get("has_effects")


def values_used(op: Op) -> list[Any]:
    """The operands, and the values that its views are made of."""
    used = list(op.operands)
    for view in op.operands:
        if isinstance(view, View):
            used += [view.pointer, *runtime_leaves((view.offset, view.layout))]
    return used


def without_dead_code(module: Module, prune_parameters: bool = True) -> Module:
    definitions: dict[int, Op] = {}
    assignments: dict[Any, list[Op]] = {}
    pending = []
    for op in walk(module.body):
        for result in op.results:
            definitions[result.id] = op
        if op.name == "set":
            assignments.setdefault(op.attrs["variable"], []).append(op)
        elif not is_pure(op):
            pending.append(op)
    live, used = set(pending), set()
    while pending:
        op = pending.pop()
        needed = assignments.pop(op.attrs["variable"], []) if op.name == "get" else []
        for value in values_used(op):
            used.add(value.id)
            if value.id in definitions:
                needed.append(definitions[value.id])
        for other in needed:
            if other not in live:
                live.add(other)
                pending.append(other)

    def kept(block: Block) -> Block:
        return [replace(op, regions=tuple(map(kept, op.regions))) if op.regions else op for op in block if op in live]

    parameters = [p for p in module.parameters if p.value.id in used or not prune_parameters]
    return replace(module, body=kept(module.body), parameters=parameters)
