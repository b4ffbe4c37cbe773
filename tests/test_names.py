"""What docs/names.md gives as the counterpart of each of CuTeDSL's names exists."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest

import ctm_py as ctm
import cute_layout as cl
import cute_py as cute

PACKAGES = {"ctm": ctm, "cute": cute, "cl": cl}


def test_every_counterpart_exists():
    rows = [line.split(" | ") for line in (Path(__file__).parents[1] / "docs/names.md").read_text().splitlines()]
    names = {name for row in rows if len(row) > 2 for name in re.findall(r"`((?:ctm|cute|cl)\.[\w.]+)", row[1])}

    def find(name):
        package, *path = name.split(".")
        return functools.reduce(lambda owner, part: getattr(owner, part, None), path, PACKAGES[package])

    assert len(names) > 150 and [name for name in sorted(names) if find(name) is None] == []


def test_local_tile_takes_a_projection(run_llvm):
    @ctm.kernel(block=1)
    def take(a: cute.Tensor, out: cute.TensorMut, proj: ctm.Const):
        tiles = a.local_tile((2, 7, 4), (1, 5, None), proj=proj)
        out.local_tile((2, 4), (0, 0)).store(tiles[:, :, 1].load())

    a, out = np.arange(32, dtype=np.int32).reshape(4, 8), np.zeros((2, 4), np.int32)
    run_llvm(take, a, out, (1, None, 1), grid=1)
    np.testing.assert_array_equal(out, a[2:, 4:])
    for proj, cause in (((1, 0, 1), "None for each to drop"), ((1, 1), "each have 2 modes")):
        with pytest.raises(ctm.KernelError, match=cause):
            take.trace(a, out, proj)
