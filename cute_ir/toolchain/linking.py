"""Links a kernel's PTX with device functions that another compiler made, through nvJitLink."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import KernelError
from ..targets import Target


def is_ptx(code: bytes) -> bool:
    return re.search(rb"^[ \t]*\.version\s+\d", code, re.MULTILINE) is not None


def nvjitlink() -> Any:
    try:
        from cuda.bindings import nvjitlink as api

        api.version()
    except (ImportError, RuntimeError):
        raise KernelError(
            "calling external code needs nvJitLink", remedy="Run `pip install 'cute-py[link]'`."
        ) from None
    return api


def _fetch(handle: int, what: str) -> bytes:
    buffer = bytearray(getattr(nvjitlink(), f"get_{what}_size")(handle))
    getattr(nvjitlink(), f"get_{what}")(handle, buffer)
    return bytes(buffer)


@contextlib.contextmanager
def _linked(inputs: Sequence[bytes], target: Target, *options: str) -> Iterator[int]:
    api = nvjitlink()
    all_options = [f"-arch={target}", *options, *["-lto"] * (not all(map(is_ptx, inputs)))]
    handle = api.create(len(all_options), all_options)
    try:
        try:
            for index, code in enumerate(inputs):
                kind, data = (api.InputType.PTX, code + b"\0") if is_ptx(code) else (api.InputType.ANY, code)
                api.add_data(handle, kind, data, len(data), f"input {index}")
            api.complete(handle)
        except api.nvJitLinkError as error:
            log = _fetch(handle, "error_log").decode(errors="replace").strip("\0 \n")
            raise KernelError(
                f"the external code does not link: {log.splitlines()[0] if log else error}",
                remedy=f'Declare it extern "C" __device__, and build it with -rdc=true for {target} or older.',
            ) from None
        yield handle
    finally:
        api.destroy(handle)


def link(ptx: str, libraries: Sequence[bytes], target: Target) -> tuple[bytes, str]:
    """The cubin, and the linker's log."""
    with _linked([ptx.encode(), *libraries], target, "-lineinfo", "-verbose") as handle:
        return _fetch(handle, "linked_cubin"), _fetch(handle, "info_log").decode(errors="replace")


def with_definitions(ptx: str, libraries: Sequence[bytes]) -> str:
    """One PTX text for the simulator, in which the functions of the PTX libraries replace their declarations."""
    for library in filter(is_ptx, libraries):
        body = re.sub(r"^[ \t]*\.(version|target|address_size|loc|file)\b.*$", "", library.decode(), flags=re.MULTILINE)
        for name in re.findall(r"^(?:\.visible|\.weak)\s+\.func\s*+(?:\([^)]*\))?\s*([\w$]+)", body, re.MULTILINE):
            ptx = re.sub(rf"\.extern\s+\.func\s*+(\([^)]*\))?\s*{re.escape(name)}\s*\([^)]*\)\s*;", "", ptx)
        header, end, rest = ptx.partition(".address_size 64")
        ptx = f"{header}{end}\n{body}\n{rest}"
    return ptx
