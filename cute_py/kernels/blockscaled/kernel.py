"""The block-scaled GEMM of sm_100a and sm_120a: the same mainloop, which also fetches each k-tile's scales."""

from __future__ import annotations

import ctm_py as ctm
import cute_py as cute
from cute_py.host import BlockFormat

from ..matmul.config import Fusion, GemmConfig
from ..matmul.kernel import Coord, configured_mainloop, fused_epilogue


def matrix_at(tensor: cute.Tensor, batch: ctm.Index, rank: int = 2) -> cute.Tensor:
    """A tensor with no axis of batches, which has this `rank`, serves every batch."""
    return tensor.slice((batch, *[None] * rank)) if tensor.rank > rank else tensor


def require_result(a: cute.Tensor, b: cute.Tensor, c: cute.Tensor) -> None:
    """Of a @ b.T."""
    if any(tensor.rank not in (2, 3) for tensor in (a, b, c)):
        raise ctm.KernelError("the operands of a GEMM are matrices or batches of matrices")
    padded = b.shape[-2] + -b.shape[-2] % cute.vector_size(c.dtype)  # TMA stores whole vectors
    fits = c.shape[-2] == a.shape[-2] and c.shape[-1] == padded
    ctm.require(fits, "the shapes do not fit c = a @ b.T, with c's rows padded to a multiple of 16 bytes")
    for operand in (a, b):
        if operand.rank == 3:
            ctm.require(c.rank == 3 and operand.shape[0] == c.shape[0], f"`{operand.name}` needs c's batches")


def is_dense_fp4(forms: tuple[BlockFormat, BlockFormat]) -> bool:
    """Only fp4 by fp4 stays packed in shared memory. In any other product, each value takes a byte there."""
    return forms[0].bits == forms[1].bits == 4


@ctm.kernel
def persistent_blockscaled_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    a_scales: cute.Tensor,
    b_scales: cute.Tensor,
    c: cute.TensorMut,
    *inputs: cute.Tensor,
    depth: ctm.Int32,
    forms: ctm.Const[tuple[BlockFormat, BlockFormat]],
    fusion: ctm.Const[Fusion] = Fusion(),
    config: ctm.Const[GemmConfig] = GemmConfig((128, 128, 128)),
) -> None:
    """c = a @ b.T, through the fusion, for rows of `depth` values. A tile's K counts bytes of shared memory."""
    if config.split_k:
        raise ctm.KernelError("a block-scaled GEMM takes the whole of K", remedy="Leave `split_k` out.")
    tile_m, tile_n, tile_bytes = config.tile
    tile_k, block = tile_bytes * (1 + is_dense_fp4(forms)), forms[0].scaling.block
    require_result(a, b, c)
    ctm.require(depth > 0 and depth % block == 0, "K must be one or more whole blocks")
    for data, chunks, form in zip((a, b), (a_scales, b_scales), forms, strict=True):
        ctm.require(ctm.Int64(data.shape[-1]) * 8 >= ctm.Int64(depth) * form.bits, f"`{data.name}` is shorter than K")
        covered = chunks.shape[-4] * 128 >= data.shape[-2] and chunks.shape[-3] * 4 >= depth // block
        batched = chunks.rank == data.rank + 2 and (data.rank == 2 or chunks.shape[0] == data.shape[0])
        ctm.require(covered and batched, f"`{chunks.name}` must hold the scales of all of `{data.name}`")

    scaling = cute.BlockScaling(forms[0].element, forms[1].element, forms[0].scaling, depth // block, packed=True)
    mainloop = configured_mainloop(config, matrix_at(a, 0), matrix_at(b, 0), scaling=scaling)
    epilogue = fused_epilogue(mainloop, c, fusion, inputs, columns=b.shape[-2])
    tiles = mainloop.tiles(c.shape[-2:], config.band, c.shape[0] if c.rank == 3 else 1)

    def fetch(tile: Coord, k: ctm.Index) -> list[cute.Tensor]:
        m, n, batch = tile
        return [
            matrix_at(a, batch).local_tile((tile_m, tile_k * forms[0].bits // 8), (m, k)),
            matrix_at(b, batch).local_tile((tile_n, tile_k * forms[1].bits // 8), (n, k)),
            cute.scale_tile(matrix_at(a_scales, batch, rank=4), (tile_m, tile_k // block), (m, k)),
            cute.scale_tile(matrix_at(b_scales, batch, rank=4), (tile_n, tile_k // block), (n, k)),
        ]

    mainloop.start()
    cute.follow_previous_kernel()
    mainloop.run(tiles, cute.ceil_div(depth, tile_k), fetch, epilogue)
