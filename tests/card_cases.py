"""Kernels and cases that the Python launcher and the C one must treat alike."""

import numpy as np
from arrays import aligned

import ctm_py as ctm
import cute_layout as cl
import cute_py as cute

ALL_BITS = (1 << 1024) - 1
# Resident blocks, the size of the problem, and the blocks launched; None where the launch is refused.
ROOM_CASES = [(0, 5, None), (2, 5, None), (0, 0, 0), (8, 0, 0), (8, 5, 8)]


def padded(rows):
    """512 rows span just under 128 KiB."""
    return ctm.as_array_view(aligned(np.zeros((rows, 128)), np.float16)[:, :64])


@ctm.kernel(block=32)
def reads_by_tma(x: cute.Tensor):
    ctm.launch_with(grid=1)
    tile, barrier = cute.shared_tensor(x.dtype, cl.Layout((8, 64), (64, 1))), ctm.Mbarrier.allocate()
    if ctm.thread.index() == 0:
        barrier.init(1)
    ctm.block.sync()
    if ctm.warp.elect():
        barrier.arrive(expect_bytes=1024)
    cute.tma_load(x.local_tile((8, 64), (0, 0)), tile, barrier)
    barrier.wait(0)


@ctm.kernel(block=32, cluster=2)
def persistent(n: ctm.Int32):
    ctm.launch_with(grid=min(n, ctm.resident_blocks() // 4) * 4)
