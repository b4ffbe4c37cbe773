"""Stream-K and a cluster's split of K give exact sums, in an order that no timing changes."""

import numpy as np
import pytest
from arrays import aligned, normal, poisoned, small_integers

import ctm_py as ctm
import cute_py as cute

TILES = {"sm_90a": (64, 32, 32), "sm_100a": (128, 32, 32), "sm_120a": (64, 32, 32)}
on_each_target = pytest.mark.parametrize("arch", TILES)


def fetcher(mainloop, a, b):
    m, n, k = mainloop.tile
    return lambda tile, at: (a.local_tile((m, k), (tile[0], at)), b.local_tile((n, k), (tile[1], at)))


@ctm.kernel
def streamed(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.TensorMut,
    workspace: cute.TensorMut,
    split_tiles: ctm.Int32 | None = None,
    workers: ctm.Int32 | None = None,
    cluster: ctm.Const = (1, 1),
):
    mainloop = cute.Mainloop(a, b, tile=TILES[str(ctm.target())], cluster=cluster, stages=3)
    epilogue, k_tiles = mainloop.epilogue(c, lambda acc, old: acc + old, c), cute.ceil_div(a.shape[1], 32)
    work = mainloop.stream_k(c.shape, k_tiles, workspace, split_tiles=split_tiles, workers=workers)
    mainloop.follow_previous_kernel(prefetch=2)
    mainloop.run(work, k_tiles, fetcher(mainloop, a, b), epilogue)


def problem(arch, k, row_tiles=1, values=small_integers, columns=152):
    """Ragged, by default with five tiles to a row. The kernel adds to c, so a tile that is finished twice shows."""
    rows = TILES[arch][0] * row_tiles - 3
    return (
        values((rows, k), np.float16, 1),
        values((columns, k), np.float16, 2),
        aligned(np.ones((rows, columns), np.float32)),
    )


def garbage(arch, ctas):
    size = cute.StreamK.workspace_size(TILES[arch], ctas)
    return aligned(np.random.default_rng(0).integers(0, 1 << 32, size, np.uint32).view(np.float32))


def wanted(a, b):
    return a.astype(np.float32) @ b.astype(np.float32).T + 1


@on_each_target
def test_stream_k_on_both_backends(run, arch):
    a, b, c = problem(arch, 200)
    run(streamed, a, b, c, garbage(arch, 4), 5, 4, arch=arch)
    assert np.array_equal(c, wanted(a, b))


@on_each_target
@pytest.mark.parametrize(
    ("k", "split_tiles", "workers"), [(200, 0, 0), (200, 1, 4), (200, 2, 9), (40, 1, 4), (8, 5, 3)]
)
def test_any_share_of_the_tiles_with_one_uncleared_workspace(run_llvm, arch, k, split_tiles, workers):
    (a, b, c), workspace = problem(arch, k), garbage(arch, workers)
    for _ in range(2):
        run_llvm(streamed, a, b, c, workspace, split_tiles, workers, arch=arch)
    assert np.array_equal(c, 2 * wanted(a, b) - 1)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_clusters_split_their_last_waves_by_default(run_llvm, arch):
    a, b, c = problem(arch, 136, row_tiles=2)
    run_llvm(streamed, a, b, c, garbage(arch, 256), cluster=(2, 1), arch=arch)
    assert np.array_equal(c, wanted(a, b))


@on_each_target
@pytest.mark.slow
def test_the_bits_do_not_depend_on_who_is_resident_or_comes_last(arch):
    results = set()
    for multiprocessors, seed in ((8, 0), (1, 0), (3, 1), (8, 2), (5, 3)):
        a, b, c = problem(arch, 264, values=normal)
        simulator = {"multiprocessors": multiprocessors, "seed": seed}
        streamed.launch(a, b, c, garbage(arch, 8), 2, 8, arch=arch, simulator=simulator)
        assert np.allclose(c, wanted(a, b), atol=1e-3)
        results.add(c.tobytes())
    assert len(results) == 1


def test_an_owner_that_gives_up_waiting_leaves_the_same_bits(monkeypatch):
    def bits():
        a, b, c = problem("sm_90a", 264, values=normal)
        workspace = poisoned(cute.StreamK.workspace_size(TILES["sm_90a"], 4), np.float32)
        kernel = ctm.kernel(streamed.function)
        kernel.launch(a, b, c, workspace, 1, 4, arch="sm_90a", simulator={"seed": 1})
        return c.tobytes(), np.isfinite(workspace).sum() // (64 * 32)

    patient, _ = bits()
    monkeypatch.setattr(cute.collective.stream_k, "_POLLS", 0)
    assert bits() == (patient, 4)


@pytest.mark.parametrize(
    ("ctas", "split_tiles", "workers", "message"),
    [(3, 5, 4, "`workspace` must be contiguous, with 4128"), (4, 6, 4, "more tiles"), (4, 2, 0, "needs a worker")],
)
def test_a_bad_plan_is_refused(ctas, split_tiles, workers, message):
    with pytest.raises(ctm.LaunchError, match=message):
        streamed.launch(*problem("sm_90a", 200), garbage("sm_90a", ctas), split_tiles, workers, arch="sm_90a")


@on_each_target
def test_a_transform_is_told_its_place_in_the_whole_of_k(run_llvm, arch):
    @ctm.kernel
    def scaled(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut, workspace: cute.TensorMut):
        def by_k_tile(values, place):
            return values * ctm.Float16(place.k_tile + place.work[1])

        mainloop = cute.Mainloop(a, b, tile=TILES[arch], transform_a=by_k_tile, stages=2)
        epilogue, work = mainloop.epilogue(c), mainloop.stream_k(c.shape, 3, workspace, split_tiles=5, workers=4)
        mainloop.run(work, 3, fetcher(mainloop, a, b), epilogue)

    a, b, c = problem(arch, 96)
    run_llvm(scaled, a, b, c, garbage(arch, 4), arch=arch)
    assert np.array_equal(c, wanted(a, b * (np.arange(96) // 32 + np.arange(152)[:, None] // 32)) - 1)


@ctm.kernel
def clustered(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut, splits: ctm.Const[int]):
    mainloop = cute.Mainloop(a, b, tile=TILES[str(ctm.target())], cluster_k=splits, stages=3)
    epilogue, k_tiles = mainloop.epilogue(c, lambda acc, old: acc + old, c), cute.ceil_div(a.shape[1], 32)
    mainloop.run(mainloop.cluster_split_k(c.shape, k_tiles), k_tiles, fetcher(mainloop, a, b), epilogue)


@pytest.mark.parametrize(("arch", "splits"), [("sm_90a", 4), ("sm_120a", 2)])
def test_a_cluster_splits_k_even_into_more_parts_than_k_tiles(run, arch, splits):
    for k in (8, 136):
        a, b, c = problem(arch, k, columns=40)
        run(clustered, a, b, c, splits, arch=arch)
        assert np.array_equal(c, wanted(a, b))


def test_tcgen05_refuses_to_split_k_in_a_cluster():
    with pytest.raises(ctm.KernelError, match="only with wgmma or"):
        clustered.launch(*problem("sm_100a", 64), 2, arch="sm_100a")
