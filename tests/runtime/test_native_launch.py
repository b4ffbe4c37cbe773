"""The launch in machine code gives the driver the bytes that `struct` would, or else launches nothing."""

import ctypes
import operator
import struct
import sys

import pytest

from ctm_py.runtime.launch import function_parts, machine_code, native

CONFIG = struct.Struct("7IQQI4x")
FIXED = (128, 2, 1), 4096, (0xA77, 1)  # the block, shared memory, and the attributes with their count
VALUES = {
    **{"b": -128, "B": 255, "h": -300, "H": 65535, "i": -(1 << 31), "I": (1 << 32) - 1, "q": -(1 << 63), "Q": 1 << 47},
    **{"f": 0.1, "d": -0.1, "2s": b"\0\1", "128s": bytes(range(128))},
}


class Driver:
    def __init__(self, codes, status=0):
        self.launches, self.fallbacks = [], []

        @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 4)
        def launch(config, function, pointers, extra):
            places = (ctypes.c_void_p * len(codes)).from_address(pointers)
            values = [ctypes.string_at(place, struct.calcsize(code)) for place, code in zip(places, codes, strict=True)]
            self.launches.append((CONFIG.unpack(ctypes.string_at(config, CONFIG.size)), function, values, extra))
            return status

        config = ctypes.create_string_buffer(CONFIG.pack(0, 0, 0, *FIXED[0], FIXED[1], 0, *FIXED[2]))
        address = ctypes.cast(launch, ctypes.c_void_p).value
        self.enqueue = native.enqueuer(address, 0xF00, ctypes.addressof(config), launch, codes, self.fall_back)

    def fall_back(self, *arguments):
        self.fallbacks.append(arguments)


@pytest.mark.parametrize("values", [VALUES, {"f": 3, "d": True, "i": True}, {"f": float("-inf")}, {}])
def test_the_driver_gets_every_kind_of_parameter(values):
    driver, stream = Driver([*values]), 1 << 46
    assert driver.enqueue(stream, *values.values(), (1 << 31) - 1, 8, 9) is None
    config = ((1 << 31) - 1, 8, 9, *FIXED[0], FIXED[1], stream, *FIXED[2])
    assert driver.launches == [(config, 0xF00, [struct.pack(*item) for item in values.items()], 0)]
    assert not driver.fallbacks


OUT_OF_RANGE = [("b", 128), ("B", -1), ("i", 1 << 31), ("I", 1 << 32), ("q", 1 << 63), ("Q", 1 << 63), ("Q", -1)]
OF_ANOTHER_KIND = [("i", 1.0), ("f", "1"), ("d", 1 << 2000), ("2s", b"abc"), ("2s", 5)]


@pytest.mark.parametrize(("code", "value"), OUT_OF_RANGE + OF_ANOTHER_KIND, ids=lambda item: str(item)[:20])
def test_a_value_that_it_cannot_convert_is_left_to_python(code, value):
    driver = Driver([code])
    driver.enqueue(0, value, 1, 1, 1)
    assert not driver.launches and driver.fallbacks == [(0, value, 1, 1, 1)]


def test_too_few_arguments_and_a_failure_of_the_driver_are_left_to_python():
    driver = Driver(["i"], status=201)
    driver.enqueue(), driver.enqueue(0, 1, 1, 1), driver.enqueue(0, 5, 1, 1, 1)
    assert len(driver.launches) == 1 and driver.fallbacks == [(), (0, 1, 1, 1), (0, 5, 1, 1, 1)]


def test_it_keeps_no_reference_to_an_argument():
    driver, value = Driver(["2s"]), bytes(2)
    before = sys.getrefcount(value)
    driver.enqueue(0, value, 1, 1, 1)
    assert driver.launches and sys.getrefcount(value) == before


def test_a_process_that_may_not_run_new_code_launches_from_python(monkeypatch):
    def refuse():
        raise OSError("cannot allocate executable memory")

    monkeypatch.setattr("llvmlite.binding.check_jit_execution", refuse)
    for module in (native, function_parts):
        monkeypatch.setattr(module, "builtin_maker", machine_code.builtin_maker.__wrapped__)
    driver = Driver([])
    assert driver.enqueue == driver.fall_back
    assert function_parts.parts_reader.__wrapped__()(refuse) == (refuse.__code__, None)


def test_a_function_is_read_as_its_attributes_would_be():
    read = function_parts.parts_reader()
    for function in (lambda: 0, lambda a=1, b=(): 0):
        before = sys.getrefcount(function.__code__)
        assert all(map(operator.is_, read(function), (function.__code__, function.__defaults__)))
        after = sys.getrefcount(function.__code__)
        assert before == after
