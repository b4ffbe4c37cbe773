"""A copy by a tensor map that the kernel wrote must come before the next write to that slot."""

from __future__ import annotations

from ..errors import KernelError
from ..ir.core import Block, Module, Op, walk
from ..ir.tma import TensorMap


def _check(block: Block, current: dict[object, Op]) -> None:
    """`current` has the latest write to each slot, in the order of the text."""
    for op in block:
        if op.name == "loop":  # its later writes come before the next iteration's copies
            current |= {other.operands[1].origin: other for other in walk([op]) if other.name == "write_map"}
        for region in op.regions:
            _check(region, current)
        if op.name == "write_map":
            current[op.operands[1].origin] = op
        for written in (value.op for value in op.operands if isinstance(value, TensorMap) and value.op):
            if (latest := current[written.operands[1].origin]) is not written:
                raise KernelError(
                    f"this copy takes the tensor that was described at {written.source}, "
                    f"but its slot may hold that of {latest.source} by now",
                    op.source,
                    "Use what the latest `describe` returned, or give each tensor a TensorMapSlot of its own.",
                )


def check_written_maps(module: Module) -> None:
    _check(module.body, {})
