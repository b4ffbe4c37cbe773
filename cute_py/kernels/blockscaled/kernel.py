"""The block-scaled GEMM of sm_100a and sm_120a: the same mainloop, which also fetches each k-tile's scales."""

from __future__ import annotations

import ctm_py as ctm
import cute_py as cute
from cute_py.host import BlockFormat

from ..matmul.config import Fusion, GemmConfig
from ..matmul.kernel import configured_mainloop, fused_epilogue, require_product


@ctm.kernel
def persistent_blockscaled_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    a_scales: cute.Tensor,
    b_scales: cute.Tensor,
    c: cute.TensorMut,
    *inputs: cute.Tensor,
    forms: ctm.Const[tuple[BlockFormat, BlockFormat]],
    fusion: ctm.Const[Fusion] = Fusion(),
    config: ctm.Const[GemmConfig] = GemmConfig((128, 128, 128)),
) -> None:
    """c = a @ b, through the fusion. K counts bytes here, and the scales are in chunks."""
    if config.split_k:
        raise ctm.KernelError("a block-scaled GEMM takes the whole of K", remedy="Leave `split_k` out.")
    tile_m, tile_n, tile_k = config.tile
    block_bytes = forms[0].scaling.block // forms[0].per_byte
    columns, per_k_tile = cute.ceil_div(a.shape[1], block_bytes), tile_k // block_bytes
    require_product(a, [b], c, config)
    for chunks, rows in ((a_scales, a.shape[0]), (b_scales, b.shape[1])):
        covered = chunks.shape[0] * 128 >= rows and chunks.shape[1] * 4 >= columns
        ctm.require(covered and c.rank == 2, f"`{chunks.name}` must hold the scales of one whole matrix")

    scaling = cute.BlockScaling(forms[0].element, forms[1].element, forms[0].scaling, columns)
    mainloop = configured_mainloop(config, a, b.T, scaling=scaling)
    epilogue = fused_epilogue(mainloop, c, fusion, inputs, columns=b.shape[1])
    tiles = mainloop.tiles(c.shape, config.band)

    def fetch(tile: tuple[ctm.Index, ctm.Index], k: ctm.Index) -> list[cute.Tensor]:
        m, n = tile
        return [
            a.local_tile((tile_m, tile_k), (m, k)),
            b.T.local_tile((tile_n, tile_k), (n, k)),
            cute.scale_tile(a_scales, (tile_m, per_k_tile), (m, k)),
            cute.scale_tile(b_scales, (tile_n, per_k_tile), (n, k)),
        ]

    mainloop.start()
    cute.follow_previous_kernel()
    mainloop.run(tiles, cute.ceil_div(a.shape[1], tile_k), fetch, epilogue)
