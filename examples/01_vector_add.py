"""Vector add, twice: one element to a thread, and then 16 bytes to a thread.

NumPy arrays run in the simulator, with every access checked. Tensors on a GPU run there, with no other change.
"""

import numpy as np

import ctm_py as ctm
import cute_py as cute

THREADS = 256


@ctm.kernel(block=THREADS)
def add_elements(a: cute.Tensor, b: cute.Tensor, c: ctm.DisjointSlice):
    """A DisjointSlice takes only the thread's own index, so its writes cannot race."""
    ctm.require(a.size == b.size == c.size, "`a`, `b` and `c` must have one size")
    i = ctm.thread.index_1d()
    if i in c:
        c[i] = a[i] + b[i]


@ctm.kernel(block=THREADS)
def add_vectors(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut):
    """Each thread takes a tile of four. The kernel also works out its own grid."""
    ctm.require(a.size == b.size == c.size, "`a`, `b` and `c` must have one size")
    ctm.launch_with(grid=cute.ceil_div(a.size, 4 * THREADS))
    i = ctm.thread.index_1d()
    tile_a, tile_b, tile_c = a.zipped_divide(4).slice(i), b.zipped_divide(4).slice(i), c.zipped_divide(4).slice(i)
    if tile_a.is_full():
        tile_c.store(tile_a.load() + tile_b.load())  # one 16-byte access each
    else:
        for k in range(tile_a.base(), a.size):  # the ragged tail
            c[k] = a[k] + b[k]


def main(**launch_options):
    a, b = (np.random.default_rng(seed).random(1003, np.float32) for seed in (0, 1))

    c = np.zeros_like(a)
    add_elements.launch(a, b, c, grid=cute.ceil_div(a.size, THREADS), **launch_options)
    np.testing.assert_array_equal(c, a + b)

    c = np.zeros_like(a)
    add_vectors.launch(a, b, c, **launch_options)
    np.testing.assert_array_equal(c, a + b)
    print("Both kernels agree with NumPy.")


if __name__ == "__main__":
    main()
