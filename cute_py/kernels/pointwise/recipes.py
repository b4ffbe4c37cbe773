"""Random inputs and references, for `cute-build`."""

from __future__ import annotations

import operator

import numpy as np

import ctm_py as ctm
from cute_py.jobs import HostArray, Job, RandomInput, chosen, wide

from .activations import gelu, silu
from .call import elementwise
from .gating import swiglu, swiglu_backward
from .transposition import transpose


def exact_silu(x: HostArray) -> HostArray:
    return wide(wide(x) / (1 + np.exp(-wide(x))))


def elementwise_recipe(target: ctm.Target, *, op: str = "add", dtype: str = "f32", n: int = 100_003) -> Job:
    """out = a op b"""
    function = chosen("op", op, {"add": operator.add, "sub": operator.sub, "mul": operator.mul})
    random = RandomInput()
    a, b = random(n, dtype), random(n, dtype)
    return Job.calling(elementwise, function, a, b).expecting(lambda: function(a, b), roundings=0)


def silu_recipe(target: ctm.Target, *, dtype: str = "bf16", n: int = 4099) -> Job:
    """elementwise(silu, x)"""
    x = RandomInput()(n, dtype)
    return Job.calling(elementwise, silu, x).expecting(lambda: exact_silu(x), roundings=16)


def gelu_recipe(target: ctm.Target, *, dtype: str = "bf16", n: int = 4099) -> Job:
    """elementwise(gelu, x)"""
    x = RandomInput()(n, dtype)
    exact = wide(x) / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide(x) + 0.044715 * wide(x) ** 3)))
    job = Job.calling(elementwise, gelu, x)
    return job.expecting(lambda: exact, roundings=2**13)  # the result is f32, and the hardware's tanh has 11 bits


def swiglu_recipe(target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096) -> Job:
    """silu(gate) * up, which are the halves of rows of 2n"""
    x, roundings = RandomInput()((rows, 2 * n), dtype), 16 if ctm.as_dtype(dtype).bits >= 32 else 1
    return Job.calling(swiglu, x).expecting(lambda: exact_silu(x[:, :n]) * wide(x[:, n:]), roundings)


def swiglu_backward_recipe(target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096) -> Job:
    """the gradients of gate and up, from that of silu(gate) * up"""
    (gradient, gate, up), roundings = RandomInput()((3, rows, n), dtype), 16 if ctm.as_dtype(dtype).bits >= 32 else 1
    sigmoid, job = 1 / (1 + np.exp(-wide(gate))), Job.calling(swiglu_backward, gradient, gate, up)
    slope = sigmoid + exact_silu(gate) * (1 - sigmoid)
    return job.expecting(lambda: (wide(gradient) * wide(up) * slope, wide(gradient) * exact_silu(gate)), roundings)


def transpose_recipe(target: ctm.Target, *, dtype: str = "bf16", m: int = 200, n: int = 328) -> Job:
    """a row-major copy of the transpose of an m by n matrix"""
    x = RandomInput()((m, n), dtype)
    return Job.calling(transpose, x).expecting(lambda: x.T, roundings=0)
