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


def test_a_condition_that_a_compile_time_operand_decides_guards_its_code():
    @ctm.kernel(block=4)
    def add(x: cute.TensorMut, bias: cute.Tensor | None = None):
        i = ctm.thread.index()
        if i < x.size and bias is not None:
            x[i] += bias[i]
        if x[i] > 9 or bias is None or bias[i] > 0:
            x[i] += 1

    x = np.zeros(4, np.int32)
    add.launch(x, grid=1)
    assert x.tolist() == [1] * 4


def test_a_requirement_needs_no_message():
    @ctm.kernel(block=1)
    def first(x: cute.TensorMut, start: ctm.Int32):
        ctm.require(start % 8 == 0)
        x.domain_offset(start).local_tile(8, 0).store(1, vector_bytes=16)

    x = np.zeros(16, np.float16)
    first.launch(x, 8, grid=1)
    assert x.tolist() == [0] * 8 + [1] * 8
    with pytest.raises(ctm.LaunchError, match=r"does not hold: ctm.require\(start % 8 == 0\)"):
        first.launch(x, 4, grid=1)
