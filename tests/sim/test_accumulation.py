"""`accumulation="hopper"`: the bits of a Hopper's MMAs."""

import hashlib
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from arrays import BF16, aligned
from sim.accumulation_cases import DATA, FORMS

import ctm_py as ctm
import cute_sim
from cute_py.kernels import GemmConfig, gemm
from cute_sim.accumulation import Types, hopper_wgmma

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
on_hopper = pytest.mark.skipif(ctm.gpu_target() != "sm_90a", reason="no Hopper")
ON_AN_H200 = json.loads(Path(__file__).with_name("h200_mmas.json").read_text())

# The type, (M, N, K) and the options of a product.
GEMMS = {
    "bf16": (BF16, (200, 136, 328), {}),
    "bf16 to f32": (BF16, (136, 72, 264), {"out_dtype": "f32"}),
    "f16 to f32": (np.float16, (136, 72, 264), {"out_dtype": "f32"}),
    "split along K": (BF16, (16, 64, 8192), {"out_dtype": "f32"}),
    "e4m3": (E4M3, (128, 64, 512), {"out_dtype": "f32"}),
    "e5m2, all in the tensor cores": (
        E5M2,
        (64, 64, 512),
        {"out_dtype": "f32", "config": GemmConfig((64, 64, 128), (1, 1))},
    ),
    "mma.sync": (BF16, (72, 64, 264), {"out_dtype": "f32", "config": GemmConfig((64, 64, 64), (1, 1), mma_sync=True)}),
    "mma.sync of e4m3": (
        E4M3,
        (72, 64, 256),
        {"out_dtype": "f32", "config": GemmConfig((64, 64, 128), (1, 1), mma_sync=True)},
    ),
}


def product(name, **options):
    dtype, (m, n, k), own = GEMMS[name]
    a, b = (aligned(np.random.RandomState(rows).standard_normal((rows, k)).astype(dtype)) for rows in (m, n + 1))
    return gemm(a, b[:n].T, arch="sm_90a", **own, **options)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("form", FORMS)
def test_every_mma_agrees_with_the_card(form):
    for data in DATA:
        kernel = FORMS[form](data)
        np.testing.assert_array_equal(kernel.simulate(accumulation="hopper")[1], kernel.on_gpu()[1], data)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("name", GEMMS)
def test_the_library_s_gemm_agrees_with_the_card(name):
    sms = ctm.placement(device="gpu").multiprocessors  # the choice of tiles and splits depends on them
    simulated = product(name, simulator={"accumulation": "hopper", "multiprocessors": sms})
    assert simulated.tobytes() == product(name, device="gpu").tobytes()


@pytest.mark.parametrize("form", FORMS)
def test_every_mma_gives_the_bits_that_an_h200_gave(form):
    """The file has the start of each SHA-256, taken from `on_gpu()` in the same way."""
    results = b"".join(FORMS[form](data).simulate(accumulation="hopper", check=False)[1].tobytes() for data in DATA)
    assert hashlib.sha256(results).hexdigest()[:16] == ON_AN_H200[form]


@pytest.mark.parametrize(("name", "bits"), [("bf16 to f32", 20), ("e5m2, all in the tensor cores", 11)])
def test_the_option_reaches_a_library_call(name, bits):
    exact, cut = product(name), product(name, simulator={"accumulation": "hopper"})
    assert 2.0 ** (-bits - 3) < np.linalg.norm(cut - exact) / np.linalg.norm(exact) < 2.0**-bits


def test_small_products_are_cut_one_by_one():
    a, b = np.array([[256, 0.0625, 1.125]]), np.array([[1, 0.25, 0.0625]])
    assert hopper_wgmma(a, b, np.zeros((1, 1)), Types("e4m3", "e4m3", "f32", "f32")) == 256.0625
    assert hopper_wgmma(a, b, np.zeros((1, 1)), Types("f16", "f16", "f32", "f32")) == a @ b.T


def test_an_mma_that_hopper_lacks_is_refused():
    a = aligned(np.ones((128, 64), BF16))
    with pytest.raises(cute_sim.SimulationError, match=r"Hopper's accumulation in `tcgen05\.mma"):
        gemm(a, a.T, arch="sm_100a", simulator={"accumulation": "hopper"})


def test_an_unknown_accumulation_is_refused():
    with pytest.raises(ValueError, match="accumulation is one of 'f64', 'hopper', not 'Hopper'"):
        FORMS["wgmma f32 f16 f16"]("normal").simulate(accumulation="Hopper")
