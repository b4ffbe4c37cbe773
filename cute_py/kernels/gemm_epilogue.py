"""What every target's GEMM shares on the way out: the fused function, its inputs, and the stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import ctm_py as ctm
import cute_py as cute

from .gemm_problem import TMA_UNIT_BITS, Fusion, GemmConfig, matrix_of, padded_columns

ROW_BITS = 1024  # the widest swizzle
STAGES = 2


def piece_rows(tile_rows: int, most: int) -> int:
    """The largest equal parts of a tile that a wgmma's accumulator can be cut into."""
    return max(rows for rows in range(8, most + 1, 8) if tile_rows % rows == 0)


def _gather(matrix: cute.Tensor, places: cute.CoordTensor, by_row: bool, by_column: bool) -> cute.Fragment:
    """Reads each distinct element once. A place past the edge, whose result is never stored, gets the nearest."""
    last_row, last_column = (extent - 1 for extent in matrix.shape)
    moves = [(*places.layout(index), 0)[:2] for index in ctm.static_range(places.size)]
    steps = [(down * by_row, across * by_column) for down, across in moves]
    values = {
        (down, across): matrix[
            min(places.first[0] + down, last_row) if by_row else 0,
            min(places.first[1] + across, last_column) if by_column else 0,
        ]
        for down, across in dict.fromkeys(steps)
    }
    return cute.Fragment(values[step] for step in steps)


class Epilogue:
    """Writes tiles of c from pieces of `rows` rows, each held by one of `warpgroups` neighbouring warpgroups.

    The pieces of an mma.sync are held by all of its threads, the `writers`. Only those can do without TMA. With
    `swapped`, the pieces are transposes of the MMA's, so `rows` counts their columns.
    """

    def __init__(
        self,
        c: cute.TensorMut,
        fusion: Fusion,
        inputs: Sequence[cute.Tensor],
        config: GemmConfig,
        rows: int,
        warpgroups: int = 1,
        writers: cute.TiledMma | None = None,
        by_tma: bool = True,
        swapped: bool = False,
    ) -> None:
        self.c, self.fusion, self.inputs, self.tile_shape = c, fusion, inputs, config.tile[:2]
        if not by_tma:
            self.c = c.require_multiple(TMA_UNIT_BITS // c.dtype.bits)
        for tensor, varies in zip(inputs, fusion.varies, strict=True):
            *leading, columns = tensor.shape
            same = all(own == wanted for own, wanted in zip(leading, c.shape[:-1], strict=True))
            ctm.require(same and c.shape[-1] == padded_columns(columns, c), f"`{tensor.name}` must have c's shape")
            for stride, differs in zip(tensor.stride, varies, strict=True):
                ctm.require(differs or stride == 0, f"`{tensor.name}` must be broadcast as the kernel was built for")
        row_bits = ROW_BITS if warpgroups <= 2 else ROW_BITS // 2  # more buffers would cost a stage of the loads
        self.columns = math.gcd(config.tile[1], row_bits // c.dtype.bits)
        if swapped:
            rows, self.columns = piece_rows(config.tile[0], min(row_bits // c.dtype.bits, rows)), rows
        self.rows = rows
        if writers:
            self.columns = math.lcm(self.columns, writers.atom.shape_mnk[1] * writers.groups[1])
        self.shared_bytes = STAGES * warpgroups * rows * self.columns * c.dtype.bits // 8
        layout = cute.operand_layout(c.dtype, (rows, self.columns))
        stores = (
            cute.StorePipeline(c.dtype, layout, writers)
            if writers and not by_tma
            else cute.TmaStorePipeline(c.dtype, layout, STAGES, warpgroups, writers=writers)
        )
        self.stores, self.warpgroups, self.swapped = stores, warpgroups, swapped

    def _read(self, which: int, piece: cute.Piece, tile: tuple[Any, ...]) -> cute.Fragment:
        """This thread's values of an input."""
        *by_batch, by_row, by_column = self.fusion.varies[which]
        matrix = matrix_of(self.inputs[which], tile[2] if any(by_batch) else 0)
        if by_row and by_column:
            rectangle = piece.of(matrix.local_tile(self.tile_shape, tile[:2]))
            if rectangle.is_full():
                return cute.Fragment(piece.partition(rectangle).load())
            if self.fusion.in_place:  # the nearest element may be another piece's, and so be written by now
                part = piece.partition(rectangle)
                return cute.Fragment(part.load(part.in_bounds()))
        places = piece.of(cute.identity_tensor(matrix.shape).local_tile(self.tile_shape, tile[:2]))
        return _gather(matrix, piece.partition(places), by_row, by_column)

    def read_early(self, pieces: Sequence[cute.Piece], tile: tuple[Any, ...]) -> list[dict[int, cute.Fragment]]:
        """For each piece, the inputs that are worth fetching while the last MMA runs: if registers allow, all."""
        kinds = [varies[-2:] for varies in self.fusion.varies]
        along_registers = (self.swapped, not self.swapped)
        fits = (True, True) not in kinds and kinds.count(along_registers) <= (self.warpgroups <= 2)
        early = ctm.static_range(len(kinds) if fits else 0)
        return [{which: self._read(which, piece, tile) for which in early} for piece in pieces]

    def write(
        self,
        piece: cute.Piece,
        sums: Sequence[cute.Fragment],
        tile: tuple[Any, ...],
        fetched: dict[int, cute.Fragment] | None = None,
    ) -> None:
        """`sums` are the piece's values of a @ b and perhaps a @ gate."""
        early = fetched or {}
        inputs = [early[i] if i in early else self._read(i, piece, tile) for i in ctm.static_range(len(self.inputs))]
        if self.fusion.in_place and isinstance(self.stores, cute.TmaStorePipeline):
            ctm.fence.async_global()
        function: Callable[..., Any] | None = self.fusion.function
        values = cute.apply(function, *sums, *inputs) if function else sums[0]
        c_tile = matrix_of(self.c, tile[2]).local_tile(self.tile_shape, tile[:2])
        with self.stores.send(piece.of(c_tile)) as buffer:
            piece.store(values, buffer)

    def finish(self) -> None:
        self.stores.drain()
