"""Runs a function of scalars in a kernel, one thread for each input, and as plain Python."""

import linecache
import re

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute

SMALL = np.array([(a, b) for a in (-7, -3, -1, 0, 1, 2, 5, 9) for b in (-4, -2, -1, 0, 1, 3, 4, 6)], np.int32).T.copy()


@ctm.kernel(block=64)
def apply(function: ctm.Const, out: cute.TensorMut, *inputs: cute.Tensor):
    index = ctm.thread.index_1d()
    if index < inputs[0].size:
        results = function(*(tensor[index] for tensor in inputs))
        for row, value in enumerate(results if isinstance(results, tuple) else (results,)):
            out[row, index] = value


def in_kernel(run, function, *inputs, results=1, dtype=np.int64, arch=None):
    """An array with a row for each result."""
    out = np.zeros((results, len(inputs[0])), dtype)
    run(apply, function, out, *inputs, grid=-(-len(inputs[0]) // 64), arch=arch)
    return out


def assert_as_python(run, function, *inputs, dtype=np.int64):
    inputs = inputs or SMALL
    expected = np.array([function(*row) for row in zip(*(x.tolist() for x in inputs), strict=True)], dtype)
    expected = expected.reshape(len(inputs[0]), -1).T
    np.testing.assert_array_equal(in_kernel(run, function, *inputs, results=len(expected), dtype=dtype), expected)


def traced(function, *inputs, **options):
    return apply.trace(function, np.zeros((16, 64), np.float32), *(inputs or SMALL), **options)


def assert_refused(function, cause, line, *inputs, **options):
    """`cause` is a pattern in the message, and `line` a part of the source line that it shows."""
    with pytest.raises(ctm.KernelError) as caught:
        traced(function, *inputs, **options)
    assert re.search(cause, str(caught.value)), str(caught.value)
    assert line in caught.value.source.text, str(caught.value)


def run_cell(text, name, namespace=None):
    """Runs text as a notebook does: its source is in `linecache` alone."""
    namespace = {"__name__": "__main__", "ctm": ctm} if namespace is None else namespace
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), namespace)
    return namespace
