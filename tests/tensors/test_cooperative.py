"""Scans, sorting and top-k over warps and blocks, and a fragment's own reductions, against NumPy."""

import operator

import ml_dtypes
import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
ROUNDS = 2  # of a run-time loop, so that each reuses the last one's shared memory


def awkward(shape, dtype, seed=0):
    """Many ties, both zeros, the extremes and NaN of both signs."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        pool = [*rng.integers(limits.min, limits.max, 30, dtype), limits.min, limits.max, 0]
        return rng.choice(np.array(pool, dtype), shape)
    with np.errstate(all="ignore"):
        pool = np.array([*rng.standard_normal(30) * 3, 0, -0.0, 0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-40])
        return pool.astype(dtype)[rng.integers(0, len(pool), shape)]


def stable_order(x, descending):
    """Along the last axis, with NaN as the greatest."""
    exact = x if x.dtype.kind in "iub" else x.astype(np.float64)
    ordinal = np.unique(exact, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ordinal if descending else ordinal, axis=-1, kind="stable")


def assert_same(found, expected):
    """The sign of a zero counts, and that of a NaN does not."""
    if found.dtype.kind not in "iub":
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))
    np.testing.assert_array_equal(found, expected)


def runs_of(threads, length):
    return [slice(start, start + (length or threads)) for start in range(0, threads, length or threads)]


def flat(x, threads):
    return x[:, threads].reshape(ROUNDS, -1)


def own(tensor, row, count):
    return tensor[row, ctm.thread.index(), None].local_tile(count, 0)


def loaded(tensor, row, count):
    return tensor[row, ctm.thread.index(), 0] if count == 1 else own(tensor, row, count).load()


def over(function, length):
    return {"width" if function.__name__.startswith("warp") else "threads": length}


@ctm.kernel
def summed(x: cute.Tensor, y: cute.TensorMut, z: cute.TensorMut, scan: ctm.Const, length: ctm.Const, n: ctm.Const):
    for row in range(x.shape[0]):
        own(y, row, n).store(scan(loaded(x, row, n), operator.add, length))
        own(z, row, n).store(scan(loaded(x, row, n), operator.add, length, exclusive=True))


@pytest.mark.parametrize(
    ("scan", "threads", "length", "n", "dtype"),
    [(cute.warp_scan, 43, 32, 1, np.bool_), (cute.block_scan, 80, None, 4, np.int8), (cute.block_scan, 64, 8, 3, BF16)],
)
def test_prefix_sums_are_taken_in_32_bits(run, scan, threads, length, n, dtype):
    x = np.random.default_rng(0).integers(0, 2 if dtype is np.bool_ else 128, (ROUNDS, threads, n)).astype(dtype)
    y, z = np.zeros((2, *x.shape), np.int32)
    run(summed, x, y, z, scan, length, n, grid=1, block=threads)
    for part in runs_of(threads, length):
        np.testing.assert_array_equal(flat(y, part), flat(x, part).astype(int).cumsum(1))
    np.testing.assert_array_equal(z, y - x.astype(int))


def then(first, second):
    """Of the maps x -> a * x + b. It is not commutative."""
    return first[0] * second[0], first[1] * second[0] + second[1]


@ctm.kernel
def recurrence(x: cute.Tensor, y: cute.TensorMut, scan: ctm.Const, length: ctm.Const, n: ctm.Const, shift: ctm.Const):
    carry = ctm.Uint32(1), ctm.Uint32(7)
    for row in range(x.shape[0]):
        maps = loaded(x, row, n) | 1, loaded(x, row, n) >> 8
        (_, states), carry = scan(maps, then, length, exclusive=shift, initial=carry, with_total=True)
        own(y, row, n).store(states)


@pytest.mark.parametrize(
    ("scan", "threads", "length", "n", "exclusive"),
    [
        (cute.warp_scan, 38, 4, 2, False),
        (cute.warp_scan, 32, 1, 3, True),
        (cute.block_scan, 5, None, 1, True),
        (cute.block_scan, 192, 96, 3, False),
        (cute.block_scan, 289, None, 1, False),
        (cute.block_scan, 640, 320, 2, True),
    ],
)
def test_a_scan_keeps_its_operands_in_order_and_carries_its_total(run_llvm, scan, threads, length, n, exclusive):
    x = np.random.default_rng(1).integers(0, 2**32, (ROUNDS, threads, n), np.uint32)
    y = np.zeros_like(x)
    run_llvm(recurrence, x, y, scan, length, n, exclusive, grid=1, block=threads)
    for part in runs_of(threads, length):
        states = [7]
        for item in x[:, part].ravel().tolist():
            states.append((states[-1] * (item | 1) + (item >> 8)) % 2**32)
        assert y[:, part].ravel().tolist() == (states[:-1] if exclusive else states[1:])


def latest_nonzero(a, b):
    if b == 0:
        return a
    return b


@ctm.kernel(block=70)
def filled(x: cute.Tensor, y: cute.TensorMut):
    own(y, 0, 2).store(cute.block_scan(loaded(x, 0, 2), latest_nonzero))
    own(y, 1, 2).store(cute.block_scan(loaded(x, 0, 2), max, exclusive=True, initial=-np.inf))


def test_a_scan_takes_a_function_that_branches(run):
    x = (np.random.default_rng(2).integers(-9, 9, 140) * (np.arange(140) % 37 == 0)).astype(np.float16)
    y = np.zeros((2, 70, 2), np.float16)
    run(filled, x.reshape(1, 70, 2), y, grid=1)
    np.testing.assert_array_equal(y[0].ravel(), x[np.maximum.accumulate(np.arange(140) * (x != 0))])
    np.testing.assert_array_equal(y[1].ravel(), [-np.inf, *np.maximum.accumulate(x)[:-1]])


@ctm.kernel
def ordered(x: cute.Tensor, y: cute.TensorMut, order: cute.TensorMut, sort: ctm.Const, n: ctm.Const, how: ctm.Const):
    length, descending = how
    for row in range(x.shape[0]):
        keys = loaded(x, row, n)
        _, (places, moved) = pair = sort(
            keys, (loaded(order, row, n), keys), descending=descending, **over(sort, length)
        )
        own(order, row, n).store(places)
        for at, result in enumerate((pair[0], moved, sort(keys, descending=descending, **over(sort, length)))):
            own(y[at, None, None, None], row, n).store(result)


def check_sort(run, sort, threads, length, n, dtype, descending):
    x = awkward((ROUNDS, threads, n), dtype)
    y, order = np.zeros((3, *x.shape), dtype), np.tile(np.arange(threads * n).reshape(threads, n), (ROUNDS, 1, 1))
    run(ordered, x, y, order, sort, n, (length, descending), grid=1, block=threads)
    for part in runs_of(threads, length):
        expected = stable_order(flat(x, part), descending)
        keys = np.take_along_axis(flat(x, part), expected, 1)
        np.testing.assert_array_equal(flat(order, part), expected + part.start * n)
        assert_same(flat(y[0], part), keys)
        assert_same(flat(y[1], part), keys)
        np.testing.assert_array_equal(flat(y[2], part).astype(float), keys.astype(float))


def test_both_backends_sort(run):
    check_sort(run, cute.block_sort, 40, None, 2, np.float32, True)


@pytest.mark.parametrize(
    "case",
    [
        (cute.warp_sort, 32, 32, 4, BF16, False),
        (cute.warp_sort, 43, 32, 1, np.float64, True),
        (cute.warp_sort, 23, 4, 3, np.int64, False),
        (cute.warp_sort, 4, 1, 7, np.uint8, True),
        (cute.block_sort, 5, None, 2, np.bool_, False),
        (cute.block_sort, 192, 96, 1, E5M2, False),
        (cute.block_sort, 33, None, 3, np.int16, True),
    ],
)
def test_a_sort_is_stable_for_any_run_and_type(run_llvm, case):
    check_sort(run_llvm, *case)


@ctm.kernel
def top(x: cute.Tensor, names: cute.Tensor, y: cute.TensorMut, at: cute.TensorMut, topk: ctm.Const, how: ctm.Const):
    length, n, k, options = how
    for row in range(x.shape[0]):
        values, indices = topk(
            loaded(x, row, n),
            k,
            indices=loaded(names, row, n) if "named" in options else None,
            largest="least" not in options,
            spread="spread" in options,
            **over(topk, length),
        )
        own(y, row, 1 if "spread" in options else k).store(values)
        own(at, row, 1 if "spread" in options else k).store(indices)


def check_topk(run, topk, threads, length, n, k, dtype, options="", arch=None):
    x = awkward((ROUNDS, threads, n), dtype, seed=k)
    names = np.random.default_rng(0).integers(-2, 2, x.shape, np.int32)  # so that whole items repeat
    if "named" in options:
        x[x == 0] = 0
    shape = ROUNDS, threads, 1 if "spread" in options else k
    y, at = np.zeros(shape, dtype), np.zeros(shape, np.int32)
    run(top, x, names, y, at, topk, (length, n, k, options), grid=1, block=threads, arch=arch)
    for part in runs_of(threads, length):
        for row, keys in enumerate(flat(x, part)):
            indices = flat(names, part)[row] if "named" in options else np.arange(len(keys))
            by_index = np.argsort(indices, kind="stable")
            best = by_index[stable_order(keys[by_index], "least" not in options)][:k]
            members = np.arange(len(keys) // n)
            best = best[np.minimum(members, k - 1), None] if "spread" in options else np.tile(best, (len(members), 1))
            assert_same(y[row, part], keys[best])
            np.testing.assert_array_equal(at[row, part], indices[best])


@pytest.mark.parametrize(
    "case", [(cute.warp_topk, 64, 32, 8, 8, np.float32), (cute.block_topk, 96, None, 2, 5, BF16, "spread")]
)
def test_both_backends_find_the_top_k(run, case):
    check_topk(run, *case)


@pytest.mark.parametrize(
    "case",
    [
        (cute.warp_topk, 32, 32, 1, 32, np.float16, "spread"),
        (cute.warp_topk, 32, 32, 2, 4, np.float32, "least", "sm_75"),
        (cute.warp_topk, 32, 32, 4, 12, np.float64, "named"),
        (cute.warp_topk, 38, 4, 11, 3, np.int32, "least"),
        (cute.warp_topk, 32, 8, 3, 8, np.bool_, "named spread"),
        (cute.warp_topk, 32, 32, 4, 65, np.uint8),
        (cute.block_topk, 3, None, 2, 6, np.uint64),
        (cute.block_topk, 97, None, 1, 4, E4M3, "least"),
        (cute.block_topk, 128, 64, 3, 9, np.float32, "named"),
        (cute.block_topk, 80, None, 2, 70, np.float32, "spread"),
        (cute.block_topk, 1024, None, 1, 2, np.int8),
        (cute.warp_topk, 4, 2, 4, 8, ml_dtypes.float6_e2m3fn),
        (cute.warp_topk, 4, 2, 4, 8, ml_dtypes.float4_e2m1fn, "least"),
        (cute.warp_topk, 4, 2, 4, 8, ml_dtypes.float8_e8m0fnu),
    ],
)
def test_top_k_gives_ties_to_the_lowest_index(run_llvm, case):
    check_topk(run_llvm, *case)


@ctm.kernel(block=32)
def own_reductions(x: cute.Tensor, y: cute.TensorMut):
    values = loaded(x, 0, 6).reshape((2, 3))
    assert values.max().dtype is values.min().dtype is x.dtype
    for at, name in enumerate(("sum", "max", "min", "argmax", "argmin")):
        reduce = getattr(values, name)
        results = [reduce(), *reduce(keep=(None, 0)), *reduce(0)]
        own(y, at, 6).store(cute.Fragment(results))


@pytest.mark.parametrize("dtype", [np.float32, BF16, E5M2, np.int8, np.bool_])
def test_a_fragment_reduces_as_numpy_does(run_llvm, dtype):
    x, y = awkward((1, 32, 6), dtype), np.zeros((5, 32, 6))
    run_llvm(own_reductions, x, y, grid=1)
    exact = x[0].astype(float).reshape(32, 3, 2)
    for found, reduce in zip(y, (np.sum, np.max, np.min, np.argmax, np.argmin), strict=True):
        with np.errstate(invalid="ignore"):
            expected = np.column_stack([reduce(exact.reshape(32, 6), 1), reduce(exact, 1), reduce(exact, 2)])
        np.testing.assert_allclose(found, expected, atol=1e-5 if reduce is np.sum else 0)


@ctm.kernel(block=48)
def calling(x: cute.Tensor, call: ctm.Const):
    call(x.local_tile(4, 0), x.local_tile(4, 0).load())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t, v: cute.warp_scan(t), r"Load a tensor's values with \.load"),
        (lambda t, v: cute.warp_scan(v, max, exclusive=True), "Pass `initial`"),
        (lambda t, v: cute.warp_scan(v, "add"), "a function of two values"),
        (lambda t, v: cute.warp_scan((v, v), then, initial=0), "a tuple of 2 numbers"),
        (lambda t, v: cute.warp_scan(v, lambda a, b: None), "result must be one number"),
        (lambda t, v: cute.block_scan(v, threads=24), "cannot work in runs of 24"),
        (lambda t, v: cute.warp_sort(v, width=3), "1, 2, 4, 8, 16 or 32 lanes"),
        (lambda t, v: cute.warp_sort(v, v[:3]), "have 4 and 3 values"),
        (lambda t, v: cute.warp_sort(v, True), "by name"),
        (lambda t, v: cute.warp_sort(cute.full(129, v[0])), "can sort 128 items"),
        (lambda t, v: cute.warp_topk(v, 65), "top 65 of 64 values"),
        (lambda t, v: cute.warp_topk(v, 17, spread=True), "over 16 threads"),
        (lambda t, v: cute.block_topk(v, ctm.thread.index()), "compile-time integer k"),
        (lambda t, v: cute.block_topk(v, 2, indices=v), "run-time integer for each value"),
        (lambda t, v: v.sum(1), "has no axis 1"),
        (lambda t, v: v.max(0, keep=None), "not both"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ctm.KernelError, match=message):
        calling.trace(np.zeros(4, np.float32), call)
