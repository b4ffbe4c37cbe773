"""A rule is tested by one kernel with a constant `wrong`: true makes the mistake, and false is its near twin."""

import numpy as np
import pytest

import ctm_py as ctm

MARK = "# refused"


def floats(*shape):
    return np.zeros(shape or 256, np.float32)


def halves(*shape):
    return np.zeros(shape, np.float16)


def refused(kernel, *args, saying, arch="sm_90a", **keywords):
    """The twin passes, and the mistake is refused with these words at a line that ends in the mark."""
    kernel.trace(*args, wrong=False, arch=arch, **keywords)
    with pytest.raises(ctm.KernelError) as caught:
        kernel.trace(*args, wrong=True, arch=arch, **keywords)
    error = caught.value
    assert saying in str(error)
    assert error.source.text.endswith(MARK), str(error)
    assert str(error).startswith(f"{error.source.file}:{error.source.line}: ")
    return error


def accepted(kernel, *args, arch="sm_90a", **keywords):
    assert kernel.trace(*args, arch=arch, **keywords).startswith("kernel ")
