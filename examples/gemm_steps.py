"""c = a @ b.T in five steps, from one thread for each result to a persistent kernel. See docs/gemm_tutorial.md."""

import numpy as np

import ctm_py as ctm
import cute_py as cute
from cute_layout import draw_banks, draw_mma
from cute_py.jobs import aligned_zeros


def require_shapes(a, b, c):
    ctm.require_tensor(b, shape=(c.shape[1], a.shape[1]))
    ctm.require_tensor(c, shape=(a.shape[0], None))


def own_tile(c, tile_m, tile_n):
    """Launches a block for each tile of c, and gives this one's."""
    ctm.launch_with(grid=(cute.ceil_div(c.shape[0], tile_m), cute.ceil_div(c.shape[1], tile_n)))
    return ctm.block.index(0), ctm.block.index(1)


@ctm.kernel(block=(16, 16))
def naive(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut):
    require_shapes(a, b, c)
    m, n = own_tile(c, 16, 16)
    row, column = 16 * m + ctm.thread.index(1), 16 * n + ctm.thread.index(0)
    if row < c.shape[0] and column < c.shape[1]:
        acc = ctm.Float32(0)
        for k in range(a.shape[1]):
            acc += ctm.Float32(a[row, k]) * ctm.Float32(b[column, k])
        c[row, column] = acc


@ctm.kernel(block=128)
def tensor_cores(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut):
    require_shapes(a, b, c)
    m, n = own_tile(c, 128, 128)
    mma = cute.TiledMma(cute.MmaSyncAtom(a.dtype), groups=(2, 2))
    a_tile, b_tile = cute.shared_tensor(*mma.a_tile((128, 32))), cute.shared_tensor(*mma.b_tile((128, 32)))
    acc = mma.accumulator((128, 128), initial=0)
    for k in range(cute.ceil_div(a.shape[1], 32)):
        cute.cooperative_copy(a.local_tile((128, 32), (m, k)), a_tile)
        cute.cooperative_copy(b.local_tile((128, 32), (n, k)), b_tile)
        ctm.block.sync()
        mma.multiply(acc, a_tile, b_tile)
        ctm.block.sync()
    mma.store_c(acc.load(), c.local_tile((128, 128), (m, n)))


@ctm.kernel(block=128)
def pipelined(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut):
    require_shapes(a, b, c)
    (m, n), k_tiles, stages = own_tile(c, 128, 128), cute.ceil_div(a.shape[1], 32), 4
    mma = cute.TiledMma(cute.MmaSyncAtom(a.dtype), groups=(2, 2))
    loads = cute.CpAsyncPipeline(stages, mma, a=mma.a_tile((128, 32)), b=mma.b_tile((128, 32)))
    ctm.block.sync()

    def fetch(k):
        if k < k_tiles:
            with loads.fill() as stage:
                loads.load(a.local_tile((128, 32), (m, k)), stage.a)
                loads.load(b.local_tile((128, 32), (n, k)), stage.b)

    for k in range(stages - 1):
        fetch(k)
    acc = mma.accumulator((128, 128), initial=0)
    for k in range(k_tiles):
        fetch(k + stages - 1)
        stage = loads.wait()
        mma.multiply(acc, stage.a, stage.b)
        loads.release()
    mma.store_c(acc.load(), c.local_tile((128, 128), (m, n)))


@ctm.kernel
def warp_specialised(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut):
    """For Hopper alone."""
    require_shapes(a, b, c)
    (m, n), k_tiles = own_tile(c, 128, 256), cute.ceil_div(a.shape[1], 64)
    roles = cute.WarpRoles(consumer=8, producer=cute.Role(1, registers=40))
    mma = cute.TiledMma(cute.WgmmaAtom(a.dtype, 256), groups=(2, 1))
    loads = cute.TmaPipeline(4, mma, a=mma.a_tile((128, 64)), b=mma.b_tile((256, 64)))
    stores = cute.TmaStorePipeline(c.dtype, cute.operand_layout(c.dtype, (64, 64)), 2, 2, writers=mma)
    cute.publish_barriers()

    def producer():
        for k in range(k_tiles):
            with loads.fill() as stage:
                loads.load(a.local_tile((128, 64), (m, k)), stage.a)
                loads.load(b.local_tile((256, 64), (n, k)), stage.b)
        loads.drain()

    def consumer():
        acc = mma.accumulator((128, 256))
        for k in range(k_tiles):
            stage = loads.wait()
            mma.multiply(acc, stage.a, stage.b, accumulate=k > 0)
            mma.wait(pending=1)  # the product before this one is done, so its stage is free
            if k > 0:
                loads.release()
        mma.wait()
        loads.release()
        for subtile in mma.subtiles(acc, 64):
            with stores.send(subtile.of(c.local_tile((128, 256), (m, n)))) as buffer:
                subtile.store(subtile.values(), buffer)
        stores.drain()

    roles.run(producer=producer, consumer=consumer)


@ctm.kernel
def persistent(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut):
    require_shapes(a, b, c)
    mainloop = cute.Mainloop(a, b, cluster="auto")

    def fetch(tile, k):
        return mainloop.tile_of_a(a, tile[0], k), mainloop.tile_of_b(b, tile[1], k)

    k_tiles = cute.ceil_div(a.shape[1], mainloop.tile[2])
    mainloop.run(mainloop.tiles(c.shape), k_tiles, fetch, mainloop.epilogue(c))


STEPS = [naive, tensor_cores, pipelined, warp_specialised, persistent]


def check(kernel, **launch_options):
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, shape).astype(np.float16) for shape in ((136, 168), (24, 168)))
    c = np.zeros((136, 24), np.float16)
    kernel.launch(a, b, c, **launch_options)
    np.testing.assert_array_equal(c, a @ b.T)


def draw(folder):
    """The tutorial's pictures."""
    a = aligned_zeros((256, 256), np.float16)
    warp_specialised.draw(a, a, a, arch="sm_90a").save(f"{folder}/hopper-gemm.svg")
    persistent.draw(a, a, a, arch="sm_100a").save(f"{folder}/blackwell-gemm.svg")
    draw_mma(cute.MmaSyncAtom(ctm.Float16)).save(f"{folder}/mma-atom.svg")
    draw_banks(cute.operand_layout(ctm.Float16, (8, 32)), bits=16).save(f"{folder}/operand-banks.svg")


if __name__ == "__main__":
    for step in STEPS:
        check(step, arch="sm_90a")
    for arch in ("sm_100a", "sm_120a"):
        check(persistent, arch=arch)
    print("every step is right")
