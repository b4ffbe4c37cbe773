import operator

import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, normal, poisoned, small_integers

import ctm_py as ctm
from cute_py.cli.library import LIBRARY
from cute_py.jobs import wide
from cute_py.kernels import layernorm, reduce, rmsnorm, rope, softmax, swiglu, transpose
from cute_py.kernels.pointwise.recipes import exact_silu
from cute_py.kernels.rows.normalization import rmsnorm_kernel, softmax_kernel
from cute_py.kernels.rows.recipes import exact_layernorm, exact_rmsnorm, exact_rope, exact_softmax
from cute_py.kernels.rows.row import RowConfig
from cute_sim import SimulationError

FLOATS = [np.float32, np.float16, BF16]
ROW_KERNELS = ["softmax", "rmsnorm", "layernorm", "swiglu", "rope", "reduce", "transpose"]


def exact_swiglu(gate, up):
    return exact_silu(gate) * wide(up)


def assert_close(got, wanted, floor=0.0):
    """Within a rounding of `got`'s type, and some of f32. `floor` is the size of the terms that may cancel."""
    info = ml_dtypes.finfo(got.dtype)
    assert got.shape == wanted.shape
    np.testing.assert_allclose(
        got.astype(np.float64), wanted, float(info.eps) / 2 + 3e-6, float(info.smallest_subnormal) + 1e-6 * floor
    )


def check_norms(x, **options):
    weight, bias = normal(x.shape[-1], x.dtype, 1), normal(x.shape[-1], x.dtype, 2)
    assert_close(softmax(x, **options), exact_softmax(x))
    assert_close(rmsnorm(x, weight, **options), exact_rmsnorm(x, weight))
    assert_close(layernorm(x, weight, bias, **options), exact_layernorm(x, weight, bias), floor=4)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 1), BF16), ((19, 128), BF16), ((5, 77), np.float16), ((2, 1000), np.float32), ((2, 5120), BF16)],
    ids=str,
)
def test_norms_of_rows_that_one_block_holds(run_llvm, shape, dtype):
    check_norms(normal(shape, dtype), **run_llvm.options())


@pytest.mark.parametrize(("length", "dtype"), [(301, np.float32), (1001, BF16), (4103, BF16), (9001, np.float16)])
def test_rows_at_every_misalignment_move_their_middle_as_vectors(run, length, dtype):
    x, options = normal((9, length), dtype), run.options()
    (kernel,) = ctm.kernels_of(softmax, x, **options)
    assert "STG.E.128" in kernel.sass
    check_norms(x, **options)


@pytest.mark.parametrize(("start", "out_start"), [(3, 3), (3, 4), (0, 0)])
def test_peeled_rows_leave_their_neighbours_untouched(run_llvm, start, out_start):
    x, residual = (normal((5, 1027), BF16, seed)[:, start : start + 1021] for seed in (0, 1))
    whole, wanted = poisoned((5, 1027), BF16), exact_rmsnorm((x.astype(np.float32) + residual).astype(BF16), 1)
    out = whole[:, out_start : out_start + 1021]
    rmsnorm(x, residual=residual, residual_out=residual, out=out, **run_llvm.options())
    assert_close(out, wanted)
    assert np.isfinite(whole.astype(np.float32)).sum() == x.size


@pytest.mark.parametrize("length", [9, 70, 127, 2101, 4159])
def test_rows_peeled_to_cache_lines_with_any_head_and_idle_blocks(run_llvm, length):
    """The rows start 0, 63, 62 and 61 elements into a line, and those of `out` 8 elements later."""
    x, whole = normal((4, 4223), BF16)[:, :length], poisoned((4, 4223), BF16)
    weight, out = normal(length, BF16, 1), whole[:, 8 : 8 + length]
    config = RowConfig(8, 1, 128, blocks=2, kept=3, peeled=True)
    assert config.peel_width == 64
    rmsnorm_kernel.launch(x, weight, out, 1e-6, None, None, config, **run_llvm.options())
    assert_close(out, exact_rmsnorm(x, weight))
    assert np.isfinite(whole.astype(np.float32)).sum() == x.size


def test_a_kernel_for_peeled_rows_refuses_an_output_of_another_alignment():
    x, config = normal((4, 1001))[:, 1:], RowConfig(4, 4, 64, kept=1, peeled=True)
    with pytest.raises(ctm.LaunchError, match="rows of `out` aligned as those of `x`"):
        softmax_kernel.launch(x, poisoned((4, 1002), np.float32)[:, 1:-1], config)
    with pytest.raises(ctm.LaunchError, match="rows of `out` aligned as those of `x`"):
        softmax_kernel.launch(x, poisoned((4, 1001), np.float32)[:, :-1], config)
    with pytest.raises(SimulationError, match=r"(?s)trap.*cute\.peel"):
        softmax_kernel.launch(x[:, :-1], poisoned((4, 1001), np.float32)[:, 2:], config)


def test_many_rows_that_would_waste_registers_stay_in_shared_memory(run_llvm):
    x, options = normal((1024, 1100)), run_llvm.options()
    (kernel,) = ctm.kernels_of(softmax, x, **options)
    assert kernel.manifest.shared_bytes >= x[0].nbytes
    out = poisoned((3, 1100), np.float32)
    kernel.launch(x[:3], out, device=options["device"])
    assert_close(out, exact_softmax(x[:3]))


@pytest.mark.slow
def test_rows_prefetch_later_ones_up_to_the_last(run_llvm):
    x, options = normal((2, 9, 100_001))[:, 4:], run_llvm.options("sm_90a")  # the ninth row is 3 MiB from the first
    (kernel,) = ctm.kernels_of(rmsnorm, x, out=x, arch="sm_90a")
    assert "cp.async.bulk.prefetch" in kernel.ptx
    wanted = exact_rmsnorm(x, 1)
    assert_close(rmsnorm(x, out=x, **options), wanted)


def test_norms_of_rows_that_a_cluster_holds(run):
    x = normal((2, 33000), np.float32)
    (kernel,) = ctm.kernels_of(softmax, x, arch="sm_90a")
    assert kernel.manifest.cluster[0] > 1
    check_norms(x, **run.options())


@pytest.mark.parametrize(("arch", "length"), [(None, 140_000), (None, 20_001), ("sm_80", 20_000), ("sm_75", 9000)])
def test_rows_beyond_the_chip_and_targets_without_clusters(arch, length):
    x, weight = normal((1, length)), normal(length, seed=1)
    assert_close(softmax(x, arch=arch), exact_softmax(x))
    assert_close(rmsnorm(x, weight, arch=arch), exact_rmsnorm(x, weight))


@pytest.mark.parametrize("config", [RowConfig(4, 2, 8, kept=1), RowConfig(4, 1, 128, 2, 0), RowConfig(1, 1, 128, 2, 2)])
def test_softmax_of_infinities_and_extremes_is_as_in_torch(run_llvm, config):
    x, largest = normal((8, 64)), np.finfo(np.float32).max
    x[0, :63], x[1, ::2], x[2], x[3, 5], x[4, 7], x[5], x[6, 9] = (
        -np.inf,
        -np.inf,
        -np.inf,
        np.inf,
        np.nan,
        -largest,
        largest,
    )
    x[7] += 1e6
    out = aligned(np.zeros_like(x))
    run_llvm(softmax_kernel, x, out, config)
    assert np.isnan(out[2:5]).all() and out[0, 63] == 1 and not out[1, ::2].any()
    assert_close(out, exact_softmax(x))


def test_layernorm_keeps_a_small_variance_beside_a_large_mean(run_llvm):
    x = aligned(normal((3, 200)) + 1000)
    np.testing.assert_allclose(layernorm(x, **run_llvm.options()), exact_layernorm(x), atol=1e-3)


VIEWS = {
    "heads of a fused projection": lambda x: x[:, 1:3],
    "transposed": lambda x: x.transpose(2, 0, 1),
    "reversed": lambda x: x[::-1, :, ::-1],
    "off by one": lambda x: x[:, :, 1:33],
    "one row": lambda x: x[1, 2],
    "no rows": lambda x: x[:, :0],
    "empty rows": lambda x: x[:, :, :0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_leave_their_neighbours_untouched(run_llvm, view):
    x, whole = view(normal((3, 4, 64), BF16)), poisoned((3, 4, 64), np.float32)
    out, weight = view(whole), normal(x.shape[-1], seed=1)
    assert rmsnorm(x, weight, out=out, **run_llvm.options()) is out
    assert np.isfinite(whole).sum() == x.size
    if x.size:
        assert_close(out, exact_rmsnorm(x, weight))


@pytest.mark.parametrize("shape", [(20, 6, 9), (20, 4096)])
def test_softmax_along_the_first_axis(run_llvm, shape):
    x = normal(shape)
    assert_close(softmax(x, 0, **run_llvm.options()), exact_softmax(x.T).T)


@pytest.mark.parametrize(("length", "sum_type"), [(1024, BF16), (96, np.float32), (17000, BF16)])
def test_rmsnorm_adds_a_residual_and_can_work_in_place(run_llvm, length, sum_type):
    x, residual, weight = normal((2, length), BF16), normal((2, length), sum_type, 1), normal(length, BF16, 2)
    wanted = (x.astype(np.float32) + residual.astype(np.float32)).astype(sum_type)
    fresh = rmsnorm(x, weight, residual=residual, **run_llvm.options())
    assert [array.dtype for array in fresh] == [BF16, sum_type]
    rmsnorm(x, weight, residual=residual, out=x, residual_out=residual, **run_llvm.options())
    for out, total in (fresh, (x, residual)):
        assert_same(total, wanted)
        assert_close(out, exact_rmsnorm(wanted, weight))


def test_an_output_may_overlap_an_input(run_llvm):
    options = run_llvm.options()
    x = normal((40, 40))
    cases = [
        (lambda: softmax(x[:-1], out=x[1:], **options), lambda: exact_softmax(x[:-1])),
        (lambda: rmsnorm(x, x[0], out=x, **options), lambda: exact_rmsnorm(x, x[0])),
        (lambda: transpose(x, out=x, **options), lambda: x.T.copy()),
        (lambda: reduce(max, x, out=x[-1], **options), lambda: x.max(-1)),
    ]
    for call, reference in cases:
        wanted = reference()
        assert_close(call(), wanted)


def test_a_new_length_or_number_of_rows_builds_nothing():
    shapes = [(1, 2056), (7, 3000), (300, 4096)]
    assert len({ctm.kernels_of(softmax, poisoned(shape, BF16))[0] for shape in shapes}) == 1


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "pairs"), [(128, 64), (15, 5)])
def test_rope_by_positions_into_a_cache(run, size, pairs, interleaved):
    x, cache = normal((5, 6, size), BF16)[:, 2:5], poisoned((3, 9, size), BF16)
    angles, positions = 3 * normal((11, pairs)), aligned([[7], [0], [10], [3], [3]])
    cos, sin, out = aligned(np.cos(angles)), aligned(np.sin(angles)), cache[:, 2:7].transpose(1, 0, 2)
    rope(x, cos, sin, positions, interleaved=interleaved, out=out, **run.options())
    assert_close(out, exact_rope(x, cos[positions], sin[positions], interleaved), floor=1)
    assert np.isfinite(cache.astype(np.float32)).sum() == x.size


def test_rope_in_place_with_tables_that_broadcast(run_llvm):
    x, cos, sin = normal((2, 3, 5, 32), np.float16), normal((5, 8), np.float16, 1), normal((5, 8), np.float16, 2)
    wanted = exact_rope(x, cos, sin)
    assert_close(rope(x, cos, sin, out=x, **run_llvm.options()), wanted, floor=1)


@pytest.mark.parametrize("position", [-1, 4, 1 << 32])
def test_rope_traps_on_a_position_outside_its_tables(position):
    table = normal((9, 8))[2:6]
    with pytest.raises((SimulationError, AssertionError), match="position lies outside the tables"):
        rope(normal((1, 16)), table, table, aligned([position]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_swiglu_of_two_tensors_or_of_halves(run_llvm, dtype):
    x = aligned(4 * normal((3, 80)), dtype)
    wanted = exact_swiglu(x[:, :40], x[:, 40:])
    assert_close(swiglu(x, **run_llvm.options()), wanted)
    assert_close(swiglu(x[:, :40], x[:, 40:], **run_llvm.options()), wanted)


def larger_in_size(a, b):
    if abs(a) > abs(b):
        return a
    return b


def test_reduce_takes_a_users_function_that_has_no_identity(run):
    x = normal((5, 1500))
    wanted = np.take_along_axis(x, np.abs(x).argmax(-1)[:, None], -1)[:, 0]
    assert_same(reduce(larger_in_size, x, **run.options()), wanted)
    assert_same(reduce(min, aligned(np.abs(x[:, :3]) + 1), **run.options()), np.abs(x[:, :3]).min(-1) + 1)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [((3, 9, 40), 1, np.int64), ((140_001,), -1, np.int32), ((600, 9), 0, BF16), ((7, 33), None, np.float64)],
    ids=str,
)
def test_reduce_along_any_axis_counts_the_initial_value_once(run_llvm, shape, axis, dtype):
    x = small_integers(shape, dtype)
    got = reduce(operator.add, x, axis, initial=5, **run_llvm.options())
    assert got.dtype == dtype
    assert_same(got, np.asarray(x.astype(np.float64).sum(axis) + 5))


def test_reduce_of_views_booleans_and_empty_rows(run_llvm):
    options, x = run_llvm.options(), aligned(np.full((9, 50), 100), np.int8)
    assert reduce(operator.add, x[:, :47], None, out=aligned(0, np.int32), **options) == 9 * 47 * 100
    flags = aligned(normal((9, 300)) > 2.8)
    assert_same(reduce(operator.or_, flags, **options), flags.any(-1))
    assert reduce(max, x[:, :0], initial=-7, **options).tolist() == [-7] * 9


@pytest.mark.parametrize(("shape", "dtype"), [((136, 72), BF16), ((2, 65, 67), np.float32)], ids=str)
def test_transpose_is_exact(run, shape, dtype):
    x = normal(shape, dtype)
    out = transpose(x, **run.options())
    assert out.flags.c_contiguous
    assert_same(out, x.swapaxes(-1, -2))


@pytest.mark.parametrize("view", [VIEWS[name] for name in VIEWS if name != "one row"])
def test_transpose_of_views(run_llvm, view):
    x = view(small_integers((9, 10, 40), np.int8))
    assert_same(transpose(x, **run_llvm.options()), x.swapaxes(-1, -2))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_120a"])
def test_every_recipe_builds_without_spills(backend, arch):
    for name in ROW_KERNELS:
        (kernel,) = ctm.kernels_of(LIBRARY[name].make(ctm.Target.parse(arch)).call, arch=arch, backend=backend)
        assert (kernel.resources.spill_bytes, kernel.resources.stack_bytes) == (0, 0), name


@pytest.mark.parametrize("name", ROW_KERNELS)
def test_every_recipe_matches_its_reference(run_llvm, name):
    job = LIBRARY[name].make(ctm.Target.parse("sm_120a"), dtype="f32")
    passed, verdict = job.check(job.call(**run_llvm.options()))
    assert passed, verdict


@pytest.mark.gpu
def test_repeated_calls_on_torch_tensors_see_new_values():
    torch = pytest.importorskip("torch")
    x, residual = torch.empty(2, 3, 200_000, device="cuda")
    for _ in range(3):
        total = x.normal_() + residual.normal_()
        out, summed = rmsnorm(x, residual=residual)
        assert torch.equal(summed, total)
        torch.testing.assert_close(out, torch.nn.functional.rms_norm(total, total.shape[-1:], eps=1e-6))
        assert torch.equal(reduce(max, x), x.amax(-1))
        assert reduce(min, x, None) == x.min()


X, TABLE = normal((4, 16)), normal((4, 8))
REFUSED = {
    "`x` holds i32": lambda: softmax(X.astype(np.int32)),
    "`x` must have at least one axis": lambda: softmax(X[0, 0, ...]),
    "`axis` is 2": lambda: softmax(X, 2),
    r"`out` has the shape \(4, 8\)": lambda: softmax(X, out=TABLE),
    "`out` is read-only": lambda: softmax(X, out=np.broadcast_to(X, X.shape)),
    r"`weight` has the shape \(8,\)": lambda: rmsnorm(X, TABLE[0]),
    "`eps` must be a number": lambda: rmsnorm(X, X[0], -1.0),
    "`residual` has the shape": lambda: rmsnorm(X, residual=TABLE),
    "there is no `residual`": lambda: rmsnorm(X, residual_out=X),
    "`out` and `residual_out` are the same": lambda: rmsnorm(X, residual=X, out=X, residual_out=X),
    "`bias` cannot be a tensor": lambda: layernorm(X, None, 1e-5),
    "`gate` must be even": lambda: swiglu(X[:, :3]),
    "pass its first half": lambda: rope(X, X, X),
    "`positions` holds f32": lambda: rope(X, TABLE, TABLE, TABLE[:, 0]),
    "`positions` has the shape": lambda: rope(X, TABLE, TABLE, np.arange(3)),
    "needs `initial`": lambda: reduce(max, X[:, :0]),
    "`function` must be a function": lambda: reduce(X, max),
    "truncate the floats of `x`": lambda: reduce(max, X, out=np.zeros(4, np.int32)),
    "`initial` is 300": lambda: reduce(max, X.astype(np.int8), initial=300),
    "at least two axes": lambda: transpose(X[0]),
    "rows of at most 8 elements": lambda: softmax_kernel.launch(X, X, RowConfig(4, 1, 2, kept=1)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_argument(message):
    with pytest.raises(ctm.LaunchError, match=message):
        REFUSED[message]()
