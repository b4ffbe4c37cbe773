"""A GPU program with no framework. Without a GPU, a mock driver keeps the buffers in host memory."""

import copy
import ctypes
import gc

import ml_dtypes
import numpy as np
import pytest
from pretend_gpu import PretendGpu

import ctm_py as ctm
import cute_py as cute
from ctm_py.interop import driver
from cute_py.kernels import elementwise


class GpuWithMemory(PretendGpu):
    def __init__(self, patch):
        super().__init__(patch)
        self.freed = []
        patch.setattr(driver, "default_device", lambda: self.device)

    def cuMemAlloc(self, size):
        storage = np.full(size + 256, 0xFF, np.uint8)
        address = storage.ctypes.data + -storage.ctypes.data % 256
        self.kept.append(storage)
        return 0, address

    def cuMemFree(self, address):
        self.freed.append(address)
        return (0,)

    def cuMemsetD8(self, *arguments):
        ctypes.memset(*arguments)
        return (0,)

    def cuMemcpyHtoD(self, *arguments):
        ctypes.memmove(*arguments)
        return (0,)

    cuMemcpyDtoH = cuMemcpyHtoD


@pytest.fixture
def mock(monkeypatch):
    gpu = GpuWithMemory(monkeypatch)
    yield gpu
    gpu.kept[:] = [item for item in gpu.kept if not isinstance(item, ctm.DeviceBuffer)]
    gc.collect()


@pytest.fixture(params=["mock", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request):
    return request.getfixturevalue("mock") if request.param == "mock" else None


@ctm.kernel(block=32)
def wrap_around(x: cute.Tensor, out: cute.TensorMut):
    with ctm.span("gather"):
        out[ctm.thread.index() % out.size] = x[ctm.thread.index() % ctm.Divisor(x.size)]


def test_kernels_and_the_library_take_buffers(card):
    out = ctm.DeviceBuffer(32, ctm.BFloat16)
    assert not out.to_host().any()
    for size in (3, 5, 16, 17, 5):
        x = np.arange(2 * size).astype(ml_dtypes.bfloat16)[::2]
        wrap_around.launch(ctm.DeviceBuffer.from_host(x), out, grid=1)
        np.testing.assert_array_equal(out.to_host(), np.resize(x, 32))
    with ctm.timeline() as timeline:
        wrap_around.launch(ctm.DeviceBuffer.from_host(x), out, grid=1)
    assert [(span.name, span.start) for span in timeline.spans] == [("gather", 0)]
    for rows in (2, 3, 3):
        result = elementwise(abs, ctm.DeviceBuffer.from_host(np.full((rows, 64), -rows, np.float32)))
        np.testing.assert_array_equal(result.to_host(), np.full((rows, 64), rows))


def test_a_copy_has_its_own_memory_and_the_last_reference_frees_it(mock):
    buffer = ctm.DeviceBuffer.from_host(np.int32([1, 2]))
    twin, address = copy.copy(buffer), buffer.address
    buffer.copy_from(np.int32([3, 4]))
    assert twin.to_host().tolist() == [1, 2] and buffer.to_host().tolist() == [3, 4]
    assert ctm.DeviceBuffer((0, 3), np.float32).to_host().shape == (0, 3)
    with pytest.raises(ctm.LaunchError, match="cannot take an array of the shape"):
        buffer.copy_from(np.float32([1, 2]))
    with pytest.raises(ctm.LaunchError, match="at least 0"):
        ctm.DeviceBuffer((2, -1), np.float32)
    assert address not in mock.freed
    del buffer
    assert mock.freed.count(address) == 1
