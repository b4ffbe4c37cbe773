"""The tensor ops that take an atom, and the steps of a pipeline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cute_layout as cl

from .arithmetic import convert
from .atoms import MatrixCopyAtom, WgmmaAtom
from .core import emit
from .descriptors import describe_operand
from .dtypes import Bool
from .errors import KernelError
from .memory import Space
from .views import View


def copy(atom: MatrixCopyAtom, source: View, destination: View) -> None:
    """Both views are (one instruction's values, instructions), as this thread sees them."""
    registers, shared = (source, destination) if atom.store else (destination, source)
    if (registers.space, shared.space) != (Space.REGISTER, Space.SHARED):
        raise KernelError(f"{atom.name} cannot copy from {source.space} to {destination.space} memory")
    if source.dtype is not destination.dtype or source.dtype.bits != 16:
        raise KernelError(f"{atom.name} copies 16-bit elements of one type, not {source.dtype} to {destination.dtype}")
    row, repeats = shared.layout
    aligned = shared.alignment % 16 == 0 and all(cl.known_divisor(d) % 8 == 0 for d in cl.leaves(repeats.stride))
    if cl.coalesce(row) != cl.Layout(8, 1) or not aligned:
        raise KernelError(f"{atom.name} needs aligned rows of 16 contiguous bytes, but a lane's are {shared.layout}")
    emit("copy", (destination, source), atom=atom)


def gemm(atom: WgmmaAtom, c: View, a: View, b: View, accumulate: Any) -> None:
    """c (V, M, N) gets a (V, M, K) times b (V, N, K), added to its old value if `accumulate`."""
    a_space = Space.REGISTER if atom.a_in_registers else Space.SHARED
    expected = (
        ("A", a, a_space, atom.dtype, atom.a_layout),
        ("B", b, Space.SHARED, atom.dtype, atom.b_layout),
        ("the accumulator", c, Space.REGISTER, atom.accumulator, atom.c_layout),
    )
    for role, view, space, dtype, layout in expected:
        if (view.space, view.dtype) != (space, dtype):
            raise KernelError(
                f"{atom.name} needs {role} as {dtype} in {space} memory, not {view.dtype} in {view.space}"
            )
        if cl.rank(view.layout) != 3 or not view.static_size or cl.size(view.layout[0]) != cl.size(layout[1]):
            raise KernelError(
                f"{role} has the shape {cl.tuple_text(view.layout.shape)}, which is not this MMA's partition"
            )
        if space is Space.SHARED:
            describe_operand(view.layout[0], view.swizzle, dtype.bits)
            if view.alignment % 16:
                raise KernelError(f"{role} must start at a multiple of 16 bytes")
    (_, m, n), (_, a_m, a_k), (_, b_n, b_k) = ([cl.size(mode) for mode in view.layout] for view in (c, a, b))
    if (m, n, a_k) != (a_m, b_n, b_k):
        raise KernelError(f"in units of the MMA, A is {a_m} × {a_k}, B is {b_n} × {b_k} and the accumulator {m} × {n}")
    emit("gemm", (c, a, b, convert(accumulate, Bool)), atom=atom)


def wgmma_fence() -> None:
    """Orders this thread's earlier register accesses before the wgmma instructions that follow."""
    emit("wgmma_fence")


def wgmma_wait(pending: int) -> None:
    """Waits until at most `pending` committed groups are in flight."""
    emit("wgmma_wait", pending=pending)


@dataclass(eq=False, frozen=True)
class PipelineInfo:
    """What the verifier knows of a pipeline. Each stage is promised `stage_bytes` by asynchronous copies."""

    name: str
    stages: int
    stage_bytes: int = 0

    def __str__(self) -> str:
        return self.name


def pipeline_step(pipeline: PipelineInfo, step: str) -> None:
    """Marks init, acquire, commit, wait or release for the verifier. The step's instructions are emitted beside it."""
    emit("pipeline", pipeline=pipeline, step=step)
