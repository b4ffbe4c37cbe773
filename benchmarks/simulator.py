"""`python -m benchmarks.simulator`: the simulator's CPU time and memory with checks on, at two sizes."""

from __future__ import annotations

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable

import numpy as np

import ctm_py as ctm
import cute_py as cute
from cute_py.kernels import gemm

Work = tuple[Callable[[], object], Callable[[], bool]]


@ctm.kernel(block=256)
def add(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut) -> None:
    index = ctm.thread.index_1d()
    if index < c.size:
        c[index] = a[index] + b[index]


def _add(size: int, arch: str) -> Work:
    a, b, c = (np.arange(size, dtype=np.float32) for _ in range(3))
    add.compile(a, b, c, arch=arch)
    return lambda: add.launch(a, b, c, grid=-(-size // 256), arch=arch), lambda: np.array_equal(c, a + b)


def _gemm(rows: int, arch: str) -> Work:
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, (extent, 512), np.int8).astype(np.float16) for extent in (rows, 512))
    c = np.ones((rows, 512), np.float16)
    ctm.kernels_of(gemm, a, b.T, out=c, arch=arch)
    return lambda: gemm(a, b.T, out=c, arch=arch), lambda: np.array_equal(c, a.astype("f4") @ b.T.astype("f4"))


CASES = [
    ("add of 10⁶ elements, one per thread", _add, 10**6, "sm_120a"),
    *(("512³ GEMM", _gemm, 512, arch) for arch in ("sm_90a", "sm_100a", "sm_120a")),
]


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _measure(prepare: Callable[[int, str], Work], size: int, arch: str) -> tuple[float, float]:
    """Seconds, and the growth of the peak of resident memory. Compiling is left out."""
    simulate, is_right = prepare(size, arch)
    memory, start = _peak_megabytes(), time.process_time()
    simulate()
    figures = time.process_time() - start, _peak_megabytes() - memory
    if not is_right():
        raise RuntimeError("the simulated result is wrong")
    return figures


def main() -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    for name, prepare, size, arch in CASES:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            (seconds, memory), (more_seconds, more_memory) = (
                pool.apply(_measure, (prepare, size * scale, arch)) for scale in (1, 10)
            )
        print(
            f"{name}, {arch}: {seconds:.2f} s and {memory:.0f} MB; ten times the work: "
            f"{more_seconds:.2f} s ({more_seconds / seconds:.1f}×) and {more_memory:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
