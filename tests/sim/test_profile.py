"""The profiler's counts, its advice and its page."""

import json
import re
import runpy
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import pytest
from arrays import BF16, aligned
from sim.collective_cases import CASES
from sim.harness import Kernel

import ctm_py as ctm
import cute_py as cute
import cute_sim
from cute_ir.toolchain import tools
from cute_py import cli
from cute_py.kernels import GemmConfig, gemm
from cute_py.profiling import Profile
from cute_sim.profiling.picture import rings, teams

needs_nvdisasm = pytest.mark.skipif(not tools.find_tool("nvdisasm"), reason="no nvdisasm")


def counted(kernel, **options):
    profile = cute_sim.Profile()
    kernel.simulate(profile=profile, **options)
    return profile.kernels[0]


def profiled(launch, *args, **keywords):
    profile = Profile()
    launch(*args, **keywords, simulator={"profile": profile})
    return profile


@pytest.mark.parametrize(("stride", "sectors"), [(4, 4), (8, 8), (32, 32), (64, 32), (0, 1)])
@pytest.mark.parametrize("space", [".global", ""])
def test_sectors_of_a_strided_read(stride, sectors, space):
    body = f"mad.wide.u32 %d0, %t, {stride}, %a0; ld{space}.b32 %r0, [%d0];"
    counts = counted(Kernel(body, [np.zeros(512, np.uint32)], grid=3)).total()
    assert (counts.sectors, counts.used_sectors, counts.bytes) == (3 * sectors, 3 * min(sectors, 4), 3 * 128)


# By ncu on an H200, over all of an instruction's patterns: sectors, wavefronts and conflicts.
ON_AN_H200 = {
    "ld and st of 1 bytes": (728, 268, 200),
    "ld and st of 4 bytes": (772, 264, 196),
    "ld and st of 8 bytes": (1502, 477, 285),
    "ld and st of 16 bytes": (1698, 685, 312),
    "ldmatrix and stmatrix x1": (216, 104, 50),
    "ldmatrix and stmatrix x4": (216, 424, 208),
    "atom of 4 bytes": (695, 278),
}


@pytest.mark.parametrize("instruction", ON_AN_H200)
def test_the_counts_are_ncu_s(instruction):
    profile, patterns = (
        cute_sim.Profile(),
        runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/access_patterns.py")),
    )
    for name, _, call in patterns["launches"]():
        if name == instruction:
            call(arch="sm_90a", simulator={"profile": profile, "check": False})
    counts, measured = profile.kernels[0].total(), ON_AN_H200[instruction]
    assert (counts.sectors, counts.wavefronts, counts.conflicts)[: len(measured)] == measured


def test_an_array_that_numpy_aligned_to_16_bytes_counts_as_a_gpu_s_would():
    kernel, memory = Kernel("ld.global.b32 %r0, [%o0];", [np.zeros(32, np.uint32)]), aligned(np.zeros(64, np.uint32))
    for start, sectors in ((0, 4), (4, 4), (1, 5)):
        profile = cute_sim.Profile()
        cute_sim.run(kernel.ptx, "k", grid=1, block=32, args=[memory[start:]], profile=profile)
        assert profile.kernels[0].total().sectors == sectors


def test_a_lane_of_cp_async_that_fills_with_zeros_fetches_nothing():
    body = """mad.lo.u32 %r0, %t, 16, %s; mad.wide.u32 %d0, %t, 16, %a0;
        setp.ge.u32 %p0, %t, 8; selp.b32 %r1, 0, 16, %p0;
        cp.async.cg.shared.global [%r0], [%d0], 16, %r1; cp.async.cg.shared.global [%r0+512], [%d0], 16, %p0;
        cp.async.wait_all;"""
    counts = counted(Kernel(body, [np.zeros(32, np.uint32)])).total("cp.async")
    assert (counts.sectors, counts.wavefronts) == (2 * 4, 2 * 4)


@pytest.mark.parametrize("name", CASES)
def test_counting_changes_no_result_and_does_not_depend_on_the_schedule(name):
    kernel, profile = CASES[name](), cute_sim.Profile()
    results = (kernel.simulate(check=False, **options) for options in ({}, {"profile": profile}))
    assert len({b"".join(array.tobytes() for array in each) for each in results}) == 1
    shuffled = counted(kernel, check=False, seed=1)
    assert profile.kernels[0].total("ld") == shuffled.total("ld")
    assert profile.kernels[0].barriers == shuffled.barriers


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_120a"])
def test_a_gemm_s_work_and_traffic(arch):
    a, b = aligned(np.ones((128, 192), BF16)), aligned(np.ones((128, 192), BF16))
    (kernel,) = profiled(gemm, a, b.T, arch=arch, config=GemmConfig((128, 128, 64), (1, 1))).kernels
    assert kernel.total().flops == 2 * 128 * 128 * 192
    assert kernel.total("TMA load").tma_bytes == a.nbytes + b.nbytes
    assert kernel.total("TMA store").tma_bytes == 2 * 128 * 128
    assert (kernel.total().conflicts, kernel.advice) == (0, {})


def test_a_multicast_counts_once_in_global_memory():
    counts = counted(CASES["cluster"]()).total("TMA load")
    assert (counts.tma_bytes, counts.async_shared_bytes) == (256, 512)


def test_the_picture_shows_producer_and_consumers():
    a = aligned(np.ones((128, 256), BF16))
    profile = profiled(gemm, a, a.T, arch="sm_90a", config=GemmConfig((128, 128, 64), (1, 1), stages=2))
    found = rings(profile.kernels[0].barriers)
    (full,) = (ring.use.counts for ring in found if "full" in ring.name)
    (producer,) = (warp for role, warp in full if role == "copies")
    consumers = [warp for role, warp in full if role == "waits"]
    assert len(consumers) == 8
    assert [producer] in teams(found)
    assert [full["waits", warp] for warp in consumers] == [4] * 8  # once for each k-tile, however often they retry
    svg = ElementTree.fromstring(re.search(r"<svg.*</svg>", profile.html(), re.DOTALL)[0])
    assert {ring.name for ring in found} <= {text.text for text in svg.iter("text")}


BY_COLUMNS = cute.TiledCopy((8, 16), (4, 1))


@ctm.kernel(block=128)
def transpose(x: cute.Tensor, y: cute.TensorMut, swizzle: ctm.Const = (0, 0, 0)):
    tile = cute.shared_tensor(x.dtype, cute.ComposedLayout(cute.Swizzle(*swizzle), 0, cute.Layout((32, 64), (64, 1))))
    cute.cooperative_copy(x.local_tile((32, 64), (0, 0)), tile)
    ctm.block.sync()
    BY_COLUMNS.copy(tile, y.T.local_tile((32, 64), (0, 0)))  # <b>down</b> the columns


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("swizzle", [(0, 0, 0), (1, 3, 5)])
def test_the_advised_swizzle_ends_the_conflict(dtype, swizzle):
    x, y = aligned(np.ones((32, 64), dtype)), aligned(np.zeros((64, 32), dtype))
    (before,) = profiled(transpose.launch, x, y, swizzle, grid=1).kernels
    ((advice, lines),) = before.advice.items()
    assert before.total("ld.shared").conflicts > 0
    assert ("in place of cute.Swizzle(1, 3, 5)" in advice) == (swizzle[0] == 1)
    assert {line.file for line in lines} == {__file__}
    advised = tuple(map(int, re.search(r"`tile` the layout .*?Swizzle\((\d), (\d), (-?\d)\)", advice).groups()))
    (after,) = profiled(transpose.launch, x, y, advised, grid=1).kernels
    assert (after.total().conflicts, after.advice) == (0, {})


@ctm.kernel(block=32)
def scatter(places: cute.Tensor):
    tile = cute.shared_tensor(ctm.Int32, 1024)
    for row in range(places.shape[0]):
        tile[places[row, ctm.thread.index_1d()]] = row


def test_no_swizzle_is_named_where_none_helps():
    places = np.random.RandomState(0).permutation(1024).astype(np.int32).reshape(32, 32)
    assert "No swizzle frees `tile` of conflicts" in profiled(scatter.launch, places, grid=1).table()


@ctm.kernel(block=1024)
def hoard(x: cute.TensorMut):
    index = ctm.thread.index_1d()
    held = [x[index + 1024 * row] for row in range(80)]
    ctm.block.sync()
    for row, value in enumerate(held):
        x[index + 1024 * row] = value * x[index]


@needs_nvdisasm
def test_spills_by_line_add_up_to_ptxas_s():
    x = np.zeros(80 * 1024, np.float32)
    (kernel,) = profiled(hoard.launch, x, grid=1).kernels
    assert sum(each.stored for each in kernel.spills.values()) == hoard.compile(x).resources.spill_bytes > 0
    assert {line.file for line in kernel.spills} == {__file__}


@needs_nvdisasm
def test_without_nvdisasm_the_spills_have_no_lines(monkeypatch):
    profile, find = profiled(hoard.launch, np.zeros(80 * 1024, np.float32), grid=1), tools.find_tool
    monkeypatch.setattr(tools, "find_tool", lambda name: None if name == "nvdisasm" else find(name))
    assert re.search(
        r"\d+ bytes are spilled, but their lines are not known: nvdisasm is not installed", profile.table()
    )


def test_launches_add_up_and_source_stays_text():
    x, y, profile = aligned(np.ones((32, 64), np.float32)), aligned(np.zeros((64, 32), np.float32)), Profile()
    for launches in (1, 2):
        transpose.launch(x, y, grid=1, simulator={"profile": profile})
        (kernel,) = json.loads(json.dumps(profile.to_json()))
        assert (kernel["launches"], kernel["total"]["sectors"]) == (launches, launches * 2 * x.nbytes // 32)
    page = profile.html()
    assert "# &lt;b&gt;down&lt;/b&gt; the columns" in page
    assert set(re.findall(r'href="#(\w+)"', page)) <= set(re.findall(r'id="(\w+)"', page))


def test_ptx_with_no_source_is_its_own_source():
    profile = cute_sim.Profile()
    assert "No kernel was launched" in profile.table()
    CASES["cluster"]().simulate(profile=profile)
    assert re.search(r"PTX line \d+ +TMA load", profile.table())
    assert "cp.async.bulk.shared::cluster" in profile.html()


def test_a_profile_must_be_one():
    with pytest.raises(ValueError, match=r"profile is a cute_sim\.Profile"):
        CASES["cluster"]().simulate(profile=True)


def test_cute_build_prints_the_table_and_writes_the_page(tmp_path, capsys):
    tensors = ["-D", "x=f32[32,64]", "-D", "y=f32[64,32]"]
    assert cli.main([f"{__file__}:transpose", *tensors, "-D", "grid=1", "--profile", "-o", str(tmp_path)]) == 0
    assert re.search(
        r"test_profile.py:\d+ +ld.shared +64 +4 B +448/512\n.*Give `tile`", capsys.readouterr().out, re.DOTALL
    )
    assert "cute.Swizzle(" in (tmp_path / "transpose.profile.html").read_text(encoding="utf-8")
    assert cli.main([f"{__file__}:transpose", *tensors, "--profile", "-o", str(tmp_path)]) == 2
    assert "-D grid=N" in capsys.readouterr().err


SCRIPT = """
import numpy as np, ctm_py as ctm, cute_py as cute

@ctm.kernel(block=32)
def column():
    tile = cute.shared_tensor(ctm.Int32, (32, 32))
    tile[0, ctm.thread.index()] = 1

column.launch(grid=2)
"""


def cute_sim_command(folder, *options):
    (folder / "my script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "cute_sim", *options, "my script.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_cute_sim_prints_the_table_and_writes_the_page(tmp_path):
    done = cute_sim_command(tmp_path, "--profile", "--accumulation", "hopper")
    assert done.returncode == 0
    assert re.search(r"my script.py:7 +st.shared +2 +4 B +62/64\n.*Swizzle\(5, 0, 5\)", done.stderr, re.DOTALL)
    assert "tile[0, ctm.thread.index()] = 1" in (tmp_path / "my script.profile.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_counts_outlive_a_page_that_cannot_be_written(tmp_path):
    done = cute_sim_command(tmp_path, "--json", "--page", "my script.py/page.html")
    found = json.loads(done.stdout)
    assert (done.returncode, found["profile"][0]["total"]["conflicts"]) == (1, 62)
    assert "cannot write" in found["notes"][0]
