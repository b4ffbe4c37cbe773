"""`gemm` of f32 and of int8."""

import numpy as np
import pytest

import ctm_py as ctm
from cute_py.jobs import aligned_zeros
from cute_py.kernels import gemm

ARCHS = ["sm_90a", "sm_100a", "sm_120a"]
pytestmark = pytest.mark.slow


def floats(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def bytes_of(*shapes):
    random = np.random.default_rng(0)
    return [random.integers(-128, 128, shape, np.int8) for shape in shapes]


def error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def nearest_tf32(x):
    fraction, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11)


@pytest.mark.parametrize("arch", ARCHS)
def test_f32_is_as_accurate_as_numpys(run, arch):
    a, b = floats((37, 301), (301, 21))
    wanted, got = a.astype(np.float64) @ b, gemm(a, b, **run.options(arch))
    assert got.dtype == np.float32 and error(got, wanted) <= 2 * error(a @ b, wanted)


@pytest.mark.parametrize("arch", ARCHS)
def test_tf32_rounds_to_nearest(run, arch):
    a, b = floats((2, 70, 37), (21, 70))
    got = gemm(a.mT, b.T, precision="tf32", **run.options(arch))
    assert error(got, nearest_tf32(a.mT) @ nearest_tf32(b.T)) < 1e-6


@pytest.mark.parametrize("arch", ARCHS)
def test_tma_rounds_tf32_as_a_copy_does_and_so_spares_it(run, arch):
    a, weight = aligned_zeros((2, 24, 36), np.float32)
    a[:], weight[:] = floats((24, 36), (24, 36))
    a[0, :2], options = (1 + 2**-11, 1 + 3 * 2**-11), {"precision": "tf32", **run.options(arch)}  # ties
    got = gemm(a, weight.T, **options)
    assert error(got, nearest_tf32(a) @ nearest_tf32(weight.T)) < 1e-6
    assert np.array_equal(got, gemm(np.asfortranarray(a), weight.T, **options))
    assert len(ctm.kernels_of(gemm, a, weight.T, precision="tf32", arch=arch)) == 1


def test_f32_keeps_infinities_and_the_largest_values(run_llvm):
    nan = np.uint32(0x7F80_0001).view(np.float32)
    a, b = np.float32([[np.inf], [-np.inf], [nan], [np.finfo(np.float32).max]]), np.float32([[0.5, 0, -0.3]])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(gemm(a, b, **run_llvm.options()), a * b, rtol=2**-21)


@pytest.mark.parametrize("arch", ARCHS)
def test_int8_is_exact(run, arch):
    a, b = bytes_of((37, 301), (301, 21))
    got = gemm(a, b, **run.options(arch))
    assert got.dtype == np.int32 and (got == a.astype(np.int32) @ b).all()


def test_a_split_of_k_adds_integers_beyond_f32s(run_llvm):
    a, b = (abs(values) | 100 for values in bytes_of((3, 4096), (4, 4096)))
    assert "add_partials" in str(ctm.kernels_of(gemm, a, b.T, arch="sm_120a"))
    assert (gemm(a, b.T, **run_llvm.options("sm_120a")) == a.astype(np.int32) @ b.T).all()


@pytest.mark.parametrize("arch", ARCHS)
def test_gated_epilogues(run_llvm, arch):
    (a, up, gate), (scale,) = bytes_of((20, 32), (16, 32), (16, 32)), floats(16)
    got = gemm(a, up.T, lambda u, g, s: (u >> 1) * s + g, scale, gate=gate.T, out_dtype="f32", **run_llvm.options(arch))
    wide = a.astype(np.int32)
    assert (got == (wide @ up.T >> 1).astype(np.float32) * scale + (wide @ gate.T).astype(np.float32)).all()

    a, up, gate = floats((20, 32), (32, 16), (32, 16))
    got = gemm(a, up, lambda u, g: u - g, gate=gate, **run_llvm.options(arch))
    assert error(got, a.astype(np.float64) @ up - a.astype(np.float64) @ gate) < 3e-7


def test_empty_integer_products_and_refusals():
    a, b = bytes_of((2, 0), (0, 3))
    assert gemm(a, b, lambda acc: acc | 1, out_dtype=np.int32).tolist() == [[1] * 3] * 2
    with pytest.raises(ctm.LaunchError, match="needs `out_dtype=` or `out=`"):
        gemm(a, b, abs)
    with pytest.raises(ctm.LaunchError, match="`precision` is"):
        gemm(a, b, precision="high")


def test_one_build_rounds_any_number_of_rows():
    weight = aligned_zeros((64, 64), np.float32)
    calls = [ctm.kernels_of(gemm, aligned_zeros((m, 64), np.float32), weight, precision="tf32") for m in (1, 2, 7, 16)]
    assert len({kernel.ptx for kernels in calls for kernel in kernels[:2]}) == 2
