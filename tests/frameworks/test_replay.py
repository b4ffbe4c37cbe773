"""A repeated call goes straight to the driver only if nothing that its launches depend on has changed."""

import contextlib
import dataclasses
import operator
import warnings
import weakref

import pytest
from constant_ways import COMPARED, TRACED_AGAIN, WITH_TORCH, program
from pretend_gpu import PretendGpu

import ctm_py as ctm
import cute_py as cute
from ctm_py.interop import autograd, frameworks
from ctm_py.runtime.launch import replay, replay_keys
from cute_py import kernels
from cute_py.kernels import elementwise, gelu, gemm

torch = pytest.importorskip("torch")

OTHER_VIEWS = {
    "shape": lambda x: x[:3],
    "strides": lambda x: x.T,
    "rank": lambda x: x[None],
    "type": lambda x: x.view(torch.int32),
}


@pytest.fixture(params=["_native_guard", "_plain_guard"])
def guard(request, monkeypatch):
    monkeypatch.setattr(replay_keys, "_guard_maker", lambda: getattr(replay_keys, request.param))


def test_this_torch_has_the_quick_guard():
    assert replay_keys._guard_maker() is replay_keys._native_guard


@pytest.mark.parametrize("view", [*OTHER_VIEWS.values(), torch._neg_view], ids=[*OTHER_VIEWS, "negation"])
def test_a_guard_tells_views_of_one_address_apart(guard, view):
    x, y = torch.ones(2, 4, 4)
    passes = replay_keys.guard_of((x, y, x))
    assert passes(x, y, x) and passes(x[:], y, x[:])
    assert not any(passes(*given) for given in ((view(x), y, x), (x, view(y), x), (x, y, view(x))))
    assert replay_keys.whole_keys([(x,)]) != replay_keys.whole_keys([(view(x),)])


def test_a_guard_keeps_no_tensor_alive(guard):
    x = torch.ones(4)
    passes, reference = replay_keys.guard_of((x,)), weakref.ref(x)
    del x
    assert reference() is None and passes(torch.ones(4))


def test_values_that_python_finds_equal_have_different_keys():
    values = (0, False, 0.0, -0.0, None, "None", "0x0", (), torch.empty(0))
    assert len({replay_keys.KEY_MAKERS[type(value)](value) for value in values}) == len(values)


def test_functions_share_a_key_only_if_they_compute_the_same():
    def made():
        scaled = [lambda v, factor=factor: v * factor for factor in (2, 3)]
        return [lambda v: v * 0, lambda v: v * 0.0, lambda v: v * -0.0, lambda v: v + 0, *scaled]

    first, again = ([replay_keys.whole_keys([function]) for function in made()] for _ in range(2))
    assert first == again and len(set(first)) == len(first)


@pytest.mark.gpu
def test_calls_on_views_of_one_address_take_turns(guard):
    x, out = torch.arange(32.0, device="cuda").view(2, 4, 4)
    for view in [lambda x: x, *OTHER_VIEWS.values()] * 3:
        source = view(x)
        result = out.zero_().view(-1)[: source.numel()].view(source.shape)
        assert torch.equal(elementwise(lambda v: v * 1, source, out=result), source.float())


@pytest.mark.gpu
def test_a_tensor_that_is_reshaped_in_place_is_noticed():
    x, out = torch.arange(16.0, device="cuda").view(4, 4), torch.empty(4, 4, device="cuda")
    for _ in range(4):
        assert torch.equal(elementwise(lambda v: v + 1, x.t_(), out=out), x + 1)


@pytest.fixture
def pretend(monkeypatch):
    return PretendGpu(monkeypatch)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ways")


WAYS = COMPARED | TRACED_AGAIN | WITH_TORCH


@ctm.kernel(block=1)
def store(out: cute.TensorMut, value: ctm.Float32):
    out[0] = value


@ctm.kernel(block=1)
def store_result(out: cute.TensorMut, function: ctm.Const):
    out[0] = function()


@pytest.mark.filterwarnings("ignore:.*(traced again|not replayed)")
@pytest.mark.parametrize("name", WAYS)
def test_a_change_behind_a_kernel_an_argument_or_a_host_function_is_seen(name, pretend, folder, monkeypatch):
    module = program(WAYS[name], folder, lambda *given: monkeypatch.setattr(*given, raising=False))
    value, outs = module.value, torch.zeros(3, 4)
    own = ctm.kernel(block=1)(store.function)  # which no other test's recording serves
    host = ctm.replayed(lambda out: own.launch(out, float(value()), grid=1))

    def results():
        module.fill.launch(outs[0], grid=1)
        store_result.launch(outs[1], value, grid=1)
        host(outs[2])
        return outs[:, 0].tolist()

    assert results() == results() == [2] * 3
    assert pretend.full_launches == (3 if name in COMPARED else 5)  # the host function's own launch is replayed
    exec(WAYS[name].change, vars(module))
    assert results() == [3] * 3


def test_common_calls_are_replayed(pretend):
    pretend.simulates = False
    a, out, bias = torch.ones(128, 128).half(), torch.ones(128, 128).half(), torch.ones(128)
    counts = []
    for _ in range(3):
        scale = float("2")
        gemm(a, a, lambda s, b: gelu(s + b), bias, out=out, out_dtype=torch.float16)
        elementwise(lambda x, scale=scale: x * scale, a, out=out)
        elementwise(operator.add, a, a, out=out)
        counts.append(pretend.full_launches)
    assert counts == [3] * 3


LIBRARY_CALLS = {
    "gemm": lambda x, **options: gemm(x, x, **options),
    "softmax": kernels.softmax,
    "rmsnorm": lambda x, **options: kernels.rmsnorm(x, x[0], **options),
    "transpose": kernels.transpose,
    "attention": lambda x, **options: kernels.attention(*[x[None, None]] * 3, causal=True, **options),
}


@pytest.mark.parametrize("call", LIBRARY_CALLS.values(), ids=LIBRARY_CALLS)
def test_a_replay_of_library_code_alone_checks_none_of_it(call, pretend, monkeypatch):
    pretend.simulates, checked, write = False, [], replay.compile_script
    monkeypatch.setattr(replay, "compile_script", lambda *given: checked.append(given[1]) or write(*given))
    call(torch.ones(64, 64, dtype=torch.bfloat16), debug=False)
    autocast = [torch._C._is_any_autocast_enabled] * (call in (LIBRARY_CALLS["gemm"], LIBRARY_CALLS["attention"]))
    assert [[read for read, _ in checks] for checks in checked] == [[*autocast, autograd._dual_level()]]  # read in C


def test_a_tensor_that_is_a_constant_is_read_at_each_launch_with_one_warning(pretend):
    @ctm.kernel(block=1)
    def fill(out: cute.TensorMut, value: ctm.Const):
        out[0] = value.item()

    out, value = torch.zeros(1), torch.zeros(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in (1, 1, 1, 1, 2):
            fill.launch(out, value.fill_(number), grid=1)
            assert out == number
    assert ["a torch.Tensor" in str(warning.message) for warning in caught] == [True]


def test_a_host_function_that_counts_runs_each_time(pretend):
    count, out = [0], torch.zeros(1)

    @ctm.replayed
    def host(out):
        count[0] += 1
        store.launch(out, count[0], grid=1)

    assert [host(out) or out.item() for _ in range(3)] == [1, 2, 3]


DEFAULT = [1]


def test_an_argument_is_not_taken_for_an_equal_global(pretend):
    out = torch.zeros(1)
    host = ctm.replayed(lambda out, items: store.launch(out, items is DEFAULT, grid=1))
    assert [host(out, items) or out.item() for items in ([1], DEFAULT, [1])] == [0, 1, 0]


def test_a_tuned_kernel_follows_what_it_reads(pretend, monkeypatch):
    monkeypatch.setattr(ctm.TunedKernel, "_time", lambda *arguments: {})
    scale, out = [1], torch.zeros(1)

    @ctm.autotune(block=[1], value=[2])
    @ctm.kernel
    def fill(out: cute.TensorMut, value: ctm.Const):
        out[0] = value * scale[0]

    def result():
        fill.launch(out, grid=1)
        return out.item()

    assert [result(), result(), pretend.full_launches] == [2, 2, 1]
    scale[0] = 2
    assert result() == 4
    fill.configs[0]["value"] = 3
    assert result() == 6


@dataclasses.dataclass
class Pair:
    source: cute.Tensor
    destination: cute.TensorMut


@ctm.kernel(block=1)
def copy_first(pair: Pair):
    pair.destination[0] = pair.source[0]


@dataclasses.dataclass
class Options:
    first: object
    second: object = None


@dataclasses.dataclass(slots=True)
class SlottedOptions:
    first: object


def with_attribute(record, name, value):
    vars(record)[name] = value
    return record


def calls_that_differ():
    alike = [1, True, 1.0, "1", None, (1,), [1], (True,), ((1,),), (1, 1), (), 0.0, -0.0, (1,) * 40, (1,) * 39 + (2,)]
    values = [*alike, *map(Options, alike), *map(SlottedOptions, alike), [[[[1]]]], [[[[2]]]], Options(None, 1)]
    values += [with_attribute(Options(1), name, 1) for name in ("third", "fourth")]
    named = [{"a": 1}, {"b": 1}, {"a": 1, "b": 2}, {"b": 1, "a": 2}, {"b": 2, "a": 1}, {"a": (1,)}, {"a'\n": 1}]
    return [*(((value,), {}) for value in values), *(((), kwargs) for kwargs in named)]


def describe(args, kwargs):
    return sum(map(operator.mul, repr((args, kwargs)).encode(), range(1, 1000))) + sum(
        len(name) for value in args for name in getattr(value, "__dict__", ())
    )


@pytest.mark.parametrize("any_shape", [False, True])
def test_calls_take_turns_that_differ_in_any_item_type_or_keyword(pretend, any_shape):
    pretend.simulates, out, own = False, torch.zeros(1), ctm.kernel(block=1)(store.function)
    host = ctm.replayed(
        lambda out, *args, **kwargs: own.launch(out, describe(args, kwargs), grid=1), any_shape=any_shape
    )
    wanted = [describe(*call) for call in calls_that_differ()]
    for _ in range(4):
        pretend.launches.clear()
        for args, kwargs in calls_that_differ():
            host(out, *args, **kwargs)
        assert [launch.parameters[-1] for launch in pretend.launches] == wanted
    assert pretend.full_launches == len(wanted) == len(set(wanted))


def test_a_record_that_is_changed_in_place_is_noticed(pretend):
    x, out = torch.tensor([1.0, 2.0]), torch.zeros(2, 1)
    pair = Pair(x, out[0])
    for _ in range(4):
        copy_first.launch(pair, grid=1)
    pair.source, pair.destination = x[1:], out[1]
    copy_first.launch(pair, grid=1)
    assert out.tolist() == [[1], [2]]
    for _ in range(4):
        copy_first.launch(pair, grid=1)
    pair.source = x[1:].view(torch.int32)  # at the same address
    copy_first.launch(pair, grid=1)
    assert out[1] == 1 << 30


WRITERS = {
    "out": lambda x, y: elementwise(lambda v: v + 1, x, out=y),
    "a record's field": lambda x, y: copy_first.launch(Pair(x, y), grid=(1, 1)),
    "a view": ctm.replayed(lambda x, y: copy_first.launch(Pair(x[1:], y[1:]), grid=1)),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_replay_raises_the_version_of_what_it_writes(pretend, write):
    x, y = torch.ones(4), torch.zeros(4)
    write(x, y)
    before = y._version
    write(x, y)
    assert pretend.full_launches == 1 and x._version == 0 and y._version > before
    with torch.inference_mode():
        y = torch.zeros(4)
        write(x, y), write(x, y)
    assert pretend.full_launches == 2 and y.any()


def test_versions_are_raised_one_by_one_where_torch_takes_no_sequence(monkeypatch):
    increment = torch._C._increment_version

    def takes_one(tensor):
        if not isinstance(tensor, torch.Tensor) or tensor.is_inference():
            raise TypeError
        increment((tensor,))

    x, frozen = torch.ones(1), torch.inference_mode()(torch.ones)(1)
    monkeypatch.setattr(torch._C, "_increment_version", takes_one)
    frameworks.version_raiser.__wrapped__()((x, frozen))
    assert x._version == 1


@pytest.mark.parametrize("offset", [0, 4])
def test_a_tensor_whose_storage_was_freed_is_never_replayed(pretend, offset):
    pretend.simulates, out = False, torch.zeros(8)[offset:]
    host = ctm.replayed(lambda out: store.launch(out, 1.0, grid=1))
    host(out)
    out.untyped_storage().resize_(0)
    for _ in range(2):
        before = pretend.full_launches
        with contextlib.suppress(ctm.LaunchError):
            host(out)
            assert pretend.full_launches > before


def test_a_replay_never_leaves_autograd_out(pretend):
    x, forward = torch.ones(8), torch.autograd.forward_ad
    for again in (False, True):
        before = pretend.full_launches
        for requires_grad, mode in [(False, True), (True, True), (True, False), (True, True), (False, True)]:
            with torch.set_grad_enabled(mode):
                result = elementwise(operator.neg, x.requires_grad_(requires_grad))
            assert result.requires_grad == (requires_grad and mode) and torch.equal(result, -x)
        assert not again or pretend.full_launches == before
        with forward.dual_level(), pytest.raises(ctm.LaunchError, match="forward-mode"):
            elementwise(operator.neg, forward.make_dual(x, torch.ones(8)))
