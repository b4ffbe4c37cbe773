"""`python -m benchmarks.counters`: the profiler's sectors, wavefronts and bank conflicts beside ncu's, on a Hopper."""

from __future__ import annotations

import argparse
import csv
import functools
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import ctm_py as ctm
import cute_py as cute
import cute_sim
from cute_ir.toolchain.tools import find_tool
from cute_py import kernels
from cute_py.jobs import RandomInput, aligned_zeros
from cute_sim.profiling.counts import KernelProfile

from . import access_patterns

Launch = tuple[str, str, Callable[..., object]]

_WAVEFRONTS, _CONFLICTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared", "l1tex__data_bank_conflicts_pipe_lsu_mem_shared"
_SECTORS = "l1tex__t_sectors_pipe_lsu_mem_global"
_LOADS, _STORES = ("ld.", "ldmatrix"), ("st.", "stmatrix")
# Each of ncu's counters, with the operations and the count that stand for it.
METRICS = {
    f"{_SECTORS}_op_ld.sum": ((*_LOADS, "cp.async"), "sectors"),
    f"{_SECTORS}_op_st.sum": (_STORES, "sectors"),
    f"{_SECTORS}_op_atom.sum": (("atom",), "sectors"),
    f"{_WAVEFRONTS}_op_ld.sum": (_LOADS, "wavefronts"),
    f"{_WAVEFRONTS}_op_st.sum": (_STORES, "wavefronts"),
    f"{_WAVEFRONTS}_op_atom.sum": (("atom",), "wavefronts"),
    f"{_CONFLICTS}_op_ld.sum": (_LOADS, "conflicts"),
    f"{_CONFLICTS}_op_st.sum": (_STORES, "conflicts"),
}
_BY_COLUMNS = cute.TiledCopy((8, 16), (4, 1))


@ctm.kernel(block=128)
def plain_transpose(x: cute.Tensor, y: cute.TensorMut) -> None:
    at, tile = (ctm.block.index(), 0), cute.shared_tensor(x.dtype, cute.Layout((32, 64), (64, 1)))
    cute.cooperative_copy(x.local_tile(tile.shape, at), tile)
    ctm.block.sync()
    _BY_COLUMNS.copy(tile, y.T.local_tile(tile.shape, at))


def whole_kernels() -> Iterator[Launch]:
    """One launch each. Every array is aligned as a GPU's, since a launch on the GPU keeps the host's alignment."""
    random = RandomInput()
    x, rows, q = random((200, 328), "bf16"), random((5, 4096), "bf16"), random((1, 1, 200, 128), "bf16")
    mma_sync = kernels.GemmConfig((128, 128, 64), (1, 1), mma_sync=True)
    calls = {
        "elementwise": (kernels.elementwise, (kernels.silu, x), x.shape, {}),
        "transpose": (kernels.transpose, (x,), x.shape[::-1], {}),
        "softmax": (kernels.softmax, (rows,), rows.shape, {}),
        "rmsnorm": (kernels.rmsnorm, (rows, random(4096, "bf16")), rows.shape, {}),
        "gemm by wgmma": (kernels.gemm, (x, x.T), (200, 200), {"config": kernels.GemmConfig()}),
        "gemm by mma.sync": (kernels.gemm, (x, x.T), (200, 200), {"config": mma_sync}),
        "attention by wgmma": (kernels.attention, (q, q, q), q.shape, {}),
        "attention by mma.sync": (kernels.attention, (q, q, q), q.shape, {"mma": "mma.sync"}),
    }
    for name, (function, arguments, shape, options) in calls.items():
        yield name, "", functools.partial(function, *arguments, out=aligned_zeros(shape, x.dtype), **options)
    for dtype in ("f32", "f16"):
        tensors = random((100, 64), dtype), random((64, 100), dtype)
        yield f"transpose of {dtype} with no swizzle", "", functools.partial(plain_transpose.launch, *tensors, grid=4)


def launches(one_by_one: bool) -> list[Launch]:
    return [*access_patterns.launches(one_by_one), *whole_kernels()]


def measure(one_by_one: bool) -> str:
    """ncu's report."""
    ncu = find_tool("ncu")
    if ncu is None or ctm.gpu_target() != "sm_90a":
        raise SystemExit("This needs a Hopper, and Nsight Compute's `ncu` on the PATH.")
    options = ["--clock-control", "none", "--cache-control", "none"]
    options += ["--csv", "--page", "raw", "--print-units", "base", "--metrics", ",".join(METRICS)]
    program = [sys.executable, "-m", __spec__.name, "--launch", *["--each"] * one_by_one]
    done = subprocess.run([ncu, *options, *program], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"ncu failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def _parsed(report: str) -> list[dict[str, int]]:
    _units, *rows = csv.DictReader(line for line in report.splitlines() if line.startswith('"'))
    return [{metric: int(float(row[metric].replace(",", ""))) for metric in METRICS} for row in rows]


def _simulated(call: Callable[..., object]) -> KernelProfile:
    profile = cute_sim.Profile()
    call(arch="sm_90a", device="sim", simulator={"profile": profile, "check": False, "multiprocessors": 132})
    (kernel,) = profile.kernels
    return kernel


def _differences(call: Callable[..., object], measured: dict[str, int]) -> list[str]:
    kernel, found = _simulated(call), []
    for metric, (operations, count) in METRICS.items():
        ours = sum(getattr(kernel.total(operation), count) for operation in operations)
        if ours != measured[metric]:
            found.append(f"{count} of {operations[0].rstrip('.')}: {ours}, and by ncu {measured[metric]}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counters", description=__doc__)
    parser.add_argument("--report", type=Path, metavar="FILE", help="compare with this report, or save ncu's there")
    parser.add_argument("--each", action="store_true", help="launch each pattern alone, which takes minutes")
    parser.add_argument("--launch", action="store_true", help="only launch the kernels, as ncu needs")
    options = parser.parse_args()
    if options.launch:
        for _, _, call in launches(options.each):
            call(device="gpu")
        return
    is_saved = options.report is not None and options.report.exists()
    report = options.report.read_text() if is_saved else measure(options.each)
    if options.report and not is_saved:
        options.report.write_text(report)
    pairs = zip(launches(options.each), _parsed(report), strict=True)
    for name, group in itertools.groupby(pairs, lambda pair: pair[0][0]):
        results = [(pattern, _differences(call, measured)) for (_, pattern, call), measured in group]
        print(f"{name}: all {len(METRICS)} counters agree in {sum(not each for _, each in results)} of {len(results)}")
        for pattern, differences in results:
            if differences:
                print(f"  {pattern}{': ' * bool(pattern)}{'; '.join(differences)}", flush=True)


if __name__ == "__main__":
    main()
