"""A transpose through shared memory, so that both its reads and its writes are coalesced.

The tile is written row by row and read column by column. In a plain row-major tile, a column lies in one bank. The
swizzle moves each row's vectors to other banks, and no index in the kernel has to know.
"""

import numpy as np

import ctm_py as ctm
import cute_layout as cl
import cute_py as cute

TILE = (32, 32)
PLAIN = cute.Layout(TILE, (32, 1))
SWIZZLED = cute.ComposedLayout(cute.Swizzle(3, 2, 5), 0, PLAIN)  # XORs row // 4 into column // 4
BY_COLUMNS = cute.TiledCopy((8, 16), (4, 1))  # each thread reads four elements of a column


@ctm.kernel(block=BY_COLUMNS.threads)
def transpose(x: cute.Tensor, y: cute.TensorMut) -> None:
    ctm.require(y.shape[0] == x.shape[1] and y.shape[1] == x.shape[0], "`y` must have the shape of `x.T`")
    ctm.launch_with(grid=(cute.ceil_div(x.shape[0], TILE[0]), cute.ceil_div(x.shape[1], TILE[1])))
    at = ctm.block.index(0), ctm.block.index(1)

    tile = cute.shared_tensor(x.dtype, SWIZZLED)
    cute.cooperative_copy(x.local_tile(TILE, at), tile)  # both copies stop at the edge of their matrix
    ctm.block.sync()
    BY_COLUMNS.copy(tile, y.T.local_tile(TILE, at))


def main(**launch_options):
    for name, layout in (("plain", PLAIN), ("swizzled", SWIZZLED)):
        ways = cl.bank_conflicts(layout, bits=32, tv=BY_COLUMNS.holders).cost
        print(f"{name}: a warp's read of the tile takes {ways} pass(es)")

    x = np.random.default_rng(0).standard_normal((44, 72), np.float32)
    y = np.zeros((72, 44), np.float32)
    transpose.launch(x, y, **launch_options)
    np.testing.assert_array_equal(y, x.T)
    print(f"transposed {x.shape} into {y.shape}")


if __name__ == "__main__":
    main()
