"""Times the options that the Hopper GEMM's model ranks highly, and a sample of the others."""

from __future__ import annotations

import functools
import json
import multiprocessing
import random
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch

from cute_py.kernels import GemmConfig, elementwise
from cute_py.kernels.matmul.hopper_model import ranked_on_hopper
from cute_py.kernels.matmul.hopper_options import Option
from cute_py.kernels.matmul.kernel import persistent_gemm

from .gemm import OTHER_SHAPES, SHAPES, operands, random_shapes
from .gemm_model import shape_of
from .timing import check, gpu_seconds

_RANDOM_SHAPES, _BEST, _SAMPLED = 200, 16, 8


def _build(config: GemmConfig) -> None:
    """Into the cache on disk."""
    a = np.zeros((512, 512), ml_dtypes.bfloat16)
    c = np.zeros((2, *a.shape), np.float32) if config.split_k else a.copy()
    persistent_gemm.compile(a, a.T, c, config=config, arch="sm_90a")


def _multiply(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, option: Option) -> None:
    config = option.config(shape_of(*c.shape, a.shape[1]))
    if not config.split_k:
        return persistent_gemm.launch(a, b, c, config=config)
    parts = c.new_empty((option.splits, *c.shape), dtype=torch.float32)
    persistent_gemm.launch(a, b, parts, config=config)
    elementwise(lambda first, *rest: sum(rest, first), *parts, out=c)


def _measure(shape: tuple[int, int, int], options: list[Option]) -> dict[str, Any]:
    a, b, c = operands(*shape)
    wanted, calls = a.double() @ b.double(), [functools.partial(_multiply, a, b, c, option) for option in options]
    for call, option in zip(calls, options, strict=True):
        c.fill_(torch.nan)
        call()
        check(f"{shape} by {option}", c, wanted)
    peer, *times = gpu_seconds(lambda: torch.mm(a, b, out=c), *calls, rounds=4, round_seconds=3e-4)
    print(shape, f"first {peer / times[0]:.2f}, best {peer / min(times):.2f} × cuBLAS", flush=True)
    return {"shape": shape, "cublas": peer, "times": list(zip(options, times, strict=True))}


def sweep(file: Path, seed: int) -> None:
    chance, plan = random.Random(seed), {}
    for shape in (*SHAPES, *OTHER_SHAPES, *random_shapes(_RANDOM_SHAPES, seed)):
        ranked = ranked_on_hopper(shape_of(*shape), 5 * _BEST)
        plan[shape] = ranked[:_BEST] + chance.sample(ranked[_BEST:], _SAMPLED)
    configs = {option.config(shape_of(*shape)) for shape, options in plan.items() for option in options}
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(_build, configs, chunksize=4)
    problems = []
    for shape, options in plan.items():
        problems.append(_measure(shape, options))
        file.write_text(json.dumps(problems))
