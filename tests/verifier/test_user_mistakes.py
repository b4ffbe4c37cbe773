"""A mistake ends in a message at the user's line on both backends, never in a compiler's dump or a crash."""

import pytest
from twins import floats, refused

import ctm_py as ctm
import cute_py as cute
from cute_ir.toolchain.tools import find_tool


def barrier(arrivals=128):
    ready = ctm.Mbarrier.allocate()
    if ctm.thread.index() == 0:
        ready.init(arrivals)
    ctm.block.sync()
    return ready


def unrolled(out, count):
    for index in ctm.runtime_range(4, unroll=count):
        out[0, index] = 1.0


def multiplied(out, n, sums=None):
    mma = cute.TiledMma(cute.WgmmaAtom(ctm.Float16, n))
    a, b = (cute.shared_tensor(ctm.Float16, cute.operand_layout(ctm.Float16, (rows, 64))) for rows in (64, n))
    sums = sums or mma.accumulator((64, n), initial=0)
    mma.multiply(sums, a, b)
    mma.wait()
    mma.store_c(sums.load(), out.local_tile((64, n), (0, 0)))


def loaded(out, ready, multicast=None):
    tile = cute.shared_tensor(out.dtype, cute.Layout((8, 8), (8, 1)))
    cute.tma_load(out.local_tile((8, 8), (0, 0)), tile, ready, multicast)


def floats_in_shared():
    return ctm.allocate_shared(ctm.Float32, 4)


MISTAKES = {
    "`unroll` is a positive compile-time count, not 0": lambda out: unrolled(out, 0),
    "`unroll` is a positive compile-time count, not True": lambda out: unrolled(out, True),
    "`unroll` is a positive compile-time count, not 'full'": lambda out: unrolled(out, "full"),
    "the groups left pending are 0 or more, not -1": lambda out: ctm.warpgroup.mma_wait(-1),
    "the groups left pending are 0 or more, not -2": lambda out: ctm.tma.wait_stores(-2),
    "an mbarrier counts 1 to 1048575 arrivals, not 0": lambda out: barrier(ctm.Int32(0)),
    "an mbarrier expects 0 to 1048575 bytes, not -4": lambda out: barrier().arrive(expect_bytes=-4),
    "an mbarrier lies in shared memory": lambda out: loaded(out, ctm.Mbarrier(out.pointer)),
    "an mbarrier lies at a multiple of 8 bytes": lambda out: ctm.Mbarrier(floats_in_shared() + 1).init(1),
    "a cluster of 1 has no block of rank 3": lambda out: barrier().arrive_in_block(3),
    "has no block of rank 1": lambda out: ctm.cluster.store(floats_in_shared(), 0, 1.0, ctm.thread.index()),
    "the mask 0b11 does not name blocks of a cluster of 1": lambda out: loaded(out, barrier(), cute.Multicast(0, 2, 3)),
    "counts whole warps, not 33 threads": lambda out: ctm.block.NamedBarrier(1, ctm.Int32(33)).sync(),
    "a thread has at most 512 KiB of its own": lambda out: cute.register_tensor(ctm.Float32, 1 << 20),
    "needs integer strides": lambda out: cute.make_tensor(out.pointer, cute.identity_tensor((4, 4)).layout).load(),
    "each value of an accumulator needs a register of its own": lambda out: multiplied(
        out, 64, cute.register_tensor(ctm.Float32, cute.Layout(((2, 2, 8), 1, 1), ((0, 0, 0), 0, 0)))
    ),
}


def refusal(mistake, backend, **launch):
    @ctm.kernel(block=128, **launch)
    def kernel(out: cute.TensorMut):
        mistake(out)

    with pytest.raises(ctm.KernelError) as caught:
        kernel.compile(floats(64, 256), arch="sm_90a", backend=backend)
    assert caught.value.source.file == __file__
    return caught.value


@pytest.mark.parametrize("cause", MISTAKES)
def test_mistake(cause, backend):
    assert cause in refusal(MISTAKES[cause], backend).cause


def test_refusal_from_the_lowering_has_the_line(backend):
    def beyond_any_index(out):
        out[0, 0] = out[1 << 70, 0]

    assert refusal(beyond_any_index, backend).source.text == "out[0, 0] = out[1 << 70, 0]"


@pytest.mark.parametrize(
    ("n", "cause"),
    [
        (256, "this wgmma needs 128 registers for its sums alone, but each of its threads has at most 128"),
        pytest.param(
            240,
            "registers per thread, but the kernel has 128",
            marks=pytest.mark.skipif(find_tool("ptxas") is None, reason="only ptxas knows this"),
        ),
    ],
)
def test_too_few_registers_for_an_mma(n, cause, backend):
    error = refusal(lambda out: multiplied(out, n), backend, min_resident_blocks=4)
    assert cause in error.cause
    assert error.source.text == "mma.multiply(sums, a, b)"


def test_lanes_that_their_mask_leaves_out():
    @ctm.kernel(block=32)
    def kernel(out: cute.TensorMut, wrong: ctm.Const):
        if ctm.warp.lane() < (20 if wrong else 16):
            out[0] = ctm.warp.shuffle_xor(out[1], 1, mask=0xFFFF)  # refused

    refused(kernel, floats(), saying="the mask of this shfl.sync leaves out threads 16 to 19")


def test_cluster_wait_without_an_arrival():
    @ctm.kernel(block=32, cluster=2)
    def kernel(wrong: ctm.Const):
        if not wrong:
            ctm.cluster.arrive()
        ctm.cluster.wait()  # refused

    refused(kernel, saying="this waits at the cluster's barrier without arriving")


def test_cluster_sync_after_an_arrival():
    @ctm.kernel(block=32, cluster=2)
    def kernel(wrong: ctm.Const):
        ctm.cluster.arrive()
        if not wrong:
            ctm.cluster.wait()
        ctm.cluster.sync()  # refused

    refused(kernel, saying="this arrives at the cluster's barrier twice, with no wait between")
