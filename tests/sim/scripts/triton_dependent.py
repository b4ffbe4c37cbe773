"""Dependent launches by Triton. Only the last overlaps a kernel whose result it reads before its wait."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def double(source, result, WAITS: tl.constexpr):
    index = tl.arange(0, 128)
    if WAITS:
        gdc_wait()
    gdc_launch_dependents()
    values = tl.load(source + index)  # early read
    gdc_wait()
    tl.store(result + index, 2 * values)


def chain(between, waits, launch_pdl=True):
    x = torch.rand(128, device="cuda")
    y = torch.empty_like(x)
    double[(1,)](x, y, True)
    between(y)
    z = torch.empty_like(x)
    double[(1,)](y.view(-1), z, waits, launch_pdl=launch_pdl)
    assert torch.equal(z, 4 * x)


chain(len, waits=True)
chain(len, waits=False, launch_pdl=False)
chain(lambda y: torch.cuda.synchronize(), waits=False)
chain(torch.sum, waits=False)
print("clean so far")
chain(len, waits=False)
