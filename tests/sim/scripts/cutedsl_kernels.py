"""CuTeDSL kernels: a right copy by TMA, a race, and a hang. A comment marks each line that a report must name."""

import cutlass
import cutlass.cute as cute
import torch
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import from_dlpack


@cute.kernel
def load_tile(atom: cute.CopyAtom, source: cute.Tensor, result: cute.Tensor, extra_bytes: cutlass.Int32):
    shared = cutlass.utils.SmemAllocator()
    tile = shared.allocate_tensor(cutlass.Float32, cute.make_layout((8, 32), stride=(32, 1)), 128)
    barrier = shared.allocate_array(cutlass.Int64, 1)
    lane, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    tiles = cute.zipped_divide(source, (8, 32))
    into, out_of = cpasync.tma_partition(atom, 0, cute.make_layout(1), cute.group_modes(tile, 0, 2), tiles)
    with cute.arch.elect_one():
        cute.arch.mbarrier_init(barrier, 1)
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, 8 * 32 * 4 + extra_bytes)
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    cute.copy(atom, out_of[None, (block, 0)], into, tma_bar_ptr=barrier)
    cute.arch.mbarrier_wait(barrier, 0)  # hang
    for row in range(8):
        result[8 * block + row, lane] = tile[row, lane] + cute.arch.block_idx_in_cluster()


@cute.jit
def copy(source: cute.Tensor, result: cute.Tensor, extra_bytes: cutlass.Int32):
    layout = cute.make_layout((8, 32), stride=(32, 1))
    atom, tensor = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), source, layout, (8, 32))
    load_tile(atom, tensor, result, extra_bytes).launch(grid=(2, 1, 1), block=(32, 1, 1), cluster=(2, 1, 1))


@cute.kernel
def shift(kind: cutlass.Constexpr, values: cute.Tensor):
    index = cute.arch.thread_idx()[0]
    value = values[index + 1]  # read
    values[index] = kind(value)  # write


@cute.jit
def shift_all(values: cute.Tensor):
    shift(cutlass.Float32, values).launch(grid=(1, 1, 1), block=(64, 1, 1))


x = torch.randn(16, 32).cuda()
y = torch.zeros_like(x)
arguments = from_dlpack(x, assumed_align=128), from_dlpack(y, assumed_align=256)
compiled = cute.compile(copy, *arguments, 0)
compiled(*arguments, 0)
assert torch.equal(y[:8], x[:8]) and torch.equal(y[8:], x[8:] + 1)
print("right")
shift_all(from_dlpack(torch.zeros(65, device="cuda")))
compiled(*arguments, 16)
