import subprocess

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from cute_ir.toolchain.tools import find_tool

SOURCE = """
extern "C" __device__ float lerp(float a, float b, float t) { return a + (b - a) * t; }
extern "C" __device__ void mark(int *flags, int at) { flags[at] = at + 1; }
"""
FORMS = {"ptx": ["-arch=compute_75", "--ptx"], "lto": ["-gencode=arch=compute_75,code=lto_75", "--fatbin"]}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not find_tool("nvcc"):
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("external")
    (folder / "code.cu").write_text(SOURCE)
    for form, flags in FORMS.items():
        subprocess.run([find_tool("nvcc"), "-rdc=true", *flags, "code.cu", "-o", form], cwd=folder, check=True)
    return folder


def make_kernel(code, name="lerp", reallocates=False):
    lerp = ctm.external_function(name, code, [ctm.Float32] * 3, returns=ctm.Float32)
    mark = ctm.external_function("mark", code, [ctm.Pointer, ctm.Int32])

    @ctm.kernel(block=128)
    def calls(x: cute.TensorMut, flags: cute.TensorMut):
        if reallocates:
            ctm.warpgroup.shrink_registers(40)
        i = ctm.thread.index()
        x[i] = lerp(x[i], 10, 0.5)
        mark(flags, i)

    return calls


def arguments():
    return np.arange(128, dtype=np.float32), np.zeros(128, np.int32)


@pytest.mark.parametrize("form", FORMS)
def test_a_kernel_calls_cuda_cpp(run, built, form):
    (x, flags), kernel = arguments(), make_kernel(built / form)
    if (form, run.device) == ("lto", "sim"):
        assert kernel.compile(x, flags, backend=run.backend).resources.registers > 0
        return
    run(kernel, x, flags, grid=1)
    assert x.tolist() == [(i + 10) / 2 for i in range(128)] and flags.tolist() == list(range(1, 129))


def test_a_missing_function_is_named(built):
    with pytest.raises(ctm.KernelError, match=r"does not link: .*slerp"):
        make_kernel(built / "ptx", "slerp").compile(*arguments())


def test_register_reallocation_is_refused_since_the_linker_drops_it(built):
    with pytest.raises(ctm.KernelError, match="nvJitLink drops setmaxnreg"):
        make_kernel(built / "ptx", reallocates=True).compile(*arguments(), arch="sm_90a")
