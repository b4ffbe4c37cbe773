"""A SwiGLU MLP whose hidden units are split over ranks: `torchrun --nproc-per-node 2 tensor_parallel_mlp.py`.

With a GPU for each rank it reduces through NCCL. Otherwise it uses gloo, and the kernels run in the simulator.
"""

import os

import torch
import torch.distributed as dist

from cute_py.kernels import gemm, silu


def mlp(x, w_up, w_gate, w_down):
    """Each rank holds some columns of `w_up` and `w_gate`, and the same rows of `w_down`."""
    hidden = gemm(x, w_up, lambda up, gate: up * silu(gate), gate=w_gate)
    partial = gemm(hidden, w_down, out_dtype=torch.float32)
    dist.all_reduce(partial)
    return partial


def main():
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokens, width, units = (2048, 4096, 4096 * ranks) if on_gpu else (16, 64, 32 * ranks)

    torch.manual_seed(0)  # every rank makes the whole model, to check against
    shapes = (tokens, width), (width, units), (width, units), (units, width)
    x, w_up, w_gate, w_down = ((torch.randn(shape) * shape[0] ** -0.5).to(device, torch.bfloat16) for shape in shapes)
    result = mlp(x, w_up.chunk(ranks, 1)[rank], w_gate.chunk(ranks, 1)[rank], w_down.chunk(ranks)[rank])

    wanted = (x.double() @ w_up.double() * torch.nn.functional.silu(x.double() @ w_gate.double())) @ w_down.double()
    error = float((result - wanted).norm() / wanted.norm())
    assert error < 5e-3, error
    print(f"rank {rank} of {ranks} over {dist.get_backend()}: relative error {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
