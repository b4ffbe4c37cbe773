"""What other compilers emit and ours does not, against NumPy. test_hardware.py runs what a Hopper has on one."""

import numpy as np
import pytest
from sim.collective_cases import BARRIER, CLUSTER_SYNC, START, expect, words
from sim.harness import Kernel, wait
from sim.test_checks import kernel as scenario
from sim.tma_cases import ACQUIRE, CASES, RELEASE, changed_map, im2col, load, numbered, store, wide_registers

from cute_sim import SimulationError

BLACKWELL = {"target": "sm_100a"}
CANCEL = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.multicast::cluster::all"


def shown(kernel, dtype, *shape):
    return kernel.simulate()[1].view(dtype)[: np.prod(shape)].reshape(shape)


def report(kernel, old="", new=""):
    assert old in kernel.body
    kernel.body = kernel.body.replace(old, new)
    with pytest.raises(SimulationError) as caught:
        kernel.simulate()
    return caught.value


def test_im2col_gives_a_column_of_the_convolution():
    padded = np.pad(numbered((3, 9, 8, 16)), ((0, 0), (1, 1), (1, 1), (0, 0)))
    pixels = padded[:, 2::2, 1:9:2].reshape(-1, 16)  # the filter's tap at row 2, column 1, with a stride of 2
    np.testing.assert_array_equal(shown(CASES["im2col with strides"](), np.uint16, 48, 16), pixels[6:54])
    outside = im2col((3, 10, 32), 40, (16, 9, 0), (1,), ((-2,), (-1,)))
    assert "outside its bounding box" in report(outside).message


def test_gather_and_scatter_move_four_rows():
    source = numbered((20, 64))
    gathered = shown(load(source, (1, 32), (16, 7, 2, 25, 7), 256, "tile::gather4", **BLACKWELL), np.uint16, 4, 32)
    np.testing.assert_array_equal(gathered, [source[7, 16:48], source[2, 16:48], np.zeros(32), source[7, 16:48]])
    right = np.zeros((20, 64), np.uint16)
    right[[7, 2, 11], 16:48] = numbered((4, 32))[[0, 1, 3]]
    scattered = store((20, 64), (1, 32), (16, 7, 2, 25, 11), "tile::scatter4", **BLACKWELL).simulate()[0]
    np.testing.assert_array_equal(scattered, right)
    assert "not 1" in report(load(source, (2, 32), (0,) * 5, 256, "tile::gather4", **BLACKWELL)).message


def test_packed_elements_are_counted_in_nibbles():
    source = numbered((4, 128), np.uint8)
    kernel = load(source, (4, 64), (32, 0), 128, type="b4x16", shape=(256, 4), **BLACKWELL)
    np.testing.assert_array_equal(shown(kernel, np.uint8, 4, 32), source[:, 16:48])


@pytest.mark.parametrize(("name", "width"), [("b4x16_p64", 8), ("b6x16_p32", 12)])
def test_padded_elements_come_16_to_a_unit_and_count_without_their_padding(name, width):
    source = numbered((3, 16 * width), np.uint8)
    kernel = load(source, (4, 128), (128, 0), 32 * width, type=name, shape=(256, 3), **BLACKWELL)
    right = np.pad(source[:, 8 * width :], ((0, 1), (0, 0))).reshape(4, 8, width)
    np.testing.assert_array_equal(shown(kernel, np.uint8, 4, 8, 16)[..., :width], right)


@pytest.mark.parametrize(("atomicity", "atoms"), [(1, 4), (3, 2)])
def test_a_swizzle_of_wider_atoms(atomicity, atoms):
    source = numbered((8, 64))
    kernel = load(source, (8, 64), (0, 0), 1024, swizzle=128, swizzle_atomicity=atomicity, **BLACKWELL)
    row, atom = np.indices((8, atoms))
    right = source.reshape(8, atoms, -1)[row, atom ^ row % atoms]
    np.testing.assert_array_equal(shown(kernel, np.uint16, *right.shape), right)


@pytest.mark.parametrize("space", ["global", "shared::cta"])
def test_a_changed_map_takes_effect_only_behind_its_fences(space):
    tile = shown(changed_map(space), np.float32, 2, 2, 8)
    np.testing.assert_array_equal(tile[:, 0], numbered((3, 5, 24))[1:, 3, 8:16])
    assert np.isnan(tile[:, 1]).all()
    for fence in (ACQUIRE, RELEASE) if space == "global" else (ACQUIRE,):
        assert "a changed tensor map needs" in report(changed_map(space), fence).message


def test_registers_of_128_bits():
    old, (new, (swapped, exchanged, found)) = words(32, 4), wide_registers().simulate()
    np.testing.assert_array_equal([swapped, exchanged, found], [old[:, [2, 3, 0, 1]], old, old])
    np.testing.assert_array_equal([new[::2], new[1::2]], [swapped[::2], old[1::2]])


def test_a_parameter_is_found_by_an_address_of_32_bits():
    body = """mov.b32 %r0, p1; cvt.u64.u32 %d0, %r0; cvta.param.u64 %d0, %d0; ld.u64 %d1, [%d0];
        ld.param.u64 %d2, [%r0]; st.global.b32 [%d1], 5; st.global.b32 [%d2+4], 6;"""
    assert Kernel(body, [np.zeros(2, np.int32)] * 2).simulate()[1].tolist() == [5, 6]


def test_warps_may_set_their_registers_at_different_statements():
    resize = "setmaxnreg.dec.sync.aligned.u32 40;"
    body = f"setp.lt.u32 %p0, %t, 64; @%p0 bra A; {resize} bra B; A: {resize} B: st.global.b32 [%o0], %t;"
    kernel = Kernel(body, [np.zeros(192, np.int32)], 192)
    assert kernel.simulate()[0].tolist() == list(range(192))
    assert report(kernel, "%t, 64", "%t, 48").kind == "divergence"


def test_a_warp_reaches_its_own_quarter_of_tensor_memory_from_lane_0():
    load = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r6}, [%r2];"
    stored = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r1], {%t}; tcgen05.wait::st.sync.aligned;"
    result = scenario("tensor memory", load, f"{stored} {load} st.global.b32 [%o0], %r6;").simulate()[0]
    assert result[:128].tolist() == list(range(128))


def work_stealing():
    """Each block notes which block did its work."""
    body = f"""{START} mov.u32 %r0, %b; mov.u32 %r1, %cluster_ctarank; mov.b32 %r2, 0; or.b32 %r3, %r1, %t;
        setp.eq.u32 %p0, %r3, 0;
        WORK: {CLUSTER_SYNC} mad.wide.u32 %d0, %r0, 4, %a0; @%p7 st.global.b32 [%d0], %b; {expect(16)}
        @%p0 {CANCEL}.b128 [%s], [{BARRIER}]; {wait(BARRIER, "%r2")} xor.b32 %r2, %r2, 1;
        {{ .reg .b128 answer; ld.shared.b128 answer, [%s];
        clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p1, answer;
        clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {{%r0, _, _, _}}, answer; }}
        fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster; add.u32 %r0, %r0, %r1;
        @%p1 bra WORK; {CLUSTER_SYNC}"""
    return Kernel(body, [np.full(14, -1, np.int32)], grid=14, cluster=2, **BLACKWELL)


def test_the_first_clusters_take_over_all_the_others():
    for seed in range(3):
        workers = work_stealing().simulate(seed=seed)[0].reshape(7, 2)
        assert {tuple(pair) for pair in workers.tolist()} == {(0, 1), (2, 3)}
    assert (
        report(work_stealing(), "bra WORK;", f"bra WORK; @%p0 {CANCEL}.b128 [%s], [{BARRIER}];").rule
        == "cancel-after-failure"
    )
