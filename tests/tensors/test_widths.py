"""What keeps accesses wide: facts from `ctm.require`, a demanded width, and peeling."""

import itertools
import operator
import re
import warnings

import numpy as np
import pytest
from arrays import BF16, aligned, normal, poisoned

import ctm_py as ctm
import cute_py as cute
from cute_ir import KernelWarning
from cute_ir.ir.core import builder
from cute_ir.ir.host import evaluate
from cute_py import Layout
from cute_sim import SimulationError

WIDE_LOAD = r"ld\.global\S*\.(v4\.\w32|v2\.\w64)"
NARROW_ACCESS = r"(ld|st)\.global(\.nc)?\.[a-z]16"


@ctm.kernel(block=1)
def knows(k: ctm.Int32, n: ctm.Int32, conditions: ctm.Const, seen: ctm.Const):
    for condition in conditions:
        ctm.require(condition(k, n), "no")
    seen(k, n)


MIN, MAX = -(2**31), 2**31 - 1
FACTS = [
    ([lambda k, n: k % 8 == 0], (8, MIN, MAX - 7)),
    ([lambda k, n: not k % 8], (8, MIN, MAX - 7)),
    ([lambda k, n: k & 7 == 0], (8, MIN, MAX - 7)),
    ([lambda k, n: k & 11 == 0], (4, MIN, MAX - 3)),
    ([lambda k, n: k // 8 * 8 == k], (8, MIN, MAX - 7)),
    ([lambda k, n: k % 24 == 0], (8, MIN, MAX - 7)),
    ([lambda k, n: k > 0, lambda k, n: k % 6 == 0], (6, 6, MAX - 1)),
    ([lambda k, n: n > 2 and k % 8 == 0 and 0 < k <= 20], (8, 8, 16)),
    ([lambda k, n: (k % 4 == 0) & (k >= 0) & (k != 0)], (4, 4, MAX - 3)),
    ([lambda k, n: all(v % 4 == 0 for v in (n, k))], (4, MIN, MAX - 3)),
    ([lambda k, n: not (k % 4 != 0 or k < 0)], (4, 0, MAX - 3)),
    ([lambda k, n: (k | n) % 4 == 0], (1, MIN, MAX)),
    ([lambda k, n: k == n, lambda k, n: n % 8 == 0], (8, MIN, MAX - 7)),
    ([lambda k, n: ctm.Int64(k) % 8 == 0], (8, MIN, MAX - 7)),
    ([lambda k, n: k == 12], (12, 12, 12)),
    ([lambda k, n: k == 0], (1, 0, 0)),
    ([lambda k, n: k % 8 == 0 or n > 0], (1, MIN, MAX)),
    ([lambda k, n: not (k % 8 != 0 and n > 0)], (1, MIN, MAX)),
    ([lambda k, n: k % 8 != 0], (1, MIN, MAX)),
    ([lambda k, n: k % 8 == 4], (1, MIN, MAX)),
    ([lambda k, n: (k + n) % 8 == 0], (1, MIN, MAX)),
    ([lambda k, n: ctm.Int8(k) == 3], (1, MIN, MAX)),
    ([lambda k, n: ctm.Uint32(k) > 5], (1, MIN, MAX)),
    ([lambda k, n: k % 8 == 0 if n else k % 2 == 0], (1, MIN, MAX)),
]


@pytest.mark.parametrize(("conditions", "known"), FACTS)
def test_a_requirement_teaches_only_what_every_accepted_launch_keeps(conditions, known):
    seen = []
    knows.trace(0, 0, conditions, lambda *values: seen.extend((*values, *builder().module.requirements)))
    assert (seen[0].divisor, seen[0].low, seen[0].high) == known
    for arguments in itertools.product([*range(-25, 26), MIN, MIN + 8, MAX, 259], [-8, 0, 3, 8]):
        if all(evaluate(r.condition, lambda _, at, given=arguments: given[at]) for r in seen[2:]):
            for value, number in zip(seen[:2], arguments, strict=True):
                assert number % value.divisor == 0 and value.low <= number <= value.high


@ctm.kernel(block=4)
def ragged(x: cute.Tensor, y: cute.TensorMut, k: ctm.Int32, multiple: ctm.Const, vector_bytes: ctm.Const = None):
    ctm.require(x.shape == y.shape and k % multiple == 0, f"k must be a multiple of {multiple}")
    ctm.require(x.size % multiple == 0, "x is ragged")
    source, destination = (t.local_tile(16, ctm.thread.index()) for t in (x, y))
    (columns,) = source.coordinates().load()
    staged = cute.shared_tensor(x.dtype, (16, 4))[None, ctm.thread.index()]
    cute.copy_async(source, staged, cute.elem_less(source.coordinates(), k), vector_bytes=vector_bytes)
    cute.cp_async_commit_group()
    cute.cp_async_wait_group()
    values = staged.load() + source.load((k > columns) & source.in_bounds(), vector_bytes=vector_bytes)
    destination.store(values, destination.in_bounds(), vector_bytes=vector_bytes)


@pytest.mark.parametrize(("multiple", "k"), [(8, 24), (4, 28), (8, -8), (8, 56)])
def test_a_required_multiple_widens_masks_and_copies(run, multiple, k):
    x = aligned(np.arange(1, 49 - multiple), np.float16)
    y = poisoned(x.shape, x.dtype)
    kernel = ragged.compile(x, y, k, multiple, 2 * multiple, arch="sm_120a", backend=run.backend)
    assert "cp.async.c" in kernel.ptx and not re.search(NARROW_ACCESS, kernel.ptx)
    run(ragged, x, y, k, multiple, 2 * multiple, grid=1)
    np.testing.assert_array_equal(y, 2 * x * (np.arange(x.size) < k))
    with pytest.raises(ctm.LaunchError, match="k must be a multiple"):
        run(ragged, x, y, k + 1, multiple, 2 * multiple, grid=1)
    with pytest.raises(ctm.LaunchError, match="x is ragged"):
        kernel.launch(x[:-1], y[:-1], k, grid=1)
    assert "x is ragged" in kernel.header()


def test_a_loop_that_is_traced_again_keeps_no_fact_without_its_check():
    @ctm.kernel(block=1)
    def search(x: cute.Tensor, y: cute.TensorMut):
        go = True
        while go:
            go = x.require_multiple(8).local_tile(8, 0).load()[0] < 0
        y[0] = x.size % 8

    with pytest.raises(SimulationError, match=r"(?s)trap.*require_multiple"):
        search.launch(aligned(np.ones(11, np.int32)), np.zeros(1, np.int32), grid=1)


@ctm.kernel(block=32)
def moves(x: cute.Tensor, start: ctm.Int32, move: ctm.Const):
    move(x, cute.shared_tensor(x.dtype, Layout((8, 32), (32, 1)), name="tile"), start)


def corner(x):
    return x.local_tile((8, 32), (0, 0))


def through_pipeline(x, tile, start):
    loads = cute.CpAsyncPipeline(2, 32, x=(x.dtype, tile.layout))
    loads.load(corner(x), tile, vector_bytes=16)


EVEN, ODD = poisoned((8, 40), np.float16), poisoned((8, 41), np.float16)
ROWS = Layout((8, 4), (4, 1))
REFUSED = [
    (
        "alignment of `x`.*2 bytes.*peel",
        EVEN[:, 1:],
        lambda x, t, _: cute.cooperative_copy(corner(x), t, vector_bytes=4),
    ),
    ("a stride of `x`.*Pad", ODD, through_pipeline),
    ("a stride of `x`", ODD, lambda x, t, i: x[i, :].local_tile(8, 0).load(vector_bytes=16)),
    ("alignment of this tile.*start % 8", EVEN, lambda x, t, i: corner(x.domain_offset((0, i))).load(vector_bytes=16)),
    ("edge of `x`.*extent % 8", EVEN, lambda x, t, _: cute.copy(corner(x), t, vector_bytes=16)),
    ("a mask", EVEN, lambda x, t, _: cute.copy_async(corner(x), t, corner(x).load() > 0, vector_bytes=4)),
    ("a mask", EVEN, lambda x, t, _: t.store(0, t.load() > 0, vector_bytes=4)),
    ("layout.*runs of 4", EVEN, lambda x, t, _: cute.TiledCopy(ROWS, (1, 4)).copy(corner(x), t, vector_bytes=16)),
    (
        "layout.*`other` has runs of 1",
        EVEN,
        lambda x, t, _: cute.copy_async(corner(x), cute.shared_tensor(x.dtype, (8, 32), name="other"), vector_bytes=4),
    ),
    (
        "swizzle that keeps only 4 bytes",
        EVEN,
        lambda x, t, _: cute.shared_tensor(x.dtype, cute.ComposedLayout(cute.Swizzle(2, 1, 3), 0, Layout(64))).load(
            vector_bytes=8
        ),
    ),
    ("is 1, 2, 4, 8 or 16, not 128", EVEN, lambda x, t, _: t.load(vector_bytes=128)),
    ("peel takes one row", EVEN, lambda x, t, _: cute.peel(x)),
    ("must be contiguous", EVEN, lambda x, t, _: cute.peel(t[:, 0])),
    ("power of two, not 3", EVEN, lambda x, t, _: cute.peel(x[0, :], width=3)),
    ("global or shared", EVEN, lambda x, t, _: cute.peel(cute.register_tensor(x.dtype, 9))),
]


@pytest.mark.parametrize(("reason", "x", "move"), REFUSED, ids=[case[0] for case in REFUSED])
def test_a_refusal_gives_the_line_the_limit_and_the_remedy(reason, x, move):
    with pytest.raises(ctm.KernelError, match=f"(?s)test_widths.py:.*{reason}"):
        moves.trace(x, 0, move)


def test_a_synchronous_copy_async_warns_once_unless_it_is_accepted():
    def loop(x, tile, count, **width):
        for i in range(count):
            count += i
            cute.cooperative_copy(corner(x), tile, asynchronous=True, **width)

    with pytest.warns(KernelWarning, match="not asynchronous.*a stride of `x`") as caught:
        moves.trace(ODD, 0, loop)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(KernelWarning, match="not asynchronous.*a mask"):
        ragged.trace(EVEN[0], EVEN[1], 3, 1)
    with warnings.catch_warnings(action="error"):
        moves.trace(EVEN, 0, loop)
        moves.trace(ODD, 0, lambda *arguments: loop(*arguments, vector_bytes=2))


@ctm.kernel(block=128)
def cross_entropy(logits: cute.Tensor, labels: cute.Tensor, losses: cute.TensorMut):
    row, width = logits[ctm.block.index(), :], cute.vector_size(logits.dtype)
    head, body, tail = cute.peel(row)

    def vectors(part):
        return range(ctm.thread.index(), cute.ceil_div(part.size, width), ctm.block.size())

    row_max, row_sum = ctm.Float32(-3e38), ctm.Float32(0)
    for part in (head, body, tail):
        for index in vectors(part):
            vector = part.local_tile(width, index)
            scores = vector.load(vector.in_bounds(), -np.inf, vector_bytes=16 if part is body else None).to(ctm.Float32)
            new_max = ctm.math.fmax(row_max, scores.reduce(ctm.math.fmax))
            row_sum = row_sum * ctm.math.exp(row_max - new_max) + ctm.math.exp(scores - new_max).reduce(operator.add)
            row_max = new_max
    block_max = cute.block_reduce(row_max, ctm.math.fmax)
    row_sum = cute.block_reduce(row_sum * ctm.math.exp(row_max - block_max))
    if ctm.thread.index() == 0:
        losses[ctm.block.index()] = block_max + ctm.math.log(row_sum) - row[labels[ctm.block.index()]]


def test_a_cross_entropy_over_an_odd_vocabulary_loads_16_bytes_at_a_time(run):
    logits, labels, losses = normal((3, 50257), BF16), np.int32([0, 50256, 777]), poisoned(3, np.float32)
    run(cross_entropy, logits, labels, losses, grid=3)
    exact = logits.astype(np.float64)
    np.testing.assert_allclose(losses, np.log(np.exp(exact).sum(1)) - exact[range(3), labels], rtol=1e-5)
    assert re.search(WIDE_LOAD, cross_entropy.compile(logits, labels, losses, arch="sm_120a", backend=run.backend).ptx)


@ctm.kernel(block=4)
def copy_rows(x: cute.Tensor, y: cute.TensorMut, sizes: cute.TensorMut, shift: ctm.Int32):
    row = x[ctm.block.index(), :]
    sources, destinations = cute.peel(row), cute.peel(y[ctm.block.index() + shift, :], like=row)
    for number, (source, destination) in enumerate(zip(sources, destinations, strict=True)):
        tiles = (part.local_tile(8, ctm.thread.index()) for part in (source, destination))
        cute.copy(*tiles, vector_bytes=16 if number == 1 else None)
        if ctm.thread.index() == 0:
            sizes[ctm.block.index(), number] = source.size


@pytest.mark.parametrize(
    ("pitch", "start", "dtype"), [(33, 0, BF16), (33, 3, BF16), (40, 0, BF16), (33, 0, np.float32)]
)
def test_peeled_rows_of_any_length_and_alignment_are_covered_once(run, pitch, start, dtype):
    for length in (1, 5, 8, 9, 29):
        x, whole, sizes = normal((8, pitch), BF16), poisoned((8, pitch), dtype), np.zeros((8, 3), np.int32)
        x, y = x[:, start : start + length], whole[:, start : start + length]
        run(copy_rows, x, y, sizes, 0, grid=8)
        np.testing.assert_array_equal(y, x.astype(dtype))
        assert np.isfinite(whole.astype(np.float32)).sum() == x.size
        heads = np.minimum(-(start + pitch * np.arange(8)) % 8, length)
        np.testing.assert_array_equal(sizes, np.stack([heads, (length - heads) // 8 * 8, (length - heads) % 8], 1))


def test_rows_that_are_aligned_unlike_each_other_are_refused():
    x, sizes = normal((4, 33), BF16), np.zeros((4, 3), np.int32)
    for y in (poisoned((4, 34), BF16)[:, :20], poisoned((4, 33), BF16)[:, 1:21]):
        with pytest.raises(ctm.LaunchError, match="rows of `y` aligned as those of `x`"):
            copy_rows.launch(x[:, :20], y, sizes, 0, grid=4)
    with pytest.raises(ctm.LaunchError, match="must be contiguous"):
        copy_rows.launch(x[:, ::2], poisoned((4, 33), BF16)[:, :17], sizes, 0, grid=4)
    with pytest.raises(SimulationError, match=r"(?s)trap.*cute\.peel"):
        copy_rows.launch(x[:, :20], poisoned((4, 33), BF16)[:, :20], sizes, 1, grid=3)
