"""A persistent, warp-specialised GEMM with its own epilogue. The same source runs on Hopper and on both Blackwells."""

import numpy as np

import ctm_py as ctm
import cute_py as cute


@ctm.kernel
def linear_relu(x: cute.Tensor, w: cute.Tensor, bias: cute.Tensor, y: cute.TensorMut):
    """y = relu(x @ w.T + bias)"""
    ctm.require_tensor(w, shape=(y.shape[1], x.shape[1]))
    ctm.require_tensor(y, shape=(x.shape[0], None))
    mainloop = cute.Mainloop(x, w, cluster="auto")  # wgmma, tcgen05 or mma.sync, and a tile that suits it
    epilogue = mainloop.epilogue(y, lambda acc, b: max(acc + b, 0), bias)
    tiles = mainloop.tiles(y.shape)
    tile_m, tile_n, tile_k = mainloop.tile

    def fetch(tile, k):
        m, n = tile
        return x.local_tile((tile_m, tile_k), (m, k)), w.local_tile((tile_n, tile_k), (n, k))

    mainloop.start()
    cute.follow_previous_kernel()  # PDL: all of the above overlaps the kernel before
    mainloop.run(tiles, cute.ceil_div(x.shape[1], tile_k), fetch, epilogue)


def main(**launch_options):
    random = np.random.default_rng(0)
    x, w, bias = (random.integers(-2, 3, shape).astype(np.float16) for shape in ((300, 136), (264, 136), 264))
    y = np.zeros((300, 264), np.float16)
    linear_relu.launch(x, w, bias, y, **launch_options)
    np.testing.assert_array_equal(y, np.maximum(x @ w.T + bias, 0))
    print(f"multiplied {x.shape} by {w.T.shape}")


if __name__ == "__main__":
    for arch in ("sm_90a", "sm_100a", "sm_120a"):
        main(arch=arch)
