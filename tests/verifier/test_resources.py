"""Targets, their limits, and registers."""

import linecache
import warnings

import pytest
from twins import MARK, accepted, floats, refused

import ctm_py as ctm
import cute_py as cute


@pytest.mark.parametrize(
    ("operation", "arch", "cause"),
    [
        (ctm.fence.async_shared, "sm_89", "sm_89 has no fence.proxy.async"),
        (ctm.warpgroup.mma_fence, "sm_120a", "sm_120a has no wgmma.fence"),
        (cute.cp_async_commit_group, "sm_75", "sm_75 has no cp.async.commit_group"),
    ],
)
def test_instruction_against_the_target(operation, arch, cause):
    @ctm.kernel(block=128)
    def kernel(wrong: ctm.Const):
        if wrong:
            operation()  # refused

    refused(kernel, arch=arch, saying=cause)
    accepted(kernel, True, arch="sm_90a")


def test_shared_memory_against_the_target():
    @ctm.kernel(block=32)
    def kernel(wrong: ctm.Const):
        small = ctm.allocate_shared(ctm.Uint8, 1024)
        large = ctm.allocate_shared(ctm.Uint8, 98 * 1024 + wrong)  # refused
        small[0] = large[0]

    cause = "the kernel needs 101377 bytes of shared memory, but a block of sm_120a has 101376"
    assert "`small` takes 1024, `large` takes 100353" in refused(kernel, arch="sm_120a", saying=cause).remedy


@pytest.mark.parametrize(
    ("good", "bad", "arch", "cause"),
    [
        ({"block": 1024}, {"block": (32, 33)}, "sm_90a", "a block has at most 1024 threads"),
        ({"block": (1, 1, 64)}, {"block": (1, 1, 65)}, "sm_90a", "64 along z"),
        ({"block": 32, "cluster": 8}, {"block": 32, "cluster": (3, 3)}, "sm_120a", "a cluster has at most 8 blocks"),
        ({"block": 32, "cluster": 16}, {"block": 32, "cluster": (3, 6)}, "sm_90a", "a cluster has at most 16 blocks"),
        ({"block": 32, "cluster": 1}, {"block": 32, "cluster": 2}, "sm_80", "sm_80 has no clusters"),
    ],
)
def test_launch_shape_against_the_target(good, bad, arch, cause):
    @ctm.kernel  # refused
    def kernel(wrong: ctm.Const):
        ctm.launch_with(**(bad if wrong else good))

    refused(kernel, arch=arch, saying=cause)


@pytest.mark.parametrize(("threads", "kept", "most"), [(384, 40, 232), (384, 24, 240), (512, 32, 160), (640, 32, 112)])
def test_register_budget(threads, kept, most):
    @ctm.kernel(block=threads)
    def kernel(wrong: ctm.Const):
        if ctm.warpgroup.index() > 0:
            ctm.warpgroup.grow_registers(most + 8 * wrong)  # refused
        else:
            ctm.warpgroup.shrink_registers(kept)

    asked = 128 * kept + (threads - 128) * (most + 8)
    refused(kernel, saying=f"this waits for ever: the block's warpgroups ask for {asked} registers")


def test_nobody_gives_registers_up():
    @ctm.kernel(block=384)
    def kernel(wrong: ctm.Const):
        if ctm.warpgroup.index() > 0:
            ctm.warpgroup.grow_registers(232)  # refused
        elif not wrong:
            ctm.warpgroup.shrink_registers(40)

    refused(kernel, saying="Its 384 threads start with at most 168 each")


def test_resident_blocks_share_the_register_file():
    @ctm.kernel(block=256)
    def kernel(wrong: ctm.Const):
        ctm.launch_with(min_resident_blocks=2 if wrong else 1)
        if ctm.warpgroup.index() > 0:
            ctm.warpgroup.grow_registers(232)  # refused
        else:
            ctm.warpgroup.shrink_registers(40)

    refused(kernel, saying="ask for 34816 registers, but it has 32768")


def test_shrink_to_more_registers():
    @ctm.kernel(block=512)
    def kernel(wrong: ctm.Const):
        ctm.warpgroup.shrink_registers(136 if wrong else 128)  # refused

    refused(kernel, saying="this shrinks to 136 registers per thread, but they have at most 128")


def test_grow_to_fewer_registers():
    @ctm.kernel(block=512)
    def kernel(wrong: ctm.Const):
        ctm.warpgroup.shrink_registers(64)
        ctm.warpgroup.grow_registers(56 if wrong else 72)  # refused

    refused(kernel, saying="this grows to 56 registers per thread, but they have 64")


def test_warpgroups_may_pass_registers_on():
    @ctm.kernel(block=512)
    def kernel():
        ctm.warpgroup.shrink_registers(64)
        ctm.warpgroup.grow_registers(256)
        ctm.warpgroup.shrink_registers(64)

    accepted(kernel)


def test_value_from_another_kernel():
    kept = []

    @ctm.kernel(block=32)
    def kernel(out: cute.TensorMut, wrong: ctm.Const):
        kept.append(out[1])
        out[0] = kept[0]  # refused

    refused(kernel, floats(), saying="in a branch, a loop or a kernel that it has left")


ACCESSES = {
    "element": lambda held, index: held[index, 0],  # refused
    "slice": lambda held, index: held[index, :].load()[0],  # refused
    "pointer": lambda held, index: held.pointer[index],  # refused
}


@pytest.mark.parametrize("access", ACCESSES)
def test_run_time_index_into_registers_warns(access):
    @ctm.kernel(block=32)
    def kernel(out: cute.TensorMut, index: ctm.Int32, slow: ctm.Const):
        held = cute.register_tensor(ctm.Float32, (4, 2))
        held.store(1.0)
        out[0] = ACCESSES[access](held, index if slow else 2)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        accepted(kernel, floats(), 1, False)
        assert not caught
        accepted(kernel, floats(), 1, True)
    (warning,) = caught
    assert warning.category is ctm.KernelWarning
    assert "a run-time index into `held` costs a stack frame" in str(warning.message)
    assert warning.filename == __file__
    assert linecache.getline(warning.filename, warning.lineno).strip().endswith(MARK)
