"""`python -m benchmarks.builds`: the Hopper GEMM's cold build, and its load from the cache. It needs no GPU.

Each is timed in a new process, after the imports, as the best of several.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

_PROGRAM = """
import time, numpy as np, ctm_py as ctm
from cute_py.kernels import GemmConfig, gemm
a = np.ones((256, 256), np.float16)
start = time.perf_counter()
ctm.kernels_of(gemm, a, a.T, config=GemmConfig(), arch="sm_90a")
print(time.perf_counter() - start)
"""


def _seconds(cache: str) -> float:
    return float(
        subprocess.check_output([sys.executable, "-c", _PROGRAM], env={**os.environ, "CUTE_PY_CACHE_DIR": cache})
    )


def main() -> None:
    pairs = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append((_seconds(cache), _seconds(cache)))
    cold, hit = map(min, zip(*pairs, strict=True))
    print(f"cold build {cold:.2f} s, cache hit {hit * 1e3:.0f} ms, ratio {cold / hit:.1f}")


if __name__ == "__main__":
    main()
