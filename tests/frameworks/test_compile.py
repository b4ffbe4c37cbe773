"""`torch.compile` takes a call as an op or breaks the graph at it, and never traces our own Python."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

import ctm_py as ctm
import cute_py as cute
from ctm_py import lazy
from cute_py import kernels
from cute_py.kernels import rope

torch = pytest.importorskip("torch", minversion="2.7")


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape).to("cuda" if device == "gpu" else "cpu")


@pytest.fixture(autouse=True)
def only_the_tests_are_compiled():
    torch._dynamo.reset()
    yield
    compiled = {Path(code().co_filename) for code in torch._dynamo.convert_frame.input_codes.seen if code()}
    assert all(path == Path(__file__) or "site-packages" in path.parts for path in compiled)


@ctm.kernel(block=8)
def double(x: cute.Tensor, y: cute.TensorMut, factor: ctm.Const[int] = 2):
    y[ctm.thread.index_1d()] = factor * x[ctm.thread.index_1d()]


tuned = ctm.autotune(factor=[2])(double)
double_op = ctm.torch_op("tests::double", double, outputs=lambda x: torch.empty_like(x), grid=1, factor=2)


@ctm.replayed
def doubled(x):
    y = ctm.empty(x.shape, x.dtype, like=x)
    double.launch(x, y, grid=1)
    return y


@functools.wraps(kernels.softmax)
def wrapped_softmax(x):
    return kernels.softmax(x) * 3


def in_a_loop(x, y):
    for _ in range(2):
        torch._dynamo.graph_break()
        double.launch(x, y, grid=1)


CALLS = {
    "launch": lambda x, y: double.launch(x, y, grid=1),
    "compile": lambda x, y: double.compile(x, y).launch(x, y, grid=1),
    "tuned": lambda x, y: tuned.launch(x, y, grid=1),
    "replayed": lambda x, y: doubled(x),
    "lazy": lambda x, y: lazy.defer(double, x, y, grid=1).sync(),
    "loop": in_a_loop,
    "function": lambda x, y: kernels.elementwise(lambda v: v + 1, x),
    "out": lambda x, y: kernels.softmax(x, out=y),
    "option": lambda x, y: kernels.softmax(x, backend="llvm"),
    "wrapped": lambda x, y: wrapped_softmax(x),
    "quantised": lambda x, y: kernels.dequantize(kernels.quantize(x.repeat(1, 4), "mxfp8"))[0, :8],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_any_call_gives_its_eager_result(randn, call):
    def program(x):
        y = torch.zeros_like(x)
        result = call(x + 1, y)
        return y + 1 if result is None else y + result

    x = randn(8)
    torch.testing.assert_close(torch.compile(program, backend="aot_eager")(x), program(x))


def test_only_what_an_op_takes_becomes_one(randn):
    from cute_py.library.custom_ops import call_as_op

    q = randn(1, 1, 8, 64).half().to("meta")
    assert call_as_op("cute_py::attention", (q, q), {"v": q, "window": 2, "scale": 1, "out": None}).shape == q.shape
    assert call_as_op("cute_py::attention", (q, q, q), {"return_lse": True})[1].shape == q.shape[:3]
    for keywords in ({"window": (1, 0)}, {"lse": q[..., 0]}, {"arch": "sm_90a"}, {"q": q}):
        assert call_as_op("cute_py::attention", (q, q, q), keywords) is NotImplemented
    assert call_as_op("cute_py::gemm", (q, q.mT, abs, 2.0), {}) is NotImplemented


@pytest.mark.parametrize(
    ("name", "call"),
    [("rope with these arguments", lambda w: rope(w, w[:4], w[4:], out=None)), ("tests::double", double_op)],
)
def test_a_parameter_compiles_whole_and_a_missing_backward_raises_when_it_runs(randn, name, call):
    weight = torch.nn.Parameter(randn(8))
    compiled = torch.compile(lambda w: (call(w), w * 2), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(weight)[0], call(weight))
    compiled(weight)[1].sum().backward()
    assert weight.grad.tolist() == [2] * 8
    with pytest.raises(ctm.LaunchError, match=f"{name} has no backward"):
        compiled(weight)[0].sum().backward()


def test_export_and_meta_tensors_take_the_op(randn):
    class Model(torch.nn.Module):
        def forward(self, x):
            return kernels.softmax(x)

    exported, x = torch.export.export(Model(), (randn(8),), strict=False).module(), randn(8)
    torch.testing.assert_close(exported(x), x.softmax(0))
    assert kernels.transpose(torch.empty(2, 3, device="meta")).shape == (3, 2)


def test_torch_may_be_imported_last():
    program = """
import sys
from cute_py.kernels import elementwise, softmax
assert "torch" not in sys.modules
import torch
x = torch.zeros(4)
assert torch.compile(elementwise, backend="eager")(lambda v: v + 1, x).tolist() == [1] * 4
assert torch.compile(lambda x: softmax(x) * 4, backend="eager", fullgraph=True)(x).tolist() == [1] * 4
assert not any("ctm_py" in code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code())
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)
