"""A user's generator, with run-time loops and branches, schedules a mainloop on every target."""

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute

M, N, K = TILE = 128, 128, 64


def grouped_tiles(rows, columns):
    """Deals the tiles of all groups to the CTAs in turn. A CTA's position carries over from one group to the next."""
    position = ctm.block.index()
    for group in range(rows.size):
        if rows[group] < 0:
            return
        count = cute.ceil_div(rows[group], M) * columns
        if count == 0:
            continue
        while position < count:
            yield *divmod(position, columns), group
            position += ctm.grid.size()
        position -= count


class GroupedTiles:
    def __init__(self, *args):
        self.args = args

    def __iter__(self):
        yield from grouped_tiles(*self.args)


@ctm.kernel
def grouped(a: cute.Tensor, w: cute.Tensor, rows: cute.Tensor, c: cute.TensorMut, scheduler: ctm.Const):
    mainloop = cute.Mainloop(a[0, :, :], w[0, :, :], tile=TILE)

    def fetch(work, k):
        m, n, group = work
        return a[group, :, :].local_tile((M, K), (m, k)), w[group, :, :].local_tile((N, K), (n, k))

    tiles = scheduler(rows, cute.ceil_div(c.shape[2], N))
    mainloop.run(tiles, cute.ceil_div(a.shape[2], K), fetch, mainloop.epilogue(c))


def check(run, arch, scheduler):
    random = np.random.default_rng(0)
    a, w = (random.integers(-2, 3, (5, size, 96)).astype(np.float16) for size in (200, 136))
    c = np.full((5, 200, 136), np.nan, np.float32)
    run(grouped, a, w, np.int32([200, 0, 128, -1, 200]), c, scheduler, grid=4, arch=arch)
    expected = a.astype(np.float32) @ w.astype(np.float32).swapaxes(1, 2)
    expected[1] = expected[2, 128:] = expected[3:] = np.nan
    np.testing.assert_array_equal(c, expected)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_120a"])
def test_a_generator_schedules_groups_of_run_time_sizes(run, arch):
    check(run, arch, grouped_tiles)


def test_an_object_whose_iter_is_a_generator_schedules_too(run_llvm):
    check(run_llvm, "sm_90a", GroupedTiles)


@ctm.kernel(block=32, cluster=2)
def visit_groups(offsets: cute.Tensor, rows: ctm.Int32, visits: cute.TensorMut, bounds: cute.TensorMut):
    tiles = cute.GroupedTiles(offsets, (rows, 40), (4, 8), cluster=(1, 2), band=2)
    ctm.launch_with(grid=tiles.grid())
    for tile in tiles:
        if ctm.warp.lane() == 0:
            ctm.atomic.add(visits, (tile.group, tile.m, tile.n), 1)
            if tile.m == 0 and tile.n == 0:
                bounds[tile.group, 0], bounds[tile.group, 1] = tile.start, tile.stop


@pytest.mark.parametrize("groups", [1, 33, 1024])
def test_grouped_tiles_visits_each_tile_once(run_llvm, groups):
    sizes, random = np.zeros(groups, np.int32), np.random.default_rng(groups)
    sizes[random.integers(0, groups, 8)], sizes[-1] = random.integers(1, 21, 8), 19
    offsets, visits, bounds = sizes.cumsum(), np.zeros((groups, 5, 6), np.int32), np.zeros((groups, 2), np.int32)
    run_llvm(visit_groups, offsets, int(offsets[-1]) + 3, visits, bounds, arch="sm_90a")
    assert (visits == (4 * np.arange(5) < sizes[:, None])[..., None]).all()
    assert (bounds == np.stack([offsets - sizes, offsets], 1))[sizes > 0].all()


def test_grouped_tiles_stay_within_the_rows_whatever_the_offsets(run_llvm):
    visits, bounds = np.zeros((4, 5, 6), np.int32), np.zeros((4, 2), np.int32)
    run_llvm(visit_groups, np.int64([-7, 9, 2, 1 << 40]), 18, visits, bounds, arch="sm_90a")
    assert bounds.tolist() == [[0, 0], [0, 9], [0, 0], [2, 18]]


@ctm.kernel
def sums_of_gathered(x: cute.Tensor, indices: cute.Tensor, w: cute.Tensor, y: cute.TensorMut, tma: ctm.Const):
    """Each k-tile takes other rows, as the taps of a convolution would."""
    rows = cute.GatheredRows(x, indices)
    mainloop = cute.Mainloop(rows, w, tile=(64, 64, 32), tma=tma, mma=None if tma else "mma.sync")

    def fetch(tile, k):
        return mainloop.tile_of_a(rows, k // 2, k % 2), mainloop.tile_of_b(w, 0, k % 2)

    mainloop.run(mainloop.tiles(y.shape), 4, fetch, mainloop.epilogue(y))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_80"])
def test_gathered_rows_may_differ_from_one_k_tile_to_the_next(run_llvm, arch):
    random = np.random.default_rng(0)
    x, w = (random.integers(-2, 3, (size, 56)).astype(np.float16) for size in (30, 16))
    indices, y = random.integers(0, 30, 100, np.int32), np.zeros((64, 16), np.float32)
    run_llvm(sums_of_gathered, x, indices, w, y, arch != "sm_80", arch=arch)
    rows = np.pad(np.float32(x[indices]), ((0, 28), (0, 0)))
    np.testing.assert_array_equal(y, (rows[:64] + rows[64:]) @ np.float32(w.T))
