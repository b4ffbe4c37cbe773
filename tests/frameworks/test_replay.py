"""A repeated call goes straight to the driver only if nothing that its launches depend on has changed."""

import weakref

import pytest

from ctm_py.runtime import replay_keys
from cute_py.kernels import elementwise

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


def passes(guards, *given):
    return all(guard(*tensors_of(given)) for guard, tensors_of in guards)


def test_this_torch_has_the_quick_guard():
    assert replay_keys._guard_maker() is replay_keys._native_guard


@pytest.mark.parametrize("view", [*OTHER_VIEWS.values(), torch._neg_view], ids=[*OTHER_VIEWS, "negation"])
def test_a_guard_tells_views_of_one_address_apart(guard, view):
    x, y = torch.ones(2, 4, 4)
    guards = replay_keys.guards_of((x, 7, y, x))
    assert passes(guards, x, 7, y, x) and passes(guards, x[:], 7, y, x[:])
    assert not any(passes(guards, *given) for given in ((view(x), 7, y, x), (x, 7, view(y), x), (x, 7, y, view(x))))
    assert replay_keys.whole_keys([(x,)]) != replay_keys.whole_keys([(view(x),)])


def test_a_guard_keeps_no_tensor_alive(guard):
    x = torch.ones(4)
    guards, reference = replay_keys.guards_of((x,)), weakref.ref(x)
    del x
    assert reference() is None and passes(guards, torch.ones(4))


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
