"""Tensor memory is allocated once, used while it is held, and freed on every path. The collector holds what is used."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

from ..errors import KernelError
from ..ir.core import Block, Label, Module, Op, walk
from ..ir.memory import Pointer, Space
from ..ir.views import View
from ..types.dtypes import Scalar

_TMEM_OPS = ("tcgen05_mma", "tmem_copy", "tmem_fill")
_ORDINARY_ACCESSES = ("load", "store", "load_element", "store_element", "read", "write")
_NOT_YET, _HELD, _FREED = "not yet allocated", "held", "freed"


def _follow(body: Block, first: Hashable, step: Callable[[Op, Any], Hashable]) -> dict[Any, Op | None]:
    """Carries a state along every path. Returns the states at the end, each with a jump that took it there, if any."""
    at_label: dict[Label, dict[Any, Op | None]] = {}

    def visit(block: Block, states: dict[Any, Op | None]) -> dict[Any, Op | None]:
        for op in block:
            if op.name == "goto":
                at_label.setdefault(op.attrs["label"], {}).update(dict.fromkeys(states, op))
                states = {}
            elif op.name == "label":
                states = {**at_label.pop(op.attrs["label"], {}), **states}
            elif op.name == "if":
                states = {**visit(op.regions[0], states), **visit(op.regions[1], states)}
            elif op.name == "loop":
                while not (after := visit(op.regions[0], states)).keys() <= states.keys():
                    states = {**after, **states}
                states = {}
            else:
                states = {step(op, state): jump for state, jump in states.items()}
        return states

    return visit(body, {first: None})


def _next_life(op: Op, life: str) -> str:
    if op.name == "tmem_allocate":
        if life != _NOT_YET:
            raise KernelError(
                "a kernel allocates tensor memory only once",
                op.source,
                "Make one TmemGuard, outside any loop, and take every tile from it.",
            )
        return _HELD
    if (op.name in _TMEM_OPS or op.name == "tmem_free") and life != _HELD:
        raise KernelError(
            f"this {'frees' if op.name == 'tmem_free' else 'uses'} tensor memory that may be {life} here",
            op.source,
            "Keep every use inside `with ctm.TmemGuard() as tmem:`, which frees it once at its end.",
        )
    return _FREED if op.name == "tmem_free" else life


def _check_pairing(module: Module, allocate: Op) -> None:
    allocation = allocate.attrs["atom"]
    if math.prod(module.cluster) % allocation.blocks:
        raise KernelError(f"pairs of blocks need a cluster of even size, not {module.cluster}", allocate.source)
    for op in walk(module.body):
        blocks = getattr(op.attrs.get("atom"), "blocks", allocation.blocks)
        if op.name in _TMEM_OPS and blocks != allocation.blocks:
            raise KernelError(
                f"this {op.attrs['atom'].name} has blocks={blocks}, but `{allocation}` has blocks={allocation.blocks}",
                op.source,
                "All of a kernel's tensor memory belongs to single blocks, or all to pairs.",
            )


def check_tmem(module: Module) -> None:
    allocate = next((op for op in walk(module.body) if op.name == "tmem_allocate"), None)
    if allocate is None:
        return
    for op in walk(module.body):
        if op.name in _ORDINARY_ACCESSES and op.operands[0].space is Space.TMEM:
            raise KernelError(
                "a thread cannot reach single elements of tensor memory",
                op.source,
                "A whole warpgroup moves a tile of it, with the tile's `load` and `store`.",
            )
    ends = _follow(module.body, _NOT_YET, _next_life)
    if _HELD in ends:
        raise KernelError(
            f"the kernel may end without freeing `{allocate.attrs['atom']}`, which would hang a later block",
            (ends[_HELD] or allocate).source,
            "Every thread must reach its `free()`, or the end of its `with` block.",
        )
    _check_pairing(module, allocate)
    _follow(module.body, None, _next_collected)


def _identity(value: Any) -> Hashable:
    """Equal for values that are worked out in the same way from the same values."""
    if isinstance(value, View):
        return _identity(value.pointer), _identity(value.offset), value.layout[0]
    if not isinstance(value, Scalar | Pointer):
        return int(value)
    if isinstance(value, Scalar) and value.constant is not None:
        return value.constant
    op = value.op
    if op is None or op.name not in ("advance", "alias", "convert", "add", "mul"):
        return "value", value.id
    return op.name, *map(_identity, op.operands)


def _next_collected(op: Op, collected: Hashable) -> Hashable:
    if op.name != "tcgen05_mma":
        return collected
    use = op.attrs.get("collector")
    if use in ("use", "lastuse") and collected != _identity(op.operands[1]):
        fault = "hold another tile" if collected else "be empty"
        raise KernelError(
            f'collector="{use}" takes A from the collector, which may {fault}',
            op.source,
            'On every path, the MMA before it must have the same A, and collector="fill" or "use".',
        )
    return _identity(op.operands[1]) if use in ("fill", "use") else None
