"""TMA, matrix copies and wgmma as atoms, with the descriptors that NVIDIA's compiler derives from our layouts."""

import re

import ml_dtypes
import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from cute_py import Layout
from cute_py.kernels.matmul.kernel import persistent_gemm

pytestmark = pytest.mark.cutlass


def small_integers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def copies_on(atom, mlir):
    return len(re.findall(rf"cute\.copy\(.*: \(!cute_nvgpu\.atom\.{atom}<", mlir))


@ctm.kernel(block=32)
def through_shared(source: cute.TensorMut, target: cute.TensorMut, tile: ctm.Const, layout: ctm.Const, back: ctm.Const):
    """Copies the second tile along each axis to the first of `target`, or `back` to the first of `source`."""
    shared, landed = cute.shared_tensor(source.dtype, layout), ctm.Mbarrier.allocate()
    if ctm.warp.elect():
        landed.init(1)
    ctm.fence.async_shared()
    ctm.block.sync()
    if ctm.warp.elect():
        landed.arrive(expect_bytes=shared.size * source.dtype.bits // 8)
    cute.tma_load(source.local_tile(tile, (1,) * len(tile)), shared, landed)
    landed.wait(0)
    cute.tma_store(shared, (source if back else target).local_tile(tile, (0,) * len(tile)))
    ctm.tma.commit_stores()
    ctm.tma.wait_stores()


@pytest.mark.parametrize(
    ("dtype", "tile", "layout", "boxes"),
    [
        (np.float16, (16, 64), cute.operand_layout(np.float16, (16, 64)), 1),
        (np.float16, (8, 128), cute.operand_layout(np.float16, (8, 128)), 2),
        (np.float32, (8, 8), cute.operand_layout(np.float32, (8, 8)), 1),
        (np.int8, (512,), Layout((512,)), 2),
        (np.int32, (1, 32), Layout((1, 32), (32, 1)), 1),
        (np.float64, (2, 3, 4), Layout((2, 3, 4), (12, 4, 1)), 1),
    ],
)
def test_tma(agree, dtype, tile, layout, boxes):
    numbers = small_integers([2 * extent for extent in tile], dtype)
    (_, target, *_), compiled = agree(through_shared, lambda: [numbers, np.zeros(tile, dtype), tile, layout, False])
    np.testing.assert_array_equal(target, numbers[tuple(slice(extent, None) for extent in tile)])
    assert copies_on("tma_load", compiled.mlir) == copies_on("tma_store", compiled.mlir) == boxes


def test_one_tensor_map_loads_and_stores(agree):
    numbers, layout = small_integers((16, 64), np.float32), Layout((8, 32), (32, 1))
    (source, *_), _ = agree(through_shared, lambda: [numbers.copy(), numbers.copy(), (8, 32), layout, True])
    np.testing.assert_array_equal(source[:8, :32], numbers[8:, 32:])


@pytest.mark.parametrize("contiguous", [0, 1])
@pytest.mark.parametrize("matrices", [1, 2, 8])
def test_matrix_copies(agree, matrices, contiguous):
    shape = (8, 8 * matrices)
    holders = Layout(((4, 8), (2, matrices)), ((16, 1), (8, 64)))

    @ctm.kernel(block=32)
    def exchange(source: cute.Tensor, loaded: cute.TensorMut, stored: cute.TensorMut):
        t = ctm.thread.index()

        def mine(tile):
            return tile.compose(holders)[t, None]

        def pairs(tile):
            return (
                tile.zipped_divide((1, 2)).slice((None, (t // 4, None))).logical_divide((None, 4))[None, (t % 4, None)]
            )

        first, second = (
            cute.shared_tensor(source.dtype, cute.operand_layout(source.dtype, shape, contiguous)) for _ in "ab"
        )
        mine(first).store(pairs(source.compose(shape)).load())
        ctm.block.sync()
        values = cute.load_matrix(first, holders, t)
        pairs(loaded.compose(shape)).store(values)
        cute.store_matrix(second, values, holders, t)
        ctm.block.sync()
        pairs(stored.compose(shape)).store(mine(second).load())

    numbers = np.arange(64 * matrices, dtype=np.float16).reshape(shape)
    (_, loaded, stored), compiled = agree(exchange, lambda: [numbers, np.zeros_like(numbers), np.zeros_like(numbers)])
    np.testing.assert_array_equal(loaded, numbers)
    np.testing.assert_array_equal(stored, numbers)
    assert copies_on("ldsm", compiled.mlir) == copies_on("stsm", compiled.mlir) == 1


@ctm.kernel(block=128)
def product(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut, shape: ctm.Const, n: ctm.Const, majors: ctm.Const):
    """c = 2 a bᵀ. `majors` has the contiguous mode of each operand's tile, or None for A in registers."""
    rows, columns, depth = shape
    mma = cute.TiledMma(cute.WgmmaAtom(a.dtype, n, a_in_registers=majors[0] is None))

    def staged(whole, extent, contiguous):
        tile = cute.shared_tensor(whole.dtype, cute.operand_layout(whole.dtype, (extent, depth), contiguous))
        for index in ctm.runtime_range(ctm.thread.index(), extent * depth, 128, unroll=1):
            tile[index] = whole[index % extent, index // extent]
        return tile

    left, right = mma.partition_a(staged(a, rows, 1 if majors[0] is None else majors[0])), staged(b, columns, majors[1])
    ctm.fence.async_shared()
    ctm.block.sync()
    if majors[0] is None:
        values, left = left.load(), cute.register_tensor(a.dtype, left.shape)
        left.store(values)
    sums = mma.accumulator((rows, columns))
    for step in ctm.runtime_range(2, unroll=1):
        ctm.warpgroup.mma_fence()
        cute.gemm(mma, sums, left, mma.partition_b(right), accumulate=step > 0)
        ctm.warpgroup.mma_commit()
        ctm.warpgroup.mma_wait()
    mma.partition_c(cute.make_tensor(c.pointer, Layout((rows, columns), (columns, 1)))).store(sums.load())


@pytest.mark.parametrize(
    ("shape", "n", "majors"),
    [
        ((64, 16, 64), 16, (1, 1)),
        ((64, 16, 32), 16, (1, 0)),
        ((128, 32, 16), 16, (0, 1)),
        ((64, 24, 32), 24, (1, 0)),
        ((64, 128, 16), 128, (0, 0)),
        ((64, 96, 48), 96, (1, 0)),
        ((64, 8, 128), 8, (1, 1)),
        ((128, 16, 32), 8, (None, 1)),
        ((64, 64, 16), 64, (None, 0)),
    ],
)
def test_wgmma(agree, shape, n, majors):
    rows, columns, depth = shape
    a, b = small_integers((rows, depth), np.float16), small_integers((columns, depth), np.float16, 1)
    (_, _, c, *_), compiled = agree(
        product, lambda: [a, b, np.zeros((rows, columns), np.float32), shape, n, majors], "sm_90a"
    )
    np.testing.assert_array_equal(c, 2 * a.astype(np.float32) @ b.astype(np.float32).T)
    assert "cute.gemm" in compiled.mlir and "wgmma.mma_async" not in compiled.mlir


def test_the_hopper_gemm_is_built_from_atoms(run):
    a, b = small_integers((200, 136), ml_dtypes.bfloat16), small_integers((264, 136), ml_dtypes.bfloat16, 1).T
    c = np.zeros((200, 264), ml_dtypes.bfloat16)
    compiled = persistent_gemm.compile(a, b, c, **run.options("sm_90a"))
    assert all(copies_on(atom, compiled.mlir) for atom in ("tma_load", "tma_store", "stsm"))
    assert "cute.gemm" in compiled.mlir and "mcast = true" in compiled.mlir
    assert not re.search(r"wgmma\.mma_async|cp\.async\.bulk\.tensor|stmatrix", compiled.mlir)
    assert (compiled.resources.stack_bytes, compiled.resources.spill_bytes, compiled.warnings) == (0, 0, ())
    run(persistent_gemm, a, b, c, arch="sm_90a")
    np.testing.assert_array_equal(c, (a.astype(np.float32) @ b.astype(np.float32)).astype(c.dtype))
