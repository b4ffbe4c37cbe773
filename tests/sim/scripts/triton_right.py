"""Triton and Gluon kernels with no fault, written as for a GPU."""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.autotune(
    [triton.Config({"TILE": 128}, num_warps=4), triton.Config({"TILE": 64}, num_warps=2)], key=[], cache_results=True
)
@triton.jit
def scale(pair, factor, count, TILE: tl.constexpr):
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(pair[1] + index, tl.load(pair[0] + index, index < count) * factor, index < count)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.is_cuda
        y = torch.empty(x.shape, device="cuda")
        scale[lambda meta: (triton.cdiv(x.numel(), meta["TILE"]),)]((x.contiguous(), y), 2.5, x.numel())
        return y

    backward = forward


@triton.jit
def matmul(a, b, c, rows, depth):
    out = tl.make_tensor_descriptor(c, [rows, 64], [64, 1], [64, 64])
    acc = tl.zeros((64, 64), tl.float32)
    for k in range(0, depth, 32):
        acc = tl.dot(a.load([tl.program_id(0) * 64, k]), b.load([k, 0]), acc)
    out.store([tl.program_id(0) * 64, 0], acc)


@triton.jit
def normalise(rows):
    """In place, with eight threads to each element."""
    row = rows + tl.program_id(0) * 16 + tl.arange(0, 16)
    values = tl.load(row)
    tl.store(row, values / tl.sum(values))


@gluon.jit
def gather_rows(table, out):
    column = gl.arange(0, 32, layout=gl.BlockedLayout([1], [32], [1], [0]))
    row = gl.load(table + gl.program_id(0)).to(gl.pointer_type(gl.float32))
    gl.store(out + gl.program_id(0) * 32 + column, gl.load(row + column))


torch.manual_seed(0)
x = torch.randn(300, device="cuda", requires_grad=True)
Scale.apply(x).sum().backward()
assert torch.equal(Scale.apply(x), x * 2.5) and (x.grad == 2.5).all()

triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
a, b = (torch.randint(-3, 4, shape).half().cuda() for shape in ((100, 136), (136, 64)))
c = torch.empty(100, 64, device=a.device)
matmul[(2,)](TensorDescriptor.from_tensor(a, [64, 32]), TensorDescriptor.from_tensor(b, [32, 64]), c, 100, 136)
assert torch.equal(c, a.float() @ b.float())

rows, out = [torch.randn(32, device="cuda") for _ in range(3)], torch.empty(3, 32, device="cuda")
gather_rows[(3,)](torch.tensor([row.data_ptr() for row in rows], device="cuda"), out, num_warps=1)
assert torch.equal(out, torch.stack(rows))

shares = torch.rand(3, 16, device="cuda")
expected = shares / shares.sum(1, keepdim=True)
normalise[(3,)](shares)
torch.testing.assert_close(shares, expected)
print("right on", triton.runtime.driver.active.get_current_target().arch)
