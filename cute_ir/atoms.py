"""Atoms: one instruction each, with the layouts that say which thread holds which element.

A thread-value layout maps (thread, value) to an index into the atom's tile, first mode fastest.
"""

from __future__ import annotations

from dataclasses import dataclass

from cute_layout import Layout

from .dtypes import BFloat16, DType, Float16, Float32
from .errors import KernelError
from .targets import HOPPER_ONLY, SINCE_SM75, SINCE_SM90, Availability


@dataclass(frozen=True)
class WgmmaAtom:
    """A warpgroup's 64 × n × 16 product. B comes from shared memory, and A from there or from registers."""

    dtype: DType
    n: int
    accumulator: DType = Float32
    a_in_registers: bool = False

    name = "wgmma"
    threads = 128
    targets = HOPPER_ONLY

    def __post_init__(self) -> None:
        if self.dtype not in (Float16, BFloat16) or self.accumulator is not Float32:
            raise KernelError(
                f"wgmma multiplies Float16 or BFloat16 into Float32, not {self.dtype} into {self.accumulator}"
            )
        if self.n % 8 or not 8 <= self.n <= 256:
            raise KernelError(f"wgmma's N is a multiple of 8 up to 256, not {self.n}")

    @property
    def shape_mnk(self) -> tuple[int, int, int]:
        return 64, self.n, 16

    @property
    def a_layout(self) -> Layout:
        return _warpgroup_fragment(16) if self.a_in_registers else Layout((128, (64, 16)), (0, (1, 64)))

    @property
    def b_layout(self) -> Layout:
        return Layout((128, (self.n, 16)), (0, (1, self.n)))

    @property
    def c_layout(self) -> Layout:
        return _warpgroup_fragment(self.n)


def _warpgroup_fragment(columns: int) -> Layout:
    return Layout(((4, 8, 4), (2, 2, columns // 8)), ((128, 1, 16), (64, 8, 512)))


@dataclass(frozen=True)
class MatrixCopyAtom:
    """ldmatrix or stmatrix of `count` 8 × 8 matrices of 16-bit elements. Each lane names one row of 16 bytes."""

    store: bool
    count: int = 4
    transpose: bool = False

    threads = 32

    def __post_init__(self) -> None:
        if self.count not in (1, 2, 4):
            raise KernelError(f"{self.name} moves 1, 2 or 4 matrices, not {self.count}")

    @property
    def name(self) -> str:
        return "stmatrix" if self.store else "ldmatrix"

    @property
    def targets(self) -> Availability:
        return SINCE_SM90 if self.store else SINCE_SM75

    @property
    def memory_layout(self) -> Layout:
        return Layout(((8 * self.count, 4 // self.count), 8), ((8, 0), 1))

    @property
    def register_layout(self) -> Layout:
        if self.transpose:
            return Layout(((4, 8), (2, self.count)), ((16, 1), (8, 64)))
        return Layout((32, (2, self.count)), (2, (1, 64)))
