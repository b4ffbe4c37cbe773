"""The even division of keys, against its definition."""

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from cute_py.kernels.decoding.division import EvenDivision

GAP, FEWEST, CAPACITY = 2, 3, 4000


@ctm.kernel(block=32)
def list_segments(lengths: cute.Tensor, segments: cute.TensorMut):
    ctm.launch_with(grid=segments.shape[0])
    worker, number = ctm.block.index(), 0
    limits = CAPACITY, lambda length: max(length, 1), CAPACITY
    for segment in EvenDivision(lengths, *limits, worker, segments.shape[0], GAP, FEWEST):
        if ctm.warp.lane() == 0:
            found = segment.batch, segment.first, segment.stop, segment.later_workers
            segments[worker, number, :].local_tile(4, 0).store(cute.Fragment(found))
        number += 1


@pytest.mark.parametrize(
    ("batches", "workers"), [(1, 7), (32, 5), (33, 40), pytest.param(1100, 37, marks=pytest.mark.slow)]
)
def test_each_tile_goes_to_the_worker_whose_stretch_it_lies_in(run_llvm, batches, workers):
    lengths = np.random.default_rng(batches).integers(0, 9, batches, np.int32)
    lengths[batches // 2] = 20 + batches
    tiles = np.maximum(lengths, 1)
    ends = np.cumsum(tiles + GAP)
    stretch, wanted = max(-(-ends[-1] // workers), FEWEST + GAP), [[] for _ in range(workers)]
    for batch, (count, end) in enumerate(zip(tiles, ends, strict=True)):
        owners = np.arange(end - count, end) // stretch
        for worker in np.unique(owners):
            (own,) = np.nonzero(owners == worker)
            wanted[worker].append([batch, own[0], own[-1] + 1, owners[-1] - worker])
    segments = np.full((workers, max(map(len, wanted)) + 1, 4), -1, np.int32)
    run_llvm(list_segments, lengths, segments)
    assert [own[own[:, 0] >= 0].tolist() for own in segments] == wanted
