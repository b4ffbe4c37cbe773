"""`ctm.grad` against central differences in f64, and against exact values at the corners."""

import math

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from cute_py.kernels import elementwise, gelu, silu


@ctm.kernel(block=32)
def slopes(functions: ctm.Const[tuple], x: cute.Tensor, y: cute.Tensor, out: cute.TensorMut):
    i = ctm.thread.index()
    if i < x.size:
        for k, function in enumerate(functions):
            out[k, 0, i], (out[k, 1, i], out[k, 2, i]) = ctm.value_and_grad(function, (0, 1))(x[i], y[i])


def check(run, functions, dtype, tolerance):
    random, step = np.random.default_rng(0), 1e-6
    x, y = random.uniform(0.1, 0.9, (2, 16)).astype(dtype)
    out = np.zeros((len(functions), 3, 16), dtype)
    run(slopes, tuple(functions), x, y, out, grid=1)
    x, y = x.astype(np.float64), y.astype(np.float64)
    for index, function in enumerate(functions):
        f = np.vectorize(lambda a, b, function=function: float(function(float(a), float(b))))
        wanted = f(x, y), (f(x + step, y) - f(x - step, y)) / (2 * step), (f(x, y + step) - f(x, y - step)) / (2 * step)
        np.testing.assert_allclose(out[index], wanted, rtol=tolerance, atol=tolerance, err_msg=f"function {index}")


def of_product(function):
    return lambda x, y: function(x * y)


UNARY = """exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan sinh cosh tanh asin acos atan asinh atanh erf erfc rsqrt
sqrt reciprocal floor rint""".split()
BINARY = "pow hypot fmod atan2 divide fmax fmin maximum minimum".split()
ARITHMETIC = [
    lambda x, y: -x * y + x / y - y**3,
    lambda x, y: ctm.math.fma(x, y, x) + abs(x - y) + ctm.math.copysign(x - 0.5, y - 0.5),
    lambda x, y: (x - 0.5) % (y - 0.5) + x // y + int(4 * x) * y,
    lambda x, y: ctm.math.clamp(x, 0.3, 0.6) * max(x, y) + ctm.math.acosh(1 + x),
    lambda x, y: 3,
    lambda x, y: y,
]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-7)])
def test_every_function_of_math(run, dtype, tolerance):
    functions = [of_product(getattr(ctm.math, name)) for name in UNARY] + [getattr(ctm.math, name) for name in BINARY]
    check(run, functions + ARITHMETIC, dtype, tolerance)


def test_every_fast_function(run_llvm):
    unary = [of_product(getattr(ctm.math.fast, name)) for name in ctm.math.fast.__all__ if name != "divide"]
    check(run_llvm, [*unary, ctm.math.fast.divide], np.float32, 2e-3)


def early_return(x, y):
    if x > y:
        return x * x
    if x < 0.3:
        return 1.0
    return x * y


def newton(x, y):
    root = y
    while abs(root * root - x) > 1e-12:
        root = (root + x / root) / 2
    return root


def late_dependence(x, y):
    a, b, c = 1.0, 2.0, 3.0
    for step in range(int(8 * y)):
        if step == 1:
            continue
        a, b, c = b * y, c, a * x
        if a > 1.5:
            break
    return a + b


def test_branches_and_loops(run):
    check(run, [early_return, newton, late_dependence], np.float64, 1e-5)


CORNERS = {
    "flat side": (lambda x: math.sqrt(max(x, 0)), [-1, 4], [0, 0.25]),
    "clamped": (lambda x: ctm.math.sqrt(ctm.math.clamp(x, 0, 4)), [-1, 4, 5], [0, 0.25, 0]),
    "other path": (lambda x: ctm.where(x > 0, ctm.math.log(x), x), [-1, 0, 2], [1, 1, 0.5]),
    "mask": (lambda x: ctm.where(x > 0, x, -math.inf) ** 2, [-1, 3], [0, 6]),
    "abs": (abs, [-2, 0, 2], [-1, 0, 1]),
    "tie": (lambda x: ctm.math.maximum(x, 3 * x), [0, 1], [2, 3]),
    "silu": (silu, [-1e4, -100, 0, 1e4], [0, 0, 0.5, 1]),
    "gelu": (gelu, [-1e20, -100, 0, 1e20], [0, 0, 0.5, 1]),
    "stopped": (lambda x: x * ctm.stop_gradient(math.lgamma(x) + x), [1, 2], [1, 2]),
    "half": (lambda x: ctm.BFloat16(x) * ctm.Float16(x), [255], [510]),
    "second": (ctm.grad(lambda x: x**3), [2], [12]),
    "captured": (lambda x: ctm.grad(lambda y: x * y)(x) * x, [3], [6]),
}


@pytest.mark.parametrize(("function", "at", "wanted"), CORNERS.values(), ids=CORNERS)
def test_corners(run_llvm, function, at, wanted):
    assert elementwise(ctm.grad(function), np.float32(at), **run_llvm.options()).tolist() == wanted


def through_memory(x):
    kept = cute.make_tensor(ctm.allocate_registers(ctm.Float32, 1), 1)
    kept[0] = x
    return kept[0]


REFUSED = {
    "`lgamma`": (lambda x: 2 * math.lgamma(x), "math.lgamma"),
    "the bits": (lambda x: (x.bitcast(ctm.Int32) + 1).bitcast(ctm.Float32), "x.bitcast"),
    "`cvt.e4m3x2`": (lambda x: ctm.Float8E4M3(x) * 1.0, "Float8E4M3"),
    "a value that passes through memory": (through_memory, "kept[0] = x"),
    "by argument 0, which is a Int32": (lambda x: ctm.grad(abs)(int(x)), "ctm.grad(abs)"),
}


@pytest.mark.parametrize("what", REFUSED)
def test_what_has_no_derivative_is_refused_at_its_line(what):
    function, line = REFUSED[what]
    with pytest.raises(ctm.KernelError, match=f"cannot differentiate {what}") as refusal:
        elementwise(ctm.grad(function), np.float32([1]))
    assert line in refusal.value.source.text
