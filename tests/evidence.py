"""A pytest plugin that notes which features each passing test compiled, simulated or ran on a GPU.

With `--evidence DIR`, each process leaves its notes there for tests/support/matrix.py.
"""

import json
import os
import traceback
from pathlib import Path

import pytest

import ctm_py as ctm
from cute_ir import TARGETS
from cute_ir.ir.core import walk
from cute_py import kernels, library

_features = {}  # by PTX
_of_this_test, _of_passed_tests = set(), set()


def features_of(module):
    """(section, name, targets that have it), from the declarations of the module's instructions and atoms."""
    found = set()
    for op in walk(module.body):
        for section, declared in (("Atoms", op.attrs.get("atom")), ("Instructions", op.attrs.get("instruction"))):
            if declared is not None and not declared.name.startswith("%"):
                operand = getattr(declared, "dtype", None)
                name = f"{declared.name} {operand.short_name}" if operand else declared.name
                found.add((section, name, tuple(t for t in TARGETS if TARGETS[t] in declared.targets)))
    return frozenset(found)


def _library_call():
    """The outermost function of the kernel library that is running, as a list of no feature or one."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    names = [f.f_code.co_name for f in frames if f.f_globals.get("__name__", "").startswith(kernels.__name__)]
    public = [name for name in names if name in kernels.__all__]
    declared = {name: library.declaration_of(getattr(kernels, name)) for name in public[-1:]}
    return [
        ("Library kernels", name, tuple(t for t in TARGETS if own.serves(TARGETS[t]))) for name, own in declared.items()
    ]


def _note(kernel, level):
    features = (*_features.get(hash(kernel.ptx), ()), *_library_call())
    _of_this_test.update((*feature, kernel.manifest.arch, kernel.manifest.backend, level) for feature in features)


def _watch(patch):
    from ctm_py.interop.recorder import current_recorder

    trace, load_or_build, run = ctm.Kernel._trace, ctm.Kernel._load_or_build, ctm.CompiledKernel._run
    traced = {}

    def tracing(kernel, *arguments):
        traced[id(arguments[0])] = module = trace(kernel, *arguments)
        return module

    def building(kernel, bound, *arguments):
        traced.pop(id(bound), None)
        compiled = load_or_build(kernel, bound, *arguments)
        if module := traced.pop(id(bound), None):
            _features[hash(compiled.ptx)] = features_of(module)
        _note(compiled, "compiled only")
        return compiled

    def running(kernel, arguments, grid, gpu, *rest):
        run(kernel, arguments, grid, gpu, *rest)
        recorder = current_recorder.get()
        _note(kernel, "compiled only" if recorder and recorder.dry else "ran on a GPU" if gpu else "simulated")

    patch.setattr(ctm.Kernel, "_trace", tracing)
    patch.setattr(ctm.Kernel, "_load_or_build", building)
    patch.setattr(ctm.CompiledKernel, "_run", running)


def pytest_addoption(parser):
    parser.addoption("--evidence", type=Path, metavar="DIR", help="where to leave notes for the support matrix")


def pytest_configure(config):
    if config.getoption("evidence"):
        patch = pytest.MonkeyPatch()
        _watch(patch)
        config.add_cleanup(patch.undo)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call":
        if report.passed:
            real = item.get_closest_marker("gpu")  # any other test's GPU is a mock
            _of_passed_tests.update(note for note in _of_this_test if real or note[-1] != "ran on a GPU")
        _of_this_test.clear()
    return report


def pytest_sessionfinish(session):
    if (folder := session.config.getoption("evidence")) and _of_passed_tests:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{os.getpid()}.json").write_text(json.dumps(sorted(_of_passed_tests)))
