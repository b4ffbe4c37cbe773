"""Times launches on the GPU, and leaves the tensors as they were."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence

from ...errors import LaunchError
from ...interop.arrays import ArrayView
from ...interop.driver import Device, call, cuda, owned
from .gpu import PreparedLaunch

_ROUNDS = 5
_ROUND_MILLISECONDS = 1.0
_MOST_LAUNCHES_PER_ROUND = 50


@contextlib.contextmanager
def _restored(views: Sequence[ArrayView], stream: int) -> Iterator[Callable[[], None]]:
    """Gives a function that puts the views' bytes back as they are now, and calls it at the end."""
    saved: list[tuple[int, int, object]] = []

    def restore() -> None:
        for start, size, backup in saved:
            call("cuMemcpyAsync", start, backup, size, stream)

    try:
        for start, end in (view.byte_range() for view in views if view.size):
            saved.append((start, end - start, call("cuMemAlloc", end - start)))
            call("cuMemcpyAsync", saved[-1][2], start, end - start, stream)
        try:
            yield restore
        finally:
            restore()
            call("cuStreamSynchronize", stream)
    finally:
        for _, _, backup in saved:
            cuda().cuMemFree(backup)


def _graph_of(launch: PreparedLaunch, count: int, cleanup: contextlib.ExitStack) -> object:
    """Replaying a graph keeps the host's launch rate out of a short kernel's time."""
    with owned("cuStreamCreate", "cuStreamDestroy", int(cuda().CUstream_flags.CU_STREAM_NON_BLOCKING)) as stream:
        call("cuStreamBeginCapture", stream, cuda().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            for _ in range(count):
                launch.enqueue(int(stream))
        finally:
            graph = call("cuStreamEndCapture", stream)
    cleanup.callback(cuda().cuGraphDestroy, graph)
    return cleanup.enter_context(owned("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0))


def time_launches(
    launches: Sequence[PreparedLaunch], written: Sequence[ArrayView], gpu: Device, stream: int
) -> list[float]:
    """The median seconds of each launch over interleaved rounds. Each round starts from the caller's values."""
    with gpu.current(), contextlib.ExitStack() as cleanup:
        if int(call("cuStreamIsCapturing", stream)):
            raise LaunchError("a kernel cannot be tuned while a CUDA graph is captured. Launch it once beforehand.")
        start, end = (cleanup.enter_context(owned("cuEventCreate", "cuEventDestroy", 0)) for _ in range(2))
        restore = cleanup.enter_context(_restored(written, stream))

        def milliseconds(graph: object) -> float:
            restore()
            call("cuEventRecord", start, stream)
            call("cuGraphLaunch", graph, stream)
            call("cuEventRecord", end, stream)
            call("cuEventSynchronize", end)
            return float(call("cuEventElapsedTime", start, end))

        single = _graph_of(launches[0], 1, cleanup)
        once = min(milliseconds(single) for _ in range(2))
        count = max(1, min(_MOST_LAUNCHES_PER_ROUND, int(_ROUND_MILLISECONDS / once)))
        graphs = [_graph_of(launch, count, cleanup) for launch in launches]
        rounds = [[milliseconds(graph) for graph in graphs] for _ in range(_ROUNDS + 1)]
    return [statistics.median(times) / count / 1e3 for times in zip(*rounds[1:], strict=True)]
