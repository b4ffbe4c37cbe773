"""A dependent launch is checked against the launches that may still be running."""

import gc
import weakref

import numpy as np
import pytest
from arrays import normal

import ctm_py as ctm
import cute_py as cute
import cute_sim
from cute_py import kernels


@ctm.kernel(block=64)
def copy(source: cute.Tensor, target: cute.TensorMut, steps: ctm.Const[str] = "wait release read write"):
    index, value = ctm.thread.index_1d(), source.dtype(0)
    for step in steps.split():
        if step == "wait" or (step == "one_waits" and index % 64 == 0):
            ctm.grid.wait_for_previous()
        if step == "release":
            ctm.grid.launch_dependents()
        if step == "sync":
            ctm.block.sync()
        if step == "read":
            value = source[index]
        if step == "write":
            target[index] = value


def report(*args, **options):
    with pytest.raises(cute_sim.SimulationError) as caught:
        copy.launch(*args, grid=2, **options)
    assert (caught.value.kind, caught.value.rule) == ("race", "dependent-launch")
    return caught.value.message


@pytest.fixture
def arrays():
    """`a` is being copied to `b`."""
    a, b, c, d = normal(4 * 128).reshape(4, 128)
    copy.launch(a, b, grid=2)
    return a, b, c, d


def test_an_early_read_names_both_kernels_lines(arrays):
    _, b, c, _ = arrays
    message = report(b, c, "read wait write")
    assert "reads `source`[0] before its wait" in message and "value = source[index]" in message
    assert "which was launched before, may still be writing it" in message and "target[index] = value" in message


def test_an_early_write_meets_the_earlier_reads(arrays):
    a, _, c, _ = arrays
    assert "may still be reading it" in report(c, a, "read write wait")


def test_one_threads_wait_counts_only_for_those_that_follow_it(arrays):
    _, b, c, d = arrays
    copy.launch(b, c, "one_waits sync read write", grid=2)
    assert "thread 1 of block 0 reads" in report(c, d, "one_waits read write")


def test_bytes_that_the_earlier_launch_only_reads_or_leaves_alone_are_free(arrays):
    a, _, c, _ = arrays
    copy.launch(a, c, "read write wait", grid=2)
    np.testing.assert_array_equal(c, a)


@pytest.mark.parametrize("middle", ["release wait read write", "wait release read write", "read write"])
def test_a_launch_that_releases_before_its_wait_lets_the_next_overlap_two(arrays, middle):
    a, b, c, d = arrays
    copy.launch(a, c, middle, grid=2)
    if middle.startswith("release"):
        report(b, d, "read wait write")
    else:
        copy.launch(b, d, "read wait write", grid=2)


@pytest.mark.parametrize("host_step", [lambda b: cute_sim.synchronize(), lambda b: b.__setitem__(77, 5)])
def test_a_step_of_the_host_ends_the_overlap(arrays, host_step):
    _, b, c, _ = arrays
    host_step(b)
    copy.launch(b, c, "read wait write", grid=2)


def test_freed_memory_is_neither_kept_nor_blamed():
    for _ in range(3):  # NumPy gives the same places, with the same contents, to the next arrays
        source, target = np.zeros(128, np.float32), np.zeros(128, np.float32)
        copy.launch(source, target, "read write wait", grid=2)
        freed = weakref.ref(target)
        del source, target
        gc.collect()
        assert freed() is None


def test_a_view_of_a_torch_tensor_may_go_before_the_next_launch():
    a, b, c = pytest.importorskip("torch").rand(3 * 128).reshape(3, 128)
    copy.launch(a[:], b[:], grid=2)
    report(b, c, "read wait write")


def test_a_false_promise_of_constant_weights():
    x, weight = normal((1, 64)).astype(np.float16), normal((8, 64)).astype(np.float16)
    doubled = kernels.elementwise(lambda value: 2 * value, weight)
    with pytest.raises(cute_sim.SimulationError, match="before its wait"):
        kernels.decode_linear(x, doubled, constant_weights=True)
