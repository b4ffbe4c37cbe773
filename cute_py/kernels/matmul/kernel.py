"""The GEMM of every target: persistent and warp-specialised, over a `cute.Mainloop`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ctm_py as ctm
import cute_py as cute

from .config import Fusion, GemmConfig

Coord = tuple[ctm.Index, ctm.Index, ctm.Index]  # a tile's row, column and batch

_NEARLY_CACHED_MIB = (20, 80)


@ctm.kernel
def persistent_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.TensorMut,
    *inputs: cute.Tensor,
    gate: cute.Tensor | None = None,
    fusion: ctm.Const[Fusion] = Fusion(),
    config: ctm.Const[GemmConfig] = GemmConfig(),
) -> None:
    """c = a @ b, through the fusion. a is ([batch,] M, K), b and gate are ([batch,] K, N), and c is ([batch,] M, N)."""
    bs = [b] if gate is None else [b, gate]
    require_product(a, bs, c, config)
    mainloop = configured_mainloop(config, _matrix(a, 0), *(_matrix(b, 0).T for b in bs))
    epilogue = fused_epilogue(mainloop, c, fusion, inputs, columns=b.shape[-1])
    batches = c.shape[0] if c.rank == 3 else 1
    tiles = mainloop.tiles(c.shape[-2:], config.band, batches)
    k_tiles = cute.ceil_div(a.shape[-1], config.tile[2])
    if config.split_k:  # the last part may run past the end of K, where it finds zeros
        k_tiles = ctm.on_host(cute.ceil_div(k_tiles, max(batches, 1)))
    strips = config.strips if mainloop.kind == "wgmma" else (1, 1)

    def fetch(tile: Coord, k: ctm.Index) -> list[list[cute.Tensor]]:
        m, n, batch = tile
        tile_m, tile_n, tile_k = config.tile
        k = batch * k_tiles + k if config.split_k else k
        a_strips = _strips(_matrix(a, batch), (tile_m, tile_k), (m, k), strips[0])
        return [a_strips, *(_strips(_matrix(b, batch).T, (tile_n, tile_k), (n, k), strips[1]) for b in bs)]

    mainloop.start()
    crowds = mainloop.kind == "wgmma" and (config.split_k or _needs_cached_operands([a, *bs], tiles))
    cute.follow_previous_kernel(next_starts_early=not crowds)
    mainloop.run(tiles, k_tiles, fetch, epilogue)


def require_product(a: cute.Tensor, bs: Sequence[cute.Tensor], c: cute.Tensor, config: GemmConfig) -> None:
    if any(tensor.rank not in (2, 3) for tensor in (a, *bs, c)):
        raise ctm.KernelError("the operands of a GEMM are matrices or batches of matrices")
    ctm.require(a.shape[-1] > 0, "K must not be 0")
    for b in bs:
        padded = b.shape[-1] + -b.shape[-1] % cute.vector_size(c.dtype)  # TMA stores whole vectors
        fits = b.shape[-2] == a.shape[-1] and c.shape[-2] == a.shape[-2] and c.shape[-1] == padded
        ctm.require(fits, "the shapes do not fit c = a @ b, with c's rows padded to a multiple of 16 bytes")
    for operand in (a, *bs):
        if operand.rank == 3:
            batched = not config.split_k and c.rank == 3 and operand.shape[0] == c.shape[0]
            ctm.require(batched, f"`{operand.name}` needs c's batches")


def configured_mainloop(
    config: GemmConfig,
    a: cute.Tensor,
    *bs: cute.Tensor,
    scaling: cute.BlockScaling | None = None,
) -> cute.Mainloop:
    mainloop = cute.Mainloop(
        a,
        *bs,
        tile=config.tile,
        cluster=config.cluster,
        stages=config.stages,
        mma="mma.sync" if config.mma_sync or config.cp_async else None,
        tma=False if config.cp_async else None,
        promote=config.promote,
        two_cta=config.pair,
        scaling=scaling,
    )
    if config.strips != (1, 1) and mainloop.kind != "wgmma":
        ctm.warn(f"`strips` is ignored: the {mainloop.kind} GEMM of {ctm.target()} loads whole tiles")
    return mainloop


def fused_epilogue(
    mainloop: cute.Mainloop, c: cute.TensorMut, fusion: Fusion, inputs: Sequence[cute.Tensor], columns: ctm.Index
) -> cute.Epilogue:
    """An input's strides of 0 are built in, so that it is read once for each row or column."""
    broadcast = []
    for tensor, varies in zip(inputs, fusion.varies, strict=True):
        for stride, differs in zip(tensor.stride, varies, strict=True):
            ctm.require(differs or stride == 0, f"`{tensor.name}` must be broadcast as the kernel was built for")
        strides = tuple(stride if differs else 0 for stride, differs in zip(tensor.stride, varies, strict=True))
        broadcast.append(cute.make_tensor(tensor.pointer, cute.Layout(tensor.shape, strides)))
    return mainloop.epilogue(c, fusion.function, *broadcast, columns=columns, in_place=fusion.in_place)


def _matrix(tensor: cute.Tensor, batch: ctm.Index) -> cute.Tensor:
    """A tensor of rank 2 serves every batch."""
    return tensor.slice((batch, None, None)) if tensor.rank == 3 else tensor


def _strips(
    matrix: cute.Tensor, shape: tuple[int, int], index: tuple[ctm.Index, ctm.Index], count: int
) -> list[cute.Tensor]:
    """A tile in so many strips of rows.

    TMA fills a row with zeros more slowly than it loads one. So a strip that lies past the edge, whose products are
    never stored, is loaded from the first rows instead.
    """
    rows = shape[0] // max(count, 1)
    if rows * count != shape[0] or rows % 8:
        raise ctm.KernelError(f"{shape[0]} rows of `{matrix.name}` are not {count} strips of whole groups of 8")
    places = [index[0] * count + strip for strip in ctm.static_range(count)]
    if count > 1:
        places = [ctm.where(place < cute.ceil_div(matrix.shape[0], rows), place, 0) for place in places]
    return [matrix.local_tile((rows, shape[1]), (place, index[1])) for place in places]


def _needs_cached_operands(operands: Sequence[cute.Tensor], tiles: cute.PersistentTiles) -> ctm.Bool:
    """Whether PDL would hurt: the next kernel would take the idle SMs, and so find operands that just fit L2 in the
    other half of it.
    """
    elements = sum(ctm.Int64(tensor.size) for tensor in operands)
    least, most = ((size << 23) // operands[0].dtype.bits for size in _NEARLY_CACHED_MIB)
    leaves_idle = tiles.count * math.prod(tiles.cluster) < ctm.multiprocessors() - 4
    return ctm.Bool(ctm.on_host(ctm.Int32(leaves_idle & (elements > least) & (elements < most))))
