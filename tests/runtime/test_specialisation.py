"""When a kernel is compiled again, and when it is not."""

import dataclasses
import types
import typing

import numpy as np
import pytest
from arrays import normal

import ctm_py as ctm
import cute_py as cute


@dataclasses.dataclass
class Settings:
    amount: int = 1


AMOUNT, AMOUNTS, SETTINGS = 1, [1], Settings()
elsewhere = types.ModuleType("elsewhere")
elsewhere.amount = 1


def helper():
    return AMOUNT


@ctm.kernel(block=1)
def total(out: cute.TensorMut):
    out[0] = helper() + AMOUNTS[0] + SETTINGS.amount + elsewhere.amount


CHANGES = {
    "a global": lambda patch: patch.setitem(globals(), "AMOUNT", 2),
    "a helper": lambda patch: patch.setitem(globals(), "helper", lambda: 2),
    "a list": lambda patch: patch.setitem(globals(), "AMOUNTS", [2]),
    "an attribute": lambda patch: patch.setattr(SETTINGS, "amount", 2),
    "another module": lambda patch: patch.setattr(elsewhere, "amount", 2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_stale_code_never_runs(change, monkeypatch):
    out = np.zeros(1, np.int32)
    total.launch(out, grid=1)
    assert out[0] == 4
    change(monkeypatch)
    total.launch(out, grid=1)
    assert out[0] == 5


def test_only_type_rank_unit_strides_and_alignment_specialise():
    base = total.compile(normal(64))
    assert total.compile(normal(1001)) is base
    for other in (normal(64, np.float16), normal((8, 8)), normal(64)[::2], normal(65)[1:]):
        assert total.compile(other) is not base


@dataclasses.dataclass
class AddsAmount:
    start: ctm.Int32

    def __call__(self):
        return self.start + AMOUNT


class AddsAmountToo(typing.NamedTuple):
    start: ctm.Int32

    def __call__(self):
        return self.start + AMOUNT


@pytest.mark.parametrize("record", [AddsAmount, AddsAmountToo])
def test_a_global_behind_a_records_method_is_never_stale(record, monkeypatch):
    @ctm.kernel(block=1)
    def calls(out: cute.TensorMut, function: record):
        out[0] = function()

    out, results = np.zeros(1, np.int32), []
    for amount in (1, 2):
        monkeypatch.setitem(globals(), "AMOUNT", amount)
        calls.launch(out, record(10), grid=1)
        results.append(out[0])
    assert results == [11, 12]
