"""Faults that most schedules hide: phases, scopes and the order of tcgen05 operations."""

import numpy as np
import pytest
from sim.collective_cases import BARRIER, START
from sim.harness import Kernel, wait
from sim.test_checks import AFTER, BEFORE, DEALLOC, FILL, FIRST, TMEM_LOAD

from cute_sim import Findings, SimulationError

FREED = "%s+32008"
TWO_BARRIERS = f"setp.eq.u32 %p1, %t, 32; @%p1 mbarrier.init.shared.b64 [{FREED}], 2; {START} mov.b32 %r0, 0;"
LEADS = "and.b32 %r1, %t, 31; setp.eq.u32 %p2, %r1, 0;"
NEXT = "add.u32 %r0, %r0, 1; setp.lt.u32 %p3, %r0, 4;"
SIGNAL = f"@%p7 mbarrier.arrive.shared.b64 _, [{BARRIER}];"
FLAG = f"""{FIRST} @!%p7 ret; setp.eq.u32 %p0, %b, 0; @%p0 bra WRITE; setp.ne.u32 %p0, %b, READER; @%p0 ret;
    SPIN: ld.relaxed.SCOPE.global.b32 %r0, [%a1]; setp.eq.u32 %p0, %r0, 0; @%p0 bra SPIN; fence.acquire.SCOPE;
    ld.global.b32 %r1, [%a0]; ret;
    WRITE: st.global.b32 [%a0], 1; fence.release.SCOPE; st.relaxed.SCOPE.global.b32 [%a1], 1;"""
CLUSTERS = {"grid": 4, "cluster": 2}

N16, N32 = 0x08040010, 0x08080010  # M = 128, f16 to f32
COMMIT = f"@%p7 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [{BARRIER}];"
FIRST_WAIT = f"{COMMIT} {wait(BARRIER)} {AFTER} mov.b32 %r9, 1; bar.sync 3;"
COPY = "@%p7 tcgen05.cp.cta_group::1.128x256b [%r1+16], %d0;"
STORE = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r2], {%t};"
WAIT_ST = "tcgen05.wait::st.sync.aligned;"


def mma(column, a="%d0", shape=N16):
    return f"@%p7 tcgen05.mma.cta_group::1.kind::f16 [%r1+{column}], {a}, %d0, {shape:#x}, 0;"


def tensor_memory(work, edits):
    body = f"""{START} setp.lt.u32 %p0, %t, 32;
        @%p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s+9000], 32;
        {FILL} ld.shared.b32 %r1, [%s+9000]; shr.u32 %r2, %t, 5; mad.lo.u32 %r2, %r2, 0x200000, %r1; mov.b32 %r9, 0;
        mov.b64 %d0, 0x0000401000080040; {work} {COMMIT} {wait(BARRIER, "%r9")} {BEFORE} bar.sync 2; {DEALLOC}"""
    return body, {"block": 128, "target": "sm_100a"}, edits


# Name: the body, the launch, and for each edit the rule that it breaks.
SCENARIOS = {
    "two warps follow a third": (
        f"""{TWO_BARRIERS} {LEADS} setp.ge.u32 %p0, %t, 32; @%p0 bra FOLLOW;
        LEAD: {SIGNAL} and.b32 %r2, %r0, 1; {wait(FREED, "%r2")} {NEXT} @%p3 bra LEAD; ret;
        FOLLOW: and.b32 %r2, %r0, 1; {wait(BARRIER, "%r2")} @%p2 mbarrier.arrive.shared.b64 _, [{FREED}];
        {NEXT} @%p3 bra FOLLOW;""",
        {"block": 96},
        {
            (
                "@%p2 mbarrier.arrive.shared.b64 _, [%s+32008]",
                "@%p1 mbarrier.arrive.shared.b64 _, [%s+32008], 2",
            ): "mbarrier-phase"
        },
    ),
    "a warp skips a phase": (
        f"""{TWO_BARRIERS} setp.ge.u32 %p0, %t, 32; @%p0 bra LATE;
        {SIGNAL} {wait(BARRIER, 0)} bar.arrive 1, 64; {SIGNAL} ret;
        LATE: bar.sync 1, 64; {wait(BARRIER, 1)}""",
        {"block": 64},
        {("bar.sync 1, 64;", ""): "mbarrier-phase"},
    ),
    "a lane follows another": (
        f"""{START} @%p7 bra LEAD; {wait(BARRIER)} bar.warp.sync -1; ret;
        LEAD: {SIGNAL} SPIN: ld.relaxed.gpu.global.b32 %r1, [%a0]; add.u32 %r0, %r0, 1; setp.lt.u32 %p3, %r0, 4;
        @%p3 bra SPIN; bar.warp.sync -1; {SIGNAL}""",
        {},
        {("bar.warp.sync -1;", ""): "mbarrier-phase"},
    ),
    "counters": (
        "mad.wide.u32 %d0, %b, 4, %a0; red.cta.global.add.u32 [%d0], 1; red.gpu.global.add.u32 [%a1], 1;",
        {"grid": 6},
        {
            ("[%d0]", "[%a0]"): "atomic-scope",
            ("red.gpu", "red.cta"): "atomic-scope",
            ("red.gpu", "red.cluster"): "atomic-scope",
            ("[%a1]", "[%a0+20]"): "atomic-scope",
        },
    ),
    "a counter for each cluster": (
        "shr.u32 %r0, %b, 1; mad.wide.u32 %d0, %r0, 4, %a0; atom.cluster.global.add.u32 %r1, [%d0], 1;",
        CLUSTERS,
        {("%b, 1", "%b, 2"): "atomic-scope", ("atom.cluster", "atom.cta"): "atomic-scope"},
    ),
    "a flag within a cluster": (
        FLAG.replace("READER", "1").replace("SCOPE", "cluster"),
        CLUSTERS,
        {("%b, 1", "%b, 2"): "atomic-scope", ("acquire.cluster", "acquire.cta"): "race"},
    ),
    "a flag between clusters": (
        FLAG.replace("READER", "2").replace("SCOPE", "gpu"),
        CLUSTERS,
        {
            ("acquire.gpu", "acquire.cluster"): "race",
            ("release.gpu", "release.cluster"): "race",
            ("st.relaxed.gpu", "st.relaxed.cluster"): "atomic-scope",
            ("ld.relaxed.gpu", "ld.relaxed.cta"): "atomic-scope",
        },
    ),
    "MMAs of one accumulator": tensor_memory(
        f"{mma(0)} {mma(0)} {mma(16)}",
        {(mma(16), mma(8)): "tcgen05-order", (mma(16), mma(0, shape=N32)): "tcgen05-order"},
    ),
    "an MMA takes A from an accumulator": tensor_memory(
        f"{mma(16)} {FIRST_WAIT} {mma(0, '[%r1+16]')}", {(FIRST_WAIT, ""): "tcgen05-order"}
    ),
    "a copy follows an MMA": tensor_memory(
        f"{COPY} {mma(0, '[%r1+16]')} {FIRST_WAIT} {COPY}", {(FIRST_WAIT, ""): "tcgen05-overwrite"}
    ),
    "an MMA overwrites A": tensor_memory(
        f"{COPY} {mma(0, '[%r1+16]')} {FIRST_WAIT} {mma(16)}", {(FIRST_WAIT, ""): "tcgen05-overwrite"}
    ),
    "stores and a load": tensor_memory(
        f"{STORE} {WAIT_ST} {TMEM_LOAD} add.u32 %r7, %r6, 1; tcgen05.wait::ld.sync.aligned; {STORE} {WAIT_ST}",
        {
            ("tcgen05.wait::ld.sync.aligned;", ""): "tcgen05-wait-ld",
            (f"{WAIT_ST} {TMEM_LOAD}", f"{STORE} {WAIT_ST} {TMEM_LOAD}"): "race",
        },
    ),
}
EDITS = [(name, edit, rule) for name, (_, _, edits) in SCENARIOS.items() for edit, rule in edits.items()]


def kernel(name, old="", new=""):
    body, launch, _ = SCENARIOS[name]
    assert old in body
    return Kernel(body.replace(old, new), [np.zeros(8, np.uint32), np.zeros(8, np.uint32)], **launch)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_sound_kernel_raises_no_alarm(name):
    for seed in range(6):
        kernel(name).simulate(seed=seed)


@pytest.mark.parametrize(("name", "edit", "rule"), EDITS, ids=[f"{each[0]}-{at}" for at, each in enumerate(EDITS)])
def test_a_fault_is_reported_under_every_seed(name, edit, rule):
    for seed in range(6):
        with pytest.raises(SimulationError) as caught:
            kernel(name, *edit).simulate(seed=seed)
        has_hung = seed and name == "two warps follow a third" and caught.value.kind == "deadlock"
        assert has_hung or (caught.value.kind, caught.value.rule) == ("race", rule), caught.value


def test_only_an_overwritten_operand_is_let_pass_at_the_lenient_level():
    findings = Findings(strict=False)
    kernel("an MMA overwrites A", FIRST_WAIT, "").simulate(findings=findings)
    assert [finding.level for finding in findings.found.values()] == ["warning"]
    with pytest.raises(SimulationError):
        kernel("an MMA takes A from an accumulator", FIRST_WAIT, "").simulate(findings=findings)
