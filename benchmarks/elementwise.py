"""`elementwise` beside torch."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import torch

from cute_py.kernels import elementwise

from .timing import Result, check, gpu_seconds, poisoned


def _add(dtype: torch.dtype, label: str) -> Result:
    a, b = (torch.randn(1 << 28, dtype=dtype, device="cuda") for _ in range(2))
    out = poisoned(1 << 28, dtype=dtype)
    name = f"{label} add, 2^28 elements"
    check(name, elementwise(operator.add, a, b, out=out), a.double() + b.double())
    times = gpu_seconds(lambda: elementwise(operator.add, a, b, out=out), lambda: torch.add(a, b, out=out))
    return Result(name, "torch.add", *times, 3 * out.nbytes / 1e12, "TB/s")


def run() -> Iterator[Result]:
    yield _add(torch.float32, "f32")
    yield _add(torch.bfloat16, "bf16")
