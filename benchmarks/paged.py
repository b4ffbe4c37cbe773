"""Attention over a paged cache: decode beside a copy of as many bytes, and prefill beside our dense attention.

`python -m benchmarks.paged` sweeps `DecodeConfig`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from cute_py import kernels

from .timing import Result, check, gpu_seconds, poisoned

KV_HEADS, GROUP = 8, 4
UNEVEN = range(1024, 16385, 1024)


class Case(NamedTuple):
    lengths: Sequence[int]
    queries: int = 1
    head_dim: int = 128
    page_size: int = 16
    cache: torch.dtype = torch.bfloat16


DECODE = {
    "16 × 1024 to 16384 keys": Case(UNEVEN),
    "one of 65536 keys among 127 of 500": Case([500] * 60 + [65536] + [500] * 67),
    "16 × 1024 to 16384 keys, head 64": Case(UNEVEN, head_dim=64),
    "16 × 1024 to 16384 keys, head 256": Case(UNEVEN, head_dim=256),
    "16 × 1024 to 16384 keys, 4 queries": Case(UNEVEN, queries=4),
    "32 × 1024 to 16384 keys, fp8": Case([*UNEVEN] * 2, cache=torch.float8_e4m3fn),
}
PREFILL = {
    "4 × 2048 queries after 4096 keys, pages of 16": Case([6144] * 4, 2048),
    "the same in pages of 128": Case([6144] * 4, 2048, page_size=128),
    "the same in pages of 16, head 256": Case([6144] * 4, 2048, head_dim=256),
    "the same in pages of 16, fp8": Case([6144] * 4, 2048, cache=torch.float8_e4m3fn),
    "the same in pages of 1": Case([6144] * 4, 2048, page_size=1),
    "16 × 512 queries after 1001 keys, pages of 16": Case([1513] * 16, 512),
}
CONFIGS = {
    "splits": kernels.DecodeConfig(32, even=False),
    **{
        f"{keys} keys, {stages} stages": kernels.DecodeConfig(keys, stages, even=True)
        for keys, stages in ((32, 3), (32, 2), (16, 3), (16, 4))
    },
    "32 keys, 3 warps": kernels.DecodeConfig(32, even=True, warps=3),
}


def paged_problem(case: Case) -> tuple[torch.Tensor, ...]:
    """Queries of (batch, queries, heads, head size) in bf16, the caches with shuffled pages, the table and lengths."""
    needs = [-(-length // case.page_size) for length in case.lengths]
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    shuffled = torch.randperm(sum(needs), dtype=torch.int32, device="cuda").split(needs)
    return (
        random(len(needs), case.queries, KV_HEADS * GROUP, case.head_dim),
        *random(2, sum(needs), case.page_size, KV_HEADS, case.head_dim).to(case.cache),
        torch.nn.utils.rnn.pad_sequence(list(shuffled), batch_first=True, padding_value=-1),
        torch.tensor(case.lengths, dtype=torch.int32, device="cuda"),
    )


def gathered(cache: Any, pages: Any, length: int) -> Any:
    """One sequence's keys or values in bf16, as (KV heads, tokens, head size)."""
    own = cache.view(torch.uint8)[pages[: -(-length // cache.shape[1])]].view(cache.dtype)
    return own.bfloat16().flatten(0, 1)[:length].transpose(0, 1)


def exact(q: Any, k_cache: Any, v_cache: Any, table: Any, lengths: Any) -> torch.Tensor:
    def attend(queries: Any, pages: Any, length: int) -> Any:
        k, v = (gathered(cache, pages, length).float() for cache in (k_cache, v_cache))
        grouped = queries.float().unflatten(1, (KV_HEADS, GROUP))
        scores = torch.einsum("qhgd,hkd->hgqk", grouped, k) * q.shape[3] ** -0.5
        seen = torch.ones(scores.shape[2:], dtype=torch.bool, device="cuda").tril(length - len(queries))
        return torch.einsum("hgqk,hkd->qhgd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v).flatten(1, 2)

    return torch.stack([*map(attend, q, table, lengths.tolist())])


def decode(name: str, case: Case, configs: dict[str, kernels.DecodeConfig | None]) -> Iterator[Result]:
    arguments = paged_problem(case)
    wanted, calls = exact(*arguments), []
    for label, config in configs.items():
        out = poisoned(*wanted.shape, dtype=torch.bfloat16)
        calls.append(functools.partial(kernels.decode_attention, *arguments, out=out, config=config))
        check(f"{name}{label}", calls[-1](), wanted)
    read = sum(case.lengths) * 2 * KV_HEADS * case.head_dim * case.cache.itemsize
    source, destination = torch.randn(2, read // 4, dtype=torch.bfloat16, device="cuda")
    *ours, copy = gpu_seconds(*calls, lambda: torch.neg(source, out=destination))
    for label, seconds in zip(configs, ours, strict=True):
        yield Result(f"decode, {name}{label}", "copy", seconds, copy, read / 1e12, "TB/s")


def prefill(name: str, case: Case) -> Result:
    """The sequences have one length, so that dense attention can do the same work."""
    q, k_cache, v_cache, table, lengths = arguments = paged_problem(case)
    offsets = torch.arange(len(q) + 1, dtype=torch.int32, device="cuda") * case.queries
    out, keys = poisoned(*q.shape, dtype=q.dtype), case.lengths[0]
    packed = q.flatten(0, 1), k_cache, v_cache, table, offsets, lengths
    ours = functools.partial(kernels.prefill_attention, *packed, out=out.flatten(0, 1))
    ours()
    check(name, out, exact(*arguments))
    k, v = (torch.stack([gathered(cache, pages, keys) for pages in table]) for cache in (k_cache, v_cache))
    by_head = q.transpose(1, 2).contiguous()
    dense = functools.partial(kernels.attention, by_head, k, v, causal=True, out=torch.empty_like(by_head))
    work = 4 * q.numel() * (keys - (case.queries - 1) / 2)
    return Result(f"prefill, {name}", "our dense attention", *gpu_seconds(ours, dense), work / 1e12, "TFLOP/s")


def run() -> Iterator[Result]:
    for name, case in DECODE.items():
        yield from decode(name, case, {"": None})
    for name, case in PREFILL.items():
        yield prefill(name, case)


if __name__ == "__main__":
    for swept in ("16 × 1024 to 16384 keys", "32 × 1024 to 16384 keys, fp8"):
        for result in decode(swept, DECODE[swept], {f", {label}": config for label, config in CONFIGS.items()}):
            print(result, flush=True)
