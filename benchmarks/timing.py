"""Checks a result, then times ours and its peers in interleaved rounds."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from .results import Result as Result

ROUNDS = 12
_ROUND_SECONDS = 0.004
_MOST_CALLS_PER_GRAPH = 200
_PAUSE = 2.5  # in rounds: the card's clock sags under a steady load, which would favour whoever runs first

Call = Callable[[], Any]
_capture_stream = functools.cache(torch.cuda.Stream)


def relative_error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(got.to(wanted.dtype) - wanted) / torch.linalg.vector_norm(wanted))


def check(name: str, got: torch.Tensor, wanted: torch.Tensor, tolerance: float | None = None) -> None:
    """`wanted` is in higher precision. By default the error may be one unit in the last place of `got`."""
    error = relative_error(got, wanted)
    if not error <= (tolerance or torch.finfo(got.dtype).eps):
        raise SystemExit(f"{name} is wrong: its relative error is {error:.3g}")


def poisoned(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.full(shape, float("nan"), dtype=dtype, device="cuda")


def _graph_of(call: Call, count: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        for _ in range(count):
            call()
        graph.capture_end()
    return graph


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(200_000)  # the graph is then queued before the first event fires
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def gpu_seconds(*calls: Call, rounds: int = ROUNDS, round_seconds: float = _ROUND_SECONDS) -> list[float]:
    """The median time of each call, by replay of a CUDA graph. The order of the calls turns round every round."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        for call in calls:
            call()
    torch.cuda.synchronize()
    once = min(map(_replay_seconds, [_graph_of(calls[0], 1)] * 2))
    count = max(2, min(_MOST_CALLS_PER_GRAPH, round(round_seconds / once)))
    graphs = list(enumerate(_graph_of(call, count) for call in calls))
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for index, graph in graphs:
            time.sleep(_PAUSE * round_seconds)
            samples[index].append(_replay_seconds(graph) / count)
        graphs.reverse()
    return [statistics.median(times[1:]) for times in samples]


def host_seconds(*calls: Call, count: int = 200, rounds: int = 100) -> list[float]:
    """The median time that each call keeps the host, with the GPU's queue far from full."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for times, call in zip(samples, calls, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                call()
            times.append((time.perf_counter() - start) / count)
    return [statistics.median(times[1:]) for times in samples]
