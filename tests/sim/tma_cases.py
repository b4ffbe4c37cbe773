"""Kernels for TMA's other modes, for tensor maps that a kernel changes, and for registers of 128 bits."""

import numpy as np
from sim.collective_cases import BARRIER, DRAIN, LOAD, START, expect, words
from sim.harness import Kernel, Map, copy_words, registers, wait

SHOWN = 8192  # bytes of shared memory
RELEASE = "fence.proxy.tensormap::generic.release.gpu;"
ACQUIRE = "fence.proxy.tensormap::generic.acquire.gpu [%a3], 128;"


def numbered(shape, dtype=np.uint16):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def _moves(coordinates, offsets=()):
    moves = [f"mov.b32 %r{index}, {each};" for index, each in enumerate(coordinates)]
    return "".join([*moves, *(f"mov.b16 %h{index}, {each};" for index, each in enumerate(offsets))])


def load(source, box, coordinates, size, mode="tile", offsets=(), swizzle=0, target="sm_90a", **changes):
    """Loads `size` bytes, and shows shared memory. `coordinates` and `changes` start at the fastest axis."""
    given = f", {{{', '.join(f'%h{index}' for index in range(len(offsets)))}}}" * bool(offsets)
    body = f"""{START} {copy_words(1, SHOWN, 32, True)} {_moves(coordinates, offsets)} {expect(size)}
        @%p7 cp.async.bulk.tensor.{source.ndim}d.{LOAD}.{mode} [%s], [%a2, {registers(0, len(coordinates))}],
            [{BARRIER}]{given}; {wait(BARRIER)} {copy_words(1, SHOWN, 32, False)}"""
    shown = np.full(SHOWN, 0xAB, np.uint8)
    return Kernel(body, [source, shown, Map(0, box, swizzle, None, changes)], target=target)


def store(shape, box, coordinates, mode, target="sm_90a", **changes):
    body = f"""{copy_words(1, SHOWN, 32, True)} {_moves(coordinates)} setp.eq.u32 %p7, %t, 0;
        @%p7 cp.async.bulk.tensor.{len(shape)}d.global.shared::cta.{mode}.bulk_group
            [%a2, {registers(0, len(coordinates))}], [%s]; {DRAIN}"""
    return Kernel(
        body, [np.zeros(shape, np.uint16), numbered(SHOWN // 2), Map(0, box, 0, None, changes)], target=target
    )


def im2col(shape, pixels, coordinates, offsets, corners, steps=(), swizzle=0):
    options = {"corners": corners, "element_strides": steps, "swizzle": swizzle}
    return load(numbered(shape), (pixels, 16), coordinates, 32 * pixels, "im2col", offsets, **options)


def tf32():
    """Random bits, ties, the largest numbers and subnormal ones."""
    bits = words(8, 32).copy()
    bits[1], bits[2], bits[3] = bits[1] & 0xFFFFE000 | 0x1000, bits[2] | 0x7F7FF000, bits[3] & 0x807FFFFF
    bits[4, :8] |= 0x7F800000
    bits[4, 8:12] = 0x7F800000, 0xFF800000, 0x7F800001, 0x80000000
    return load(bits.view(np.float32), (8, 32), (0, 0), 1024, type="tf32")


def changed_map(space):
    """Turns a map of the first array into one of the second, which differs in every way, and loads with it."""
    place = "[%s+16384]" if space == "shared::cta" else "[%a3]"
    changes = [("global_address", 64, "%a2"), ("rank", 32, 2), ("elemtype", 32, 7), ("swizzle_mode", 32, 1)]
    changes += [("fill_mode", 32, 1), ("interleave_layout", 32, 0)]
    for name, bits, values in (
        ("global_dim", 32, (24, 5, 3)),
        ("global_stride", 64, (96, 480)),
        ("box_dim", 32, (8, 4, 2)),
        ("element_stride", 32, (1, 2, 1)),
    ):
        changes += [(name, bits, f"{axis}, {value}") for axis, value in enumerate(values)]
    edits = "".join(
        f"@%p7 tensormap.replace.tile.{name}.{space}.b1024.b{bits} {place}, {to};" for name, bits, to in changes
    )
    copy = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
    body = f"""{START} {copy_words(1, SHOWN, 32, True)} mad.wide.u32 %d0, %t, 4, %a4; ld.b32 %r9, [%d0];
        mad.lo.u32 %r8, %t, 4, %s; st.{space}.b32 {"[%o3]" if space == "global" else "[%r8+16384]"}, %r9;
        bar.warp.sync -1; {edits} {RELEASE if space == "global" else f"bar.warp.sync -1; {copy} [%a3], {place}, 128;"}
        {ACQUIRE} {_moves((8, 3, 1))} {expect(128)}
        @%p7 cp.async.bulk.tensor.3d.{LOAD} [%s], [%a3, {registers(0, 3)}], [{BARRIER}];
        {wait(BARRIER)} {copy_words(1, SHOWN, 32, False)} st.global.b32 [%o3], 0;"""
    arrays = [numbered((8, 64)), np.zeros(SHOWN, np.uint8), numbered((3, 5, 24), np.float32), np.zeros(32, np.uint32)]
    return Kernel(body, [*arrays, Map(0, (8, 64), 128)])


def wide_registers():
    body = """{ .reg .b128 x, y, z; mad.wide.u32 %d0, %t, 16, %a0; mad.wide.u32 %d1, %t, 16, %a1;
        ld.global.b128 x, [%d0]; mov.b128 y, x; mov.b128 {%d2, %d3}, y; mov.b128 z, {%d3, %d2};
        st.global.b128 [%d1], z; mad.lo.u32 %r0, %t, 16, %s; st.shared.b128 [%r0], x;
        atom.shared.exch.b128 y, [%r0], z; st.global.b128 [%d1+512], y;
        and.b32 %r1, %t, 1; cvt.u64.u32 %d4, %r1; xor.b64 %d3, %d3, %d4; mov.b128 y, {%d2, %d3};
        atom.global.cas.b128 y, [%d0], y, z; st.global.b128 [%d1+1024], y; }"""
    return Kernel(body, [words(32, 4), np.zeros((3, 32, 4), np.uint32)])


_SAME = (-1, -1), (-1, -1)  # the corners of a 3 × 3 filter with a padding of 1
CASES = {
    "im2col of rank 3": lambda: im2col((3, 10, 32), 40, (16, 4, 0), (1,), ((-2,), (-1,))),
    "im2col of rank 4": lambda: im2col((2, 6, 5, 24), 64, (16, 2, 1, 0), (2, 1), _SAME, swizzle=32),
    "im2col of rank 5": lambda: im2col((2, 3, 4, 5, 16), 128, (0, 0, -1, 1, 0), (1, 0, 1), ((0, -1, 0), (-1, 1, -1))),
    "im2col with strides": lambda: im2col((3, 9, 8, 16), 48, (0, 3, 1, 0), (1, 2), _SAME, (1, 2, 2, 1)),
    "im2col off its strides": lambda: im2col((3, 9, 8, 16), 48, (0, 1, 0, 0), (0, 1), _SAME, (1, 3, 2, 1)),
    "im2col store": lambda: store((2, 4, 5, 16), (32, 16), (0, 3, 2, 0), "im2col_no_offs", corners=((0, 0), (0, 0))),
    "element strides": lambda: load(numbered((6, 20, 32)), (4, 7, 16), (8, 15, 1), 192, element_strides=(1, 3, 2)),
    "NaN fill of f16": lambda: load(numbered((4, 16), np.float16), (8, 32), (0, -1), 512, nan_fill=True),
    "NaN fill of f32": lambda: load(numbered((4, 16), np.float32), (8, 16), (4, 0), 512, nan_fill=True, shape=(13, 4)),
    "NaN fill of f64": lambda: load(numbered((4, 8), np.float64), (8, 8), (4, 0), 512, nan_fill=True),
    "tf32 rounds": tf32,
    "a map changed in global memory": lambda: changed_map("global"),
    "a map changed in shared memory": lambda: changed_map("shared::cta"),
    "128-bit registers": wide_registers,
}
