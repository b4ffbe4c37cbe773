"""What a GEMM is built for: its configuration, the shape that this is chosen by, and its fused function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import ctm_py as ctm


@dataclass(frozen=True)
class GemmConfig:
    """`stages` defaults to as many as fit. With `split_k`, c[i] gets the partial product over one part of K."""

    tile: tuple[int, int, int] = (128, 256, 64)
    cluster: tuple[int, int] = (2, 1)
    stages: int | None = None
    band: int = 16  # the rows of tiles in a rasterisation group
    split_k: bool = False
    promote: bool = False  # add up the k-tiles' products outside the tensor cores, whose fp8 adder has few bits
    pair: bool = True  # on sm_100a, a cluster with an even number of rows uses 2-CTA MMAs
    mma_sync: bool = False  # multiply as sm_120a does, even where the target has a faster MMA
    cp_async: bool = False  # likewise, and load without TMA, as sm_80 to sm_89 do
    strips: tuple[int, int] = (1, 1)  # with wgmma, load a's and b's tile in so many parts, to skip those past the edge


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

    function: Callable[..., ctm.Number] | None = None
    varies: tuple[tuple[bool, ...], ...] = ()
    in_place: bool = False  # whether c itself is among the inputs
