"""A newcomer's mistake is answered in the kernel's terms, with what to write instead."""

import operator
import types

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from ctm_py.runtime.launch import placement
from cute_py import kernels
from cute_py.cli import main

X, Q = np.ones((8, 8), np.float32), np.ones((1, 1, 16, 64), np.float16)


@ctm.kernel(block=32)
def attempt(x: cute.TensorMut, mistake: ctm.Const):
    mistake(x, x[0, :].local_tile(4, 0).load())


def assign(values):
    values[0] = 1


def enter(manager):
    with manager:
        pass


def unpack(pair):
    value, index = pair
    return value + index


def unpack_thread():
    x, y, z = ctm.thread.index()
    return x + y + z


def refusal_of(mistake):
    with pytest.raises(ctm.KernelError) as caught:
        attempt.trace(X, mistake)
    assert caught.value.source.file == __file__
    return f"{caught.value.cause}. {caught.value.remedy}"


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda x, v: assign(v), "cute.in_registers(values)"),
        (lambda x, v: assign(ctm.Simd.iota(32)), "a Simd never changes"),
        (lambda x, v: assign(ctm.Float16x2(v[0], v[1])), "a Float16x2 never changes"),
        (lambda x, v: assign(v[0]), "is one number"),
        (lambda x, v: range(x.local_tile((2, 2), (0, 1)).base(), x.size), "an item for each axis"),
        (lambda x, v: range(x.zipped_divide(4).slice(0).base(), x.size), "an item for each axis"),
        (lambda x, v: x.shape + 1, "an item for each axis"),
        (lambda x, v: ctm.thread.index() < x.shape, "an item for each axis"),
        (lambda x, v: x.shape // 2, "an item for each axis"),
        (lambda x, v: sorted(v), "cute.warp_sort"),
        (lambda x, v: cute.block_reduce(v[0], sum), "Pass operator.add"),
        (lambda x, v: cute.warp_scan(v, sum), "Pass operator.add"),
        (lambda x, v: v.reduce(sum), "Pass operator.add"),
        (lambda x, v: unpack(v.max(0)), "`argmax` its index"),
        (lambda x, v: enter(cute.shared_scope), "Call it"),
        (lambda x, v: cute.warp_scan(v, lambda a: a), "TypeError: <lambda>.<locals>.<lambda>() takes 1"),
        (lambda x, v: cute.warp_sort(v, descending=v[0] > 0), "`descending` must be known at compile time"),
        (lambda x, v: cute.warp_topk(v, 2, largest=v[0] > 0), "`largest` must be known at compile time"),
        (lambda x, v: cute.warp_scan(v, exclusive=v[0] > 0), "`exclusive` must be known at compile time"),
        (lambda x, v: range(x.shape), "tensor.shape[0]"),
        (lambda x, v: np.arange(4) * v, "cute.Fragment(array)"),
        (lambda x, v: v.sum(dim=0), "`axis=`"),
        (lambda x, v: b"%a" % v[0] == b"3", "as bytes"),
        (lambda x, v: x + 1, "a tensor has no `+`"),
        (lambda x, v: -x, "a tensor has no `-`"),
        (lambda x, v: 0 < x, "a tensor has no `<`"),
        (lambda x, v: x @ x, "`multiply`"),
        (lambda x, v: x.sum(), ".load()"),
        (lambda x, v: ctm.math.exp(x), "`exp` cannot take a tensor"),
        (lambda x, v: np.zeros(4) + v, "cute.Fragment(array)"),
        (lambda x, v: sum(x), "cannot be looped over"),
        (lambda x, v: v.exp(), "ctm.math.exp(value)"),
        (lambda x, v: v.astype(ctm.Float16), ".to(dtype)"),
        (lambda x, v: v.store(1), "a value already"),
        (lambda x, v: v.argmx(), "Did you mean `argmax`?"),
        (lambda x, v: float(v), "takes one number"),
        (lambda x, v: v.reduce(max, 0.0, 0), "no initial value"),
        (lambda x, v: v.reshape(2, 2), "takes one shape"),
        (lambda x, v: x.element_type, "Write .dtype"),
        (lambda x, v: x.size(0), "tensor.shape[axis]"),
        (lambda x, v: x.stride(0), "tensor.stride[axis]"),
        (lambda x, v: x[0, 0][0], "one number"),
        (lambda x, v: x[v.to(ctm.Int32), 0], ".map("),
        (lambda x, v: unpack_thread(), "one axis at a time"),
        (lambda x, v: ctm.thread.index + 1, "Call it"),
        (lambda x, v: ctm.program_id(0), "ctm.block.index(axis)"),
        (lambda x, v: ctm.atomic.add(x[0, 0], 1), "ctm.atomic.add(tensor, index, value)"),
        (lambda x, v: cute.register_tensor((4, 4), ctm.Float32), "type comes before its shape"),
        (lambda x, v: cute.copy(v, x), "`copy` cannot take a Fragment as `source`"),
        (lambda x, v: cute.make_tensor(x, 4), "as `pointer`"),
        (lambda x, v: cute.warp_reduce(v, "sum"), "Pass a function"),
        (lambda x, v: cute.warp_reduce(x), ".load()"),
        (lambda x, v: [].size, "AttributeError: 'list' object has no attribute 'size'"),
    ],
)
def test_a_mistake_says_what_to_write(mistake, advice):
    assert advice in refusal_of(mistake)


def test_torch_and_jax_are_refused_run_time_values():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    for mistake in (
        lambda x, v: torch.exp(v),
        lambda x, v: torch.sum(x),
        lambda x, v: torch.nn.functional.gelu(v[0]),
        lambda x, v: torch.ones(32) * ctm.Simd.iota(32),
        lambda x, v: v.map(torch.tanh),
        lambda x, v: torch.tensor(v),
        lambda x, v: jnp.exp(v),
        lambda x, v: jnp.maximum(v[0], 0),
        lambda x, v: jnp.sum(v),
        lambda x, v: v.map(jnp.tanh),
    ):
        message = refusal_of(mistake)
        assert "runs on the host" in message and "ctm.math" in message


def test_numpy_reduces_a_fragment(run_llvm):
    @ctm.kernel(block=1)
    def reduce(x: cute.TensorMut):
        values = x.local_tile(3, 0).load()
        x[0], x[1], x[2] = np.sum(values), np.max(values), np.argmin(values)

    x = np.float32([3, 1, 4])
    run_llvm(reduce, x, grid=1)
    assert x.tolist() == [8, 4, 1]


def rebound(x, allocate, swap):
    cur, nxt = allocate(ctm.Float32, 4), allocate(ctm.Float32, 4)
    for row in range(x.shape[0]):
        cur.store(x[row, :].local_tile(4, 0).load())
        if swap:
            cur, nxt = nxt, cur
        else:
            cur = allocate(ctm.Float32, 4)


@pytest.mark.parametrize("swap", [False, True])
def test_rebinding_a_buffer_in_a_loop_says_why_not_and_what_instead(swap):
    message = refusal_of(lambda x, v: rebound(x, cute.register_tensor, swap))
    assert "`cur` cannot be rebound" in message and "registers are chosen at compile time" in message
    assert "cur.store(other.load())" in message
    assert "stages of one tensor" in refusal_of(lambda x, v: rebound(x, cute.shared_tensor, swap))


def test_the_remedies_for_rebinding_work(run_llvm):
    @ctm.kernel(block=1)
    def previous_rows(x: cute.Tensor, y: cute.TensorMut):
        carried = cute.full((8,), 0.0)
        cur = cute.in_registers(carried)
        for row in range(x.shape[0]):
            nxt = cute.in_registers(x[row, :].local_tile(8, 0).load())
            y[row, :].local_tile(8, 0).store(cur.load() + carried)
            cur.store(nxt.load())
            carried = nxt.load()

    x, y = np.arange(64, dtype=np.float32).reshape(8, 8), X.copy()
    run_llvm(previous_rows, x, y, grid=1)
    np.testing.assert_array_equal(y, [np.zeros(8), *(2 * x[:-1])])


def test_a_carried_fragment_names_both_its_shapes():
    def reshaped(x, v):
        for _ in range(x.shape[0]):
            v = v.reshape((2, 2))
        return v

    assert "is Fragment(Float32, (4)) on one path and Fragment(Float32, (2,2)) on another" in refusal_of(reshaped)


def needs_hopper(x, v):
    ctm.warpgroup.mma_fence()


@pytest.mark.parametrize(
    "call",
    [
        lambda **options: attempt.trace(X, needs_hopper, **options),
        lambda **options: attempt.compile(X, needs_hopper, **options),
        lambda **options: attempt.launch(X, needs_hopper, grid=1, **options),
        lambda **options: kernels.attention(Q, Q, Q, mma="wgmma", **options),
        lambda **options: kernels.elementwise(lambda x: needs_hopper(x, x) or x, X, **options),
    ],
)
def test_an_error_that_names_a_default_target_says_so_once(call):
    for options, notes in (({}, 1), ({"arch": "sm_120a"}, 0)):
        with pytest.raises((ctm.KernelError, ctm.LaunchError), match="sm_120a") as caught:
            call(**options)
        assert str(caught.value).count("the simulator's default target: choose another with `arch=`") == notes


def test_a_gpus_own_target_is_named_as_the_default(monkeypatch):
    gpu = types.SimpleNamespace(target=ctm.Target.parse("sm_89"))
    monkeypatch.setattr(placement.driver, "default_device", lambda: gpu)
    with pytest.raises(ctm.KernelError, match="sm_89 is the default target, being this GPU's: with `arch=`"):
        attempt.compile(X, needs_hopper, device="gpu")


def test_the_command_line_names_its_default_target(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ctm, "gpu_target", lambda: None)
    source = tmp_path / "fence.py"
    source.write_text("import ctm_py as ctm\n@ctm.kernel(block=128)\ndef fence():\n    ctm.warpgroup.mma_fence()\n")
    assert main([f"{source}:fence", "-o", str(tmp_path)]) == 1
    assert "sm_120a is only the default target: choose another with --arch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: kernels.attention(Q, Q, Q, X > 0), "`causal` of attention is True or False.* `score_mod`"),
        (lambda: kernels.attention(Q, Q, Q, causal=X[:1, :1]), r"not an array of the shape \(1, 1\)"),
        (lambda: kernels.attention(Q, Q, Q, attn_mask=X), "no argument `attn_mask`. For a mask"),
        (lambda: kernels.attention(Q, Q, Q, is_causal=True), "Write `causal=`"),
        (lambda: kernels.softmax(X, dim=1), "softmax has no argument `dim`. Write `axis=`"),
        (lambda: kernels.gemm(X, X, outdtype=1), "Write `out_dtype=`"),
        (lambda: attempt[(1,)](X, operator.add), r"attempt.launch\(..., grid=...\)"),
        (lambda: attempt.launch(X, operator.add, grid=1, num_warps=4), "Pass `block=`"),
        (lambda: attempt.launch(X, grid=1), r"It takes \(x, mistake\)"),
    ],
)
def test_a_wrong_call_says_what_to_pass(call, advice):
    with pytest.raises(ctm.LaunchError, match=advice):
        call()


@pytest.mark.parametrize(
    ("option", "advice"), [("num_warps", "Pass `block=`"), ("grid", "ctm.launch_with"), ("arch", "go to `launch`")]
)
def test_the_decorator_names_an_unknown_option(option, advice):
    with pytest.raises(ctm.KernelError, match=f"(?s)no option `{option}`. It takes block, cluster.*{advice}"):
        ctm.kernel(**{option: 4})


@pytest.mark.parametrize("name", sorted({name for name in kernels.__all__ if name.islower()} - {"gelu", "silu"}))
def test_every_library_function_names_an_unknown_keyword(name):
    with pytest.raises(ctm.LaunchError, match=f"{name} has no argument `bogus`. It takes .*arch"):
        getattr(kernels, name)(X, bogus=1)
