"""`load_streaming`."""

import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, poisoned, small_integers

import ctm_py as ctm
import cute_py as cute


@ctm.kernel(block=2)
def stream(x: cute.Tensor, out: cute.TensorMut, columns: ctm.Const[int] = 32):
    source, destination = (tensor.local_tile((3, columns), (0, ctm.thread.index())) for tensor in (x, out))
    destination.store(cute.load_streaming(source))


@pytest.mark.parametrize(("arch", "dtype"), [("sm_90a", BF16), ("sm_100a", np.int8), ("sm_120a", np.float64)])
def test_a_streaming_load_gives_what_a_load_gives(run, arch, dtype):
    x, out = small_integers((3, 64), dtype), aligned(np.zeros((3, 64), dtype))
    run(stream, x, out, grid=1, arch=arch)
    assert_same(out, x)
    assert stream.compile(x, out, **run.options(arch)).ptx.count("ld.global.cs.v4") == 6 * x.itemsize


def test_a_streaming_load_takes_whole_vectors_of_global_memory():
    @ctm.kernel(block=1)
    def from_shared(out: cute.TensorMut):
        out[0, 0] = cute.load_streaming(cute.shared_tensor(ctm.Float32, 4)).sum()

    x = poisoned((3, 64), np.float32)
    with pytest.raises(ctm.KernelError, match="cannot move 16 bytes at a time"):
        stream.compile(x, x.copy(), 2, arch="sm_90a")
    with pytest.raises(ctm.KernelError, match="from global memory"):
        from_shared.compile(x, arch="sm_90a")
