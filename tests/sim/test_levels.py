"""The five rules that shipped kernels break: each is a warning at the lenient level, and a race beside it an error."""

import numpy as np
import pytest
from sim.collective_cases import BARRIER, DRAIN, LOAD, START, expect, words
from sim.harness import Kernel, Map, copy_words, wait
from sim.test_checks import AFTER, BEFORE, SCENARIOS

import ctm_py as ctm
from cute_sim import Findings, SimulationError

WAIT_LD, USE = "tcgen05.wait::ld.sync.aligned;", "mov.b32 %r7, %r6; st.global.b32 [%o0], %r7;"
SYNC_WARP, PROXY_FENCE = "bar.warp.sync -1;", "fence.proxy.async.shared::cta;"
FREED, ROUNDS, BLOCKS = "%s+32008", 64, 3
LDMATRIX = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r10, %r11, %r12, %r13}, [%r1];"
PLAIN_LOAD = "ld.shared.v4.b32 {%r10, %r11, %r12, %r13}, [%r1];"
MMA = "mma.sync.aligned.m8n8k16.row.col.s32.u8.u8.s32 {%r20, %r21}, {%r10}, {%r11}, {%r0, %r0};"
RELEASE = f"@%p1 mbarrier.arrive.shared.b64 _, [{FREED}];"
SUM = "mad.lo.u32 %r9, %r9, 3, %r10; xor.b32 %r9, %r9, %r11; add.u32 %r9, %r9, %r12; xor.b32 %r9, %r9, %r13;"


def tensor_memory():
    body, launch, _ = SCENARIOS["tensor memory"]
    return Kernel(body.replace(WAIT_LD, USE + WAIT_LD), [np.zeros(128, np.uint32)], **launch)


def ring():
    """Thread 0 fills one buffer again and again, and the second warp sums it."""
    body = f"""setp.eq.u32 %p1, %t, 32; @%p1 mbarrier.init.shared.b64 [{FREED}], 1; {START}
        mov.b32 %r0, 0; mov.b32 %r9, 0; mov.b64 %d0, %a0; setp.ge.u32 %p0, %t, 32; @%p0 bra READER; @!%p7 ret;
        FILL: and.b32 %r2, %r0, 1; xor.b32 %r2, %r2, 1; {wait(FREED, "%r2")} {expect(512)}
        cp.async.bulk.{LOAD} [%s], [%d0], 512, [{BARRIER}]; add.u64 %d0, %d0, 512;
        add.u32 %r0, %r0, 1; setp.lt.u32 %p2, %r0, {ROUNDS}; @%p2 bra FILL; ret;
        READER: and.b32 %r2, %r0, 1; {wait(BARRIER, "%r2")} sub.u32 %r1, %t, 32; mad.lo.u32 %r1, %r1, 16, %s;
        {LDMATRIX} {SUM} {PROXY_FENCE} {SYNC_WARP} {RELEASE}
        add.u32 %r0, %r0, 1; setp.lt.u32 %p2, %r0, {ROUNDS}; @%p2 bra READER; st.global.b32 [%o1], %r9;"""
    return Kernel(body, [words(ROUNDS, 128), np.zeros(64 * BLOCKS, np.uint32)], 64, BLOCKS)


def store():
    body = f"""{copy_words(0, 1024, 64, True)} setp.eq.u32 %p0, %t, 0; mov.b32 %r0, 0;
        @%p0 cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%a2, {{%r0}}], [%s]; {DRAIN}"""
    return Kernel(body, [words(256), np.zeros(256, np.uint32), Map(1, (256,))], 64)


ELECTED = "setp.eq.u32 %p0, %t, 0;"
# The kernel, its edits, and the rules that are then broken.
WARNINGS = {
    "no fences": (tensor_memory, {BEFORE: "", AFTER: ""}, {"tcgen05-fence"}),
    "no wait": (tensor_memory, {WAIT_LD: ""}, {"tcgen05-wait-ld"}),
    "neither": (tensor_memory, {WAIT_LD: "", AFTER: ""}, {"tcgen05-fence", "tcgen05-wait-ld"}),
    "a warp stores": (store, {ELECTED: "setp.lt.u32 %p0, %t, 32;"}, {"repeated-tma-store"}),
    "no proxy fence": (ring, {PROXY_FENCE: ""}, {"proxy-fence-after-read"}),
    "one lane frees": (ring, {SYNC_WARP: ""}, {"ldmatrix-release"}),
    "plain loads and an MMA": (
        ring,
        {SYNC_WARP: "", LDMATRIX: f"{LDMATRIX} ld.shared.b32 %r14, [%r1]; {MMA}"},
        {"ldmatrix-release"},
    ),
    "both": (ring, {SYNC_WARP: "", PROXY_FENCE: ""}, {"ldmatrix-release", "proxy-fence-after-read"}),
}
ERRORS = {
    "no fences, and no wait for the MMA": (tensor_memory, {AFTER: "", wait(BARRIER): ""}),
    "a load that is used after the release": (tensor_memory, {WAIT_LD: "", USE: "", "sync 2;": f"sync 2; {USE}"}),
    "a load that is only moved": (tensor_memory, {WAIT_LD: "", USE: "mov.b32 %r7, %r6;"}),
    "a used load and no barrier": (tensor_memory, {WAIT_LD: "", "bar.sync 2;": ""}),
    "two warps store": (store, {ELECTED: "setp.lt.u32 %p0, %t, 64;"}),
    "lanes store boxes that overlap": (
        store,
        {ELECTED: "setp.lt.u32 %p0, %t, 2;", "mov.b32 %r0, 0": "shl.b32 %r0, %t, 2"},
    ),
    "no proxy fence after a write": (store, {"fence.proxy.async;": ""}),
    "no proxy fence between writes": (ring, {PROXY_FENCE: "st.shared.b32 [%r1], 0;"}),
    "one lane frees after plain loads": (ring, {SYNC_WARP: "", LDMATRIX: PLAIN_LOAD}),
    "plain loads after the MMA": (ring, {SYNC_WARP: "", LDMATRIX: MMA + PLAIN_LOAD}),
    "a lane frees before ldmatrix": (ring, {RELEASE: "", LDMATRIX: RELEASE + LDMATRIX}),
}


def edited(build, edits):
    kernel = build()
    for old, new in edits.items():
        assert old in kernel.body
        kernel.body = kernel.body.replace(old, new)
    return kernel


@pytest.mark.parametrize("name", WARNINGS)
def test_a_lenient_rule_warns_and_is_an_error_when_strict(name):
    build, edits, rules = WARNINGS[name]
    findings = Findings(strict=False)
    for ours, right in zip(edited(build, edits).simulate(findings=findings, seed=1), build().simulate(), strict=True):
        np.testing.assert_array_equal(ours, right)
    assert {(each.error.rule, each.level) for each in findings.found.values()} == {(rule, "warning") for rule in rules}
    with pytest.raises(SimulationError) as caught:
        edited(build, edits).simulate()
    assert caught.value.kind == "race" and caught.value.rule in rules


@pytest.mark.parametrize("name", ERRORS)
def test_a_race_beside_a_lenient_rule_is_an_error(name):
    for seed in range(3):
        with pytest.raises(SimulationError) as caught:
            edited(*ERRORS[name]).simulate(findings=Findings(strict=False), seed=seed)
        assert caught.value.rule == "race"


@pytest.mark.gpu
@pytest.mark.skipif(ctm.gpu_target() != "sm_90a", reason="no Hopper")
@pytest.mark.parametrize("name", [name for name, (build, _, _) in WARNINGS.items() if build is not tensor_memory])
def test_a_hopper_gets_the_right_result_in_spite_of_a_lenient_rule(name):
    build, edits, _ = WARNINGS[name]
    right, kernel = build().simulate()[1], edited(build, edits)
    if build is ring:  # every SM is kept busy
        kernel.grid, right = 400 * BLOCKS, np.tile(right, 400)
        kernel.args[1] = np.zeros_like(right)
    np.testing.assert_array_equal(kernel.on_gpu()[1], right)
