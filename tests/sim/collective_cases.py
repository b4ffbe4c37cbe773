"""Kernels for Hopper's warp, memory, copy and matrix instructions. Matrices hold small integers, so sums are exact."""

import ml_dtypes
import numpy as np
from sim.harness import Kernel, Map, copy_words, load_rows, registers, store_rows, wait

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
    "s32": np.int32,
}
BARRIER = "%s+32000"
START = f"""setp.eq.u32 %p7, %t, 0; @%p7 mbarrier.init.shared::cta.b64 [{BARRIER}], 1;
    fence.mbarrier_init.release.cluster; bar.sync 0;"""
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
LOAD = "shared::cluster.global.mbarrier::complete_tx::bytes"
DRAIN = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"


def words(*shape):
    return np.frombuffer(np.random.RandomState(sum(shape)).bytes(4 * int(np.prod(shape))), np.uint32).reshape(shape)


def small(name, count, seed=0):
    """`count` words of small integers of a type."""
    items = 4 * count // np.dtype(DTYPES[name]).itemsize
    return np.random.RandomState(seed).randint(-3, 4, items).astype(DTYPES[name]).view(np.uint32)


def expect(size):
    return f"@%p7 mbarrier.arrive.expect_tx.shared::cta.b64 _, [{BARRIER}], {size};"


def _each(lines, block=64, before=""):
    """Each line turns the random %r0 and %r1 into %r2."""
    body = "".join(f"mov.b32 %r2, 0; {line} {store_rows(1, 2, 1, block, row)}\n" for row, line in enumerate(lines))
    return Kernel(
        load_rows(0, 0, 2, block) + before + body, [words(2, block), np.zeros((len(lines), block), np.uint32)], block
    )


def warp_exchange():
    shuffles = [
        f"shfl.sync.{mode}.b32 %r2|%p1, %r0, {lane}, {bounds}, -1; @!%p1 not.b32 %r2, %r2;"
        for mode in ("idx", "up", "down", "bfly")
        for lane in ("%r1", 5)
        for bounds in (0, 31, 0x181F, 0x1000)
    ]
    votes = [
        f"vote.sync.{mode}.pred %p1, {flag}, -1; selp.b32 %r2, 1, 0, %p1;"
        for mode in ("all", "any", "uni")
        for flag in ("%p0", "!%p2")
    ]
    reductions = [
        f"redux.sync.{form} %r2, %r0, -1;" for form in ("add.s32", "min.s32", "max.u32", "and.b32", "or.b32", "xor.b32")
    ]
    others = [
        "vote.sync.ballot.b32 %r2, %p0, -1;",
        "and.b32 %r3, %r0, 3; match.any.sync.b32 %r2, %r3, -1;",
        "shr.u32 %r3, %t, 5; match.all.sync.b32 %r2, %r3, -1;",
        "elect.sync %r2|%p1, -1; @%p1 add.u32 %r2, %r2, 100;",
        "vote.sync.ballot.b32 %r3, %p0, -1; @%p0 redux.sync.add.u32 %r2, %r0, %r3;",
        "bar.red.popc.u32 %r2, 1, %p0;",
        "bar.red.and.pred %p1, 2, 64, %p2; selp.b32 %r2, 1, 0, %p1;",
        "mov.u32 %r2, %lanemask_ge;",
        "movmatrix.sync.aligned.m8n8.trans.b16 %r2, %r0;",
        "lop3.b32 %r2, %r0, %r1, %t, 0xE8;",
        "add.cc.u32 %r3, %r0, %r1; addc.u32 %r2, %t, 0;",
        "sub.cc.u32 %r3, %r0, %r1; subc.u32 %r2, %t, 0;",
        "mad.lo.cc.u32 %r3, %r0, %r1, %r0; madc.hi.u32 %r2, %r0, %r1, %t;",
    ]
    return _each([*shuffles, *votes, *reductions, *others], before="setp.lt.s32 %p0, %r0, 0; setp.lt.u32 %p2, %t, 40;")


def atomics():
    forms = ["add.u32", "min.s32", "max.u32", "and.b32", "or.b32", "xor.b32", "inc.u32", "dec.u32", "exch.b32"]
    forms += ["add.f32", "add.noftz.f16x2", "add.noftz.bf16x2"]
    lines = []
    for space, place in (("global", "%o0"), ("shared", "%r9")):
        for form in forms:
            for mask in (-1, 0x80FFFFFF):
                lines.append(
                    f"and.b32 %r3, %r0, {mask}; and.b32 %r4, %r1, {mask}; st.{space}.b32 [{place}], %r3;"
                    f"atom.{space}.{form} %r5, [{place}], %r4; ld.{space}.b32 %r2, [{place}]; xor.b32 %r2, %r2, %r5;"
                )
    lines.append("st.shared.b32 [%r9], %r0; atom.shared.cas.b32 %r3, [%r9], %r0, %r1; ld.shared.b32 %r2, [%r9];")
    lines.append("bar.sync 0; red.shared.add.u32 [%s], %r0; bar.sync 0; ld.shared.b32 %r2, [%s];")
    return _each(lines, before="mad.lo.u32 %r9, %t, 4, %s;")


def matrix_moves(count, transposed):
    form = f"sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
    body = f"""{copy_words(0, 1024, 32, True)} xor.b32 %r9, %t, 5; mad.lo.u32 %r9, %r9, 16, %s;
        ldmatrix.{form} {registers(0, count)}, [%r9]; {store_rows(1, 0, count, 32)} {load_rows(0, 0, count, 32)}
        stmatrix.{form} [%r9+512], {registers(0, count)}; {copy_words(0, 1024, 32, False)}"""
    return Kernel(body, [words(256), np.zeros((count, 32), np.uint32)])


def thread_copies():
    body = f"""mad.lo.u32 %r0, %t, 16, %s; mad.wide.u32 %d0, %t, 16, %a0; rem.u32 %r1, %t, 17; setp.lt.u32 %p0, %t, 9;
        cp.async.cg.shared.global [%r0], [%d0], 16, %r1; cp.async.commit_group;
        cp.async.ca.shared.global [%r0+512], [%d0+512], 8; cp.async.ca.shared.global [%r0+520], [%d0], 8, %p0;
        cp.async.wait_all; {copy_words(1, 1024, 32, False)}"""
    return Kernel(body, [words(256), np.zeros(256, np.uint32)])


def bulk_copies():
    reductions = "".join(
        f"@%p7 cp.reduce.async.bulk.global.shared::cta.bulk_group.{form} [%a1+{512 * row}], [%s], 512;"
        for row, form in enumerate(("add.u32", "min.s32", "xor.b32", "add.f32", "add.noftz.f16", "max.bf16"), 1)
    )
    body = f"""{START} {expect(512)} @%p7 cp.async.bulk.{LOAD} [%s], [%a0], 512, [{BARRIER}]; {wait(BARRIER)}
        @%p7 cp.async.bulk.global.shared::cta.bulk_group [%a1], [%s], 512; {reductions} {DRAIN}"""
    return Kernel(body, [words(128) & 0x80FFFFFF, words(7, 128) & 0x81FFFFFF])


def cluster_exchange():
    body = f"""{START} {CLUSTER_SYNC} {expect(128 + 256)} xor.b32 %r0, %b, 1; mad.lo.u32 %r1, %t, 4, %s;
        mapa.shared::cluster.u32 %r2, %r1, %r0; mapa.shared::cluster.u32 %r3, %s, %r0;
        st.shared::cluster.b32 [%r2+256], %g;
        st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%r2+384], %g, [%r3+32000];
        setp.eq.u32 %p0, %g, 0; mov.b16 %h0, 3;
        @%p0 cp.async.bulk.{LOAD}.multicast::cluster [%s], [%a0], 256, [{BARRIER}], %h0;
        {wait(BARRIER)} {CLUSTER_SYNC} {"".join(f"ld.shared.b32 %r{10 + row}, [%r1+{128 * row}];" for row in range(4))}
        shr.u32 %r14, %s, 24; {store_rows(1, 10, 5, 64)}"""
    return Kernel(body, [words(64), np.zeros((5, 64), np.uint32)], grid=2, cluster=2)


def tensor_copy(shape, box, corner, swizzle=0, start=0, columns=None, store="cp.async", dtype=np.uint16):
    """Loads a box, shows shared memory, and stores the box to a second array."""
    source = np.random.RandomState(0).randint(1, 100, shape).astype(dtype)
    rank, loaded, stored = len(shape), corner[::-1], [max(each, 0) for each in corner[::-1]]
    moves = "".join(f"mov.b32 %r{index}, {each};" for index, each in enumerate((*loaded, *stored)))
    operation = ".add" if "reduce" in store else ""
    body = f"""{START} {copy_words(2, 8192, 32, True)} {moves} {expect(np.prod(box) * source.itemsize)}
        @%p7 cp.async.bulk.tensor.{rank}d.{LOAD} [%s+{start}], [%a3, {registers(0, rank)}], [{BARRIER}];
        {wait(BARRIER)} {copy_words(2, 8192, 32, False)}
        @%p7 {store}.bulk.tensor.{rank}d.global.shared::cta{operation}.bulk_group
            [%a4, {registers(rank, rank)}], [%s+{start}]; {DRAIN}"""
    maps = [Map(0, box, swizzle, columns), Map(1, box, swizzle, columns)]
    return Kernel(body, [source, np.full(shape, 7, dtype), np.full(2048, 0xABABABAB, np.uint32), *maps])


def ragged_store():
    """466 int8 columns of a matrix that is 512 wide."""
    return tensor_copy((4, 512), (4, 128), (0, 384), columns=466, dtype=np.int8)


def mma(shape, sums, inputs, counts):
    a, b, c = counts
    data = np.concatenate([small(inputs, 64 * (a + b)), small(sums, 64 * c, 1)])
    body = f"""{load_rows(0, 0, a + b + c, 64)} mma.sync.aligned.{shape}.row.col.{sums}.{inputs}.{inputs}.{sums}
        {registers(20, c)}, {registers(0, a)}, {registers(a, b)}, {registers(a + b, c)}; {store_rows(1, 20, c, 64)}"""
    return Kernel(body, [data, np.zeros(64 * c, np.uint32)], 64)


def wgmma(sums, inputs, swizzle, transposed=0, in_registers=False, start=0, phase=0):
    k, count = 32 // np.dtype(DTYPES[inputs]).itemsize, 8 if sums == "f16" else 16
    fields = 1024 >> 4 << 16 | 2048 >> 4 << 32 | phase << 49 | (0, 128, 64, 32).index(swizzle) << 62
    flags = "" if sums == "s32" else ", 1, -1" + f", {transposed}" * (2 - in_registers) * (k == 16)
    body = f"""{copy_words(0, 20480, 128, True)} {load_rows(0, 0, 4, 128)} {load_rows(1, 20, count, 128)}
        add.u32 %r9, %s, {start}; shr.u32 %r9, %r9, 4; cvt.u64.u32 %d0, %r9; or.b64 %d0, %d0, {fields:#x};
        add.u64 %d1, %d0, 64; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n32k{k}.{sums}.{inputs}.{inputs} {registers(20, count)},
            {registers(0, 4) if in_registers else "%d0"}, %d1, 1{flags};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {store_rows(1, 20, count, 128)}"""
    return Kernel(body, [small(inputs, 5120), small(sums, 128 * count, 1)], 128)


def control_flow():
    module = """.const .u32 table[4] = {3, 1, 4, 1};
        .func (.param .b32 out) steps(.param .b32 in) { .reg .b32 n, count, half; .reg .pred odd, more;
            ld.param.b32 n, [in]; mov.b32 count, 0;
            again: setp.gt.u32 more, n, 1; @!more bra done; and.b32 half, n, 1; setp.ne.u32 odd, half, 0;
            @odd mad.lo.u32 n, n, 3, 1; @!odd shr.u32 n, n, 1; add.u32 count, count, 1; bra again;
            done: st.param.b32 [out], count; ret; }"""
    body = """.local .align 4 .b8 stack[16];
        { .param .b32 x; .param .b32 y; st.param.b32 [x], %t; call.uni (y), steps, (x); ld.param.b32 %r0, [y]; }
        and.b32 %r1, %t, 3; mov.u64 %d0, table; mad.wide.u32 %d0, %r1, 4, %d0; ld.const.u32 %r2, [%d0];
        mov.u64 %d1, stack; cvta.local.u64 %d1, %d1; mad.wide.u32 %d1, %r1, 4, %d1; st.u32 [%d1], %r2; ld.s8 %r2, [%d1];
        cases: .branchtargets even, odd, even, last; brx.idx %r1, cases;
        even: add.u32 %r0, %r0, 1000; odd: mad.lo.u32 %r0, %r2, 10000, %r0; last: st.global.b32 [%o0], %r0;"""
    return Kernel(body, [np.zeros(64, np.uint32)], 64, module=module)


CASES = {
    "warp exchange": warp_exchange,
    "atomics": atomics,
    "control flow": control_flow,
    "cp.async": thread_copies,
    "bulk copies": bulk_copies,
    "cluster": cluster_exchange,
}
_VARIANTS = [
    *[(matrix_moves, count, transposed) for count in (1, 2, 4) for transposed in (False, True)],
    (tensor_copy, (200,), (64,), (160,)),
    *[(tensor_copy, (20, 72), (16, max(swizzle, 16) // 2), (9, 48), swizzle) for swizzle in (0, 32, 64, 128)],
    (tensor_copy, (20, 72), (16, 32), (-3, -8), 64),
    (tensor_copy, (20, 72), (16, 64), (0, 0), 128, 384),
    (tensor_copy, (20, 72), (16, 16), (0, 0), 128),
    (tensor_copy, (3, 5, 24), (2, 4, 16), (2, 2, 16), 32),
    (tensor_copy, (3, 3, 5, 24), (2, 2, 4, 8), (1, 2, 2, 16)),
    (tensor_copy, (2, 3, 3, 5, 24), (2, 2, 2, 4, 32), (1, 0, 2, 2, 0), 64),
    *[
        (tensor_copy, (20, 72), (16, 16), (9, 64), 0, 0, None, "cp.reduce.async", dtype)
        for dtype in (np.float16, np.float32, np.int32)
    ],
    (mma, "m16n8k16", "f32", "f16", (4, 2, 4)),
    (mma, "m16n8k16", "f16", "f16", (4, 2, 2)),
    (mma, "m16n8k8", "f32", "bf16", (2, 1, 4)),
    (mma, "m16n8k8", "f32", "tf32", (4, 2, 4)),
    (mma, "m16n8k32", "f32", "e4m3", (4, 2, 4)),
    (mma, "m16n8k32", "s32", "s8", (4, 2, 4)),
    (mma, "m8n8k16", "s32", "u8", (1, 1, 2)),
    *[(wgmma, "f32", "bf16", swizzle, transposed) for swizzle in (0, 32, 64, 128) for transposed in (0, 1)],
    *[(wgmma, sums, inputs, 128) for sums, inputs in (("f16", "f16"), ("f32", "tf32"), ("f32", "e5m2"), ("s32", "s8"))],
    *[(wgmma, "f32", inputs, 64, 0, True) for inputs in ("f16", "tf32", "e4m3")],
    (wgmma, "f32", "f16", 128, 0, False, 288),
    (wgmma, "f32", "f16", 128, 0, False, 384, 3),
]
for _build, *_arguments in _VARIANTS:
    _name = " ".join(getattr(each, "__name__", str(each)) for each in (_build, *_arguments))
    CASES[_name] = lambda build=_build, arguments=_arguments: build(*arguments)
CASES["ragged store"] = ragged_store
CASES["ragged store of floats"] = lambda: tensor_copy((4, 16), (4, 16), (0, 0), columns=9, dtype=np.float32)
