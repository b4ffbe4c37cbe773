"""Which modules count as the user's: those that errors point into, and whose control flow is traced."""

import sys
from types import ModuleType

import cute_py.kernels  # noqa: F401
import cute_sim  # noqa: F401
from cute_ir.source import is_user_module


def test_library_kernels_count_as_users_code_and_the_rest_of_the_library_does_not():
    assert all(map(is_user_module, ("__main__", "mine.cute_py", "cute_py.kernels", "cute_py.kernels.matmul.call")))
    ours = "cute_layout.layout", "cute_ir", "cute_sim.launch", "ctm_py.kernel", "cute_py", "cute_py.tensor.tensor"
    assert not any(map(is_user_module, (*ours, "numpy.linalg", "functools")))


def test_the_innermost_package_that_declares_itself_decides(monkeypatch):
    for name, internal in ("vendored", True), ("vendored.kernels", False):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        sys.modules[name].__cute_internal__ = internal
    assert is_user_module("vendored.kernels.gemm") and not is_user_module("vendored.kernels_support")
