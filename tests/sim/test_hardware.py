"""The same PTX on a Hopper and in the simulator."""

import numpy as np
import pytest

import ctm_py as ctm
from sim.collective_cases import CASES
from sim.scalar_cases import FAMILIES, FLOAT_DTYPES, scalar_kernel

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def needs_hopper():
    if ctm.gpu_target() != "sm_90a":
        pytest.skip("this GPU is no Hopper")


@pytest.mark.parametrize("name", CASES)
def test_collective_instructions_agree_bit_for_bit(name):
    kernel = CASES[name]()
    for simulated, measured in zip(kernel.simulate(check="ragged" not in name), kernel.on_gpu(), strict=True):
        assert simulated.tobytes() == measured.tobytes()
