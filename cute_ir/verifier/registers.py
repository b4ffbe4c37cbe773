"""Registers: what warpgroups take of them, and the indices that push a tensor out of them."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

import cute_layout as cl

from ..errors import KernelError, KernelWarning
from ..ir.core import Module, Op, walk
from ..ir.memory import Pointer, Space
from ..ir.views import View, runtime_leaves
from ..types.dtypes import Scalar
from .facts import WARP
from .paths import Visit
from .walker import Run

REGISTER_FILE = 65536
MOST_PER_THREAD = 256
_UNIT = 8


def _request(op: Op) -> tuple[bool, int] | None:
    """For setmaxnreg: whether it grows, and to how many registers."""
    instruction = op.attrs.get("instruction")
    if instruction is None or instruction.name != "setmaxnreg":
        return None
    return ".inc." in instruction.ptx, int(instruction.ptx.rstrip(";").split()[-1])


def _check_accumulator(visit: Visit, registers: Any) -> None:
    atom = visit.op.attrs["atom"]
    needed = cl.size(atom.c_layout[1]) * atom.accumulator.bits // 32
    if visit.sure and visit.fails(needed >= registers):
        raise KernelError(
            f"this {atom.name} needs {needed} registers for its sums alone, but each of its threads has at most "
            f"{registers[visit.threads].min()}",
            visit.op.source,
            "Use a narrower atom, fewer threads or resident blocks, or ctm.warpgroup.grow_registers.",
        )


def check_register_budget(run: Run) -> None:
    """Warpgroups grow only into what others have given up of the registers that the block started with."""
    if "setmaxnreg" in run.inline_ptx:
        return
    requests = {visit: request for visit in run.visits if (request := _request(visit.op))}
    threads = -(-int(run.exists[0].sum()) // WARP) * WARP
    share = REGISTER_FILE // (threads * (run.module.min_resident_blocks or 1))
    start = min(share - share % _UNIT, MOST_PER_THREAD)
    most, least, last = (np.full(run.exists.shape, start) for _ in range(3))
    for visit in run.visits:
        if visit.op.name == "gemm":
            _check_accumulator(visit, most)
        if visit not in requests:
            continue
        grows, count = requests[visit]
        if not grows and visit.fails(count > most):
            raise KernelError(
                f"this shrinks to {count} registers per thread, but they have at most {most[visit.threads].min()}",
                visit.op.source,
                "Use grow_registers to take more.",
            )
        certain = not visit.choices
        if grows and certain and visit.fails((count < last) & (last != start)):
            raise KernelError(
                f"this grows to {count} registers per thread, but they have {last[visit.threads].max()}",
                visit.op.source,
                "Use shrink_registers to keep fewer.",
            )
        most = np.where(visit.threads, count if certain else np.maximum(most, count), most)
        least = np.where(visit.threads, np.minimum(least, count), least)
        last = np.where(visit.threads, count if certain else np.minimum(last, count), last)
    for visit, (grows, count) in requests.items():
        # A thread that later gives registers back may be taking turns with others, so it counts with its fewest.
        later = [v.threads for v, (more, _) in requests.items() if not more and (v.order > visit.order or v.repeats)]
        settled = ~np.logical_or.reduce([np.zeros_like(run.exists), *later])
        needs = np.where(settled, np.where(visit.threads, count, last), least)[:, :threads]
        if grows and visit.exact and (total := needs.sum(axis=1).max()) > start * threads:
            raise KernelError(
                f"this waits for ever: the block's warpgroups ask for {total} registers, but it has {start * threads}",
                visit.op.source,
                f"Its {threads} threads start with at most {start} each. Shrink other warpgroups more, or grow less.",
            )


def _moves_at_run_time(pointer: Pointer) -> bool:
    while pointer.op is not None and pointer.op.name in ("advance", "alias"):
        if _has_runtime_part(pointer.op.operands[1:]):
            return True
        pointer = pointer.op.operands[0]
    return pointer.op is not None and pointer.op.name == "get"


def _has_runtime_part(parts: Any) -> bool:
    return any(isinstance(leaf, Scalar) and leaf.constant is None for leaf in runtime_leaves(parts))


def warn_of_register_indices(module: Module) -> None:
    warned = set()
    for op in walk(module.body):
        if op.name in ("view", "transform", "slice", "advance", "alias", "set"):
            continue
        for operand in op.operands:
            pointer = operand.pointer if isinstance(operand, View) else operand
            if not isinstance(pointer, Pointer) or pointer.space is not Space.REGISTER:
                continue
            index = (op.attrs.get("coord"), (operand.offset, operand.layout) if isinstance(operand, View) else ())
            source = op.source or module.source
            if source and (pointer.origin, source) not in warned:
                if _moves_at_run_time(pointer) or _has_runtime_part(index):
                    warned.add((pointer.origin, source))
                    module.has_warnings = True
                    warnings.warn_explicit(
                        f"a run-time index into `{pointer.origin}` costs a stack frame, as registers have no "
                        "addresses. Loop with ctm.static_range, or choose among its elements with ctm.where.",
                        KernelWarning,
                        *source,
                    )
