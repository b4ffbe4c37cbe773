"""A persistent, warp-specialised kernel: one warp loads tiles by TMA, and a warpgroup computes and stores them.

The pipelines derive their barriers' counts, bytes and phases. Leave out `loads.release()`, and the simulator reports
the deadlock with the line that waits.
"""

import numpy as np

import ctm_py as ctm
import cute_py as cute

TILE = (16, 32)


@ctm.kernel(block=ctm.warpgroup.SIZE + ctm.warp.SIZE)
def axpy(alpha: ctm.Float32, x: cute.Tensor, y: cute.Tensor, out: cute.TensorMut) -> None:
    tiles = cute.PersistentTiles(out.shape, TILE)
    ctm.launch_with(grid=tiles.grid())
    layout = cute.operand_layout(x.dtype, TILE)
    loads = cute.TmaPipeline(3, ctm.warpgroup.SIZE, x=(x.dtype, layout), y=(y.dtype, layout))
    stores = cute.TmaStorePipeline(out.dtype, layout)
    ctm.block.sync()

    if ctm.warp.index() == 4:
        for at in tiles:
            with loads.fill() as stage:  # waits until the consumers have released this stage
                loads.load(x.local_tile(TILE, at), stage.x)
                loads.load(y.local_tile(TILE, at), stage.y)
        loads.drain()
    else:
        threads = cute.TiledCopy(cute.Layout((16, 8), (8, 1)), (1, 4))
        for at in tiles:
            stage = loads.wait()  # until both tiles are in
            result = alpha * threads.partition(stage.x).load() + threads.partition(stage.y).load()
            loads.release()
            with stores.send(out.local_tile(TILE, at)) as buffer:  # TMA leaves out what overhangs
                threads.partition(buffer).store(result)
        stores.drain()


def main(**launch_options):
    x, y = np.random.default_rng(0).standard_normal((2, 100, 92), np.float32)
    out = np.zeros_like(x)
    axpy.launch(2.0, x, y, out, **launch_options)
    np.testing.assert_array_equal(out, 2 * x + y)
    print(f"streamed {out.shape} through shared memory")


if __name__ == "__main__":
    main()
