"""`gemm` beside cuBLAS, as `a @ b.T`."""

from __future__ import annotations

import itertools
import random
import runpy
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

import ctm_py as ctm
from cute_py.kernels import GemmConfig, gelu, gemm

from .timing import Result, check, gpu_seconds, poisoned

SHAPES = (
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (8192, 6144, 4096),
    (8192, 28672, 4096),
    (8192, 4096, 14336),
    (4000, 4104, 4008),
    (128, 14336, 4096),
    (512, 512, 32768),
)
OTHER_SHAPES = ((1, 8192, 8192), (16, 4096, 14336), (32, 6144, 4096), (256, 4096, 4096), (2048, 5120, 13824))
AWKWARD_SHAPES = ((703, 2048, 7744), (328, 12752, 5352), (2176, 2048, 8192), (512, 512, 32768))
_BEYOND_L2_BYTES, _MOST_WEIGHTS = 200 << 20, 200
_RANDOM_SHAPES, _SEED = 40, 2026  # no sweep for the model takes this seed


def random_shapes(count: int, seed: int) -> list[tuple[int, int, int]]:
    """Any number of rows up to 8,192, by weights whose sides are multiples of 64, or now and then only of 8."""
    chance, shapes = random.Random(seed), list[tuple[int, int, int]]()
    while len(shapes) < count:
        m = int(2 ** chance.uniform(1, 13)) if chance.random() < 0.7 else 2 ** chance.randint(0, 13)
        unit = chance.choice((8, 64, 128, 256, 512))
        n, k = (round(2 ** chance.uniform(9, 14.3) / unit) * unit for _ in range(2))
        if m * n * k < 2e11:
            shapes.append((m, n, k))
    return shapes


def operands(m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> tuple[torch.Tensor, ...]:
    a, b = (torch.randn(rows, k, device="cuda").to(dtype) for rows in (m, n))
    return a, b.T, poisoned(m, n, dtype=torch.bfloat16)


def _teraflop(m: int, n: int, k: int) -> tuple[float, str]:
    return 2 * m * n * k / 1e12, "TFLOP/s"


def plain(m: int, n: int, k: int) -> Result:
    a, b, out = operands(m, n, k)
    name = f"bf16 GEMM {m}×{n}×{k}"
    check(name, gemm(a, b, out=out), a.double() @ b.double())
    times = gpu_seconds(lambda: gemm(a, b, out=out), lambda: torch.mm(a, b, out=out))
    return Result(name, "cuBLAS", *times, *_teraflop(m, n, k))


def cold_copies(weight: torch.Tensor) -> list[torch.Tensor]:
    """So many that none is still in L2 when its turn comes again."""
    return [weight.clone() for _ in range(min(_BEYOND_L2_BYTES // weight.nbytes + 2, _MOST_WEIGHTS))]


def cold(m: int, n: int, k: int) -> Result:
    a, b, out = operands(m, n, k)
    name = f"bf16 GEMM {m}×{n}×{k}, cold weights"
    check(name, gemm(a, b, out=out), a.double() @ b.double())
    ours, peers = itertools.cycle(cold_copies(b)), itertools.cycle(cold_copies(b))
    times = gpu_seconds(
        lambda: gemm(a, next(ours), out=out), lambda: torch.mm(a, next(peers), out=out), rounds=4, round_seconds=0.002
    )
    return Result(name, "cuBLAS", *times, *_teraflop(m, n, k))


def changing_rows(n: int, k: int) -> Result:
    """Counts the kernels for 80 row counts from 1 to 4,096, and times every fifth."""
    rows = sorted({*range(1, 17), *(round(16 * 256 ** (step / 64)) for step in range(1, 65))})
    a, b, out = operands(rows[-1], n, k)
    kernels = {kernel.cubin for m in rows for kernel in ctm.kernels_of(gemm, a[:m], b, out=out[:m])}
    name = f"bf16 GEMM on {len(rows)} row counts by one cold weight of {n}×{k}, in {len(kernels)} builds"
    return _mean(name, [cold(m, n, k) for m in rows[4::5]])


def with_mma_sync(size: int, config: GemmConfig) -> Result:
    """The kernel of sm_120a and of sm_80 to sm_89, on whichever card this is."""
    a, b, out = operands(size, size, size)
    loads = "cp.async" if config.cp_async else "TMA"
    name = f"bf16 GEMM {size}×{size}×{size}, mma.sync and {loads}, tiles of {'×'.join(map(str, config.tile))}"
    check(name, gemm(a, b, out=out, config=config), a.double() @ b.double())
    times = gpu_seconds(lambda: gemm(a, b, out=out, config=config), lambda: torch.mm(a, b, out=out))
    return Result(name, "cuBLAS", *times, *_teraflop(size, size, size))


def bias_and_gelu(m: int, n: int, k: int) -> Result:
    a, b, out = operands(m, n, k)
    bias = torch.randn(n, device="cuda").bfloat16()
    name = f"bias and GELU fused, {m}×{n}×{k}"

    def fused() -> torch.Tensor:
        return gemm(a, b, lambda total, shift: gelu(total + shift), bias, out=out)

    check(name, fused(), torch.nn.functional.gelu(a.double() @ b.double() + bias, approximate="tanh"))
    return Result(name, "our plain GEMM", *gpu_seconds(fused, lambda: gemm(a, b, out=out)), *_teraflop(m, n, k))


def tutorial(m: int, n: int, k: int) -> Result:
    """A user's GEMM over `cute.Mainloop`, beside the library's with the same epilogue."""
    kernel = runpy.run_path(str(Path(__file__).parents[1] / "examples/09_persistent_gemm.py"))["linear_relu"]
    a, b, out = operands(m, n, k)
    weight, bias = b.T, torch.randn(n, device="cuda").bfloat16()
    name = f"the tutorial's GEMM with bias and ReLU, {m}×{n}×{k}"
    kernel.launch(a, weight, bias, out)
    check(name, out, (a.double() @ b.double() + bias).relu())
    times = gpu_seconds(
        lambda: kernel.launch(a, weight, bias, out),
        lambda: gemm(a, b, lambda acc, shift: max(acc + shift, 0), bias, out=out),
    )
    return Result(name, "our gemm", *times, *_teraflop(m, n, k))


def fp8(size: int, fast: bool) -> Result:
    a, b, out = operands(size, size, size, torch.float8_e4m3fn)
    a_scale, b_scale = (torch.tensor(value, device="cuda") for value in (0.5, 0.75))
    name = f"fp8 GEMM {size}×{size}×{size}{', fast accumulation' * fast}"

    def ours() -> torch.Tensor:
        return gemm(a, b, lambda total, x, y: total * (x * y), a_scale, b_scale, out=out, fast_accumulation=fast)

    def peer() -> torch.Tensor:
        return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=out.dtype, use_fast_accum=fast, out=out)

    check(name, ours(), a.double() @ b.double() * 0.375)
    return Result(name, "torch._scaled_mm", *gpu_seconds(ours, peer), *_teraflop(size, size, size))


def _mean(name: str, results: list[Result]) -> Result:
    means = (statistics.geometric_mean(getattr(r, time) for r in results) for time in ("seconds", "peer_seconds"))
    return Result(name, "cuBLAS", *means)


def run() -> Iterator[Result]:
    results = [plain(*shape) for shape in SHAPES]
    yield from results
    yield _mean("bf16 GEMM, geometric mean of these", results)
    yield from (plain(*shape) for shape in OTHER_SHAPES)
    results = sorted((plain(*shape) for shape in random_shapes(_RANDOM_SHAPES, _SEED)), key=lambda r: r.ratio)
    yield _mean(f"bf16 GEMM, geometric mean of {len(results)} random shapes", results)
    yield from (replace(result, name=f"{result.name}, among their slowest three") for result in results[:3])
    yield from (cold(*shape) for shape in AWKWARD_SHAPES)
    results = sorted((cold(*shape) for shape in random_shapes(_RANDOM_SHAPES, _SEED)), key=lambda r: r.ratio)
    yield _mean(f"bf16 GEMM, geometric mean of {len(results)} random shapes, cold weights", results)
    yield replace(results[0], name=f"{results[0].name}, their slowest")
    yield changing_rows(4096, 4096)
    yield bias_and_gelu(8192, 6144, 4096)
    yield from (tutorial(*shape) for shape in SHAPES[1:5])
    yield fp8(8192, fast=False)
    yield fp8(8192, fast=True)
    yield with_mma_sync(4096, GemmConfig((128, 128, 32), (1, 1), mma_sync=True))
    yield with_mma_sync(4096, GemmConfig((128, 128, 64), (1, 1), cp_async=True))
    if ctm.gpu_target() == "sm_90a":
        yield with_mma_sync(4096, GemmConfig(mma_sync=True))


def against_bundle(folder: Path) -> Iterator[Result]:
    """For a bundle of `cute-build gemm --backend cutlass-mlir`, on a machine that need not have that compiler."""
    bundled = ctm.load(folder, "gemm")

    def compare(size: int) -> Result:
        a, b, out = operands(size, size, size)
        name = f"bf16 GEMM {size}×{size}×{size}, {bundled.manifest.backend} backend"
        bundled.launch(a, b, out)
        check(name, out, a.double() @ b.double())
        times = gpu_seconds(lambda: bundled.launch(a, b, out), lambda: gemm(a, b, out=out))
        return Result(name, "llvm backend", *times, *_teraflop(size, size, size))

    yield from map(compare, (4096, 8192))
