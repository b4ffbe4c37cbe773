"""Going on after a fault, silencing one, and what is no fault in a kernel of another compiler."""

import numpy as np
import pytest
from sim.harness import Kernel
from sim.test_tmem_rules import alloc, free

import cute_sim
from cute_sim import Findings, SimulationError

FILE = '.file 1 "/some/where/user.py" .file 2 "/lib/site-packages/triton/language/standard.py"'.replace(" .f", "\n.f")


def words(count=32):
    return np.zeros(count, np.uint32)


def test_going_on_lists_each_fault_once_and_keeps_the_sound_accesses():
    body = "ld.global.b32 %r0, [%o0+8]; add.u32 %r0, %r0, 1; st.global.b32 [%o1+4], %r0; st.global.b32 [%a2], %t;"
    findings = Findings(keep_going=True)
    for _ in range(2):
        _, result, _ = Kernel(body, [words() + 5, words(), words()]).simulate(findings=findings)
    assert result.tolist() == [0, *[6] * 30, 1]
    assert [each.error.kind for each in findings.found.values()] == ["out-of-bounds", "race"]
    assert {each.launches for each in findings.found.values()} == {2}


RACE = "\n.loc 2 99 1, function_name $f, inlined_at 1 7 1\nst.global.b32 [%a0], %t;"


@pytest.mark.parametrize("entry", ["race", "user.py:7", "race@user.py:7", "race@where/user.py:7", " user.py:7"])
def test_a_finding_is_silenced_by_rule_or_line(entry):
    findings = Findings(ignore=[entry])
    Kernel(RACE, [words()], module=FILE).simulate(findings=findings)
    assert len(findings.at_level("ignored")) == 1 and not findings.unused_ignores()


@pytest.mark.parametrize("entry", ["tmem", "user.py:70", "tmem@user.py:7", "other.py:7"])
def test_nothing_else_is_silenced(entry):
    with pytest.raises(SimulationError, match=r"^race: user\.py:7: "):
        Kernel(RACE, [words()], module=FILE).simulate(findings=Findings(ignore=[entry]))


@pytest.mark.parametrize(
    ("then", "is_used"),
    [
        ("", False),
        ("mov.b32 %r3, 1; st.global.b32 [%o0], %r3;", False),
        ("selp.b32 %r4, %r3, 1, %p0; st.global.b32 [%o0], %r4;", False),
        ("@%p0 st.global.b32 [%o0], %r3;", False),
        ("st.global.b32 [%o0], %r3;", True),
        ("selp.b32 %r4, 1, %r3, %p0; st.global.b32 [%o0], %r4;", True),
        ("shfl.sync.bfly.b32 %r4, %r3, 1, 31, -1; st.global.b32 [%o0], %r4;", True),
        ("setp.gt.f32 %p1, %r3, 0f00000000;", True),
    ],
)
def test_a_load_of_unwritten_tensor_memory_is_a_fault_if_used_or_if_strict(then, is_used):
    load = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r2}, [%r1]; tcgen05.wait::ld.sync.aligned;"
    body = f"{alloc(32)} {load} max.f32 %r3, %r2, 0f00000000; setp.ne.u32 %p0, %t, %t; {then} {free(32)}"
    for strict in (False, True):
        findings = Findings(strict=strict, keep_going=True)
        Kernel(body, [words()], target="sm_100a").simulate(findings=findings)
        assert [each.error.kind for each in findings.at_level("error")] == ["uninitialized"] * (strict or is_used)


OWN = "setp.lt.u32 %p0, %t, 32; and.b32 %r0, %t, 31; mad.wide.u32 %d0, %r0, 4, %a0; ld.global.b32 %r1, [%d0];"
UPDATE = "add.u32 %r2, %r1, 1; @%p0 st.global.b32 [%d0], %r2;"
SHUFFLE = "shfl.sync.bfly.b32 %r3, %r1, 1, 31, -1;"


@pytest.mark.parametrize(
    ("body", "grid", "races"),
    [
        (UPDATE, 1, False),
        (f"{SHUFFLE} @%p0 st.global.b32 [%d0], %r3;", 1, False),
        (UPDATE, 2, True),
        (f"{UPDATE} @!%p0 st.global.b32 [%o1], %r2;", 1, True),
        (f"@!%p0 st.global.b32 [%o1], %r1; {UPDATE}", 1, True),
        (f"{UPDATE} st.global.b32 [%o1], %r2;", 1, True),
        (f"{UPDATE} setp.eq.u32 %p1, %r2, 9; @%p1 st.global.b32 [%o1], 1;", 1, True),
        (
            f"{SHUFFLE} setp.eq.u32 %p1, %t, 32; @%p1 st.global.b32 [%o1], %r3; setp.eq.u32 %p0, %t, 1; {UPDATE}",
            1,
            True,
        ),
    ],
)
def test_a_racing_read_is_a_fault_if_used_or_if_strict(body, grid, races):
    """Both warps read the same words, and the first updates them."""
    for strict, seed in ((True, 0), *((False, seed) for seed in range(6))):
        findings = Findings(strict=strict, keep_going=True)
        Kernel(OWN + body, [words(), words(128)], block=64, grid=grid).simulate(findings=findings, seed=seed)
        assert {each.error.kind for each in findings.at_level("error")} == ({"race"} if strict or races else set())


FOLLOW = """.entry follow(.param .u64 table) { .reg .b64 %rd<2>;
    ld.param.u64 %rd0, [table]; ld.global.u64 %rd1, [%rd0]; st.global.u32 [%rd1], 7; ret; }"""


def test_an_address_of_the_host_reaches_only_the_arrays_that_the_launch_names():
    target = words(1 << 16)
    table = np.array([target.ctypes.data + 4 * 40_000], np.uint64)

    def launch(**memory):
        args = [table.ctypes.data.to_bytes(8, "little")]
        cute_sim.run(FOLLOW, "follow", grid=1, block=1, args=args, memory={"table": table, **memory})

    with pytest.raises(SimulationError, match="in no array"):
        launch()
    with pytest.raises(SimulationError, match=r"`part`\[40000\], outside"):
        launch(part=target[:40_000])
    assert not target.any()
    launch(target=target, part=target[:40_000])
    assert target[40_000] == 7


def test_a_launch_keeps_to_the_kernels_cluster_and_to_its_parameters_sizes():
    with pytest.raises(ValueError, match="requires clusters of"):
        Kernel("", [], grid=4, cluster=2).simulate(cluster=4)
    with pytest.raises(TypeError, match="has 8 bytes, but got 4"):
        cute_sim.run(FOLLOW, "follow", grid=1, block=1, args=[bytes(4)])


def test_a_silenced_read_of_unwritten_memory_hides_no_other():
    body = ".loc 1 7 1\nld.shared.b32 %r0, [%s];\n.loc 1 8 1\nld.shared.b32 %r0, [%s+4];"
    with pytest.raises(SimulationError, match=r"uninitialized: user\.py:8"):
        Kernel(body, [words()], module=FILE).simulate(findings=Findings(ignore=["user.py:7"]))
