"""The host's time for a cached call."""

from __future__ import annotations

from collections.abc import Iterator

import torch

import ctm_py as ctm
import cute_py as cute
from cute_py.kernels import elementwise, gemm

from .gemm import operands
from .timing import Result, check, host_seconds, poisoned


@ctm.kernel(block=256)
def add(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut) -> None:
    index = ctm.thread.index_1d()
    if index < c.size:
        c[index] = a[index] + b[index]


def run() -> Iterator[Result]:
    x, y = torch.randn(2, 1024, device="cuda")
    z = poisoned(1024, dtype=torch.float32)
    calls = {
        "host time of elementwise": lambda: elementwise(lambda a, b: a + b, x, y, out=z),
        "host time of a user's kernel": lambda: add.launch(x, y, z, grid=4),
    }
    for name, call in calls.items():
        z.fill_(float("nan"))
        call()
        check(name, z, x.double() + y.double())
        yield Result(name, "torch.add", *host_seconds(call, lambda: torch.add(x, y, out=z)))
    a, b, c = operands(256, 256, 256)
    check("gemm", gemm(a, b, out=c), a.double() @ b.double())
    yield Result(
        "host time of gemm", "torch.mm", *host_seconds(lambda: gemm(a, b, out=c), lambda: torch.mm(a, b, out=c))
    )
