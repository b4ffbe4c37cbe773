"""`mla_decode` beside a copy of as many bytes where memory limits it, and else beside a cuBLAS GEMM of as many FLOPs.

`python -m benchmarks.mla` sweeps `MlaConfig`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from cute_py.kernels.mla import MlaConfig, mla_decode

from .timing import Result, check, gpu_seconds, poisoned

KEY_DIM, VALUE_DIM = 576, 512
_MOST_ROWS_BOUND_BY_MEMORY = 64
_GEMM_SIDE = 4096
UNEVEN = [257 + 61 * at for at in range(128)]


class Case(NamedTuple):
    lengths: Sequence[int]
    heads: int
    queries: int = 1
    page_size: int = 64
    rise: float = 0  # of the scores, from each key to the next


CASES = {
    "16 heads, 128 × 4096 keys": Case([4096] * 128, 16),
    "16 heads, 128 × 257 to 8004 keys": Case(UNEVEN, 16),
    "16 heads, 128 × 257 to 8004 keys, pages of 16": Case(UNEVEN, 16, page_size=16),
    "16 heads, 1 × 131072 keys": Case([131072], 16),
    "128 heads, 128 × 8192 keys": Case([8192] * 128, 128),
    "128 heads, 128 × 257 to 8004 keys": Case(UNEVEN, 128),
    "128 heads, 2 queries, 128 × 8192 keys": Case([8192] * 128, 128, queries=2),
    "128 heads, 128 × 8192 keys, rising scores": Case([8192] * 128, 128, rise=0.125),
}
CONFIGS = {
    "default": MlaConfig(),
    "no multicast": MlaConfig(multicast=False),
    "prefetch": MlaConfig(prefetch=True),
    "no prefetch": MlaConfig(prefetch=False),
    **{f"handoff {handoff}": MlaConfig(handoff=handoff) for handoff in (0, 5, 8)},
    "gap 4": MlaConfig(gap=4),
}


def latent_problem(case: Case) -> tuple[torch.Tensor, ...]:
    """The arguments of `mla_decode` in bf16, with shuffled pages."""
    batches, pages = len(case.lengths), -(-max(case.lengths) // case.page_size)
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    table = torch.randperm(batches * pages, dtype=torch.int32, device="cuda").view(batches, pages)
    q, cache = random(batches, case.queries, case.heads, KEY_DIM), random(batches * pages, case.page_size, KEY_DIM)
    if case.rise:
        q[..., -1] = KEY_DIM**0.5 * case.rise
        positions = torch.arange(pages * case.page_size, device="cuda").view(pages, -1)
        cache[table.long(), :, -1] = positions.to(cache.dtype)
    return q, cache, table, torch.tensor(case.lengths, dtype=torch.int32, device="cuda")


def exact_mla(q: Any, cache: Any, table: Any, lengths: Any) -> torch.Tensor:
    def attend(queries: Any, pages: Any, length: int) -> Any:
        keys = cache[pages].flatten(0, 1)[:length].float()
        scores = queries.float() @ keys.T * KEY_DIM**-0.5
        for later in range(1, len(queries)):
            scores[-1 - later, :, -later:] = -torch.inf
        return scores.softmax(-1) @ keys[:, :VALUE_DIM]

    return torch.stack([*map(attend, q, table, lengths.tolist())])


def measure(name: str, case: Case, configs: dict[str, MlaConfig]) -> Iterator[Result]:
    arguments, rows, keys = latent_problem(case), case.queries * case.heads, sum(case.lengths)
    wanted, calls = exact_mla(*arguments), []
    for label, config in configs.items():
        out = poisoned(*wanted.shape, dtype=torch.bfloat16)
        calls.append(functools.partial(mla_decode, *arguments, out=out, config=config))
        check(f"{name}{label}", calls[-1](), wanted)
    if rows <= _MOST_ROWS_BOUND_BY_MEMORY:
        work = 2 * (keys * KEY_DIM + len(case.lengths) * rows * (KEY_DIM + VALUE_DIM))
        source, destination = torch.randn(2, work // 4, dtype=torch.bfloat16, device="cuda")
        peer, unit, call, share = "copy", "TB/s", lambda: torch.neg(source, out=destination), 1.0
    else:
        work = 2 * keys * rows * (KEY_DIM + VALUE_DIM)
        a, b, c = torch.randn(3, _GEMM_SIDE, _GEMM_SIDE, dtype=torch.bfloat16, device="cuda")
        peer, unit, call, share = "cuBLAS 4096³", "TFLOP/s", lambda: torch.mm(a, b.T, out=c), work / (2 * _GEMM_SIDE**3)
    *ours, theirs = gpu_seconds(*calls, call)
    for label, seconds in zip(configs, ours, strict=True):
        yield Result(f"MLA, {name}{label}", peer, seconds, theirs * share, work / 1e12, unit)


def run() -> Iterator[Result]:
    for name, case in CASES.items():
        yield from measure(name, case, {"": MlaConfig()})


if __name__ == "__main__":
    for swept in ("16 heads, 128 × 257 to 8004 keys", "128 heads, 128 × 8192 keys"):
        for result in measure(swept, CASES[swept], {f", {label}": config for label, config in CONFIGS.items()}):
            print(result, flush=True)
