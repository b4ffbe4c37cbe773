"""A kernel takes a torch tensor only if its values are the bytes of its storage."""

import operator

import pytest

import ctm_py as ctm
from cute_py.kernels import elementwise, reduce

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Tagged(torch.Tensor):
    pass


class Dispatching(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return function(*args, **(kwargs or {}))


def with_storage_of(size):
    tensor = torch.ones(8)[4:]
    tensor.untyped_storage().resize_(size)
    return tensor


def increment(x):
    return elementwise(lambda v: v + 1, x)


def total(x):
    """Unlike `elementwise`, it has no op to stand for it on meta tensors and in a trace."""
    return reduce(operator.add, x)


REFUSED = {
    "a Dispatching, a subclass with no memory": lambda: torch.Tensor._make_wrapper_subclass(Dispatching, (4,)),
    "a FakeTensor": lambda: torch._subclasses.FakeTensorMode().from_tensor(torch.ones(4)),
    "meta device": lambda: torch.ones(4, device="meta"),
    "functionalize": lambda: torch._to_functional_tensor(torch.ones(4)),
    "is nested. ": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "is nested: ": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    "sparse": lambda: torch.ones(4).to_sparse(),
    "to_dense": lambda: torch.ones(4, 4).to_sparse_csr(),
    "quantised": lambda: torch.quantize_per_tensor(torch.ones(4), 1.0, 0, torch.qint8),
    "negated": lambda: torch.ones(4, dtype=torch.cfloat).conj().imag,
    "zero tensor": lambda: torch._efficientzerotensor(4),
    "lazy module": lambda: torch.nn.UninitializedParameter(),
    "freed": lambda: with_storage_of(0),
    "shrunk to 28 bytes": lambda: with_storage_of(28),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_the_cause_of_a_refusal_is_named(cause):
    with pytest.raises(ctm.LaunchError, match=cause):
        (total if cause == "meta device" else increment)(REFUSED[cause]())


@pytest.mark.parametrize("cls", [Tagged, Dispatching, torch.nn.Parameter])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_subclass_with_memory_works(cls, requires_grad):
    result = increment(torch.Tensor._make_subclass(cls, torch.ones(4), requires_grad))
    assert result.requires_grad == requires_grad and torch.equal(result, torch.full((4,), 2.0))


def test_a_trace_that_would_miss_the_launch_is_refused():
    from torch.fx.experimental.proxy_tensor import make_fx

    for trace in (lambda function, x: make_fx(function)(x), torch.jit.trace):
        with pytest.raises(ctm.LaunchError, match="torch is tracing"):
            trace(total, torch.ones(4))
    assert make_fx(increment)(torch.ones(4))(torch.arange(4.0)).tolist() == [1, 2, 3, 4]


def test_a_type_that_an_older_torch_lacks_names_the_version(monkeypatch):
    monkeypatch.delattr(torch, "float8_e8m0fnu", raising=False)
    with pytest.raises(ctm.LaunchError, match=r"need torch 2\.7"):
        ctm.empty((4,), ctm.Float8E8M0, like=torch.ones(1))
