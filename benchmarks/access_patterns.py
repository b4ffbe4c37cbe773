"""One warp's access to shared and global memory, by every instruction and width, in regular and random patterns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

import ctm_py as ctm
import cute_py as cute
from cute_py.jobs import HostArray, aligned, aligned_zeros

_BYTES = 1 << 15
_LANE = np.arange(32)
_IDLE = -1
_TYPES = {1: "u8", 2: "u16", 4: "u32", 8: "v2.u32", 16: "v4.u32"}


def _registers(count: int) -> str:
    return "{" + ", ".join("abcd"[: max(count, 1)]) + "}"


def _plain(width: int) -> str:
    form, data = _TYPES[width], _registers(width // 4)
    return f"""@on ld.global.{form} {data}, [far]; @on st.shared.{form} [near], {data}; bar.sync 0;
        @on ld.shared.{form} {data}, [near]; @on st.global.{form} [far], {data};"""


def _matrices(count: int) -> str:
    form, data = f"sync.aligned.m8n8.x{count}.shared.b16", _registers(count)
    return f"stmatrix.{form} [near], {data}; bar.sync 0; ldmatrix.{form} {data}, [near];"


def _copy(width: int) -> str:
    return f"@on cp.async.{'cg' if width == 16 else 'ca'}.shared.global [near], [far], {width}; cp.async.wait_all;"


_ATOMIC = "@on atom.shared.add.u32 a, [near], b; @on atom.global.add.u32 c, [far], d;"

# The bytes of each lane, and the PTX.
INSTRUCTIONS = {f"ld and st of {width} bytes": (width, _plain(width)) for width in _TYPES}
INSTRUCTIONS |= {f"ldmatrix and stmatrix x{count}": (16, _matrices(count)) for count in (1, 2, 4)}
INSTRUCTIONS |= {f"cp.async of {width} bytes": (width, _copy(width)) for width in (4, 8, 16)}
INSTRUCTIONS["atom of 4 bytes"] = 4, _ATOMIC


@ctm.kernel(block=32)
def access(places: cute.Tensor, memory: cute.TensorMut, out: cute.TensorMut, ptx: ctm.Const) -> None:
    lane, tile = ctm.thread.index_1d(), cute.shared_tensor(ctm.Uint8, _BYTES)
    text = f"""{{ .reg .pred on; .reg .b32 a, b, c, d, near; .reg .b64 far;
        setp.ge.s32 on, $1, 0; add.u32 near, $2, $1; cvt.u64.u32 far, $1; add.u64 far, far, $3;
        mov.b32 a, $1; add.u32 b, a, 1; add.u32 c, a, 2; add.u32 d, a, 3; {ptx}
        lop3.b32 a, a, b, c, 0x96; xor.b32 $0, a, d; }}"""
    out[lane] = ctm.inline_ptx(text, places[lane], tile.pointer, memory.pointer, returns=ctm.Int32)


def patterns(width: int, every_lane: bool, randoms: int) -> Iterator[tuple[str, HostArray]]:
    """Each lane's index, in units of its width. A lane that takes no part has a negative one."""
    line, random = 128 // width, np.random.RandomState(width)
    for stride in dict.fromkeys((0, 1, 2, 3, line // 2, line, line + 1)):
        yield f"stride {stride}", _LANE * stride
    yield "shifted by one", _LANE + 1
    for name, index in {"pairs": _LANE // 2, "quads": _LANE // 4, "eights": _LANE // 8, "halves": _LANE % 16}.items():
        yield f"{name} share", index
        yield f"{name} share, in one bank", index * line
    yield "alternate lanes share", _LANE // 4 * 2 + _LANE % 2
    yield "pairs share, then alternate lanes", np.where(_LANE < 16, _LANE // 2, _LANE // 4 * 2 + _LANE % 2)
    yield "pairs share in the first half", np.where(_LANE < 16, _LANE // 2, _LANE)
    yield "quarters share", _LANE % 8
    yield "halves interleaved", _LANE % 16 * 2 + _LANE // 16
    if not every_lane:
        for name, on in {"one lane": _LANE == 5, "8 lanes": _LANE < 8, "16 lanes": _LANE < 16}.items():
            yield name, np.where(on, _LANE, _IDLE)
        yield "even lanes", np.where(_LANE % 2 == 0, _LANE // 2, _IDLE)
        yield "a lane of each quad", np.where(_LANE % 4 == 0, _LANE // 4, _IDLE)
        yield "one lane of each quarter", np.where(_LANE % 8 == 0, _LANE // 8, _IDLE)
        yield "8 lanes in one bank", np.where(_LANE < 8, _LANE * line, _IDLE)
    for number in range(randoms):
        index = random.randint(0, line * (1, 2, 4, 16)[number % 4], 32)
        index = index[(_LANE, _LANE & ~1, _LANE & ~2)[number % 3]]
        yield (
            f"random {number}",
            np.where(every_lane | (random.rand(32) < (1, 1, 1, 0.7, 0.3)[number % 5]), index, _IDLE),
        )


def launches(one_by_one: bool = False) -> Iterator[tuple[str, str, Callable[..., object]]]:
    """The instruction, the patterns, and a call that takes a launch's options. Each pattern has a block."""
    for instruction, (width, ptx) in INSTRUCTIONS.items():
        randoms = 30 if width > 4 and ptx == _plain(width) else 6
        batches: dict[str, list[HostArray]] = {}
        for pattern, index in patterns(width, "matrix" in ptx, randoms):
            kind = "random patterns" if pattern.startswith("random") else "regular patterns"
            batches.setdefault(pattern if one_by_one else kind, []).append(index)
        for name, indices in batches.items():
            places = aligned((np.concatenate(indices) * width).astype(np.int32))
            arguments = places, aligned_zeros(_BYTES, np.uint8), aligned_zeros(places.size, np.int32), ptx
            yield instruction, name, functools.partial(access.launch, *arguments, grid=len(indices))
