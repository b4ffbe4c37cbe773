"""Each step of the GEMM tutorial beside cuBLAS."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from examples.gemm_steps import STEPS

from .timing import Result, check, gpu_seconds, poisoned


def run(size: int = 4096) -> Iterator[Result]:
    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device="cuda")
    wanted, theirs = a.float() @ b.T.float(), torch.empty_like(a)
    for number, kernel in enumerate(STEPS, 1):
        name = f"tutorial's step {number} ({kernel.function.__name__}), {size}×{size}×{size}"
        ours = functools.partial(kernel.launch, a, b, out := poisoned(size, size, dtype=a.dtype))
        ours()
        check(name, out, wanted)
        times = gpu_seconds(ours, lambda: torch.mm(a, b.T, out=theirs), rounds=4)
        yield Result(name, "cuBLAS", *times, 2 * size**3 / 1e12, "TFLOP/s")
