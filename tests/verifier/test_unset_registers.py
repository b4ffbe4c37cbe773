"""A register that is used before it is written is refused, or else reported by the simulator, on both backends."""

import numpy as np
import pytest
from twins import MARK

import ctm_py as ctm
import cute_py as cute
from cute_sim import SimulationError

pytestmark = pytest.mark.filterwarnings("ignore:a run-time index")
F32 = ctm.Float32


@ctm.kernel(block=1)
def running(x: cute.TensorMut, n: ctm.Int32, body: ctm.Const):
    body(x, n, cute.register_tensor(F32, 4, name="r"))


def never_written(x, n, r):
    x[0] = r[2]  # refused


def reduced_when_written_in_part(x, n, r):
    r.local_tile(2, 0).fill(1)
    x[0] = r.load().reduce(lambda a, b: a + b)  # refused


def written_in_the_other_arm(x, n, r):
    if n > 0:
        r.fill(1)
    else:
        x[0] = r[0]  # refused


def written_later_in_the_loop(x, n, r):
    for i in range(n):
        x[i] = r[0]  # refused
        r.fill(1)


def only_ever_added_to(x, n, r):
    for i in range(n):
        r.store(r.load() + x[i])  # refused
    x[0] = r[0]


def half_written_through_a_recast(x, n, r):
    r.recast(ctm.Float16)[0] = 1
    x[0] = r.recast(ctm.Float16)[1]  # refused


def copied_out(x, n, r):
    cute.copy(r, x.local_tile(4, 0))  # refused


def indexed_at_run_time(x, n, r):
    x[0] = r[n]  # refused


def read_through_its_pointer(x, n, r):
    r.pointer[0] = 1
    if r.pointer[1] > 0:  # refused
        x[0] = 1


@pytest.mark.parametrize(
    "body",
    [
        never_written,
        reduced_when_written_in_part,
        written_in_the_other_arm,
        written_later_in_the_loop,
        only_ever_added_to,
        half_written_through_a_recast,
        copied_out,
        indexed_at_run_time,
        read_through_its_pointer,
    ],
)
def test_what_is_surely_unset_is_refused(body):
    with pytest.raises(ctm.KernelError, match="`r`, which is still unset") as caught:
        running.trace(np.ones(8, np.float32), 1, body, arch="sm_90a")
    assert caught.value.source.text.endswith(MARK)


# Each leaves 2 in x[0] if n is 4, and uses an unset register if n is 0.


def on_one_branch(x, n, r):
    if n > 0:
        r.fill(2)
    x[0] = r[1]  # reported


def in_a_loop_of_no_trips(x, n, r):
    for i in range(n):
        r[i] = x[i] + 1
    x[0] = r[3]  # reported


def at_a_run_time_index(x, n, r):
    r[1] = 2
    x[0] = r[n // 4]  # reported


def under_a_mask_and_then_reduced(x, n, r):
    cute.copy(x.local_tile(4, 0), r, cute.identity_tensor(4).load()[0] < n)
    x[0] = r.load().reduce(lambda a, b: a + b) / 2  # reported


def carried_by_a_variable_and_a_tensor(x, n, r):
    if n > 0:
        r.fill(1)
    total, other = r[0], cute.register_tensor(F32, 2)  # reported
    for i in range(x.size):
        total *= x[i]
        other.fill(total)
    x[0] = other[1] + 1


def through_a_view_that_a_branch_chose(x, n, r):
    r.local_tile(2, 1).fill(2)
    part = r.local_tile(2, 0)
    if n > 0:
        part = r.local_tile(2, 1)
    x[0] = part[0]  # reported


def anew_on_each_trip(x, n, r):
    for i in range(2):
        r = cute.register_tensor(F32, 4)
        if i <= n:
            r.fill(2)
        x[0] = r[0]  # reported


def behind_a_condition_of_its_own(x, n, r):
    if n > 0:
        r.fill(1)
    x[0] = ctm.where((n < 9) & (r[0] > 0), 2, 3)  # reported


def assert_reported(launch, name):
    with pytest.raises(SimulationError) as caught:
        launch()
    assert caught.value.kind == "uninitialized"
    headline, line, *_ = caught.value.message.splitlines()
    assert f"`{name}`" in headline and line.endswith("# reported"), caught.value


@pytest.mark.parametrize(
    "body",
    [
        on_one_branch,
        in_a_loop_of_no_trips,
        at_a_run_time_index,
        under_a_mask_and_then_reduced,
        carried_by_a_variable_and_a_tensor,
        through_a_view_that_a_branch_chose,
        anew_on_each_trip,
        behind_a_condition_of_its_own,
    ],
)
def test_what_depends_on_the_launch_is_reported(body, backend):
    x = np.ones(8, np.float32)
    running.launch(x, 4, body, grid=1, backend=backend)
    assert x[0] == 2
    assert_reported(lambda: running.launch(x, 0, body, grid=1, backend=backend), "r")


@pytest.mark.parametrize("dtype", [ctm.Float16, ctm.Float8E4M3])
def test_values_that_one_mask_loads_and_stores_are_not_used(run, dtype):
    @ctm.kernel(block=4)
    def doubled(x: cute.Tensor, y: cute.TensorMut):
        source, destination = (tensor.local_tile(4, ctm.thread.index()) for tensor in (x, y))
        r = cute.register_tensor(F32, 4)
        cute.copy(source, r, source.in_bounds())
        narrow = cute.in_registers((r.load() * 2).to(dtype))
        destination.store(narrow.load().to(F32), source.in_bounds())

    x, y = np.arange(7, dtype=np.float32), np.zeros(7, np.float32)
    run(doubled, x, y, grid=1)
    np.testing.assert_array_equal(y, 2 * x)


@pytest.mark.parametrize("arch", ["sm_80", "sm_100a"])
def test_a_pair_of_fp4_may_be_half_set(arch):
    def body(x, n, r):
        cute.copy(x.local_tile(4, 0), r, cute.identity_tensor(4).load()[0] < 3 * x[0])
        narrow = cute.in_registers(r.load().to(ctm.Float4E2M1))  # reported
        x.local_tile(4, 1).store(narrow.load().to(F32), cute.identity_tensor(4).load()[0] < n)

    x = np.float32([1, 2, 3, 4, 0, 0, 0, 0])
    running.launch(x, 3, body, grid=1, arch=arch)
    assert x[4:].tolist() == [1, 2, 3, 0]
    assert_reported(lambda: running.launch(x, 4, body, grid=1, arch=arch), "r")


def by_fp4(word, n):
    values = cute.Fragment([word]).recast(ctm.Float4E2M1).to(F32)
    return cute.where(cute.identity_tensor(8).load()[0] < 2 * n, values, 0).reduce(lambda a, b: a + b)


@pytest.mark.parametrize(
    ("unpacked", "expected"),
    [
        (lambda word, n: word >> 16 & 255 if n == 3 else word >> 24, 3),
        (lambda word, n: ctm.Uint8(word >> 8 * (n - 1)), 3),
        (lambda word, n: word << 8 >> 24 if n == 3 else ctm.Int32(word) >> 31, 3),
        (lambda word, n: (word | 0xFF00_0000) & 0xFF00_00FF ^ 0xFF00_0000 if n == 3 else word & 1 << 24, 1),
        (by_fp4, 3),
    ],
)
def test_the_set_bytes_of_a_word_can_be_taken_out(unpacked, expected, backend):
    def body(x, n, r):
        for i in ctm.static_range(3):
            r.recast(ctm.Uint8)[i] = x[i]
        x[0] = unpacked(r.recast(ctm.Uint32)[0], n)  # reported

    x = np.float32([1, 2, 3])
    running.launch(x, 3, body, grid=1, backend=backend)
    assert x[0] == expected
    assert_reported(lambda: running.launch(x, 4, body, grid=1, backend=backend), "r")


def test_printing_is_a_use():
    def body(x, n, r):
        print(r[0])  # reported

    assert_reported(lambda: running.launch(np.ones(1), 0, body, grid=1), "r")


def test_a_value_that_the_first_trip_drops_is_not_used(run):
    def body(x, n, r):
        for i in range(n):
            previous, now = r[0], x[i]
            x[i] = ctm.where(i > 0, previous, 0)
            if i > 0 and previous > 0:
                x[i] += previous
            r[0] = now

    x = np.float32([1, 2, 3])
    run(running, x, 3, body, grid=1)
    assert x.tolist() == [0, 2, 4]


@ctm.kernel(block=128)
def product(a: cute.Tensor, c: cute.TensorMut, steps: ctm.Int32, first: ctm.Int32, kind: ctm.Const, adds: ctm.Const):
    mma = (
        cute.TiledMma(cute.WgmmaAtom(a.dtype, 16))
        if kind == "wgmma"
        else cute.TiledMma(cute.MmaSyncAtom(a.dtype), (4, 1))
    )
    tile = cute.shared_tensor(a.dtype, cute.operand_layout(a.dtype, (64, 16)))
    cute.cooperative_copy(a.local_tile((64, 16), (0, 0)), tile)
    ctm.fence.async_shared()
    ctm.block.sync()
    acc = mma.accumulator((64, 16))
    for k in range(steps):
        mma.multiply(acc, tile, tile.local_tile((16, 16), (0, 0)), adds or k != first)  # reported
        mma.wait()
    mma.store_c(acc.load(), c.local_tile((64, 16), (0, 0)))  # reported


@pytest.mark.parametrize("kind", ["wgmma", "mma.sync"])
def test_accumulators(kind, backend):
    a, c = np.ones((64, 16), np.float16), np.zeros((64, 16), np.float32)

    def launch(steps, first, adds=False):
        product.launch(a, c, steps, first, kind, adds, grid=1, arch="sm_90a", backend=backend)

    launch(2, 0)
    assert (c == 32).all()
    assert_reported(lambda: launch(2, 1), "acc")
    assert_reported(lambda: launch(0, 0), "acc")
    with pytest.raises(ctm.KernelError, match="this MMA adds to `acc`, which is still unset on the loop's first trip"):
        launch(2, 0, adds=True)


def test_a_tensor_that_is_proved_set_leaves_no_note():
    def body(x, n, r):
        if n > 0:
            r.fill(1)
        else:
            r.recast(ctm.Uint8).fill(0)
        x[0] = r[1]

    assert "cute_sim" not in running.compile(np.ones(8, np.float32), 1, body, arch="sm_90a").ptx
