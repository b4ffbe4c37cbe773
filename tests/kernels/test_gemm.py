import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, poisoned, small_integers

import ctm_py as ctm
from cute_py.kernels import GemmConfig, gemm

ARCHS = ["sm_90a", "sm_100a", "sm_120a", "sm_80"]


@pytest.fixture(params=ARCHS)
def options(request, run_llvm):
    """The host's logic is the same for both backends, so these tests take one."""
    return run_llvm.options(request.param)


def operands(m, n, k, dtype=BF16, batches=()):
    return small_integers((*batches, m, k), dtype, 1), small_integers((*batches, n, k), dtype, 2).swapaxes(-1, -2)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_hopper_with_ragged_edges_and_more_tiles_than_blocks(run, dtype):
    a, b = operands(520, 264, 328, dtype)
    out = poisoned((520, 264), dtype)
    assert gemm(a, b, out=out, config=GemmConfig(), **run.options("sm_90a")) is out
    assert_same(out, product(a, b))


@pytest.mark.parametrize(
    "config",
    [
        GemmConfig((64, 32, 64), (1, 1), stages=2),
        GemmConfig((192, 192, 64), (2, 1)),
        GemmConfig((256, 128, 64), (1, 2)),
        GemmConfig((128, 96, 32), (2, 2), stages=3),
        GemmConfig((128, 64, 128), (2, 1), promote=True),
        GemmConfig((24, 64, 128), (1, 2)),
        GemmConfig((112, 256, 64), (2, 1), strips=(1, 4)),
    ],
    ids=str,
)
def test_hopper_configurations_with_transposed_operands(run, config):
    a, b = small_integers((200, 264), BF16).T, small_integers((200, 136), BF16, 1)
    assert_same(gemm(a, b, config=config, **run.options("sm_90a")), product(a, b))


@pytest.mark.parametrize(
    ("config", "out_dtype"),
    [
        (GemmConfig((8, 64, 128), (1, 1)), "f16"),
        (GemmConfig((40, 192, 32), (2, 1), strips=(5, 6)), "bf16"),
        (GemmConfig((48, 128, 64), (1, 2), promote=True, strips=(3, 4)), "f32"),
        (GemmConfig((128, 96, 64), (2, 2), strips=(4, 3)), "f32"),
    ],
    ids=str,
)
def test_hopper_fuses_into_swapped_tiles_and_skips_strips_past_the_edge(run, config, out_dtype):
    (a, b), gate = operands(75, 136, 72, batches=(2,)), small_integers((2, 136, 72), BF16, 5).swapaxes(1, 2)
    rows, columns, whole = (small_integers(shape, BF16, 3) for shape in ((75, 1), 136, (2, 75, 136)))
    arguments = a, b, lambda up, opening, r, c, w: (up - opening) * r + c - w, rows, columns, whole
    result = gemm(*arguments, gate=gate, out_dtype=out_dtype, config=config, **run.options("sm_90a"))
    assert_same(result, (product(a, b) - product(a, gate)) * rows + columns.astype(np.float64) - whole.astype(float))


def test_a_given_config_spares_the_host_the_model(monkeypatch):
    monkeypatch.delattr("cute_py.kernels.matmul.call.choose_gemm")
    assert len(ctm.kernels_of(gemm, *operands(8, 8, 8), config=GemmConfig(), arch="sm_90a")) == 1


def test_strips_that_do_not_divide_the_tile_are_refused():
    with pytest.raises(ctm.KernelError, match="128 rows of `a` are not 3 strips"):
        gemm(*operands(8, 8, 8), config=GemmConfig(strips=(3, 1)), arch="sm_90a")


def test_hopper_has_no_spills_and_keeps_its_register_split(backend):
    a, b = operands(256, 256, 64)
    (kernel,) = ctm.kernels_of(gemm, a, b, config=GemmConfig(), arch="sm_90a", backend=backend)
    assert (kernel.resources.spill_bytes, kernel.resources.stack_bytes, kernel.warnings) == (0, 0, ())
    sass = kernel.sass
    for instruction in ("HGMMA.64x256x16", "UTMALDG.2D.MULTICAST", "UTMASTG", "STSM", "USETMAXREG"):
        assert instruction in sass


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 511, 7), (70, 1, 130), (0, 8, 8), (8, 0, 8), (8, 8, 0), (33, 40, 511)], ids=str
)
def test_any_size(options, shape):
    a, b = operands(*shape)
    assert_same(gemm(a, b, out=poisoned(shape[:2], BF16), **options), product(a, b))


@pytest.mark.parametrize(
    "window",
    [np.s_[3:43, 8:40], np.s_[3:43, 8:37], np.s_[3:43, 5:37], np.s_[:40, ::2], np.s_[39::-1, :32]],
    ids=str,
)
@pytest.mark.parametrize("order", "CF")
def test_a_window_leaves_its_neighbours_untouched(options, window, order):
    whole = aligned(np.full((64, 64), 7), BF16)
    whole = whole.T if order == "F" else whole
    wanted = whole.astype(np.float64)
    a, b = operands(*whole[window].shape, 24)
    wanted[window] = product(a, b)
    gemm(a, b, out=whole[window], **options)
    assert_same(whole, wanted)


@pytest.mark.parametrize(("left", "right"), [((3,), (3,)), ((3,), ()), ((1,), (2,)), ((2, 2), (2, 2)), ((2, 1), (2,))])
def test_batches_broadcast(options, left, right):
    a, b = operands(72, 40, 48, batches=left)[0], operands(72, 40, 48, batches=right)[1]
    assert_same(gemm(a, b, **options), product(a, b))


def test_a_long_k_is_split_and_still_fused(options):
    a, b, bias = *operands(40, 28, 8200), small_integers(28, np.float32)
    arguments = (a, b, lambda total, extra: total * 2 + extra, bias)
    if options["arch"] == "sm_90a":
        assert len(ctm.kernels_of(gemm, *arguments, **options)) == 2
    assert_same(gemm(*arguments, out_dtype=np.float32, **options), product(a, b) * 2 + bias)


def test_inputs_per_row_per_column_and_whole(options):
    a, b = operands(150, 200, 40)
    rows, columns, whole = (
        small_integers((150, 1), np.float32),
        small_integers(200, BF16),
        small_integers((150, 200), BF16),
    )
    result = gemm(
        a, b, lambda total, r, c, w: max(total * r + c, 0) - w, rows, columns, whole, out_dtype="f32", **options
    )
    assert_same(result, np.maximum(product(a, b) * rows + columns.astype(np.float64), 0) - whole.astype(np.float64))


def test_the_output_may_be_an_input_or_an_operand(options):
    a, b = operands(72, 72, 72)
    residual = small_integers((72, 72), BF16, 3)
    wanted = product(a, b)
    with_residual = wanted + residual.astype(np.float64)
    assert_same(gemm(a, b, lambda total, old: total + old, residual, out=residual, **options), with_residual)
    assert_same(gemm(a, b, out=a, **options), wanted)


def test_a_boolean_result_is_the_truth_of_the_epilogue(options):
    a, b = operands(40, 72, 24)
    assert_same(gemm(a, b, lambda total: total > 3, out_dtype=bool, **options), product(a, b) > 3)
    assert np.array_equal(gemm(a, b, out_dtype=bool, **options).view(np.uint8), product(a, b) != 0)


def test_gated(options):
    (a, b), gate = operands(136, 136, 72), small_integers((72, 136), BF16, 5)
    result = gemm(a, b, lambda up, opening: up * max(opening, 0), gate=gate, out_dtype="f32", **options)
    assert_same(result, product(a, b) * np.maximum(product(a, gate), 0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": small_integers((9, 8), BF16)}, r"`a` is \(8, 8\) and `b` is \(9, 8\)"),
        ({"b": small_integers((8, 8), np.float16)}, "not bf16 and f16"),
        ({"out": poisoned((8, 9), BF16)}, r"`out` has the shape \(8, 9\)"),
        ({"gate": small_integers((8, 8), BF16)}, "`epilogue` must be a function"),
    ],
)
def test_bad_arguments_are_named(change, message):
    a, b = operands(8, 8, 8)
    with pytest.raises(ctm.LaunchError, match=message):
        gemm(**{"a": a, "b": b, **change}, arch="sm_90a")


def test_a_single_stage_is_refused_since_it_would_hang():
    with pytest.raises(ctm.KernelError, match="needs 2 stages or more"):
        gemm(*operands(8, 8, 8), config=GemmConfig(stages=1), arch="sm_90a")
