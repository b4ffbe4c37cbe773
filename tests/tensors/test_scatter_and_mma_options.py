"""TMA's scatter, a negated tcgen05 product, and an MMA whose columns are permuted."""

import numpy as np
import pytest
from arrays import aligned, small_integers

import ctm_py as ctm
import cute_py as cute
from cute_sim import SimulationError


@ctm.kernel(block=32)
def scatter(x: cute.Tensor, indices: cute.Tensor, out: cute.TensorMut):
    tile = cute.shared_tensor(x.dtype, cute.operand_layout(x.dtype, (16, 128)))
    cute.cooperative_copy(x.local_tile((16, 128), (0, 0)), tile)
    ctm.fence.async_shared()
    ctm.block.sync()
    cute.tma_scatter(tile, cute.GatheredRows(out, indices).local_tile((16, 128), (0, 0)))
    ctm.tma.commit_stores()
    ctm.tma.wait_stores()


def test_a_scatter_leaves_out_what_lies_outside(run):
    x, out = small_integers((16, 128), np.float16, 1), aligned(np.full((20, 104), 99, np.float16))
    indices, wanted = np.int32([7, 19, -1, 0, 20, 3, 11, 2**30, 4, 18, 1, 12, 9]), out.copy()
    inside = (indices >= 0) & (indices < 20)
    wanted[indices[inside]] = x[:13, :104][inside]
    run(scatter, x, indices, out, grid=1, arch="sm_100a")
    np.testing.assert_array_equal(out, wanted)


def test_a_scatter_refuses_repeats_ragged_rows_and_other_targets():
    x, out = small_integers((16, 128), np.float16, 1), aligned(np.zeros((20, 128), np.float16))
    with pytest.raises(SimulationError, match="race"):
        scatter.launch(x, np.int32([5, 1, 2, 3, 5]), out, grid=1, arch="sm_100a")
    with pytest.raises(ctm.LaunchError, match="a multiple of 16 bytes long"):
        scatter.launch(x, np.int32([5]), out[:, :100], grid=1, arch="sm_100a")
    with pytest.raises(ctm.KernelError, match="sm_90a has no TMA scatter"):
        scatter.trace(x, np.int32([5]), out, arch="sm_90a")


def test_a_negated_product_is_subtracted(run):
    @ctm.kernel(block=128)
    def difference(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut):
        mmas = [cute.Tcgen05Mma(cute.Tcgen05Atom(a.dtype, 128, 32, negate=negate)) for negate in (False, True)]
        with ctm.TmemGuard() as tmem:
            loads = cute.TmaMmaPipeline(tmem, 2, a=mmas[0].a_tile((128, 16)), b=mmas[0].b_tile((32, 16)))
            acc = cute.AccumulatorPipeline(tmem, 1, mmas[0].accumulator_tile((128, 32)))
            ctm.cluster.sync()
            if ctm.warp.index() == 0:
                with acc.fill() as tile:
                    for k, mma in enumerate(mmas):
                        with loads.fill() as stage:
                            loads.load(a.local_tile((128, 16), (0, k)), stage.a)
                            loads.load(b.local_tile((32, 16), (0, k)), stage.b)
                        stage = loads.wait()
                        mma.multiply(tile, stage.a, stage.b, accumulate=k > 0)
                        loads.release()
                loads.drain()
            for subtile in mmas[0].subtiles(acc.wait(), columns=32):
                subtile.store(subtile.values(), subtile.of(c))
            acc.release()

    a, b = small_integers((128, 32), np.float16, 1), small_integers((32, 32), np.float16, 2)
    c = np.zeros((128, 32), np.float32)
    run(difference, a, b, c, grid=1, arch="sm_100a")
    np.testing.assert_array_equal(c, a.astype(np.float32) * np.repeat([1, -1], 16) @ b.T)
    with pytest.raises(ctm.KernelError, match="cannot negate"):
        cute.Tcgen05Atom(ctm.Int8, 128, 32, ctm.Int32, negate=True)


def test_permuted_columns_give_each_thread_wider_stores(run):
    @ctm.kernel(block=32)
    def product(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut):
        mma, order = cute.TiledMma(cute.MmaSyncAtom(a.dtype)), cute.Layout((2, 4, 2), (1, 4, 2))
        a_tile, b_tile, c_tile = (matrix.local_tile((16, 16), (0, 0)) for matrix in (a, b, c))
        staged = cute.shared_tensor(b.dtype, cute.Layout((16, 16), (16, 1)))
        cute.cooperative_copy(b_tile, staged)
        ctm.block.sync()
        acc = mma.accumulator((16, 16))
        mma.multiply(acc, a_tile, staged.compose((order, None)), accumulate=False)
        mma.partition_c(c_tile.compose((None, order))).store(acc.load(), vector_bytes=16)

    a, b = (small_integers((16, 16), np.float16, seed) for seed in (1, 2))
    c = aligned(np.zeros((16, 16), np.float32))
    run(product, a, b, c, grid=1)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.T)
