"""What a type checker sees of the installed packages: it finds an author's mistakes, and passes correct kernels."""

import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path
from typing import Any, get_args, get_origin, get_overloads

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))

KERNEL = """\
from typing import assert_type

import numpy as np

import ctm_py as ctm
import cute_py as cute
from cute_layout import Layout
from cute_py import kernels

host = np.zeros((8, 8), np.float32)


def body(x: cute.Tensor, y: cute.TensorMut, n: ctm.Int32, scale: ctm.Float32, layout: Layout) -> None:
"""

TYPES = {
    "n + 1": "ctm.Int32",
    "2 * n": "ctm.Int32",
    "n * scale": "ctm.Float32",
    "n < 4": "ctm.Bool",
    "n + ctm.thread.index_1d()": "ctm.Int64",
    "x[0]": "ctm.Scalar",
    "x[0].to(ctm.Float16)": "ctm.Float16",
    "x[n, :]": "cute.Tensor",
    "y[n, :]": "cute.TensorMut",
    "y.zipped_divide(4).slice(n)": "cute.TensorMut",
    "x.load() * scale": "cute.Fragment",
    "ctm.math.exp(scale)": "ctm.Float32",
    "ctm.math.exp(x.load())": "cute.Fragment",
    "ctm.warp.shuffle_xor(scale, 1)": "ctm.Float32",
    "layout.compose(Layout(2))": "Layout",
    "layout.coalesce()": "Layout",
    "x.shape[0] + 1": "int",
    "kernels.softmax(host).ndim": "int",
    "kernels.rmsnorm(host).ndim": "int",
    "kernels.rmsnorm(host, residual=host)[1].ndim": "int",
    "kernels.attention(host, host, host, window=4).ndim": "int",
    "kernels.attention(host, host, host, return_lse=True)[1].ndim": "int",
}

MISTAKES = {
    "layout.complemnt(8)": "attr-defined",
    "layout.compose(Layout(2)).strides": "attr-defined",
    "Layout((4, 8.0))": "arg-type",
    "cute.shared_tensr": "attr-defined",
    "ctm.warp.lanes()": "attr-defined",
    "(n + 1).dtyp": "attr-defined",
    "n + 'one'": "operator",
    "x[0].load()": "attr-defined",
    "x.shape.rows": "attr-defined",
    "x.load().summ()": "attr-defined",
    "x[n] = scale": "misc",
    "x.zipped_divide(4).slice(n).store(y.load())": "misc",
    "y[n] = 'zero'": "assignment",
    "x.local_tile(64.0, 0)": "arg-type",
    "ctm.math.exp(x)": "call-overload",
    "ctm.atomic.add(y, 0, 1, ordr='relaxed')": "call-arg",
    "ctm.kernel(blocks=128)": "call-overload",
    "ctm.kernel(body).launch(host, grid=0.5)": "arg-type",
    "kernels.softmax(host, bakend='llvm')": "call-arg",
}


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """mypy's errors as (file name, line, code, text), from outside the checkout with the packages in site-packages."""
    pytest.importorskip("mypy")
    home = tmp_path_factory.mktemp("types")
    venv.create(home / "venv", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(home / "venv")}))
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for package, folder in folders.items():
        shutil.copytree(ROOT / folder, site / package, ignore=shutil.ignore_patterns("__pycache__"))
    (site / "numpy").symlink_to(Path(np.__file__).parent)

    types = [f"assert_type({expression}, {expected})" for expression, expected in TYPES.items()]
    for name, lines in ("right.py", types), ("wrong.py", MISTAKES):
        (home / name).write_text(KERNEL + "".join(f"    {line}\n" for line in lines))
    shutil.copytree(ROOT / "examples/decoder", home / "decoder")
    files = ["right.py", "wrong.py", *(shutil.copy(example, home) for example in EXAMPLES)]
    (home / "mypy.ini").write_text(
        f"[mypy]\npython_executable = {home / 'venv/bin/python'}\ncheck_untyped_defs = True\n"
        "[mypy-torch.*,transformers.*,tokenizers.*,safetensors.*,huggingface_hub.*,jinja2.*,ml_dtypes.*]\n"
        "ignore_missing_imports = True\n"
    )
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MYPYPATH")}
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *files], cwd=home, env=environment, capture_output=True, text=True
    )
    assert f"(checked {len(files)} source files)" in done.stdout, done.stdout + done.stderr
    found = re.findall(r"^(\S+?):(\d+): error: (.*)  \[([\w-]+)\]$", done.stdout, re.MULTILINE)
    return [(Path(file).name, int(line), code, text) for file, line, text, code in found]


@pytest.mark.slow
def test_mypy_reports_each_mistake_and_no_other_line(errors):
    lines = (KERNEL + "\n".join(MISTAKES)).splitlines()
    assert {lines[line - 1]: code for file, line, code, _ in errors if file == "wrong.py"} == MISTAKES


@pytest.mark.slow
def test_expressions_have_their_types_and_the_examples_pass(errors):
    assert [error for error in errors if error[0] != "wrong.py"] == []


def functions_of(value):
    """The public functions of a module, a class or a function. Constructors, calls and indexing are public too."""
    if inspect.ismodule(value):
        own = (name for name, member in vars(value).items() if getattr(member, "__module__", "") == value.__name__)
        for name in getattr(value, "__all__", None) or [name for name in own if not name.startswith("_")]:
            yield from functions_of(getattr(value, name))
    elif inspect.isclass(value):
        for name, member in inspect.getmembers_static(value):
            if not name.startswith("_") or name in ("__init__", "__call__", "__getitem__", "__setitem__"):
                function = member.fget if isinstance(member, property) else getattr(member, "func", member)
                if not inspect.isclass(function):
                    yield from functions_of(getattr(function, "__func__", function))
    elif inspect.isfunction(function := inspect.unwrap(value)) and function.__module__.startswith(("ctm_", "cute_")):
        yield function


def holds_any(hint):
    if get_origin(hint) is np.ndarray:  # NumPy's own word for an array of any shape
        return False
    return hint is Any or any(map(holds_any, hint if isinstance(hint, list) else get_args(hint)))


def says_any(function):
    """By that name or through an alias. A checker reads the overloads, where there are some."""
    hints = [hint for form in get_overloads(function) or [function] for hint in form.__annotations__.values()]
    names = {"Any": Any, **vars(sys.modules[function.__module__])}
    return any(holds_any(names.get(word)) for word in re.findall(r"\w+", str(hints)))


def test_any_stands_in_under_a_tenth_of_the_public_signatures():
    packages = map(importlib.import_module, ["cute_layout", "ctm_py", "cute_py", "cute_py.kernels"])
    functions = {function for package in packages for function in functions_of(package)}
    vague = sorted(function.__qualname__ for function in functions if says_any(function))
    assert len(vague) < len(functions) / 10, vague
