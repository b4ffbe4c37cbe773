import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, poisoned, small_integers

import ctm_py as ctm
from cute_py.kernels import GroupedConfig, grouped_gemm
from cute_sim import SimulationError

ARCHS = ["sm_90a", "sm_100a", "sm_120a"]
slow = pytest.mark.slow


def operands(sizes, n, k, spare=0, dtype=BF16):
    a, b = small_integers((sum(sizes) + spare, k), dtype, 1), small_integers((len(sizes), n, k), dtype, 2)
    return a, b.swapaxes(1, 2), aligned(np.cumsum(sizes), np.int32)


def groups_of(offsets):
    return list(enumerate(map(slice, [0, *offsets[:-1]], offsets)))


def product(a, b, offsets):
    result = np.zeros((len(a), b.shape[2]))
    for group, rows in groups_of(offsets):
        result[rows] = np.float64(a[rows]) @ np.float64(b[group])
    return result


@slow
@pytest.mark.parametrize("arch", ARCHS)
def test_empty_one_row_and_ragged_groups_and_rows_in_none(run, arch):
    a, b, offsets = operands([0, 1, 131, 0, 0, 17, 0], 72, 136, spare=3)
    a[-3:] = np.nan
    out = poisoned((len(a), 72), BF16)
    assert grouped_gemm(a, b, offsets, out=out, **run.options(arch)) is out
    assert_same(out, product(a, b, offsets))


@slow
@pytest.mark.parametrize(
    ("arch", "config"),
    [
        ("sm_90a", GroupedConfig()),
        ("sm_90a", GroupedConfig((64, 64, 64), (2, 1), band=2)),
        ("sm_100a", GroupedConfig((128, 128, 64), (2, 1))),
    ],
    ids=str,
)
def test_clusters_stay_within_a_group(run_llvm, arch, config):
    a, b, offsets = operands([300, 0, 5], 264, 72, dtype=np.float16)
    b = aligned(b)
    assert_same(grouped_gemm(a, b, offsets, config=config, **run_llvm.options(arch)), product(a, b, offsets))


def test_a_few_rows_among_many_groups(run_llvm):
    sizes = np.zeros(70, np.int64)
    sizes[[2, 3, 33, 69]] = 1, 19, 2, 1
    a, b, offsets = operands(sizes, 20, 24)
    result = grouped_gemm(a, b, offsets.astype(np.int64), out_dtype=np.float32, **run_llvm.options("sm_90a"))
    assert_same(result, product(a, b, offsets))


@slow
@pytest.mark.parametrize(("arch", "sizes"), [*((arch, [70, 0, 3, 60]) for arch in ARCHS), ("sm_90a", [2, 0, 1, 17])])
def test_a_gate_and_inputs_by_row_by_group_and_in_place(run_llvm, arch, sizes):
    a, b, offsets = operands(sizes, 40, 48, spare=2)
    gate, bias = aligned(b.swapaxes(1, 2)[::-1]).swapaxes(1, 2), small_integers((4, 1, 40), BF16, 3)
    scale, out = small_integers((len(a), 1), np.float32, 4), small_integers((len(a), 40), np.float32, 5)
    expected = np.zeros(out.shape)
    for group, rows in groups_of(offsets):
        ups, gates = (np.float64(a[rows]) @ np.float64(weight[group]) for weight in (b, gate))
        expected[rows] = (ups + np.float64(bias[group])) * scale[rows] - gates + out[rows]

    def fused(up, gate, bias, scale, old):
        return (up + bias) * scale - gate + old

    grouped_gemm(a, b, offsets, fused, bias, scale, out, gate=gate, out=out, **run_llvm.options(arch))
    assert_same(out, expected)


@slow
@pytest.mark.parametrize("arch", ARCHS)
def test_groups_along_k_see_nothing_of_their_neighbours(run, arch):
    a, b, offsets = small_integers((90, 40), BF16, 1), small_integers((90, 72), BF16, 2), np.int32([0, 70, 70, 71, 88])
    a[70], a[88:], b[88:] = np.inf, np.nan, np.nan
    result = grouped_gemm(a.T, b, offsets, out=poisoned((5, 40, 72), np.float32), **run.options(arch))
    with np.errstate(invalid="ignore"):
        assert_same(result, np.stack([np.float64(a[rows].T) @ np.float64(b[rows]) for _, rows in groups_of(offsets)]))


def test_no_rows_or_no_k(run_llvm):
    a, b, offsets = operands([0, 0], 8, 16)
    assert grouped_gemm(a, b, offsets, **run_llvm.options()).shape == (0, 8)
    along_k = grouped_gemm(a.T, a, offsets, out=poisoned((2, 16, 16), BF16), **run_llvm.options())
    assert not along_k.any()
    assert not grouped_gemm(*operands([2, 1], 8, 0), out=poisoned((3, 8), BF16), **run_llvm.options()).any()


@pytest.mark.parametrize("offsets", [[5, 3, 9], [-1, 3, 9], [2, 3, 10]])
def test_offsets_out_of_range_fail_and_write_nothing_outside(offsets):
    a, b, _ = operands([3, 3, 3], 8, 16)
    around = poisoned((30, 8), BF16)
    with pytest.raises(SimulationError, match="`offsets` must never fall, and must lie within the rows"):
        grouped_gemm(a, b, np.int32(offsets), out=around[10:19])
    assert np.isnan(around[:10]).all() and np.isnan(around[19:]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b, ends: grouped_gemm(a[:, :8], b, ends), r"multiplies \(rows, K\) by \(groups, K, N\)"),
        (lambda a, b, ends: grouped_gemm(a, b, ends[:2]), "the end of each of the 3 groups"),
        (lambda a, b, ends: grouped_gemm(a, b, np.float32(ends)), "a vector of i32 or i64"),
        (lambda a, b, ends: grouped_gemm(np.float16(a), b, ends), "all f16 or all bf16"),
        (lambda a, b, ends: grouped_gemm(a, b, ends, gate=b), "`epilogue` must be a function"),
        (lambda a, b, ends: grouped_gemm(a, b, ends, max, np.ones((3, 9, 8))), "one for each group"),
        (lambda a, b, ends: grouped_gemm(a.T, a, ends, abs), "takes no epilogue"),
        (lambda a, b, ends: grouped_gemm(a.T, a, np.zeros(1025, np.int32)), "1 to 1024 groups"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ctm.LaunchError, match=message):
        call(*operands([3, 3, 3], 8, 16))
