"""Coordinates, shuffles, votes, barriers, atomics and clusters."""

import ml_dtypes
import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from language.helpers import assert_refused, in_kernel

THREADS = np.arange(64, dtype=np.int32)
LANES = THREADS % 32


def test_coordinates(run):
    @ctm.kernel(block=(16, 4, 2), cluster=(2, 2))
    def locate(out: cute.TensorMut):
        thread, block, cluster = ctm.thread, ctm.block, ctm.cluster
        found = (*map(thread.index, range(3)), ctm.warp.lane(), ctm.warp.index(), ctm.warpgroup.index())
        found += (cluster.rank(), cluster.index(0), cluster.block_index(1), cluster.count(0), *thread.index_2d())
        for k, value in enumerate(found):
            out[k, block.index(1), block.index(0), thread.index()] = value

    out = np.zeros((12, 2, 4, 128), np.int32)
    run(locate, out, grid=(4, 2))
    y, x, t = np.indices(out.shape[1:])
    expected = [t % 16, t // 16 % 4, t // 64, t % 32, t // 32, 0 * t, x % 2 + 2 * y, x // 2, y, 0 * t + 2]
    np.testing.assert_array_equal(out, [*expected, 4 * y + t // 16 % 4, 16 * x + t % 16])


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.int64, np.float64])
def test_shuffles(run, dtype):
    def every(x, lane):
        warp = ctm.warp
        within = warp.shuffle(x, 11, width=8), warp.shuffle_up(x, 3, width=8), warp.shuffle_down(x, 3, width=8)
        return (
            warp.shuffle(x, 31 - lane),
            warp.shuffle_xor(x, 5),
            warp.shuffle_up(x, 2),
            warp.shuffle_down(x, 2),
            *within,
        )

    x, t = (THREADS - 20).astype(dtype), THREADS
    sources = [t ^ 31, t ^ 5, t - 2 * (LANES >= 2), t + 2 * (LANES < 30)]
    sources += [t - t % 8 + 3, t - 3 * (t % 8 >= 3), t + 3 * (t % 8 < 5)]
    np.testing.assert_array_equal(in_kernel(run, every, x, LANES, results=7, dtype=dtype), x[np.array(sources)])


def test_votes(run):
    def every(t):
        among_four = -1
        if t % 32 < 4:
            among_four = ctm.warp.ballot(t % 2, mask=15) + ctm.warp.shuffle(t, 3, mask=15)
            ctm.warp.sync(mask=15)
        elected = ctm.warp.ballot(ctm.warp.elect()).bit_count()
        return ctm.warp.any(t == 40), ctm.warp.all(t < 40), ctm.warp.ballot(t % 3 == 0), among_four, elected

    ballots = [sum(1 << int(t % 32) for t in warp if t % 3 == 0) for warp in THREADS.reshape(2, 32)]
    among_four = np.where(LANES < 4, 10 + THREADS - LANES + 3, -1)
    expected = [THREADS >= 32, THREADS < 32, np.repeat(ballots, 32), among_four, np.ones(64)]
    np.testing.assert_array_equal(in_kernel(run, every, THREADS, results=5), expected)


def test_named_barrier_hands_values_from_one_warp_to_another(run):
    @ctm.kernel(block=96)
    def hand_over(out: cute.TensorMut):
        buffer, ready = cute.shared_tensor(ctm.Int32, 32), ctm.NamedBarrier(1, threads=64)
        lane, warp = ctm.warp.lane(), ctm.warp.index()
        count = ctm.block.count(lane < 5)
        if warp == 0:
            buffer[lane] = lane * count
            ready.arrive()
        elif warp == 2:
            ready.sync()
            out[lane] = buffer[31 - lane]

    out = np.zeros(32, np.int32)
    run(hand_over, out, grid=1)
    np.testing.assert_array_equal(out, 15 * np.arange(32)[::-1])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_mbarrier_phases(run, arch):
    @ctm.kernel(block=64)
    def relay(out: cute.TensorMut):
        buffer, barrier, thread = cute.shared_tensor(ctm.Int32, (64, 3)), ctm.Mbarrier.allocate(), ctm.thread.index()
        if thread == 0:
            barrier.init(64)
        ctm.block.sync()
        for turn in range(3):
            buffer[thread, turn] = thread + turn
            barrier.arrive()
            barrier.wait(turn % 2)
            out[thread] += buffer[63 - thread, turn]
            ctm.block.sync()

    out = np.zeros(64, np.int32)
    run(relay, out, grid=1, arch=arch)
    np.testing.assert_array_equal(out, 3 * THREADS[::-1] + 3)


@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_atomic_histogram(run, dtype):
    @ctm.kernel(block=64)
    def histogram(keys: cute.Tensor, counts: cute.TensorMut):
        local, thread = cute.shared_tensor(counts.dtype, 8), ctm.thread.index()
        if thread < 8:
            local[thread] = 0
        ctm.block.sync()
        ctm.atomic.add(local, keys[ctm.thread.index_1d()], 1)
        ctm.block.sync()
        if thread < 8:
            ctm.atomic.add(counts, (thread // 4, thread % 4), local[thread])

    keys, counts = np.random.default_rng(0).integers(0, 8, 192, np.int32), np.zeros((2, 4), dtype)
    run(histogram, keys, counts, grid=3)
    np.testing.assert_array_equal(counts.ravel().astype(int), np.bincount(keys))


def test_every_atomic_update(run):
    @ctm.kernel(block=64)
    def update(cells: cute.TensorMut, seen: cute.TensorMut):
        t, atomic = ctm.thread.index(), ctm.atomic
        atomic.min(cells, 0, t - 9)
        atomic.max(cells, 1, t - 9, order="acq_rel", scope="block")
        atomic.and_(cells, 2, ~(1 << t % 4))
        atomic.or_(cells, 3, 1 << t % 4, scope="system")
        atomic.xor(cells.pointer, 4, t + 1)
        seen[0, t] = atomic.exchange(cells, 5, t)
        seen[1, t] = atomic.compare_and_swap(cells, 6, -1, t)

    cells, seen = np.array([0, 0, 255, 0, 0, 64, -1], np.int32), np.zeros((2, 64), np.int32)
    run(update, cells, seen, grid=1)
    assert cells[:5].tolist() == [-9, 54, 240, 15, 64]
    assert sorted([*seen[0], cells[5]]) == list(range(65))
    assert seen[1].tolist() == [-1 if t == cells[6] else cells[6] for t in range(64)]


@pytest.mark.parametrize("fenced", [False, True])
def test_last_block_to_finish_sees_the_writes_of_all(run, fenced):
    @ctm.kernel(block=1)
    def total(parts: cute.TensorMut, done: cute.TensorMut, fenced: ctm.Const):
        parts[ctm.block.index()] = ctm.block.index() + 1
        if fenced:
            ctm.fence.memory()
        if ctm.atomic.add(done, 0, 1, order="relaxed" if fenced else "acq_rel") == ctm.grid.size() - 1:
            if fenced:
                ctm.fence.memory("gpu", "sc")
            result = ctm.atomic.load(done, 1)
            for k in range(parts.size):
                result += parts[k]
            ctm.atomic.store(done, 1, result)

    done = np.zeros(2, np.int32)
    run(total, np.zeros(6, np.int32), done, fenced, grid=6)
    assert done.tolist() == [6, 21]


@pytest.mark.parametrize("way", ["load", "store", "store_async", "mbarrier", "atomic"])
def test_blocks_of_a_cluster_pass_values_round(run, way):
    @ctm.kernel(block=32, cluster=4)
    def rotate(out: cute.TensorMut, way: ctm.Const):
        cluster, lane = ctm.cluster, ctm.thread.index()
        box, barrier = cute.shared_tensor(ctm.Int32, (4, 32)), ctm.Mbarrier.allocate()
        values, following = [1000 * cluster.rank() + 4 * lane + k for k in range(4)], (cluster.rank() + 1) % 4
        box[None, lane].store(cute.Fragment(values) if way == "load" else 0)
        if lane == 0:
            barrier.init(32)
            ctm.fence.mbarrier_init()
        ctm.fence.async_shared()
        cluster.sync()
        if way == "load":
            received = cluster.load(box, (0, lane), (cluster.rank() + 3) % 4, count=4)
        else:
            if way == "store_async":
                barrier.arrive(expect_bytes=16)
                cluster.store_async(box, (0, lane), values, following, barrier)
                barrier.wait(0, scope="cluster")
            elif way == "mbarrier":
                cluster.store(box, (0, lane), values, following)
                barrier.arrive_in_block(following, scope="cluster")
                barrier.wait(0, scope="cluster")
            else:
                for k, value in enumerate(values):
                    (cluster.store if way == "store" else ctm.atomic.add)(box, (k, lane), value, rank=following)
                cluster.sync()
            received = box[None, lane].load()
        cluster.arrive(relaxed=way != "load")
        for k, value in enumerate(received):
            out[cluster.rank(), lane, k] = value
        cluster.wait()

    out = np.zeros((4, 32, 4), np.int32)
    run(rotate, out, way, grid=4)
    np.testing.assert_array_equal(out.reshape(4, 128), np.array([[3000], [0], [1000], [2000]]) + np.arange(128))


def test_dependent_launch(run):
    @ctm.kernel(block=32)
    def step(x: cute.TensorMut):
        ctm.grid.launch_dependents()
        ctm.grid.wait_for_previous()
        x[ctm.thread.index()] = 2 * x[ctm.thread.index()] + 1

    x = np.zeros(32, np.int32)
    for _ in range(3):
        run(step, x, grid=1)
    assert set(x) == {7}
    assert step.compile(x).manifest.dependent


def test_shared_allocations_size_the_launch():
    @ctm.kernel(block=32)
    def allocate(out: cute.TensorMut):
        small, large = ctm.allocate_shared(ctm.Uint8, 3, alignment=1), ctm.allocate_shared(ctm.Float64, 8000, 128)
        small[0], large[0] = 1, 2
        out[0] = small[0] + large[0]

    assert allocate.compile(np.zeros(1), arch="sm_90a").manifest.shared_bytes == 64003


def test_inline_ptx(run):
    def wrapped(x):
        swapped = ctm.inline_ptx("prmt.b32 $0, $1, 0, 0x0123;", x, returns=ctm.Uint32, pure=True)
        text = "{ .reg .b32 t; add.s32 t, $2, $3; setp.gt.s32 $0, t, 40; cvt.rn.f32.s32 $1, t; }"
        large, as_float = ctm.inline_ptx(text, x, 7, returns=(ctm.Bool, ctm.Float32))
        cell = ctm.allocate_shared(ctm.Int32, 64) + x
        ctm.inline_ptx("{ bra $done; $done: st.shared.b32 [$0], $1; }", cell, -x)
        return swapped, large, as_float, cell[0]

    expected = [THREADS << 24, THREADS > 33, THREADS + 7, -THREADS]
    np.testing.assert_array_equal(in_kernel(run, wrapped, THREADS, results=4), expected)


def test_ptxas_error_in_inline_ptx_names_the_line(backend):
    @ctm.kernel(block=1)
    def wrong(out: cute.TensorMut):
        out[0] = ctm.inline_ptx("frobnicate.b32 $0;", returns=ctm.Int32)

    with pytest.raises(ctm.KernelError) as caught:
        wrong.compile(np.zeros(1, np.int32), backend=backend)
    assert "frobnicate" in caught.value.source.text


def shared(dtype=ctm.Int32):
    return ctm.allocate_shared(dtype, 64)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda a, b: ctm.warp.shuffle(a, 0, width=12), "power of two"),
        (lambda a, b: ctm.NamedBarrier(0, 64), "1 to 15"),
        (lambda a, b: ctm.NamedBarrier(1, 48), "whole warps"),
        (lambda a, b: ctm.NamedBarrier(1, 128).sync(), "the block has 64"),
        (lambda a, b: ctm.atomic.xor(shared(ctm.Float32), 0, a), "no atomic xor of Float32"),
        (lambda a, b: ctm.atomic.load(shared(), 0, order="release"), "relaxed, acquire"),
        (lambda a, b: ctm.atomic.add(shared(), 0, a, scope="warp"), "unknown scope"),
        (lambda a, b: ctm.cluster.load(shared(), 0, rank=1), "no block of rank 1"),
        (lambda a, b: ctm.cluster.store(shared(), a, [a, b], rank=0), "only known to be aligned to 4"),
        (lambda a, b: ctm.inline_ptx("mov.b32 %0, %1;", a, returns=ctm.Int32), r"here they are \$0"),
        (lambda a, b: ctm.inline_ptx("mov.b32 $0, $2;", a, returns=ctm.Int32), "has only 2"),
        (lambda a, b: ctm.inline_ptx("mov.b32 $0, $1;", a, returns=ctm.Int32, since=121), "sm_121 or newer"),
    ],
)
def test_misuse_is_refused(function, cause):
    assert_refused(function, cause, "lambda a, b: ctm.")


def test_atomic_update_of_a_read_only_tensor_is_refused():
    @ctm.kernel(block=1)
    def count(counts: cute.Tensor):
        ctm.atomic.add(counts, 0, 1)

    with pytest.raises(ctm.KernelError, match="`counts` is read-only"):
        count.trace(np.zeros(1, np.int32))
