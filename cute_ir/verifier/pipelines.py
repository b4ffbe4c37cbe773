"""A pipeline's stage gets the bytes that its barrier was promised."""

from __future__ import annotations

from ..core import Block, Module, Op, walk
from ..errors import KernelError


def check_pipeline_bytes(module: Module) -> None:
    for block in (module.body, *(region for op in walk(module.body) for region in op.regions)):
        _check_block(block)


def _check_block(block: Block) -> None:
    """Judges each acquire and commit that have only straight-line code between them."""
    acquired, loads = None, list[Op]()
    for op in block:
        if op.name == "tma_load":
            loads.append(op)
        elif op.name == "label" or any(inner.name in ("tma_load", "goto") for inner in walk([op])):
            acquired = None
        elif op.name == "pipeline" and op.attrs["step"] == "acquire":
            acquired, loads = op.attrs["pipeline"], []
        elif op.name == "pipeline" and op.attrs["step"] == "commit" and op.attrs["pipeline"] is acquired:
            _check_stage(op, loads)


def _check_stage(commit: Op, loads: list[Op]) -> None:
    pipeline = commit.attrs["pipeline"]
    loads = [load for load in loads if load.operands[2].origin.name.startswith(f"{pipeline.name}.")]
    brought = sum(load.attrs["atom"].total_bytes for load in loads)
    if brought != pipeline.stage_bytes:
        parts = " and ".join(f"`{load.operands[1].origin}` brings {load.attrs['atom'].total_bytes}" for load in loads)
        outcome = "wait for ever" if brought < pipeline.stage_bytes else "read before the data is there"
        raise KernelError(
            f"the pipeline `{pipeline}` expects {pipeline.stage_bytes} bytes per stage, but its copies bring {brought}",
            (loads[-1] if loads else commit).source,
            f"{parts or 'Nothing is loaded'}. Consumers would {outcome}.",
        )
