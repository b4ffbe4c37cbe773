"""Random inputs and the reference, for `cute-build`."""

from __future__ import annotations

import ctm_py as ctm
from cute_py.jobs import Job, RandomInput, chosen, configured, wide

from .call import gemm
from .choice import choose_gemm
from .config import GemmConfig, GemmShape

_LARGE = 1 << 16
_HOPPER = GemmConfig(), GemmConfig((128, 192, 128), promote=True)  # a bundle has one tile for all shapes


def gemm_recipe(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    m: int = 392,
    n: int = 520,
    k: int = 336,
    a_major: str = "k",
    b_major: str = "k",
    tile: tuple[int, ...] = (),
    cluster: tuple[int, ...] = (),
    stages: int = 0,
) -> Job:
    """c = a @ b; tile (as 128x256x64), cluster and stages default to those for large matrices"""
    random, bits = RandomInput(), ctm.as_dtype(dtype).bits
    a = random((k, m), dtype).T if chosen("a_major", a_major, {"k": False, "m": True}) else random((m, k), dtype)
    b = random((k, n), dtype) if chosen("b_major", b_major, {"k": False, "n": True}) else random((n, k), dtype).T
    large = GemmShape(_LARGE, _LARGE, _LARGE, bits, multiprocessors=132, promote=bits == 8, may_split=False)
    fixed = _HOPPER[bits == 8] if target.supports("wgmma") else choose_gemm(target, large).config
    config = configured(fixed, tile=tile, cluster=cluster, stages=stages)
    return Job.calling(gemm, a, b, config=config).expecting(lambda: wide(a) @ wide(b))
