"""Rows of a matrix that indices in memory pick, as a source of copies to shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

import ctm_py as ctm
from ctm_py import Index
from cute_ir.instructions.copies import GATHER_TARGETS
from cute_ir.ir import tma
from cute_layout import ceil_div

from ..mma.operands import contiguous_mode, vector_size
from ..tensor.tensor import Tensor, TensorMut
from ..tensor.tiling import mode_sizes
from .threads import copy_async


@ctm.traced
@dataclass(frozen=True, eq=False)
class GatheredRows:
    """`matrix[indices]`, cut into tiles as a tensor is. Nothing is read until a tile is copied.

    A row past the end of `indices`, or whose index lies outside `matrix`, is zeros.
    """

    matrix: Tensor
    indices: Tensor
    first: tuple[Index, Index] = (0, 0)
    tile: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        matrix, indices = self.matrix, self.indices
        if not isinstance(matrix, Tensor) or matrix._view is not matrix._whole or matrix.rank != 2:
            raise ctm.KernelError(f"rows are gathered from a whole matrix, not from {matrix!r}")
        if matrix.space != "global" or contiguous_mode(matrix) != 1:
            raise ctm.KernelError(f"the rows of `{matrix.name}` must be contiguous and in global memory to be gathered")
        if not isinstance(indices, Tensor) or indices.rank != 1 or indices.dtype not in (ctm.Int32, ctm.Int64):
            raise ctm.KernelError(f"the indices of gathered rows are a vector of i32 or i64, not {indices!r}")

    @property
    def shape(self) -> tuple[Index, Index]:
        return self.tile or (self.indices.size, self.matrix.shape[1])

    @property
    def dtype(self) -> ctm.DType:
        return self.matrix.dtype

    def domain_offset(self, coord: tuple[Index, Index]) -> GatheredRows:
        return replace(self, first=(self.first[0] + coord[0], self.first[1] + coord[1]))

    def local_tile(self, tiler: tuple[int, int], coord: tuple[Index, Index]) -> GatheredRows:
        return replace(self.domain_offset((coord[0] * tiler[0], coord[1] * tiler[1])), tile=tiler)

    def _index(self, row: Index) -> ctm.Scalar:
        """Of a row of this tile in the matrix, or -1. Its load has no branch, so those of several rows overlap."""
        at = self.first[0] + row
        index = self.indices[max(min(at, self.indices.size - 1), 0)]
        is_real = (at >= 0) & (at < self.indices.size) & (index >= 0) & (index < self.matrix.shape[0])
        return ctm.where(is_real, ctm.Int32(index), -1)

    def _check_fits(self, destination: TensorMut) -> None:
        if self.tile != mode_sizes(destination.shape) or destination.dtype is not self.dtype:
            raise ctm.KernelError(
                f"a tile of {self.tile} gathered from `{self.matrix.name}` does not fit {destination!r}",
                remedy="Cut one of that shape with local_tile.",
            )
        destination._check_writable()


def has_tma_gather(target: ctm.Target) -> bool:
    return target in GATHER_TARGETS


@ctm.traced
def tma_gather(source: GatheredRows, destination: TensorMut, barrier: ctm.Mbarrier, *, pair: bool = False) -> None:
    """As `tma_load`, from sm_100 on. Each lane asks for four rows at a time."""
    source._check_fits(destination)
    step, lane = tma.GATHERED_ROWS, ctm.warp.lane()
    firsts = ctm.static_range(0, source.shape[0], step * ctm.warp.SIZE)
    rows = [source._index(first + lane * step + row) for first in firsts for row in ctm.static_range(step)]
    tma.tma_gather(destination._accessed(), source.matrix._view, source.first[1], rows, barrier.pointer, pair)


@ctm.traced
def gather_async(source: GatheredRows, destination: TensorMut, threads: int) -> None:
    """So many neighbouring threads start the copy by cp.async, each on one column of 16-byte vectors."""
    source._check_fits(destination)
    (rows, columns), vector = mode_sizes(destination.shape), vector_size(source.dtype)
    if columns % vector or threads % (columns // vector):
        raise ctm.KernelError(f"{threads} threads do not share rows of {columns} {source.dtype} in whole vectors")
    first, column = divmod(ctm.thread.index() % threads, columns // vector)
    step = threads * vector // columns
    own = [first + turn * step for turn in ctm.static_range(ceil_div(rows, step))]
    for row, index in [(row, source._index(row)) for row in own]:
        if row < rows:
            part = source.matrix.domain_offset((max(index, 0), source.first[1])).local_tile((1, vector), (0, column))
            copy_async(part, destination.local_tile((1, vector), (row, column)), index >= 0)
