"""What every target's GEMM shares on the way in: the contract, the tiles of the output, and each step's operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ctm_py as ctm
import cute_py as cute

TMA_UNIT_BITS = 128
WGMMA_ROWS = 64
STEP_BYTES = 128  # of K in a stage: one row of the widest swizzle
MOST_STAGES = 12
_NEARLY_CACHED_BYTES = (20 << 20, 80 << 20)


@dataclass(frozen=True)
class GemmConfig:
    """`stages` defaults to as many as fit. With `split_k`, c[i] gets the partial product over one part of K."""

    tile: tuple[int, int, int] = (128, 256, 64)
    cluster: tuple[int, int] = (2, 1)
    stages: int | None = None
    band: int = 16
    split_k: bool = False
    promote: bool = False  # add each step's sums up outside the tensor cores, whose fp8 adder has few bits
    pair: bool = True  # on sm_100a, a cluster with an even number of rows multiplies in pairs of blocks
    mma_sync: bool = False  # take the kernel of sm_120a, even where the target has a faster one
    cp_async: bool = False  # take that kernel without TMA, as sm_80 to sm_89 do
    strips: tuple[int, int] = (1, 1)  # on sm_90a, load a's and b's tile in so many parts, to skip those past the edge


@dataclass(frozen=True)
class GemmShape:
    """What the choice depends on. `products` is 2 for a gated GEMM."""

    batches: int
    m: int
    n: int
    k: int
    bits: int
    multiprocessors: int
    products: int = 1
    promote: bool = False
    may_split: bool = True
    whole_lines: bool = True  # whether the operands' rows start at multiples of 128 bytes
    transposed: tuple[bool, bool] = (False, False)  # whether a and b are contiguous along M and N, in place of K
    input_axes: int | None = None  # of an epilogue's inputs together: 1 for each vector, and 2 for each matrix


@dataclass(frozen=True)
class Fusion:
    """c = function(a @ b, [a @ gate,] *inputs). Each input has c's axes, and `varies` says along which it differs."""

    function: Callable[..., Any] | None = None
    varies: tuple[tuple[bool, ...], ...] = ()
    in_place: bool = False  # whether c itself is among the inputs


def matrix_of(tensor: cute.Tensor, batch: Any) -> Any:
    """A tensor of rank 2 serves every batch."""
    return tensor[batch, :, :] if tensor.rank == 3 else tensor


def padded_columns(columns: Any, c: cute.Tensor) -> Any:
    """TMA stores whole units of 16 bytes, so c's rows are rounded up to them."""
    return columns + -columns % (TMA_UNIT_BITS // c.dtype.bits)


class GemmProblem:
    """a is ([batch,] M, K), each of `bs` is ([batch,] K, N), and c is ([batch,] M, N)."""

    def __init__(self, a: cute.Tensor, bs: list[cute.Tensor], c: cute.TensorMut, config: GemmConfig) -> None:
        if any(tensor.rank not in (2, 3) for tensor in (a, *bs, c)):
            raise ctm.KernelError("the operands of a GEMM are matrices or batches of matrices")
        self.a, self.bs, self.config = a, bs, config
        rows, depth = a.shape[-2:]
        batches = c.shape[0] if c.rank == 3 else 1
        for b in bs:
            fits = b.shape[-2] == depth and c.shape[-2] == rows and c.shape[-1] == padded_columns(b.shape[-1], c)
            ctm.require(fits, "the shapes do not fit c = a @ b, with c's rows padded to a multiple of 16 bytes")
        for operand in (a, *bs):
            if operand.rank == 3:
                ctm.require(not config.split_k and operand.shape[0] == batches, f"`{operand.name}` needs c's batches")
        self.tiles = cute.PersistentTiles(c.shape[-2:], config.tile[:2], config.cluster, config.band, batches)
        self.steps = cute.ceil_div(depth, config.tile[2])
        if config.split_k:  # the last part may run past the end of K, where it finds zeros
            self.steps = ctm.on_host(cute.ceil_div(self.steps, max(batches, 1)))

    def a_tile(self, tile: tuple[Any, ...], step: Any) -> cute.Tensor:
        """(M, K) of one step."""
        m, _, batch = tile
        return self._operand(matrix_of(self.a, batch), self.config.tile[0], m, batch, step)

    def b_tiles(self, tile: tuple[Any, ...], step: Any) -> list[cute.Tensor]:
        """(N, K) of one step, for each of `bs`."""
        _, n, batch = tile
        return [self._operand(matrix_of(b, batch).T, self.config.tile[1], n, batch, step) for b in self.bs]

    def strips(self, tile: tuple[Any, ...], step: Any, stage: Any) -> list[tuple[int, cute.Tensor, cute.TensorMut]]:
        """A step's loads, as (0 for a or 1 for b, source, destination).

        TMA fills a row with zeros more slowly than it loads one. So a strip that lies past the edge, whose products
        are never stored, is loaded from the first rows instead.
        """
        matrices = [matrix_of(self.a, tile[2]), *(matrix_of(b, tile[2]).T for b in self.bs)]
        loads = []
        for matrix, name, side in zip(matrices, ("a", "b", "gate"), (0, 1, 1), strict=False):
            count = self.config.strips[side]
            rows = self.config.tile[side] // max(count, 1)
            if rows * count != self.config.tile[side] or rows % 8:
                raise ctm.KernelError(
                    f"{self.config.tile[side]} rows of `{name}` are not {count} strips of whole groups of 8"
                )
            for strip in ctm.static_range(count):
                row = tile[side] * count + strip
                row = row if count == 1 else ctm.where(row < cute.ceil_div(matrix.shape[0], rows), row, 0)
                destination = getattr(stage, name).local_tile((rows, self.config.tile[2]), (strip, 0))
                loads.append((side, self._operand(matrix, rows, row, tile[2], step), destination))
        return loads

    def _operand(self, matrix: cute.Tensor, rows: int, row: Any, batch: Any, step: Any) -> cute.Tensor:
        k = batch * self.steps + step if self.config.split_k else step
        return matrix.local_tile((rows, self.config.tile[2]), (row, k))

    def needs_cached_operands(self) -> Any:
        """Whether the next kernel had better not start early: it would take the idle multiprocessors, and so find
        operands that just fit L2 in the other half of it.
        """
        elements = ctm.Int64(self.a.size) + sum(ctm.Int64(b.size) for b in self.bs)
        least, most = (size * 8 // self.a.dtype.bits for size in _NEARLY_CACHED_BYTES)
        leaves_idle = self.tiles.count * math.prod(self.config.cluster) < ctm.multiprocessors() - 4
        return ctm.on_host(ctm.Int32(leaves_idle & (elements > least) & (elements < most))) != 0

    def stage_tiles(self) -> dict[str, tuple[Any, Any]]:
        """The tiles `a`, `b` and perhaps `gate` of a pipeline's stage, each contiguous as its operand is."""
        tiles = zip(("a", "b", "gate"), (self.a_tile((0, 0, 0), 0), *self.b_tiles((0, 0, 0), 0)), strict=False)
        return {name: (t.dtype, cute.operand_layout(t.dtype, t.shape, cute.contiguous_mode(t))) for name, t in tiles}

    def stages(self, other_bytes: int, scale_bytes: int = 0) -> int:
        """As configured, or as many as fit beside `other_bytes` of shared memory and their own barriers.

        Each row of a stage has `scale_bytes` of scales.
        """
        tile_m, tile_n, tile_k = self.config.tile
        stage_bytes = (tile_m + tile_n * len(self.bs)) * (tile_k * self.a.dtype.bits // 8 + scale_bytes)
        room = ctm.target().max_shared_bytes - other_bytes - 256
        return self.config.stages or min(room // stage_bytes, MOST_STAGES)
