"""A cluster exchange: the blocks of a cluster add up their rows through each other's shared memory.

Each block sends its row to all the others with asynchronous stores, and an mbarrier counts the bytes as they land.
"""

import numpy as np

import ctm_py as ctm
import cute_py as cute

BLOCKS, COLUMNS = 4, 64


@ctm.kernel(block=COLUMNS, cluster=BLOCKS)
def all_reduce(rows: cute.TensorMut):
    """Every row becomes the sum of its cluster's rows."""
    ctm.require_tensor(rows, dtype=ctm.Float32, shape=(None, COLUMNS))
    ctm.launch_with(grid=rows.shape[0])
    row, column = ctm.block.index(), ctm.thread.index()
    inbox = cute.shared_tensor(ctm.Float32, (COLUMNS, BLOCKS))
    delivered = ctm.Mbarrier.allocate()

    if column == 0:
        delivered.init(arrivals=1)
        ctm.fence.mbarrier_init()
        delivered.arrive(expect_bytes=inbox.size * 4)
    ctm.cluster.sync()  # every block has started, and its barrier is ready

    for receiver in ctm.static_range(BLOCKS):
        ctm.cluster.store_async(inbox, (column, ctm.cluster.rank()), rows[row, column], receiver, delivered)
    delivered.wait(parity=0, scope="cluster")

    rows[row, column] = sum(inbox[column, :].load())
    ctm.cluster.sync()  # no block leaves while a store may be on its way


def main(**launch_options):
    rows = np.random.default_rng(0).integers(100, size=(2 * BLOCKS, COLUMNS)).astype(np.float32)
    expected = rows.reshape(-1, BLOCKS, COLUMNS).sum(axis=1).repeat(BLOCKS, axis=0)
    all_reduce.launch(rows, **launch_options)
    np.testing.assert_array_equal(rows, expected)
    print("Each block holds its cluster's sum.")


if __name__ == "__main__":
    main()
