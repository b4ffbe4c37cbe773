"""Each proof against brute force, and on the cases that kernels meet."""

import collections
import itertools

import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st
from layout.strategies import any_layouts, layouts, permutations, quick, swizzled

import cute_layout as cl
from cute_layout import Counterexample, Layout, LayoutError, Swizzle

L = Layout.parse
ROW_MAJOR = L("(32,64):(64,1)")
SWIZZLED = Swizzle(3, 3, 3).compose(ROW_MAJOR)
ALONG_ROWS = L("((8,32),8):((256,1),32)")  # 8 threads to a row, 8 elements each
DOWN_COLUMNS = L("(32,(8,8)):(1,(32,256))")  # a row for each thread, as ldmatrix reads


@quick
@given(any_layouts)
def test_injective_bijective_and_contiguous_agree_with_the_values(layout):
    values = cl.values(layout)
    truths = {
        cl.is_injective: len(set(values)) == len(values),
        cl.is_bijective: sorted(values) == list(range(len(values))),
        cl.is_contiguous: values == list(range(values[0], values[0] + len(values))),
    }
    for proof, truth in truths.items():
        verdict = proof(layout)
        assert bool(verdict) == truth
        if not truth:
            example, threads = verdict.counterexample, cl.size(layout, 0)
            index = example.thread + threads * example.value
            assert values[index] == example.address
            if example.other:
                other = example.other[0] + threads * example.other[1]
                assert other != index and values[other] == example.address


def test_three_modes_can_collide_where_no_two_do():
    assert cl.is_injective(L("(2,2,2):(3,5,8)")).counterexample == Counterexample(0, 2, 8, (1, 1))
    assert cl.is_injective(L("(2,2,2):(3,5,7)"))


def test_huge_and_symbolic_layouts_are_decided_by_structure():
    huge, n = Layout((2**20, 2**20), (2**20, 1)), sympy.Symbol("n")
    assert huge.is_bijective() and Swizzle(3, 3, 3).compose(huge).is_bijective()
    assert huge.is_contiguous().counterexample.address == 2**20
    assert not Layout((2**20, 2**20), (2**19, 1)).is_injective()
    assert huge.select((1, 0)).widest_vector(bits=16) == 8
    assert Layout((n, 4), (4, 1)).is_bijective()
    assert Layout((8, 3), (1, 4 * n)).widest_vector(bits=16) == 4
    with pytest.raises(LayoutError, match="assumption"):
        Layout((8, 3), (1, n)).is_injective()


def whole_vectors(values, vector):
    runs = [values[i : i + vector] for i in range(0, len(values), vector)]
    return all(run[0] % vector == 0 and run == list(range(run[0], run[0] + vector)) for run in runs)


@quick
@given(any_layouts | swizzled(permutations()), st.sampled_from([1, 2, 4, 8]))
def test_vectors_agree_with_the_values(layout, vector):
    values = cl.values(layout)
    verdict = cl.check_vectors(layout, vector, bits=16)
    assert bool(verdict) == whole_vectors(values, vector)
    if not verdict:
        assert values[verdict.counterexample.value] == verdict.counterexample.address
    assert cl.widest_vector(layout, bits=16) == max(n for n in (1, 2, 4, 8) if whole_vectors(values, n))
    run = cl.max_alignment(layout)
    assert {value - value % run + i for value in values for i in range(run)} == set(values)


def test_the_base_limits_the_vector():
    assert cl.widest_vector(Layout(64), bits=16, alignment=4) == 2
    assert "aligned to only 8" in cl.check_vectors(Layout(64), 4, bits=32, alignment=8).reason


@quick
@given(layouts(), st.integers(-1, 1))
def test_ownership_agrees_with_the_values(tv, more):
    cells = cl.size(tv) + more
    assert bool(cl.check_ownership(tv, cells)) == (sorted(cl.values(tv)) == list(range(cells)))


def test_a_good_copy_holds():
    assert cl.check_copy(L("(32,64):(4096,1)"), SWIZZLED, ALONG_ROWS, bits=16, vector=8)


@pytest.mark.parametrize(
    ("source", "destination", "tv", "words", "example"),
    [
        (ROW_MAJOR, ROW_MAJOR, L("((8,32),8):((128,1),32)"), "belongs both", Counterexample(0, 4, 128, (1, 0))),
        (ROW_MAJOR, ROW_MAJOR, L("((8,16),8):((256,1),32)"), "no thread owns", Counterexample(None, None, 16)),
        (ROW_MAJOR, ROW_MAJOR, L("((16,32),8):((256,1),32)"), "outside the tile", Counterexample(8, 0, 2048)),
        (L("(32,64):(68,1)"), ROW_MAJOR, ALONG_ROWS, "source", Counterexample(8, 0, 68)),
        (ROW_MAJOR, Swizzle(3, 2, 4).compose(ROW_MAJOR), ALONG_ROWS, "destination", Counterexample(8, 0, 68)),
        (ROW_MAJOR, L("(32,64):(1,32)"), ALONG_ROWS, "does not follow", Counterexample(0, 1, 32)),
        (ROW_MAJOR, L("(32,64):(32,1)"), ALONG_ROWS, "both write", Counterexample(8, 0, 32, (4, 0))),
        (ROW_MAJOR, L("(32,32):(32,1)"), ALONG_ROWS, "1024", None),
    ],
)
def test_a_bad_copy_is_refuted(source, destination, tv, words, example):
    verdict = cl.check_copy(source, destination, tv, bits=16, vector=8)
    assert not verdict and words in verdict.reason and verdict.counterexample == example


def test_matrix_rows():
    assert cl.check_matrix_rows(SWIZZLED, tv=DOWN_COLUMNS) and cl.check_matrix_rows(L("(8,8):(72,1)"))
    assert cl.check_matrix_rows(L("(32,8):(68,1)")).counterexample == Counterexample(1, 0, 68)
    assert cl.check_matrix_rows(L("(32,8):(1,32)")).counterexample == Counterexample(0, 1, 32)
    assert not cl.check_matrix_rows(L("(4,8):(8,1)")) and not cl.check_matrix_rows(L("(8,8):(8,1)"), alignment=8)


MATRIX = L("(4096,4096):(4096,1)")
TWO_BOXES = cl.tile_to_shape(L("Sw<3,3,3> o (8,64):(64,1)"), (128, 128))


def test_tma_accepts_what_a_tensor_map_encodes():
    assert cl.check_tma(MATRIX, SWIZZLED, bits=16, shared_alignment=1024)
    assert cl.check_tma(L("(?,?):(?{div=8},1)"), ROW_MAJOR, bits=16, shared_alignment=128)
    assert cl.check_tma(MATRIX, TWO_BOXES, bits=16, box=(128, 64))
    assert cl.check_tma(L("(64,64,9):(1,64,4096)"), L("(32,8,1):(1,32,0)"), bits=32)
    needs = [cl.tma_alignment(Swizzle(n, 3, 3).compose(ROW_MAJOR), bits=16) for n in range(4)]
    assert needs == [128, 256, 512, 1024]


@pytest.mark.parametrize(
    ("tensor", "tile", "options", "words"),
    [
        (L("(64,100):(100,1)"), ROW_MAJOR, {}, "no multiple of 16 bytes"),
        (L("(?,?):(?{div=4},1)"), ROW_MAJOR, {}, "no multiple of 16 bytes"),
        (L("(64,64):(-64,1)"), ROW_MAJOR, {}, "negative"),
        (Layout((2, 64), (2**39, 1)), ROW_MAJOR, {}, "2^40"),
        (Layout((2**32 + 1, 64), (64, 1)), ROW_MAJOR, {}, "2^32"),
        (L("(64,64):(128,2)"), ROW_MAJOR, {}, "stride 1"),
        (Layout((8,) * 6), Layout((8,) * 6), {}, "1 to 5 axes"),
        (MATRIX, L("(512,8):(8,1)"), {}, "at most 256"),
        (MATRIX, L("(8,4):(4,1)"), {}, "8 bytes"),
        (MATRIX, L("(32,64):(1,32)"), {}, "densely"),
        (MATRIX, L("(32,64):(72,1)"), {}, "densely"),
        (MATRIX, L("Sw<2,3,3> o (32,64):(64,1)"), {}, "64 bytes wide"),
        (MATRIX, L("Sw<3,3,4> o (32,64):(64,1)"), {}, "does not know"),
        (MATRIX, TWO_BOXES, {}, "128 bytes wide"),
        (MATRIX, SWIZZLED, {"box": (4, 64)}, "multiple of 1024"),
        (MATRIX, L("Sw<3,3,3> o 64 o (32,64):(64,1)"), {}, "multiple of 1024"),
        (MATRIX, SWIZZLED, {"shared_alignment": 512}, "1024 bytes"),
        (MATRIX, ROW_MAJOR, {"shared_alignment": 64}, "128 bytes"),
        (MATRIX, ROW_MAJOR, {"global_alignment": 8}, "16 bytes"),
        (MATRIX, ROW_MAJOR, {"box": (5, 64)}, "do not fill"),
    ],
)
def test_tma_refuses(tensor, tile, options, words):
    verdict = cl.check_tma(tensor, tile, bits=16, **options)
    assert not verdict and words in verdict.reason


@quick
@given(st.sampled_from([8, 16, 32, 64]), st.sampled_from([1, 2]), st.integers(1, 12), st.data())
def test_traffic_agrees_with_counting_bytes(bits, vector, rows, data):
    steps = tuple(vector * data.draw(st.integers(0, 40)) for _ in range(3))
    access = Layout(((4, rows), (vector, 2)), (steps[:2], (1, steps[2])))

    def touched(first, lanes, value):
        threads = range(first, min(first + lanes, 4 * rows))
        return {access(t, value) * bits // 8 + byte for t in threads for byte in range(vector * bits // 8)}

    def groups(lanes):
        return [touched(t, lanes, v) for t, v in itertools.product(range(0, 4 * rows, lanes), (0, vector))]

    words = [{byte // 4 for byte in group} for group in groups(min(32, 1024 // (vector * bits)))]
    ways = max(max(collections.Counter(word % 32 for word in group).values()) for group in words)
    banks = cl.bank_conflicts(access, bits=bits, vector=vector)
    assert (banks.cost, bool(banks)) == (ways, ways == 1)
    if example := banks.counterexample:
        mine, theirs = (access(*pair) * bits // 32 for pair in ((example.thread, example.value), example.other))
        assert mine != theirs and mine % 32 == theirs % 32
    waste = max(len({byte // 32 for byte in group}) + -len(group) // 32 for group in groups(32))
    sectors = cl.global_sectors(access, bits=bits, vector=vector)
    assert (sectors.cost - sectors.ideal, bool(sectors)) == (waste, waste == 0)


def test_known_costs():
    assert [cl.bank_conflicts(Layout(32, d), bits=32).cost for d in (0, 1, 2, 32, 33)] == [1, 1, 2, 32, 1]
    assert cl.bank_conflicts(ROW_MAJOR, tv=DOWN_COLUMNS, bits=16, vector=8).cost == 8
    assert [cl.global_sectors(Layout(32, d), bits=32).cost for d in (0, 1, 2, 1000)] == [1, 4, 8, 32]
    with pytest.raises(LayoutError, match="not vector accesses"):
        cl.bank_conflicts(L("(32,4):(1,32)"), bits=32, vector=4)


def test_find_swizzle():
    assert cl.find_swizzle(ROW_MAJOR, [(ALONG_ROWS, 8), (DOWN_COLUMNS, 8)], bits=16).swizzle == Swizzle(3, 3, 3)
    assert cl.find_swizzle(ROW_MAJOR, [(ALONG_ROWS, 8)], bits=16).swizzle.bits == 0
    square, rows, columns = L("(32,32):(32,1)"), L("(32,32):(32,1)"), L("(32,32):(1,32)")
    assert cl.find_swizzle(square, [rows, columns], bits=32).swizzle == Swizzle(5, 0, 5)
    # Vectors of 4 along the rows pin the two lowest bits, which leaves a column only 8 banks.
    none = cl.find_swizzle(square, [(L("((8,32),4):((128,1),32)"), 4), columns], bits=32)
    assert not none and none.swizzle is None and "no swizzle" in none.reason and none.counterexample
