"""`decode_linear`, `decode_qkv` and `rope_and_append`."""

import operator
import re

import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, normal, poisoned, small_integers

import ctm_py as ctm
from cute_ir.targets import TARGETS
from cute_py.cli.library import LIBRARY
from cute_py.jobs import RandomInput, wide
from cute_py.kernels import ProjectionConfig, decode_linear, decode_qkv, rope_and_append
from cute_py.kernels.decoding.recipes import exact_rmsnorm, exact_rope_and_append, random_cache, random_tables
from cute_sim import SimulationError


def check_recipe(name, options, **defines):
    job = LIBRARY[name].job(TARGETS[options["arch"] or "sm_120a"], defines)
    matches, report = job.check(job.call(**options))
    assert matches, report
    return ctm.kernels_of(job.call, **options)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_120a"])
@pytest.mark.parametrize(
    ("name", "defines"),
    [
        ("decode_linear", {"outputs": 9, "constant_weights": True}),
        ("decode_qkv", {"head_size": 16, "constant_weights": True}),
        ("rope_and_append", {}),
    ],
    ids=["linear", "qkv", "rope"],
)
def test_on_each_target(run, arch, name, defines):
    (kernel,) = check_recipe(name, run.options(arch), **defines)
    assert kernel.resources.spill_bytes == 0


@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 1, 8), (3, 13, 1032), (2, 5, 14336), (1, 3, 32768)])
def test_products_of_small_integers_are_exact(run_llvm, tokens, outputs, inputs):
    x, weight = small_integers((tokens, inputs), BF16), small_integers((outputs, inputs), BF16, 1)
    out = poisoned((tokens, outputs + 1), np.float32)
    decode_linear(x, weight, out=out[:, :-1], **run_llvm.options())
    assert_same(out[:, :-1], wide(x) @ wide(weight).T)
    assert np.isnan(out[:, -1]).all()


def test_a_residual_in_place_a_bias_and_a_result_over_x(run_llvm):
    x, weight, bias = (small_integers(shape, np.float16, seed) for seed, shape in enumerate([(2, 24), (24, 24), 24]))
    wanted = wide(x) @ wide(weight).T + wide(x) + wide(bias)
    decode_linear(x, weight, lambda acc, old, bias: acc + old + bias, x, bias, out=x, **run_llvm.options())
    assert_same(x, wanted)


@pytest.mark.parametrize("size", [1e4, 1e-3])
def test_the_norm_of_f16_neither_overflows_nor_underflows(run_llvm, size):
    """Residual streams and gains both get large, and their product need not fit f16."""
    x, gains = (aligned(normal(shape, seed=seed) * size, np.float16) for seed, shape in enumerate([(2, 320), 320]))
    x[1, :64], weight = 0, normal((6, 320), np.float16, 2)
    out = decode_linear(x, weight, norm=gains, eps=1e-9, out_dtype=np.float32, **run_llvm.options())
    wanted = exact_rmsnorm(x, gains, 1e-9) @ wide(weight).T
    assert np.linalg.norm(out - wanted) < 1e-3 * np.linalg.norm(wanted)


def test_a_tokens_bits_do_not_depend_on_the_others(run_llvm):
    x, weight, gains = normal((4, 576), BF16), normal((10, 576), BF16, 1), normal(576, BF16, 2)
    x[1] = np.nan
    options = {"norm": gains, "out_dtype": np.float32, **run_llvm.options()}
    assert_same(decode_linear(x, weight, **options)[2:3], decode_linear(x[2:3], weight, **options))


@pytest.mark.parametrize("name", ["decode_linear", "decode_qkv"])
def test_only_constant_weights_are_read_before_the_wait(name):
    job = LIBRARY[name].job(TARGETS["sm_90a"], {"constant_weights": True, "inputs": 1024})
    (kernel,) = ctm.kernels_of(job.call, arch="sm_90a")
    before = kernel.ptx[: kernel.ptx.index("griddepcontrol.wait")]
    accesses = re.findall(r"\b(?:ld|st|atom|red|cp\.async)\S*\.global", before)
    assert len(accesses) == 8 + 1 and "launch_dependents" not in before  # a vector of each row, and of the norm


def cache_problem(lengths, heads=3, size=40):
    random = RandomInput()
    *caches, table, _ = random_cache(random, lengths, 4, 1, size, np.float16)
    qkv = random((len(lengths), 2, heads + 2, size), np.float16)
    return qkv, *random_tables(random, max(lengths), size), *caches, table


def assert_close(results, wanted):
    for got, exact in zip(results, wanted, strict=True):
        np.testing.assert_allclose(wide(got), exact, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("normed", [False, True])
def test_rope_and_append_skips_a_negative_position(run_llvm, normed):
    arguments, positions = cache_problem([7, 3]), np.int64([[6, 3], [-1, 0]])
    q_norm, k_norm = normal((2, 40), np.float16) if normed else (None, None)
    wanted = exact_rope_and_append(*arguments, positions, (q_norm, k_norm))
    qkv = rope_and_append(*arguments, positions, q_norm=q_norm, k_norm=k_norm, **run_llvm.options())
    assert qkv is arguments[0]
    assert_close([qkv, *arguments[3:5]], wanted)


def test_decode_qkv_skips_a_negative_position(run_llvm):
    (_, *arguments), positions = cache_problem([7, 3, 5], heads=1, size=24), np.int32([6, -1, 0])
    x, weight = small_integers((3, 16), np.float16), small_integers((72, 16), np.float16, 1)
    projected = (wide(x) @ wide(weight).T).reshape(3, 1, 3, 24)
    turned, *caches = exact_rope_and_append(projected, *arguments, positions[:, None])
    q = decode_qkv(x, weight, *arguments, positions, **run_llvm.options())
    assert_close([q, *arguments[2:4]], [turned[:, 0, :1], *caches])


@pytest.mark.parametrize(("position", "message"), [(7, "outside the tables"), (12, "beyond what its row")])
def test_a_position_out_of_range_traps(position, message):
    qkv, *arguments = cache_problem([7], heads=1, size=8)
    with pytest.raises(SimulationError, match=message):
        rope_and_append(qkv, *arguments, np.int32([[0, position]]))
    with pytest.raises(SimulationError, match=message):
        decode_qkv(normal((1, 8), np.float16), normal((24, 8), np.float16), *arguments, np.int32([position]))


def half(*shape):
    return normal(shape, np.float16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": half(5, 16)}, "1 to 4 tokens.*Use gemm"),
        ({"x": half(1, 12)}, "multiple of 8"),
        ({"x": normal((1, 16))}, "f16 or bf16"),
        ({"weight": half(16, 4)}, r"`weight` must be \(outputs, 16\)"),
        ({"weight": half(16, 4).T}, "each row of `weight` must be contiguous"),
        ({"gate": half(4, 16)}, "`epilogue` must be a function"),
        ({"gate": half(5, 16), "epilogue": operator.mul}, r"`gate` must be \(4, 16\)"),
        ({"norm": half(8)}, "`norm` has the shape"),
        ({"eps": "small"}, "eps"),
        ({"config": ProjectionConfig(2, 32, 2)}, "do not fit a row"),
    ],
)
def test_decode_linear_names_a_mistake(change, message):
    with pytest.raises(ctm.LaunchError, match=message):
        decode_linear(**{"x": half(1, 16), "weight": half(4, 16), **change})


def test_the_cache_functions_name_a_mistake():
    qkv, cos, sin, *paged = cache_problem([7], heads=1, size=8)
    positions = np.int32([[0, 1]])
    mistakes = {
        "a column for each pair": lambda: rope_and_append(qkv, cos[:, :2], sin[:, :2], *paged, positions),
        "has 2 in all": lambda: rope_and_append(qkv[:, :, :2], cos, sin, *paged, positions),
        "or neither": lambda: rope_and_append(qkv, cos, sin, *paged, positions, q_norm=half(8)),
        "not whole heads": lambda: decode_qkv(half(1, 8), half(25, 8), cos, sin, *paged, positions[:, 0]),
        "`x` overlaps `k_cache`": lambda: decode_qkv(paged[0][0, 0], half(24, 8), cos, sin, *paged, positions[:, 0]),
    }
    for message, call in mistakes.items():
        with pytest.raises(ctm.LaunchError, match=message):
            call()
