"""What someone used to CuTeDSL writes first either works or says what to write."""

import numpy as np
import pytest

import ctm_py as ctm
import cute_layout as cl
import cute_py as cute


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("kernel", "ctm_py.kernel"),
        ("make_layout", "cute_layout.make_layout"),
        ("local_tile", "tensor.local_tile"),
        ("arch", "names.md"),
    ],
)
def test_a_name_from_cutedsl_says_where_it_is(name, hint):
    with pytest.raises(AttributeError, match=hint):
        getattr(cute, name)


def test_size_takes_a_tensor(run):
    @ctm.kernel(block=1)
    def sizes(x: cute.Tensor, out: cute.TensorMut):
        out[0], out[1] = cl.size(x), cl.size(x, mode=[1])

    out = np.zeros(2, np.int64)
    run(sizes, np.zeros((3, 5)), out, grid=1)
    assert out.tolist() == [15, 5]


def test_dividing_a_tensor_by_function_names_the_method():
    @ctm.kernel(block=1)
    def divide(x: cute.Tensor):
        cl.zipped_divide(x, 4)

    with pytest.raises(ctm.KernelError, match="call its own method"):
        divide.compile(np.zeros(8))


def test_a_with_on_no_manager_is_refused_at_its_own_line():
    @ctm.kernel(block=32)
    def elected(x: cute.TensorMut):
        with ctm.warp.elect():
            x[0] = 1

    with pytest.raises(ctm.KernelError) as refusal:
        elected.compile(np.zeros(1))
    assert refusal.value.source.text == "with ctm.warp.elect():"
