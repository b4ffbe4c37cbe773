"""What scripts expect of `device="cuda"`, and a kernel of cute-py's on such tensors."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import torch

import cute_py as cute

assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
host = torch.ones(3, 5)
there = host.cuda()
assert not host.is_cuda and there.is_cuda and there.device == torch.device("cuda:0")
assert there.cuda() is there and there.to("cuda") is there and not there.cpu().is_cuda
there += 1
there.cpu().zero_()
assert (host == 1).all() and (there == 2).all() and there.cpu().numpy().sum() == 30

made = [there * 2, there.half(), torch.empty_like(there), host.to(there), host.to(0), host.to(device="cuda")]
made += [torch.zeros(7, device=there.device), there.new_ones(3), torch.tensor([1], device="cuda:0")]
assert all(tensor.is_cuda and tensor.data_ptr() % 512 == 0 for tensor in made)
assert there[1:].data_ptr() == there.data_ptr() + 20 and there.t().is_cuda
assert not torch.zeros_like(there, device="cpu").is_cuda
assert torch.ones(3, device="cuda").resize_(300)[:3].sum() == 3

layer = torch.nn.Linear(5, 2).to("cuda")
layer(there).sum().backward()
torch.optim.Adam(layer.parameters()).step()
assert layer.weight.is_cuda and torch.equal(layer.bias.grad, torch.full((2,), 3.0, device="cuda"))
draws = [torch.randn(4, device="cuda", generator=torch.Generator("cuda").manual_seed(1)) for _ in range(2)]
assert torch.equal(*draws)

start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()), torch.device("cuda"):
    start.record()
    assert torch.ones(2).is_cuda
    end.record()
assert math.isnan(start.elapsed_time(end))
assert copy.deepcopy(there).is_cuda and host.type_as(there).is_cuda and not there.type_as(host).is_cuda
with torch.autocast("cuda"):
    assert layer(there).dtype == torch.float16
assert torch.compile(lambda tensor: tensor + 1)(there).is_cuda
with ThreadPoolExecutor(1) as pool:
    assert pool.submit(lambda: there.is_cuda and torch.ones(2, device="cuda").is_cuda).result()

# Block scales come in tiles of 128 rows by 4 columns, each stored as (32, 4, 4). The nibbles 0x2 and 0xD are 1 and -3.
packed = torch.full((128, 32), 0xD2, dtype=torch.uint8, device="cuda").view(torch.float4_e2m1fn_x2)
ones, scales = torch.ones(512, device="cuda"), torch.ones(32, 4, 4, device="cuda")
scales[5, 2, 3] = 4
fp8 = [each.flatten().to(torch.float8_e4m3fn) for each in (scales, ones)]
product = torch._scaled_mm(packed, packed.t(), *fp8, out_dtype=torch.float32)
assert (product[69] == 7 * 80).all() and (product[:69] == 4 * 80).all()

torch.set_default_device("cuda")
x = torch.randn(4, 64)
result = cute.kernels.softmax(x)
assert x.is_cuda and result.is_cuda
torch.testing.assert_close(result, x.softmax(-1))
