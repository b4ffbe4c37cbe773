"""Tiles whose height and width each launch sets."""

import numpy as np
import pytest
from arrays import BF16, aligned, assert_same, poisoned, small_integers

import ctm_py as ctm
import cute_py as cute

M, N, K = 75, 104, 136


@ctm.kernel
def accumulate(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.TensorMut,
    height: ctm.Int32 | None = None,
    width: ctm.Int32 | None = None,
    cluster: ctm.Const = (1, 1),
):
    mainloop = cute.Mainloop(
        a, b, tile=(64, 64, 64), cluster=cluster, height=height, width=width, stream_b=a.size < 999
    )
    epilogue = mainloop.epilogue(c, lambda acc, old: acc + old, c)

    def fetch(tile, k):
        return mainloop.tile_of_a(a, tile[0], k), mainloop.tile_of_b(b, tile[1], k)

    mainloop.run(mainloop.tiles(c.shape), cute.ceil_div(a.shape[1], 64), fetch, epilogue)


def check(run, arch="sm_90a", m=M, **arguments):
    a, b, whole = (
        small_integers((m, K), BF16, 1),
        small_integers((N, K), BF16, 2),
        poisoned((m + 2, N + 16), np.float32),
    )
    c = whole[1:-1, 8:-8]
    c[...] = old = small_integers((m, N), np.float32, 3)
    run(accumulate, a, b, c, arch=arch, **arguments)
    assert_same(c, old + a.astype(np.float64) @ b.T.astype(np.float64))
    assert np.isnan(whole).sum() == whole.size - c.size


@pytest.mark.parametrize("sides", [("height",), ("width",), ("height", "width")], ids="-".join)
def test_any_span_gives_the_same_result_in_place(run, sides):
    for span in (-5, 24, 33, 2**31 - 1):
        check(run, **dict.fromkeys(sides, span))


@pytest.mark.parametrize("cluster", [(2, 1), (1, 2), (2, 2)], ids=str)
def test_ctas_share_the_loads_of_short_tiles(run_llvm, cluster):
    check(run_llvm, height=24, width=40, cluster=cluster)
    check(run_llvm, m=3, height=8, width=56, cluster=cluster)


@pytest.mark.parametrize("arch", ["sm_100a", "sm_120a"])
def test_other_targets_keep_whole_tiles(run_llvm, arch):
    check(run_llvm, arch, height=24, width=40)


def test_a_result_may_be_contiguous_along_its_columns(run_llvm):
    a, b, c = small_integers((72, K), BF16, 1), small_integers((N, K), BF16, 2), aligned(np.zeros((N, 72), BF16)).T
    run_llvm(accumulate, a, b, c, 40, 24, arch="sm_90a")
    assert_same(c, a.astype(np.float64) @ b.T.astype(np.float64))


def test_a_streamed_operand_has_loads_with_a_cache_policy_and_loads_with_none():
    a, c = np.zeros((64, 64), BF16), np.zeros((64, 64), np.float32)
    ptx = accumulate.compile(a, a, c, 8, arch="sm_90a").ptx
    loads = [line for line in ptx.splitlines() if "cp.async.bulk.tensor" in line and "complete_tx" in line]
    assert sorted("L2::cache_hint" in line for line in loads) == [False, False, False, True]
    assert "evict_first" in ptx and "evict_normal" not in ptx


def test_a_width_must_fill_whole_vectors_of_the_result():
    a, c = np.zeros((64, 64), BF16), np.zeros((64, 64), np.int8)
    with pytest.raises(ctm.LaunchError, match="of its tiles must be multiples of 16 bytes"):
        accumulate.launch(a, a, c, width=24, arch="sm_90a")


@ctm.kernel
def batched(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.TensorMut,
    workspace: cute.TensorMut,
    span: ctm.Int32,
    mistake: ctm.Const[str] = "",
):
    mainloop = cute.Mainloop(a, b, tile=(64, 64, 64), cluster=(2, 1), height=span, width=span)
    epilogue, k_tiles = mainloop.epilogue(c), cute.ceil_div(a.shape[1], 64)
    tiles = mainloop.stream_k(c.shape[1:], k_tiles, workspace, batches=c.shape[0])
    if mistake == "scheduler":
        tiles = cute.PersistentTiles(c.shape[1:], (64, 64), (2, 1), batches=c.shape[0])

    def fetch(tile, k):
        a_tile = a.local_tile((64, 64), (tile[0], k)) if mistake == "a" else mainloop.tile_of_a(a, tile[0], k)
        return a_tile, b.local_tile((64, 64), (tile[1], k)) if mistake == "b" else mainloop.tile_of_b(b, tile[1], k)

    def store(tile, acc):
        place = c.slice((tile[2], None, None)).local_tile((64, 64), tile[:2])
        for subtile in acc.subtiles(epilogue.width):
            epilogue.write(subtile, subtile.values(), place if mistake == "c" else epilogue.tile_of_c(tile))

    mainloop.run(tiles, k_tiles, fetch, store)


def batched_arguments():
    a, b = small_integers((M, K), BF16, 1), small_integers((N, K), BF16, 2)
    return a, b, poisoned((2, M, N), np.float32), poisoned(cute.StreamK.workspace_size((64, 64), 600), np.float32), 40


def test_stream_k_finds_its_own_split_of_elastic_tiles(run_llvm):
    a, b, c, *_ = arguments = batched_arguments()
    run_llvm(batched, *arguments, arch="sm_90a")
    assert_same(c, np.stack([a.astype(np.float64) @ b.T.astype(np.float64)] * 2))


@pytest.mark.parametrize(
    ("mistake", "remedy"), [("a", "tile_of_a"), ("b", "tile_of_b"), ("c", "tile_of_c"), ("scheduler", "mainloop.tiles")]
)
def test_tiles_that_lie_a_whole_tile_apart_are_refused(mistake, remedy):
    with pytest.raises(ctm.KernelError, match=f"(?s)lie 64 apart.*{remedy}"):
        batched.trace(*batched_arguments(), mistake, arch="sm_90a")


def test_a_bundle_works_out_its_boxes(tmp_path):
    a, b, c = small_integers((M, K), BF16, 1), small_integers((N, K), BF16, 2), np.zeros((M, N), np.float32)
    accumulate.compile(a, b, c, 8, 8, arch="sm_90a").save(tmp_path)
    ctm.load(tmp_path, "accumulate").launch(a, b, c, 40, 56)
    assert_same(c, a.astype(np.float64) @ b.T.astype(np.float64))


@pytest.mark.parametrize(
    ("rows", "order", "cause"),
    [
        (lambda n: n, "C", "`rows` must be known to be a multiple of 8, from 8 to the tile's 64"),
        (lambda n: min(max(n, 1), 9) * 8, "C", "`rows` must be known"),
        (lambda n: min(max(ctm.thread.index(), 1), 8) * 8, "C", "not known then"),
        (lambda n: 16, "F", "each of which is contiguous"),
    ],
)
def test_rows_that_a_box_cannot_have_are_refused(rows, order, cause):
    @ctm.kernel(block=32)
    def load(x: cute.Tensor, count: ctm.Int32):
        tile = cute.shared_tensor(x.dtype, cute.operand_layout(x.dtype, (64, 64), int(order == "C")))
        cute.tma_load(x.local_tile((64, 64), (0, 0)), tile, ctm.Mbarrier.allocate(), rows=rows(count))

    with pytest.raises(ctm.KernelError, match=cause):
        load.trace(np.zeros((64, 64), BF16, order), 8, arch="sm_90a")


def test_columns_that_a_wgmma_cannot_have_are_refused():
    @ctm.kernel(block=128)
    def multiply(count: ctm.Int32):
        mma = cute.make_mma(ctm.BFloat16, (64, 64))
        tile = cute.shared_tensor(*mma.a_tile((64, 64)))
        mma.multiply(mma.accumulator((64, 64), initial=0), tile, tile, columns=count)

    with pytest.raises(ctm.KernelError, match="`columns` must be known to be a multiple of 8, from 8 to the atom's 64"):
        multiply.trace(8, arch="sm_90a")
