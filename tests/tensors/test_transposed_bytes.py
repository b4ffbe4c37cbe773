"""The transposing 8-bit ldmatrix and stmatrix, between M-major tiles and the layouts of mma.sync."""

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute

LOADED, STORED = (16, 32), (8, 16, 32)


def holders_of(run, columns):
    """(thread, value) to m + 16 k. A lane has runs of 4 columns of mma.sync's 8-bit A, and of 2 of its accumulator."""
    return cute.Layout(((4, 8), (run, 2, columns // (4 * run))), ((16 * run, 1), (16, 8, 64 * run)))


@ctm.kernel(block=32)
def through_registers(x: cute.Tensor, loaded: cute.TensorMut, stored: cute.TensorMut):
    lane, whole = ctm.warp.lane(), x.local_tile((16, 32), (0, 0))
    tile = cute.shared_tensor(ctm.Uint8, cute.Layout((16, 32), (1, 48)))
    tile[None, lane] = whole[None, lane].load()
    ctm.warp.sync()
    for index, columns in enumerate(LOADED):
        holders, out = holders_of(4, columns), loaded[index, :, :].local_tile((16, columns), (0, 0))
        values = cute.load_matrix(tile.local_tile((16, columns), (0, 0)), holders, lane)
        out.compose(holders)[lane, None].store(values.reshape(len(values)))
    for index, columns in enumerate(STORED):
        holders, staged = holders_of(2, columns), cute.shared_tensor(ctm.Uint8, (16, columns))
        values = whole.local_tile((16, columns), (0, 0)).compose(holders)[lane, None].load()
        cute.store_matrix(staged, values.reshape(len(values)), holders, lane)
        ctm.warp.sync()
        if lane < columns:
            stored[index, :, :].local_tile((16, 1), (0, lane))[None, 0] = staged[None, lane].load()


@pytest.mark.parametrize("arch", ["sm_100a", pytest.param("sm_120a", marks=pytest.mark.slow)])
def test_each_form_gives_each_lane_its_own_bytes(run, arch):
    x = np.random.default_rng(0).integers(1, 256, (16, 32), np.uint8)
    loaded, stored = np.zeros((2, 16, 32), np.uint8), np.zeros((3, 16, 32), np.uint8)
    run(through_registers, x, loaded, stored, grid=1, arch=arch)
    for found, columns in zip((*loaded, *stored), (*LOADED, *STORED), strict=True):
        np.testing.assert_array_equal(found, x * (np.arange(32) < columns))
    ptx = through_registers.compile(x, loaded, stored, arch=arch, backend=run.backend).ptx
    assert all(f"{form}.trans.shared.b8" in ptx for form in ("n16.x1", "n16.x2", "n8.x1", "n8.x2", "n8.x4"))
    with pytest.raises(ctm.KernelError, match="sm_90a has no ldmatrix of transposed bytes"):
        through_registers.trace(x, loaded, stored, arch="sm_90a")
