import numpy as np
import pytest

BACKENDS = ("llvm", "cutlass-mlir")


@pytest.fixture
def agree(run_options):
    """Runs a kernel through both backends, and checks that they leave the same bits in each array.

    `arguments` makes a fresh list for each run. The result is the CUTLASS backend's list and its compiled kernel.
    """

    def check(kernel, arguments, arch=None, grid=1):
        results = []
        for backend in BACKENDS:
            values, options = arguments(), {**run_options(arch), "backend": backend}
            kernel.launch(*values, grid=grid, **options)
            compiled = kernel.compile(*values, **options)
            assert compiled.warnings == ()
            results.append(values)
        for ours, theirs in zip(*results, strict=True):
            if isinstance(ours, np.ndarray):
                np.testing.assert_array_equal(theirs.view(f"u{theirs.itemsize}"), ours.view(f"u{ours.itemsize}"))
        return values, compiled

    return check


@pytest.fixture
def run_options(run):
    return run.options


@pytest.fixture
def backend():
    """`agree` runs both backends itself. A test of one at a time names them with `parametrize`."""
    return "cutlass-mlir"
