import io
import json
import sys
import types

import numpy as np
import pytest
from arrays import assert_same, normal

import ctm_py as ctm
import cute_py as cute
from ctm_py.runtime.cache.tuning_key import tuning_key
from cute_ir import Target
from cute_py import kernels
from cute_py.kernels.attention_softmax import KeyMask, OnlineSoftmax, Scoring, correct
from cute_py.kernels.overlap import follow_previous_kernel
from cute_py.kernels.row import Row, RowConfig


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_PY_CACHE_DIR", str(tmp_path))
    return tmp_path


@ctm.kernel
def double(x: cute.TensorMut, each: ctm.Const[int], scratch: ctm.Const[int] = 1):
    """In place, so a trial run that is not undone shows in the result."""
    ctm.require(x.size % each == 0, "`each` must divide the length")
    ctm.launch_with(grid=cute.ceil_div(x.size // each, ctm.block.size()))
    cute.shared_tensor(ctm.Float32, scratch)
    first = ctm.thread.index_1d() * each
    for index in range(first, min(first + each, x.size)):
        x[index] *= 2


CONFIGS = [
    {"block": 2048, "each": 1},
    {"block": 64, "each": 1, "scratch": 1 << 20},
    {"block": 64, "each": 3},
    {"block": 32, "each": 256},
    {"block": 256, "each": 1},
]


def test_what_does_not_fit_is_dropped_and_trials_leave_no_trace(device):
    tuned, x = ctm.autotune(CONFIGS)(double), normal(1 << 14)
    wanted = x * 2
    tuning = tuned.tune(x, device=device)
    tuned.launch(x, device=device)
    assert_same(x, wanted)
    reasons = ["limit of 1024 threads", "bytes of shared memory", "`each` must divide the length"]
    assert all(reason in tuning.dropped[index] for index, reason in enumerate(reasons)) and len(tuning.dropped) == 3
    assert tuning.best == CONFIGS[4 if device == "gpu" else 3]


def test_a_winner_that_does_not_fit_another_size_of_its_class_is_replaced():
    tuned = ctm.autotune(block=[32], each=[4, 1])(double)
    assert [tuned.tune(normal(n)).best["each"] for n in (100, 101)] == [4, 1]


def test_the_grid_may_depend_on_the_configuration(device):
    x = np.ones(96, np.float32)
    ctm.autotune(block=[32], each=[1, 2])(double).launch(x, grid=lambda config: 3 // config["each"] + 1, device=device)
    assert_same(x, np.full(96, 2))


def test_every_reason_is_given_when_nothing_works():
    with pytest.raises(ctm.KernelError, match=r"(?s)no configuration of double.*1024 threads.*shared memory"):
        ctm.autotune(CONFIGS[:2])(double).launch(normal(8))


def test_a_tuned_parameter_cannot_be_given():
    with pytest.raises(ctm.LaunchError, match="`each` is tuned"):
        ctm.autotune(CONFIGS)(double).launch(normal(8), each=1)


@pytest.mark.gpu
def test_the_winner_is_kept_on_disk_by_device_and_shape_class(cache):
    def tune(n):
        return ctm.autotune(CONFIGS[3:])(double).tune(normal(n), device="gpu")

    assert len(tune(1 << 14).seconds) == 2
    (record,) = (json.loads(file.read_text()) for file in (cache / "tuning").iterdir())
    assert (record["version"], record["kernel"], record["winner"]) == (1, "double", 1) and record["device"]
    assert tune((1 << 14) - 256) == ctm.Tuning(CONFIGS[4])
    assert len(tune(1 << 16).seconds) == 2


@pytest.mark.parametrize("is_terminal", [True, False])
def test_builds_show_progress_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    ctm.autotune(block=[32], each=[1, 2])(double).tune(normal(64))
    assert ("100%" in stream.getvalue()) == is_terminal


TUNED_BY_THE_FIRST_RELEASE = """
import argparse, dataclasses, math, os, typing
import numpy as np, ctm_py as ctm, cute_py as cute

SCALE, TABLE, ARGS, WEIGHTS = 2.0, {"a": [1, 2]}, argparse.Namespace(a=1), np.arange(3, dtype=np.int32)

class Shift(typing.NamedTuple):
    by: ctm.Int32
    times: int = 1

@dataclasses.dataclass
class Gain:
    a: int = 1

    @property
    def twice(self):
        return 2 * self.a

def helper(x, gain=Gain()):
    return x * gain.twice * SCALE * math.sqrt(TABLE["a"][0]) + ARGS.a + int(WEIGHTS[0])

@ctm.autotune(block=[32, 64], each=[1])
@ctm.kernel
def scale(x: cute.TensorMut, factor: ctm.Float32, shift: Shift, fn: ctm.Const, each: ctm.Const[int]):
    ctm.launch_with(grid=1)
    x[0] = fn(helper(x[0])) * factor + shift.by

ARGUMENTS = np.zeros(100, np.float32), 1.0, Shift(3), lambda x: x + 1
"""
ITS_RECORD = {
    "format": "cute-py tuning",
    "version": 1,
    "key": "a6132bf0807786e2a388a4a302240396d66c40fac208933a9e246acd6bf5c89f",
    "kernel": "scale",
    "device": "NVIDIA H100",
    "size_class": [[7], None, 2],
    "winner": 1,
    "config": "{'block': 64, 'each': 1}",
    "seconds": 1.0,
    "checksum": "e4119a8b1ad75b714a8a0c0908f79f509be1eaad452881744ed5e69da26d4fbb",
}


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a key holds bytecode, and this one is Python 3.11's")
def test_a_record_that_the_first_release_wrote_is_found(cache, monkeypatch):
    (cache / "tuning").mkdir()
    (cache / "tuning" / f"{ITS_RECORD['key']}.json").write_text(json.dumps(ITS_RECORD))
    gpu = types.SimpleNamespace(name="NVIDIA H100", target=Target(90, "a"))
    monkeypatch.setattr("ctm_py.tuning.choose_device", lambda *arguments: gpu)
    module = types.ModuleType("tuned")
    monkeypatch.setitem(sys.modules, "tuned", module)
    exec(compile(TUNED_BY_THE_FIRST_RELEASE, "tuned.py", "exec"), vars(module))
    assert module.scale.tune(*module.ARGUMENTS) == ctm.Tuning({"block": 64, "each": 1})


def test_the_librarys_parts_have_the_key_that_the_first_release_gave_them():
    named = kernels.gelu, kernels.silu, Row, KeyMask, OnlineSoftmax, Scoring, correct, follow_previous_kernel
    configs = [kernels.GemmConfig(), kernels.AttentionConfig((64, 64)), kernels.DecodeConfig(), RowConfig(4, 2, 32)]
    released = "5fbd4649f54ec0b9259ac95bc96d9fba71402a8964f9b3f6679c20ca18f91e13"
    assert tuning_key(named, configs, None, [], [], []) == released
    assert tuning_key(named, [kernels.GemmConfig(cluster_k=2), *configs[1:]], None, [], [], []) != released


@ctm.kernel
def reverse(x: cute.TensorMut):
    """Its barrier holds one warp only."""
    index = ctm.thread.index_1d()
    value = x[index ^ (ctm.block.size() - 1)]
    ctm.warp.sync()
    x[index] = value


@pytest.mark.parametrize("trial", [True, lambda launch: launch(normal(128), grid=lambda c: 128 // c["block"])])
def test_a_configuration_that_races_is_rejected(device, trial):
    tuned, x = ctm.autotune(block=[128, 32, 64], reject_races=trial)(reverse), normal(1024)
    wanted, options = x.reshape(-1, 32)[:, ::-1].ravel(), {"grid": lambda c: 1024 // c["block"], "device": device}
    tuning = tuned.tune(x, **options)
    tuned.launch(x, **options)
    assert_same(x, wanted)
    assert tuning.best == {"block": 32} and [reason[:5] for reason in tuning.dropped.values()] == ["race:"] * 2
    with pytest.raises(ctm.KernelError, match=r"no configuration of reverse works(.|\n)*race: test_tuning.py"):
        ctm.autotune(block=[64], reject_races=trial)(reverse).launch(x, **options)


@pytest.mark.gpu
def test_races_are_sought_on_copies_of_tensors_on_the_gpu():
    x = pytest.importorskip("torch").arange(256.0, device="cuda")
    ctm.autotune(block=[64, 32], reject_races=True)(reverse).launch(x, grid=lambda config: 256 // config["block"])
    assert x.tolist() == [index ^ 31 for index in range(256)]
