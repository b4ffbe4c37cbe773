"""Orders work on one stream with the work of the arrays' producers on theirs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from ...interop import dlpack
from ...interop.arrays import ArrayView, producer_stream
from ...interop.driver import Device, call, cuda, owned


def order(earlier: int, later: int) -> None:
    """What `later` gets from now on waits for what `earlier` has now."""
    with owned("cuEventCreate", "cuEventDestroy", int(cuda().CUevent_flags.CU_EVENT_DISABLE_TIMING)) as event:
        call("cuEventRecord", event, earlier)
        call("cuStreamWaitEvent", later, event, 0)


def _other_streams(views: list[ArrayView], stream: int) -> list[int]:
    own = stream or dlpack.LEGACY_DEFAULT_STREAM
    streams = dict.fromkeys(map(producer_stream, views))
    return [other for other in streams if other is not None and (other or dlpack.LEGACY_DEFAULT_STREAM) != own]


@contextlib.contextmanager
def among_producers(arguments: Iterable[Any], stream: int, gpu: Device, just_read: bool = False) -> Iterator[None]:
    """What `stream` gets inside runs after the producers' work so far, and before their later work.

    A view that was `just_read` through DLPack has been ordered then, for the stream that its producer was told.
    """
    views = [view for view in arguments if type(view) is ArrayView and view.device is not None]
    borrowed = {id(view.owner.array): view.owner for view in views if type(view.owner) is dlpack.Borrowed}
    others = _other_streams(views, stream)
    if not borrowed and not others:
        yield
        return
    with gpu.current():
        if int(call("cuStreamIsCapturing", stream)):  # nothing runs now, and a graph cannot wait for other streams
            borrowed, others = {}, []
        for owner in borrowed.values():
            if not just_read or owner.stream != stream:
                dlpack.export(owner.array, stream)
        for other in others:
            order(other, stream)
        yield
        for other in others:
            order(stream, other)
        if borrowed:  # DLPack has no way to tell the producer of pending work
            call("cuStreamSynchronize", stream)
