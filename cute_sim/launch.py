"""The entry point: checks a launch, builds a machine for it and runs it."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .arguments import Names
from .clocks import MAX_CLUSTERS
from .machine import Machine, releases_through_memory
from .memory import lay_out_shared
from .parameters import bind
from .parser import parse
from .program import WARP, Program, round_up
from .progress import Progress
from .scheduler import Scheduler
from .threads import Dim3, Threads

# Budgets for running more blocks at once than there are multiprocessors, where no block could tell.
_BATCH_THREADS, _BATCH_BYTES = 1 << 14, 1 << 25
_SHADOW_BYTES_PER_BYTE = 8
_TMEM_BYTES = 128 * 512 * 4


def _dim3(value: Any, what: str) -> Dim3:
    extents = [operator.index(extent) for extent in (value if isinstance(value, Sequence) else (value,))]
    if not 1 <= len(extents) <= 3 or min(extents) < 1:
        raise ValueError(f"{what} must be one to three positive integers, not {value}")
    x, y, z = (*extents, 1, 1)[:3]
    return x, y, z


def _check_shape(program: Program, grid: Dim3, block: Dim3, cluster: Dim3) -> None:
    required = _dim3(program.directives.get("reqntid", block), ".reqntid")
    most = min(1024, math.prod(program.directives.get("maxntid", (1024,))))
    if block != required:
        raise ValueError(f"the kernel requires blocks of {required} threads, not {block}")
    if math.prod(block) > most:
        raise ValueError(f"a block of this kernel has at most {most} threads, not {math.prod(block)}")
    if any(extent % size for extent, size in zip(grid, cluster, strict=True)):
        raise ValueError(f"the grid {grid} is not a multiple of the kernel's cluster {cluster}")
    if math.prod(grid) // math.prod(cluster) > MAX_CLUSTERS:
        raise ValueError(f"the grid {grid} is too large to simulate: the limit is {MAX_CLUSTERS:,} clusters")


def _resident_blocks(program: Program, block: Dim3, shared_bytes: int, multiprocessors: int) -> int:
    can_wait = program.uses("atom") or program.has_modifier(("ld",), {"volatile", "relaxed", "acquire"})
    if can_wait or releases_through_memory(program):
        return multiprocessors
    threads = round_up(math.prod(block), WARP)
    private = sum(bits * count for bits, count in program.register_counts.items()) // 8
    private += sum(variable.size for variable in program.variables if variable.space == "local")
    on_chip = lay_out_shared(program, shared_bytes)[1] + _TMEM_BYTES * program.uses("tcgen05")
    batch = min(_BATCH_THREADS // threads, _BATCH_BYTES // (threads * private + on_chip * _SHADOW_BYTES_PER_BYTE))
    return max(multiprocessors, batch)


def run(
    ptx: str,
    entry: str,
    *,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Any],
    shared_bytes: int = 0,
    check: bool = True,
    seed: int = 0,
    multiprocessors: int = 4,
    max_steps: int = 1_000_000,
    names: Names | None = None,
) -> None:
    """Runs the kernel `entry`, and raises `SimulationError` at its first fault.

    An array in `args` is a pointer to global memory, and is changed in place. `check` turns on the search for races
    and for reads of unwritten memory. `seed` chooses the order of warps and of asynchronous work. `multiprocessors`
    blocks are resident together, and no thread may execute more than `max_steps` instructions.
    """
    program, names = parse(ptx, entry), names or Names()
    grid, block = _dim3(grid, "grid"), _dim3(block, "block")
    cluster = _dim3(program.directives.get("reqnctapercluster", 1), ".reqnctapercluster")
    _check_shape(program, grid, block, cluster)
    if multiprocessors < 1 or shared_bytes < 0:
        raise ValueError(f"cannot run on {multiprocessors} multiprocessors with {shared_bytes} bytes of shared memory")
    resident = min(_resident_blocks(program, block, shared_bytes, multiprocessors), math.prod(grid))
    slots = max(resident // math.prod(cluster), 1) * math.prod(cluster)
    machine = Machine(program, Threads(grid, block, cluster, slots, multiprocessors), shared_bytes, names, check, seed)
    progress = Progress(entry, math.prod(grid))
    try:
        with np.errstate(all="ignore"):
            bind(machine, args, names.parameters)
            Scheduler(machine, max_steps, progress.update).run()
    finally:
        progress.clear()
