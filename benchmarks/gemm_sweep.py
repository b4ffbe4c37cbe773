"""Times the options of the Hopper GEMM's kernels, with weights that are in L2 and with weights that are not."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import ctm_py as ctm
from cute_py.kernels.matmul.call import Operands, run_choice
from cute_py.kernels.matmul.hopper_choice import choice_of
from cute_py.kernels.matmul.hopper_model import Option

from .gemm import AWKWARD_SHAPES, OTHER_SHAPES, SHAPES, cold_copies, operands, random_shapes
from .gemm_model import likely_options, shape_of
from .timing import check, gpu_seconds


def _measure(sizes: tuple[int, int, int]) -> dict[str, Any]:
    (a, b, c), shape = operands(*sizes), shape_of(*sizes)
    wanted, options, copies = a.double() @ b.double(), likely_options(shape), cold_copies(b)

    def multiply(option: Option, weight: torch.Tensor) -> None:
        left, right, result = map(ctm.as_array_view, (a, weight, c))
        choice = choice_of(shape, option, option.kernel.config(shape.bits, shape.promote))
        run_choice(choice, Operands(left, [right], result, [], None), {})

    for option in options:
        c.fill_(torch.nan)
        multiply(option, b)
        check(f"{sizes} by {option}", c, wanted)
    calls = [functools.partial(torch.mm, a, out=c), *(functools.partial(multiply, option) for option in options)]

    def seconds(weights: Sequence[torch.Tensor]) -> list[float]:
        turns = itertools.cycle(weights)
        return gpu_seconds(*(lambda call=call: call(next(turns)) for call in calls), rounds=3, round_seconds=5e-4)

    peer, *times = zip(seconds(copies), seconds([b]), strict=True)
    print(sizes, f"first {peer[0] / times[0][0]:.2f}, best {peer[0] / min(times)[0]:.2f} × cuBLAS", flush=True)
    timed = [[repr(option.kernel), *option[1:], *both] for option, both in zip(options, times, strict=True)]
    return {"shape": sizes, "cublas": peer, "options": timed}


def sweep(file: Path, count: int, seed: int) -> None:
    problems = []
    for sizes in (*random_shapes(count, seed), *SHAPES, *OTHER_SHAPES, *AWKWARD_SHAPES):
        problems.append(_measure(sizes))
        file.write_text(json.dumps(problems))
