"""Races and hangs from other projects' trackers, each cut down to its cause. Each is caught, and its fix runs clean."""

import numpy as np
import pytest
from sim.harness import Kernel
from sim.test_checks import DEALLOC, TMEM_LOAD
from sim.test_ordering import STORE, WAIT_ST

import ctm_py as ctm
import cute_py as cute
from cute_sim import Findings, SimulationError

SEEDS = range(4)


def report(launch):
    with pytest.raises(SimulationError) as caught:
        launch()
    return caught.value


@ctm.kernel(block=32, cluster=2)
def grouped_k_loop(k_tiles: cute.Tensor, done: cute.TensorMut, tiles_per_group: ctm.Int32):
    """Both blocks of a cluster free each stage, as they must where they share a multicast."""
    empty, tile = ctm.Mbarrier.allocate(), ctm.block.index(0)
    if ctm.thread.index() == 0:
        empty.init(2)
        ctm.fence.mbarrier_init()
    ctm.cluster.sync()
    if ctm.thread.index() == 0:
        for k_tile in range(k_tiles[tile // tiles_per_group]):
            done[tile] += 1
            for rank in ctm.static_range(2):
                empty.arrive_in_block(rank)
            empty.wait(k_tile % 2)
    ctm.cluster.sync()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cluster_that_straddles_two_groups_hangs(seed):
    """deepseek-ai/DeepGEMM#429: with an odd number of tiles in a group, a cluster's blocks differ in their K."""
    k_tiles, done, options = np.array([3, 2], np.int32), np.zeros(8, np.int32), {"simulator": {"seed": seed}}
    grouped_k_loop.launch(k_tiles, done, 4, grid=8, **options)
    assert done.tolist() == [3] * 4 + [2] * 4
    error = report(lambda: grouped_k_loop.launch(k_tiles, done, 3, grid=6, **options))
    assert error.kind == "deadlock" and "thread 0 of block 2: waiting for phase 2" in error.message


@ctm.kernel(block=96)
def handshake(out: cute.TensorMut, tiles: ctm.Int32, barriers: ctm.Const[int]):
    """Two warps tell a third of each tile that they finish. It lets them run one tile ahead."""
    allowed = ctm.Mbarrier.allocate(2)
    if ctm.thread.index() == 0:
        for stage in ctm.static_range(2):
            allowed[stage].init(1)
    ctm.block.sync()
    for pair in range(tiles // 2):
        for stage in ctm.static_range(2):
            finished = ctm.NamedBarrier(1 + stage % barriers, 96)
            if ctm.warp.index() < 2:
                allowed[stage].wait(pair % 2 ^ 1)
                out[ctm.thread.index()] += 1
                finished.arrive()
            else:
                finished.sync()
                if ctm.warp.elect():
                    allowed[stage].arrive()


@pytest.mark.parametrize("seed", SEEDS)
def test_warps_that_run_ahead_arrive_twice_at_a_named_barrier(seed):
    """flashinfer-ai/flashinfer#4732. The fix takes turns with two barriers."""
    out = np.zeros(64, np.int32)
    handshake.launch(out, 6, 2, grid=1, simulator={"seed": seed})
    assert set(out) == {6}
    assert report(lambda: handshake.launch(out, 6, 1, grid=1, simulator={"seed": seed})).rule == "barrier-phase"


@ctm.kernel(block=32)
def preprocess(x: cute.Tensor, sums: cute.TensorMut):
    value = x[ctm.thread.index()]
    ctm.grid.launch_dependents()
    sums[ctm.thread.index()] = 2 * value


@ctm.kernel(block=64)
def backward(sums: cute.Tensor, out: cute.TensorMut, waiting_warp: ctm.Const[int]):
    """Warp 0 loads, and warp 1 stores."""
    staged, lane = cute.shared_tensor(ctm.Float32, 32), ctm.warp.lane()
    if ctm.warp.index() == waiting_warp:
        ctm.grid.wait_for_previous()
    if ctm.warp.index() == 0:
        staged[lane] = sums[lane]
    ctm.block.sync()
    if ctm.warp.index() == 1:
        out[lane] = staged[lane]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_warp_that_loads_does_not_wait_for_the_previous_kernel(seed):
    """Dao-AILab/flash-attention#2498, and a review of flashinfer-ai/flashinfer#4685."""
    x, sums, out = np.ones((3, 32), np.float32)

    def both(waiting_warp):
        preprocess.launch(x, sums, grid=1)
        backward.launch(sums, out, waiting_warp, grid=1, simulator={"seed": seed})

    both(0)
    assert set(out) == {2}
    assert report(lambda: both(1)).rule == "dependent-launch"


@pytest.mark.parametrize("seed", SEEDS)
def test_statistics_are_handed_over_before_their_store_has_ended(seed):
    """NVIDIA/cutlass#3653. It stays an error at the lenient level, in a kernel with no tcgen05.fence."""
    body = f"""setp.lt.u32 %p0, %t, 32; @%p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s], 32;
        bar.sync 0; ld.shared.b32 %r1, [%s]; mov.b32 %r2, %r1; setp.lt.u32 %p1, %t, 128;
        @%p1 {STORE} {WAIT_ST} bar.sync 1; @!%p1 {TMEM_LOAD} tcgen05.wait::ld.sync.aligned; bar.sync 2; {DEALLOC}"""

    def simulate(text):
        Kernel(text, [], 256, target="sm_100a").simulate(seed=seed, findings=Findings(strict=False))

    simulate(body)
    assert "tcgen05.wait::st" in report(lambda: simulate(body.replace(WAIT_ST, ""))).message
