"""The order of a pipeline's steps, its bytes and its members."""

import pytest
from twins import accepted, floats, refused

import ctm_py as ctm
import cute_py as cute

TILE = (ctm.Float32, 64)


def produce(loads, a, n):
    for step in range(n):
        with loads.fill() as stage:
            loads.load(a.local_tile(64, step), stage.a)


def consume(loads, n):
    for _ in range(n):
        loads.wait()
        loads.release()


def specialised(producer, consumer):
    """A kernel in which warp 0 runs `producer(loads, a, n, wrong)`, and two more `consumer(loads, n, wrong)`."""

    @ctm.kernel(block=96)
    def kernel(a: cute.Tensor, n: ctm.Int32, wrong: ctm.Const = False):
        loads = cute.TmaPipeline(2, 64, a=TILE)
        ctm.block.sync()
        if ctm.warp.index() == 0:
            producer(loads, a, n, wrong)
        else:
            consumer(loads, n, wrong)

    return kernel


def with_producer(producer):
    return specialised(producer, lambda loads, n, wrong: consume(loads, n))


def with_consumer(consumer):
    return specialised(lambda loads, a, n, wrong: produce(loads, a, n), consumer)


def test_commit_without_acquire():
    def producer(loads, a, n, wrong):
        for step in range(n):
            with loads.fill() as stage:
                loads.load(a.local_tile(64, step), stage.a)
            if wrong:
                loads.commit()  # refused

    refused(with_producer(producer), floats(), 4, saying="commits a stage of the pipeline `loads` that it has not acq")


def test_acquire_without_commit():
    def producer(loads, a, n, wrong):
        for step in range(4):
            stage = loads.acquire()  # refused
            loads.load(a.local_tile(64, step), stage.a)
            if not wrong or step != 1:
                loads.commit()

    refused(with_producer(producer), floats(), 4, saying="but the last one is not committed")


def test_commit_outside_the_loop():
    def producer(loads, a, n, wrong):
        for step in range(n):
            stage = loads.acquire()  # refused
            loads.load(a.local_tile(64, step), stage.a)
            if not wrong:
                loads.commit()
        if wrong:
            loads.commit()

    refused(with_producer(producer), floats(), 4, saying="but the last one is not committed")


def test_load_after_commit():
    def producer(loads, a, n, wrong):
        for step in range(n):
            stage = loads.acquire()
            if wrong:
                loads.commit()
            loads.load(a.local_tile(64, step), stage.a)  # refused
            if not wrong:
                loads.commit()

    refused(with_producer(producer), floats(), 4, saying="loads into the pipeline `loads` with no stage acquired")


def test_nobody_produces():
    def producer(loads, a, n, wrong):
        if ctm.warp.index() == int(wrong):
            produce(loads, a, n)

    def consumer(loads, n, wrong):
        loads.wait()  # refused

    refused(specialised(producer, consumer), floats(), 1, saying="no thread commits a stage of the pipeline `loads`")


def test_release_without_wait():
    def consumer(loads, n, wrong):
        for step in range(n):
            if wrong or step > 0:
                loads.release()  # refused
            loads.wait()
        loads.release()

    refused(with_consumer(consumer), floats(), 4, saying="releases a stage of the pipeline `loads` that it has not wai")


@pytest.mark.parametrize("lag", [0, 1])
def test_one_release_too_many_after_the_loop(lag):
    def consumer(loads, n, wrong):
        for step in range(n):
            loads.wait()
            if step >= lag:
                loads.release()
        for _ in ctm.static_range(lag + wrong):
            loads.release()  # refused

    refused(with_consumer(consumer), floats(), 4, saying="that it has not waited for")


def test_never_released():
    def consumer(loads, n, wrong):
        for _ in range(3 if wrong else 2):
            loads.wait()  # refused

    refused(with_consumer(consumer), floats(), 2, saying="no stage of the pipeline `loads` has been released")


def test_wait_on_one_path_only():
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, mode: ctm.Int32, wrong: ctm.Const):
        loads = cute.TmaPipeline(2, 32, a=TILE)
        ctm.block.sync()
        produce(loads, a, 1)
        if mode > 0:
            loads.wait()
        if wrong or mode > 0:
            loads.release()  # refused

    error = refused(kernel, floats(), 1, saying="that it has not waited for")
    assert error.remedy.endswith(f"when the condition at {__file__}:{error.source.line - 3} is false.")


def delayed_from_a_start(loads, n, wrong):
    first = ctm.block.index()
    for step in range(first, first + n):
        if step > first:
            loads.release()
        loads.wait()
    if n > 0:
        loads.release()


def all_but_the_last(loads, n, wrong):
    for step in range(n):
        loads.wait()
        if step < n - 1:
            loads.release()
    loads.release()


def by_a_flag(loads, n, wrong):
    holding, step = False, 0
    while step < n:
        if holding:
            loads.release()
        loads.wait()
        holding, step = True, step + 1
    if holding:
        loads.release()


def under_equivalent_conditions(loads, n, wrong):
    if n > 0:
        loads.wait()
    if n >= 1:
        loads.release()


def in_tiles(loads, n, wrong):
    for _ in range(n // 2):
        for step in range(n // 2):
            loads.wait()
            if step > 0:
                loads.release()
        if n // 2:
            loads.release()


def with_a_stage_for_each_trip(loads, n, wrong):
    for _ in range(n):
        loads.wait()


def with_an_early_exit(loads, n, wrong):
    while True:
        stage = loads.wait()
        last = stage.a[0] > 0
        if last:
            break
        loads.release()
    loads.release()


@pytest.mark.parametrize(
    ("consumer", "trips"),
    [
        (delayed_from_a_start, 4),
        (all_but_the_last, 4),
        (by_a_flag, 4),
        (under_equivalent_conditions, 1),
        (in_tiles, 4),
        (with_a_stage_for_each_trip, 2),
        (with_an_early_exit, 1),
    ],
)
def test_sound_consumers_pass_both_the_verifier_and_the_simulator(consumer, trips):
    kernel, ones = with_consumer(consumer), floats() + 1
    accepted(kernel, ones, trips)
    kernel.launch(ones, trips, grid=1, arch="sm_90a")


@pytest.mark.parametrize("kind", [cute.TmaPipeline, cute.CpAsyncPipeline])
def test_prologue_longer_than_the_ring(kind):
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, wrong: ctm.Const):
        loads = kind(2, 32, a=TILE)
        ctm.block.sync()
        for step in range(3 if wrong else 2):
            with loads.fill() as stage:  # refused
                loads.load(a.local_tile(64, step), stage.a)
        consume(loads, 2)

    refused(kernel, floats(), saying="every stage of the pipeline `loads` is taken")


def test_wait_before_the_same_threads_fill():
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, n: ctm.Int32, wrong: ctm.Const):
        loads = cute.CpAsyncPipeline(2, 32, a=TILE)
        ctm.block.sync()
        produce(loads, a, 0 if wrong else 1)
        for step in range(n):
            loads.wait()  # refused
            if step + 1 < n:
                produce(loads, a, 1)
            loads.release()

    refused(kernel, floats(), 4, saying="have no stage under way")


def test_a_tile_is_not_loaded():
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, b: cute.Tensor, n: ctm.Int32, wrong: ctm.Const):
        loads = cute.TmaPipeline(2, 32, a=TILE, b=TILE, c=TILE)
        ctm.block.sync()
        for step in range(n):
            with loads.fill() as stage:
                loads.load(a.local_tile(64, step), stage.a)
                loads.load(b.local_tile(64, step), stage.b)  # refused
                if not wrong:
                    loads.load(b.local_tile(64, step), stage.c)
            consume(loads, 1)

    cause = "the pipeline `loads` expects 768 bytes per stage, but its copies bring 512"
    error = refused(kernel, floats(), floats(), 4, saying=cause)
    assert error.remedy == "`a` brings 256 and `b` brings 256. Consumers would wait for ever."


def test_a_tile_is_loaded_on_one_path_only():
    @ctm.kernel(block=32)
    def kernel(a: cute.Tensor, gated: ctm.Bool, wrong: ctm.Const):
        loads = cute.TmaPipeline(2, 32, a=TILE, b=TILE)
        ctm.block.sync()
        with loads.fill() as stage:
            loads.load(a.local_tile(64, 0), stage.a)  # refused
            if gated:
                loads.load(a.local_tile(64, 1), stage.b)
            elif not wrong:
                loads.load(a.local_tile(64, 2), stage.b)
        consume(loads, 1)

    refused(kernel, floats(), True, saying="This happens when `gated` is false.")


def test_pipeline_used_before_the_barrier():
    @ctm.kernel(block=64)
    def kernel(a: cute.Tensor, wrong: ctm.Const):
        loads = cute.TmaPipeline(2, 32, a=TILE)
        if not wrong:
            ctm.block.sync()
        if ctm.warp.index() == 0:
            produce(loads, a, 1)
        else:
            loads.wait()  # refused

    refused(kernel, floats(), saying="the pipeline `loads` is used by threads 32 to 63 with no block barrier since")


@pytest.mark.parametrize(
    ("declared", "cluster", "cause"),
    [
        (96, 1, "counts 3 arrivals per stage, but gets at most 2"),
        (96, 2, "counts 6 arrivals per stage, but gets at most 4"),
        (32, 1, "counts 1 arrival per phase, but gets 2 at once"),
    ],
)
def test_consumers_are_not_those_declared(declared, cluster, cause):
    @ctm.kernel(block=96, cluster=cluster)
    def kernel(a: cute.Tensor, n: ctm.Int32, wrong: ctm.Const):
        loads = cute.TmaPipeline(2, declared if wrong else 64, a=TILE)
        ctm.cluster.sync()
        if ctm.warp.index() == 0:
            produce(loads, a, n)
        else:
            for _ in range(n):
                loads.wait()
                loads.release()  # refused

    refused(kernel, floats(), 4, saying=f"the pipeline `loads` {cause}")


def test_a_whole_warpgroup_produces():
    @ctm.kernel(block=256)
    def kernel(a: cute.Tensor, n: ctm.Int32, wrong: ctm.Const):
        loads = cute.TmaPipeline(2, 128, a=TILE)
        ctm.block.sync()
        if ctm.warpgroup.index() == 1:
            consume(loads, n)
        elif wrong or ctm.warp.index() == 0:
            for step in range(n):
                with loads.fill() as stage:  # refused
                    loads.load(a.local_tile(64, step), stage.a)

    refused(kernel, floats(), 4, saying="counts 1 arrival per phase, but gets 4 at once")


def test_a_warp_that_only_watches_passes():
    @ctm.kernel(block=64)
    def kernel(a: cute.Tensor):
        loads = cute.TmaPipeline(2, 32, a=TILE)
        ctm.block.sync()
        for _ in range(4):
            if ctm.warp.index() == 0:
                produce(loads, a, 1)
            loads.wait()
            ctm.block.sync()
            if ctm.warp.index() == 0:
                loads.release()

    accepted(kernel, floats())


def test_consumers_that_take_turns_pass():
    @ctm.kernel(block=96)
    def kernel(a: cute.Tensor, n: ctm.Int32):
        loads = cute.TmaPipeline(2, 32, a=TILE)
        ctm.block.sync()
        if ctm.warp.index() == 2:
            produce(loads, a, 2 * n)
        else:
            loads.skip(ctm.warp.index())
            for _ in range(n):
                consume(loads, 1)
                loads.skip(1)

    accepted(kernel, floats(), 2)
