"""Arrays of any framework go in, and results come back in the same kind."""

import operator
import os

import numpy as np
import pytest

import ctm_py as ctm
from cute_py.kernels import elementwise, gemm

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__array_interface__ = array, array.__array_interface__


@pytest.mark.parametrize("wrap", [OnlyDlpack, OnlyInterface])
def test_either_protocol_is_enough(wrap):
    out = np.zeros((6, 4), np.float32)
    elementwise(operator.neg, wrap(VALUES.T), out=wrap(out))
    assert np.array_equal(out, -VALUES.T)


def test_jax(device):
    jax = pytest.importorskip("jax")
    x = jax.device_put(VALUES.astype(jax.numpy.bfloat16), jax.devices("cpu" if device == "sim" else "gpu")[0])
    product, negated = gemm(x, x.T, out_dtype="f32"), elementwise(operator.neg, x)
    assert isinstance(product, jax.Array) and (negated.dtype, negated.device) == (x.dtype, x.device)
    assert np.array_equal(product + 0, VALUES @ VALUES.T) and np.array_equal(negated, -x)
    with pytest.raises(ctm.LaunchError, match="`out` is read-only"):
        elementwise(operator.neg, x, out=x)


@pytest.mark.gpu
def test_cupy_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        result = elementwise(operator.neg, cupy.asarray(VALUES).T)
        assert isinstance(result, cupy.ndarray) and np.array_equal(result.get(), -VALUES.T)
