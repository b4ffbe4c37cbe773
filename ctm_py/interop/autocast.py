"""`torch.autocast` for host functions."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import Any

from .recorder import current_recorder


def _cast(value: Any) -> Any:
    """As for torch's own products, f64 stays. So does fp8, which only a deliberate choice makes."""
    torch = sys.modules["torch"]
    if not isinstance(value, torch.Tensor) or value.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return value
    kind = value.device.type
    is_on = kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind)
    return value.to(torch.get_autocast_dtype(kind)) if is_on else value


def autocast(
    places: Mapping[str, int | None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Converts the parameters in `places`, which has their positions. As in torch, a call with `out=` is left alone.

    Dynamo traces this too.
    """
    if not places or kwargs.get("out") is not None or not sys.modules["torch"]._C._is_any_autocast_enabled():
        return args, kwargs
    positions = list(places.values())
    cast = tuple([_cast(value) if position in positions else value for position, value in enumerate(args)])
    return cast, {name: _cast(value) if name in places else value for name, value in kwargs.items()}


def note_autocast(has_converted: bool) -> None:
    """A recording of the call is repeated only while autocast is as it is now, and never if that converted."""
    if (recorder := current_recorder.get()) is None:
        return
    torch = sys.modules["torch"]
    reads = [torch._C._is_any_autocast_enabled]
    if reads[0]():
        reads += [functools.partial(read, "cuda") for read in (torch.is_autocast_enabled, torch.get_autocast_dtype)]
    recorder.conditions |= {read: read() for read in reads}
    recorder.seen_by_autograd |= has_converted
