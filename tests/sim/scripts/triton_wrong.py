"""Triton kernels with a fault each. A comment names each line that a report must name."""

import torch
import triton
import triton.language as tl


@triton.jit
def unmasked(source, result):
    index = tl.program_id(0) * 64 + tl.arange(0, 64)
    values = tl.load(source + index, index < 100)
    tl.store(result + index, values)  # overrun


@triton.jit
def total(source, result):
    part = tl.sum(tl.load(source + tl.program_id(0) * 32 + tl.arange(0, 32)))
    tl.store(result, part)  # no atomic


@triton.autotune([triton.Config({"TILE": 64}), triton.Config({"TILE": 128})], key=[])
@triton.jit
def fill(result, TILE: tl.constexpr):
    tl.store(result + tl.arange(0, TILE), 1.0)  # second configuration


@triton.jit
def double(source, result, WAITS: tl.constexpr):
    if WAITS:
        tl.extra.cuda.gdc_wait()
    index = tl.arange(0, 32)
    values = tl.load(source + index)  # too early
    tl.store(result + index, 2 * values)


x = torch.randn(100, device="cuda")
unmasked[(2,)](x, torch.empty_like(x))  # first launch
for _ in range(2):
    total[(3,)](x, torch.zeros(1, device="cuda"))
fill[(1,)](x)
y, z = torch.empty(32, device="cuda"), torch.empty(32, device="cuda")
for between in (torch.cuda.synchronize, x.sum, x.size):
    for waits in (True, False):
        double[(1,)](x, y, False)
        between()
        double[(1,)](y, z, waits, launch_pdl=True)
