"""DLPack and the CUDA array interface: what producers are asked, and how their streams are ordered with ours."""

import contextlib
import ctypes
import types

import numpy as np
import pytest

import ctm_py as ctm
from ctm_py.interop import arrays, dlpack
from ctm_py.lazy import _Call
from ctm_py.runtime.launch import streams
from cute_py.kernels import elementwise

pytestmark = pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs versioned capsules")


class Producer:
    """Host memory, whose capsule may claim anything."""

    def __init__(self, device_type=1, major=1, flags=0):
        self.array, self.asked = np.ones(4, np.float32), []
        self.device_type, self.major, self.flags = device_type, major, flags

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, **keywords):
        self.asked.append(keywords)
        capsule = self.array.__dlpack__(max_version=(1, 0))
        managed = dlpack._Versioned.from_address(dlpack._capsule_pointer(capsule, b"dltensor_versioned"))
        managed.version, managed.flags = (ctypes.c_uint32 * 2)(self.major, 0), self.flags
        managed.tensor.device_type = self.device_type
        return capsule


def test_a_producer_is_asked_not_to_copy():
    producer = Producer()
    ctm.as_array_view(producer)
    assert producer.asked == [{"stream": None, "max_version": (1, 0), "copy": False}]


def test_an_old_producer_gets_only_the_stream():
    class Old(Producer):
        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

    assert ctm.as_array_view(Old()).shape == (4,)


class MustCopy(Producer):
    def __dlpack__(self, **keywords):
        raise BufferError("it is compressed")


@pytest.mark.parametrize(
    ("producer", "cause"),
    [(Producer(major=2), "version 2.0"), (Producer(flags=2), "a copy"), (MustCopy(), "compressed")],
)
def test_a_capsule_that_cannot_be_used_is_refused(producer, cause):
    with pytest.raises(ctm.LaunchError, match=cause):
        ctm.as_array_view(producer)


@pytest.fixture
def events(monkeypatch):
    """What a launch on stream 7 asks of the driver."""

    def of_launch(*views, just_read=False):
        log = []
        monkeypatch.setattr(streams, "order", lambda earlier, later: log.append((earlier, later)))
        monkeypatch.setattr(streams, "call", lambda name, stream: 0 if "Capturing" in name else log.append(name))
        with streams.among_producers(views, 7, types.SimpleNamespace(current=contextlib.nullcontext), just_read):
            log.append("launch")
        return log

    return of_launch


def test_a_producer_is_told_the_stream_of_the_launch(events):
    chosen, earlier = Producer(device_type=2), Producer(device_type=2)
    with arrays.made_current(7, [chosen]):
        view = ctm.as_array_view(chosen)
    assert events(view, ctm.as_array_view(earlier)) == ["launch", "cuStreamSynchronize"]
    assert {asked["stream"] for asked in chosen.asked} == {7}
    assert [asked["stream"] for asked in earlier.asked] == [1, 7]


def test_a_replay_tells_a_producer_again_only_of_another_stream(events):
    chosen, earlier = Producer(device_type=2), Producer(device_type=2)
    with arrays.made_current(7, []):
        view = ctm.as_array_view(chosen)
    assert events(view, ctm.as_array_view(earlier), just_read=True) == ["launch", "cuStreamSynchronize"]
    assert [[asked["stream"] for asked in one.asked] for one in (chosen, earlier)] == [[7], [1, 7]]


def test_every_interfaces_stream_is_ordered_before_and_after(events):
    owners = [types.SimpleNamespace(__cuda_array_interface__={"stream": stream}) for stream in (7, None, 9, 1, 9)]
    views = [ctm.ArrayView(0, ctm.Float32, (0,), (1,), 0, True, owner) for owner in owners]
    assert events(*views) == [(9, 7), (1, 7), "launch", (7, 9), (7, 1)]


def test_a_deferred_call_sees_an_interface_that_is_set_on_the_instance(monkeypatch):
    monkeypatch.setattr(arrays, "device_of_address", lambda address: 0)
    interface = {"shape": (4,), "typestr": "<f4", "data": (256, False), "version": 3, "stream": 9}
    wrapper = types.SimpleNamespace(__cuda_array_interface__=interface)
    assert [arrays.current_stream(view) for view in _Call(elementwise, (abs, wrapper), {})._views()] == [9]


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_a_launch_waits_for_a_slow_producer(protocol):
    torch = pytest.importorskip("torch")
    x, out = torch.zeros(2, 1000, device="cuda")
    theirs, ours = torch.cuda.Stream(), torch.cuda.Stream()

    class Exporting:
        def __dlpack_device__(self):
            return x.__dlpack_device__()

        def __dlpack__(self, stream):
            with torch.cuda.stream(theirs):
                return x.__dlpack__(stream=stream)

    class Describing:
        __cuda_array_interface__ = x.__cuda_array_interface__ | {"version": 3, "stream": theirs.cuda_stream}

    for value in (1, 2):  # the first launch builds the kernel, which gives the producer time
        torch.cuda.synchronize()
        with torch.cuda.stream(theirs):
            torch.cuda._sleep(200_000_000)
            x.fill_(value)
        with torch.cuda.stream(ours):
            elementwise(lambda _, v: -v, out, Exporting() if protocol == "dlpack" else Describing(), out=out)
            assert out.unique().tolist() == [-value]
