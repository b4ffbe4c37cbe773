"""The three kernels of attention, as fixtures for its tests both ways."""

import pytest

METHODS = {"wgmma": "sm_90a", "tcgen05": "sm_100a", "mma.sync": "sm_120a"}


def options_of(run, mma):
    """On a GPU, mma.sync is built for that GPU."""
    return {**run.options(None if (run.device, mma) == ("gpu", "mma.sync") else METHODS[mma]), "mma": mma}


@pytest.fixture(params=METHODS)
def mma(request):
    return request.param


@pytest.fixture
def options(run_llvm, mma):
    return options_of(run_llvm, mma)
