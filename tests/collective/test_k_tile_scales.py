"""A mainloop that scales each k-tile's product."""

import numpy as np
import pytest
from arrays import aligned, assert_same, poisoned, small_integers

import ctm_py as ctm
import cute_py as cute


@ctm.kernel
def shifted(
    a: cute.Tensor,
    b: cute.Tensor,
    a_scales: cute.Tensor,
    b_scales: cute.Tensor,
    rows: cute.Tensor,
    c: cute.TensorMut,
    tile: ctm.Const[tuple] = (128, 64, 32),
    block_rows: ctm.Const[int] = 32,
):
    """The scales of A's row i are in the row `rows[i]`."""
    tile_m, tile_n, tile_k = tile
    scales = [
        cute.KTileScales(a_scales, lambda tile, i: rows[min(tile[0] * tile_m + i, rows.size - 1)]),
        cute.KTileScales(b_scales, lambda tile, i: tile[1] * tile_n + i, block_rows),
    ]
    mainloop = cute.Mainloop(a, b, tile=tile, k_tile_scales=scales)

    def fetch(tile, k):
        return a.local_tile((tile_m, tile_k), (tile[0], k)), b.local_tile((tile_n, tile_k), (tile[1], k))

    mainloop.run(mainloop.tiles(c.shape), cute.ceil_div(a.shape[1], tile_k), fetch, mainloop.epilogue(c))


def arguments(k=320):
    rng = np.random.default_rng(0)
    a, b = small_integers((70, k), np.float16), small_integers((72, k), np.float16)
    scales = [aligned(rng.integers(1, 9, (rows, k // 32)) / 4, np.float32) for rows in (70, 3)]
    return a, b, *scales, rng.permutation(70).astype(np.int32), poisoned((70, 72), np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_120a"])
def test_gathered_scales_over_more_k_tiles_than_stages(run_llvm, arch):
    a, b, a_scales, b_scales, rows, c = given = arguments()
    run_llvm(shifted, *given, arch=arch)
    assert_same(c, (a * a_scales[rows].repeat(32, 1)) @ (b * b_scales.repeat(32, 1).repeat(32, 0)[:72]).T)


def test_mistakes_are_named():
    a, b, a_scales, b_scales, rows, c = arguments()
    with pytest.raises(ctm.KernelError, match="power of two, not 24"):
        shifted.compile(a, b, a_scales, b_scales, rows, c, block_rows=24, arch="sm_90a")
    with pytest.raises(ctm.KernelError, match="global matrices of f32"):
        shifted.compile(a, b, a, b_scales, rows, c, arch="sm_90a")
    with pytest.raises(ctm.KernelError, match=r"must return \(batch, row\)"):
        shifted.compile(a, b, a_scales[None], b_scales, rows, c, arch="sm_90a")
