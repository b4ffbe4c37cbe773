import functools
import json

import numpy as np
import pytest
from arrays import assert_same, normal

import ctm_py as ctm
import cute_py as cute
from ctm_py.runtime.cache.store import checksum


@ctm.kernel(block=64)
def axpy(x: cute.Tensor, y: cute.TensorMut, alpha: ctm.Float32, sign: ctm.Const[int]):
    ctm.require(x.size == y.size, "x and y must be of one length")
    ctm.launch_with(grid=cute.ceil_div(x.size, 64))
    i = ctm.thread.index_1d()
    if i < x.size:
        y[i] += sign * alpha * x[i]


@pytest.fixture
def folder(tmp_path):
    axpy.compile(normal(8), normal(8), 1.0, -1, arch=ctm.gpu_target()).save(tmp_path)
    return tmp_path


def test_a_bundle_takes_new_sizes(folder, device):
    x, y = normal(1000, seed=1), normal(1000, seed=2)
    wanted = y + np.float32(-2.5) * x
    ctm.load(folder).launch(x, y, alpha=2.5, device=device)
    assert_same(y, wanted)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (normal(9), "x and y must be of one length"),
        (normal(8, np.float16), "`x` holds f16, but the kernel was built for f32"),
        (normal(9)[1:], "`x` must start at a multiple of 16 bytes"),
        (normal(16)[::2], "`x` has the stride 2 on axis 0"),
        (normal((2, 4)), "`x` has 2 axes"),
    ],
)
def test_a_bundle_keeps_its_contract(folder, x, message):
    with pytest.raises(ctm.LaunchError, match=message):
        ctm.load(folder).launch(x, normal(8), 1.0)


def edit_manifest(folder, **changes):
    path = folder / "axpy.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "axpy.cubin").write_bytes(b"\x7fELF"), "axpy.cubin is damaged"),
        (lambda folder: (folder / "axpy.ptx").unlink(), "cannot read .*axpy.ptx"),
        (lambda folder: (folder / "axpy.json").write_text("{"), "axpy.json is damaged"),
        (lambda folder: (folder / "axpy.json").write_text("[]"), "is not the manifest of a bundle"),
        (lambda folder: (folder / "axpy.json").unlink(), "holds no bundle"),
        (lambda folder: edit_manifest(folder, version=99), "format version 99"),
        (lambda folder: edit_manifest(folder, block=[32, 1, 1]), "checksum does not match"),
    ],
)
def test_a_damaged_bundle_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(ctm.BundleError, match=message):
        ctm.load(folder)


def nested(depth):
    return functools.reduce(lambda inner, _: ["add", "i32", inner, 0], range(depth), 1)


def rewrite_manifest(folder, **changes):
    edit_manifest(folder, **changes)
    edit_manifest(folder, checksum=checksum(json.loads((folder / "axpy.json").read_text())))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": [nested(257)]}, "256 deep"),
        ({"grid": [nested(400)]}, "nested deeper than the limit"),
        ({"grid": [functools.reduce(lambda x, _: ["add", "i32", x, x], range(16), 1)]}, "65536 terms"),
        ({"grid": [["pow", "i32", 9, 9]]}, "malformed term"),
        ({"grid": [["shl", "i32", 1, 10**30]]}, "malformed term"),
        ({"grid": [["mul", "i32", "text", 2**31]]}, "malformed term"),
        ({"grid": [["extent", 0, 7]]}, "malformed term"),
        ({"grid": [["grid", 0]]}, "depends on itself"),
        ({"cluster": [0, 1, 1]}, "`cluster`"),
        ({"entry": 'a"); evil("'}, "`entry`"),
        ({"arguments": [{"name": "x"}]}, "`arguments`"),
        ({"sha256": {"/other": ""}}, "`sha256`"),
        ({"name": "x" * (16 << 20)}, "16 MiB"),
    ],
)
def test_a_manifest_has_limits_and_a_form(folder, changes, message):
    rewrite_manifest(folder, **changes)
    with pytest.raises(ctm.BundleError, match=message):
        ctm.load(folder)


def test_endless_nesting_is_refused_but_brackets_in_text_are_not(folder):
    rewrite_manifest(folder, name='\\"' + "[" * 999, grid=[["add", "i32", nested(255), ["shl", "i32", 1, 2**62]]])
    y = np.zeros(8, np.float32)
    ctm.load(folder).launch(y + 1, y, 1.0)
    assert (y == -1).all()
    (folder / "axpy.json").write_text("[" * 10**6)
    with pytest.raises(ctm.BundleError, match="nested deeper"):
        ctm.load(folder)


@pytest.mark.parametrize(("steps", "step"), [(60, lambda n: n ^ (n >> 1)), (600, lambda n: n ^ 5)])
def test_a_host_formula_has_limits(steps, step):
    @ctm.kernel(block=1)
    def endless(n: ctm.Int32):
        for _ in ctm.static_range(steps):
            n = step(n)
        ctm.launch_with(grid=n)

    with pytest.raises(ctm.KernelError, match="at most 65536 terms nested at most 256 deep"):
        endless.trace(1)


def test_a_folder_of_several_kernels_needs_a_name(folder):
    ctm.load(folder).save(folder, name="twin")
    with pytest.raises(ctm.BundleError, match="one of axpy, twin"):
        ctm.load(folder)
    assert ctm.load(folder, "twin").ptx == ctm.load(folder / "axpy.json").ptx


def test_a_name_that_no_file_can_have_is_blamed(folder):
    kernel, longest = ctm.load(folder), "k" * (255 - len(".cubin"))
    kernel.save(folder, name=longest)
    assert ctm.load(folder, longest).ptx == kernel.ptx
    for name in ("k" * 300, "no/such"):
        with pytest.raises(ctm.BundleError, match=f"{name}.*another `name=`"):
            kernel.save(folder, name=name)


def test_line_endings_may_change_in_transit(folder):
    ptx = ctm.load(folder).ptx
    for name in ("axpy.ptx", "axpy.json"):
        (folder / name).write_bytes((folder / name).read_bytes().replace(b"\n", b"\r\n"))
    assert ctm.load(folder).ptx == ptx


@pytest.mark.gpu
def test_a_bundle_for_another_target_is_refused_on_the_gpu():
    other = "sm_100a" if ctm.gpu_target() != "sm_100a" else "sm_90a"
    with pytest.raises(ctm.LaunchError, match=f"is built for {other}, which the .* cannot run"):
        axpy.compile(normal(8), normal(8), 1.0, 1, arch=other).launch(normal(8), normal(8), 1.0, device="gpu")


@pytest.mark.skipif(ctm.gpu_target() is not None, reason="this machine has a driver")
def test_a_missing_driver_is_explained(folder):
    with pytest.raises(ctm.LaunchError, match=r"NVIDIA driver.*simulator"):
        ctm.load(folder).launch(normal(8), normal(8), 1.0, device="gpu")
