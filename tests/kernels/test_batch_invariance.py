"""With `batch_invariant=True`, a result's bits do not depend on what else is in the call."""

import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, aligned, normal, poisoned

import ctm_py as ctm
from cute_py.jobs import RandomInput
from cute_py.kernels import attention, decode_attention, gemm, layernorm, rmsnorm, softmax
from cute_py.kernels.decoding.recipes import exact_decode, random_cache


def assert_same_bits(got, wanted):
    assert np.isfinite(wanted.astype(np.float32)).all()
    np.testing.assert_array_equal(*(np.ascontiguousarray(array).view(np.uint8) for array in (got, wanted)))


@pytest.mark.parametrize("window", [None, pytest.param(512, marks=pytest.mark.slow)])
def test_a_sequence_decodes_alike_in_any_batch_and_table(run_llvm, window):
    lengths, random = [600, 40, 0, 290], RandomInput()
    q, (k, v, table, counts) = random((4, 2, 64), BF16), random_cache(random, lengths, 16, 1, 64, BF16)
    options = {"window": window, "return_lse": True, "batch_invariant": True, **run_llvm.options()}
    wide = np.pad(table, ((0, 0), (0, 2000)), constant_values=-1)
    together = decode_attention(q, k, v, wide, counts, **options)
    if window is None:
        np.testing.assert_allclose(together[0].astype(float), exact_decode(q, k, v, table, counts)[0], atol=2**-7)
    for at in (0, 1, 3):
        own = aligned(table[at : at + 1, : -(-lengths[at] // 16)])
        alone = decode_attention(q[at : at + 1], k, v, own, aligned(counts[at : at + 1]), **options)
        for got, wanted in zip(alone, together, strict=True):
            assert_same_bits(got[0], wanted[at])


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "head_dim"), [("sm_90a", 128), ("sm_90a", 64), ("sm_100a", 64), ("sm_120a", 64)])
def test_a_query_attends_alike_in_any_batch_and_chunk(run_llvm, arch, head_dim):
    q, k, v = (normal((2, 1, 400, head_dim), BF16, seed) for seed in range(3))
    q[..., 0], k[..., 0] = np.arange(400) / 150, np.linspace(60, -60, 400)  # the maxima move by all amounts
    target = None if (run_llvm.device, arch) == ("gpu", "sm_120a") else arch
    options = {"causal": True, "return_lse": True, "batch_invariant": True, **run_llvm.options(target)}
    options["mma"] = "mma.sync" if arch == "sm_120a" else None

    def assert_alike(queries, at):
        """Every other one of these queries, which stand at those positions of the second sequence."""
        got = attention(queries, k[1:, :, : at.stop], v[1:, :, : at.stop], **options)
        for part, whole in zip(got, together, strict=True):
            assert_same_bits(part[0, 0, ::2], whole[1, 0, at][::2])

    together = attention(q, k, v, simulator={"multiprocessors": 1}, **options)
    for chunk in slice(0, 30), slice(229, 371), slice(399, 400):
        assert_alike(q[1:, :, chunk], chunk)
    for gain in 0, 64, 1e6:  # every other query changes how its neighbours' tiles are weighed
        changed = aligned(q[1:, :, 300:])
        changed[:, :, 1::2] *= gain
        assert_alike(changed, slice(300, 400))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_90a", BF16), ("sm_90a", ml_dtypes.float8_e4m3fn), ("sm_100a", BF16), ("sm_120a", BF16)]
)
def test_a_row_of_a_product_has_the_same_bits_among_few_rows_and_many(run_llvm, arch, dtype):
    rows, columns = ((1, 40, 300, 3000), 1024) if run_llvm.device == "gpu" else ((1, 136), 16)
    a, b = normal((rows[-1], 8192), dtype), normal((columns, 8192), dtype, 1).T
    options = {"out_dtype": np.float32, "batch_invariant": True, **run_llvm.options(arch)}
    together = gemm(a, b, **options)
    assert np.allclose(together, a.astype(np.float32) @ b.astype(np.float32), atol=0.5)
    for count in rows[:-1]:
        assert_same_bits(gemm(a[-count:], b, **options), together[-count:])


def test_a_batch_invariant_product_does_not_split_k():
    a, b = aligned(np.zeros((8, 32768), BF16)), aligned(np.zeros((64, 32768), BF16)).T
    launches = [len(ctm.kernels_of(gemm, a, b, batch_invariant=asked, arch="sm_90a")) for asked in (False, True)]
    assert launches == [2, 1]


NORMS = {
    "softmax": lambda x, weight, **options: softmax(x, **options),
    "rmsnorm": rmsnorm,
    "layernorm": lambda x, weight, **options: layernorm(x, weight, weight, **options),
}


def shifted(values, by):
    """A copy that starts so many elements past a vector."""
    copy = aligned(np.zeros(values.size + by), values.dtype)[by:].reshape(values.shape)
    copy[...] = values
    return copy


@pytest.mark.parametrize(
    ("name", "length", "dtype"),
    [
        ("rmsnorm", 1001, BF16),
        ("softmax", 1001, np.float32),
        ("layernorm", 328, np.float16),
        pytest.param("rmsnorm", 5120, BF16, marks=pytest.mark.slow),
        pytest.param("layernorm", 9001, np.float32, marks=pytest.mark.slow),
        pytest.param("softmax", 20_000, BF16, marks=pytest.mark.slow),
    ],
)
def test_a_row_has_the_same_bits_wherever_it_lies(run_llvm, name, length, dtype):
    x, weight = normal((5, length), dtype), normal(length, dtype, 1)

    def norm(rows):  # into f32, whose last bits show the order of the sums
        out = poisoned(rows.shape, np.float32)
        return NORMS[name](rows, weight, out=out, batch_invariant=True, **run_llvm.options())

    together = norm(x)
    assert_same_bits(norm(aligned(x[3])), together[3])
    assert_same_bits(norm(shifted(x[::-1], 3)), together[::-1])
    assert_same_bits(norm(aligned(x.T).T), together)


@pytest.mark.parametrize("length", [1001, 1100])
def test_a_row_has_the_same_bits_among_few_rows_and_many(run_llvm, length):
    x, options = normal((4100, length)), {"batch_invariant": True, **run_llvm.options()}
    if run_llvm.device == "sim":  # too many rows to simulate, but one kernel cannot tell them from a few
        (few,), (many,) = (ctm.kernels_of(rmsnorm, rows, **options) for rows in (x[:9], x))
        assert few.ptx == many.ptx
        x = x[:40]
    assert_same_bits(rmsnorm(aligned(x[-9:]), **options), rmsnorm(x, **options)[-9:])
