"""Cards that are not at hand, through a mock of the driver."""

import importlib
import re
import subprocess

import numpy as np
import pytest
from card_cases import ALL_BITS, ROOM_CASES, padded, persistent, reads_by_tma
from pretend_gpu import MockDriver

import ctm_py as ctm
from ctm_py.interop import driver
from ctm_py.runtime.launch import gpu
from cute_ir import TARGETS
from cute_ir.toolchain import tools as toolchain
from cute_py import kernels


@pytest.fixture
def card(monkeypatch):
    return lambda number, clusters=2: MockDriver(number, clusters).install(monkeypatch)


def loaded(kernel, device):
    return gpu.LoadedKernel(kernel.manifest, kernel.cubin, device)


@pytest.mark.parametrize(("number", "cleared"), [(90, False), (100, True), (103, True), (121, True)])
def test_bit_85_of_a_small_map_is_cleared_on_blackwell(card, number, cleared):
    device = card(number)
    compiled = reads_by_tma.compile(padded(8), arch=device.target)
    kernel = loaded(compiled, device)

    driver.cuda().fill = b"\xff" * 128

    def encoded(rows):
        (described,) = (value for value in kernel.prepare([padded(rows)], None).values if type(value) is bytes)
        return int.from_bytes(described, "little")

    assert (encoded(512), encoded(513)) == (ALL_BITS - (cleared << 85), ALL_BITS)


@pytest.mark.parametrize(("resident", "n", "blocks"), ROOM_CASES)
def test_a_launch_with_no_room_is_refused_unless_it_is_empty(card, resident, n, blocks):
    kernel = loaded(persistent.compile(1, arch="sm_90a"), card(90, resident // 2))
    if blocks is None:
        with pytest.raises(ctm.LaunchError, match="too few clusters of 2 blocks"):
            kernel.launch([n], None, 0)
    else:
        kernel.launch([n], None, 0)
    assert driver.cuda().grids == ([blocks] if blocks else [])


@pytest.mark.parametrize(
    ("number", "name"),
    [
        (72, "sm_70"),
        (88, "sm_88"),
        (91, "sm_90"),
        (107, "sm_107a"),
        (109, "sm_100f"),
        (111, "sm_110f"),
        (125, "sm_120f"),
    ],
)
def test_a_card_gets_its_own_target_or_its_familys(card, number, name):
    device = card(number)
    assert device.target.name == name and device.target.runs_on(device.chip)


def test_what_a_card_cannot_run_is_refused(card):
    with pytest.raises(ctm.LaunchError, match=r"built for sm_100a, which the Mock cannot run. Build it for sm_100f"):
        loaded(persistent.compile(1, arch="sm_100a"), card(109))
    with pytest.raises(ctm.LaunchError, match="sm_130, which runs no target"):
        card(130)


def test_every_target_of_ptxas_is_known_or_has_a_family():
    usage = subprocess.check_output([toolchain.require_tool("ptxas"), "--help"], text=True)
    assert all(ctm.Target.of_card(int(number)) for number in re.findall(r"'sm_(\d+)", usage))
    assert {"sm_88", "sm_107", "sm_107a", "sm_107f"} <= set(TARGETS)


@pytest.mark.parametrize(("arch", "instruction"), [("sm_88", "mma.sync"), ("sm_107a", "tcgen05.mma")])
def test_the_library_serves_the_newest_targets(backend, arch, instruction):
    a = np.zeros((128, 64), np.float16)
    (kernel,) = ctm.kernels_of(kernels.gemm, a, a.T, arch=arch, backend=backend)
    assert instruction in kernel.ptx and kernel.has_cubin and kernel.manifest.arch == arch


def test_an_older_ptxas_takes_the_familys_target_or_says_so(tmp_path, monkeypatch):
    family, thor = (persistent.compile(1, arch=arch).ptx for arch in ("sm_100f", "sm_110a"))
    older = tmp_path / "ptxas"
    older.write_text(
        f"""#!/bin/sh
        case $1 in *107*|*110*) echo "ptxas fatal : Value is not defined for option 'gpu-name'" >&2; exit 1;; esac
        exec "{toolchain.require_tool("ptxas")}" "$@"
        """
    )
    older.chmod(0o755)
    monkeypatch.setattr(toolchain, "find_tool", lambda name: str(older))
    binary = toolchain.assemble(family, TARGETS["sm_107a"], {})
    assert binary.cubin and ".target sm_100f" in binary.ptx and "the cubin is for sm_100f" in binary.warnings[-1]
    assert "too old for sm_110a" in toolchain.assemble(thor, TARGETS["sm_110a"], {}).why_no_cubin


@pytest.mark.parametrize(("version", "takes_12"), [(12040, True), (13000, False), (None, False)])
def test_a_driver_for_cuda_12_gets_its_own_ptxas(tmp_path, monkeypatch, version, takes_12):
    ptxas = tmp_path / "nvidia" / "cuda_nvcc" / "bin" / "ptxas"
    ptxas.parent.mkdir(parents=True)
    ptxas.touch(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("CUTE_PY_PTXAS", raising=False)
    monkeypatch.setattr(toolchain, "driver_version", lambda: version)
    assert (toolchain.find_tool.__wrapped__("ptxas") == str(ptxas)) == takes_12
    monkeypatch.setenv("CUTE_PY_PTXAS", str(ptxas))
    assert toolchain.find_tool.__wrapped__("ptxas") == str(ptxas)
    monkeypatch.setenv("CUTE_PY_PTXAS", str(tmp_path / "none"))
    with pytest.raises(ctm.KernelError, match="CUTE_PY_PTXAS"):
        toolchain.find_tool.__wrapped__("ptxas")


def test_without_that_ptxas_the_doctor_and_a_launch_say_what_to_install(monkeypatch):
    doctor = importlib.import_module("cute_py.cli.doctor")
    mock, kernel = MockDriver(), reads_by_tma.compile(padded(64), arch="sm_90a")
    device, status = mock.install(monkeypatch), mock.CUresult.CUDA_ERROR_INVALID_IMAGE
    mock.cuDriverGetVersion, mock.cuModuleLoadData = lambda: (0, 12040), lambda _: (status,)
    mock.cuGetErrorString = lambda _: (0, b"invalid image")
    monkeypatch.setattr(toolchain, "driver_version", lambda: 12040)
    monkeypatch.setattr(doctor, "_tool", lambda name: "13.0 at ptxas")
    for attempt in (lambda: loaded(kernel, device), doctor._driver):
        with pytest.raises(ctm.LaunchError, match=r"CUDA 12.*nvidia-cuda-nvcc-cu12"):
            attempt()
