"""Each operation's law, against brute force."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from layout.strategies import (
    at,
    attempt,
    flat,
    generators,
    layouts,
    permutations,
    plain_layouts,
    quick,
    random_layout,
    swizzled,
    values,
)

import cute_layout as cl
from cute_layout import Layout, LayoutError, Swizzle

L = Layout.parse


def factorisations(count):
    if count == 1:
        yield ()
    for first in range(2, count + 1):
        if count % first == 0:
            yield from ((first, *rest) for rest in factorisations(count // first))


def some_refinement_has(wanted, shape):
    """Tries every shape that refines `shape`. The values fix its strides."""
    for parts in itertools.product(*map(factorisations, flat(shape))):
        extents = (*itertools.chain(*parts), 1)
        strides = tuple(wanted[math.prod(extents[:i]) % len(wanted)] for i in range(len(extents)))
        if values(Layout(extents, strides)) == wanted:
            return True
    return False


@quick
@given(generators)
def test_composition_is_sound_and_complete(rng):
    for _ in range(15):
        a, b = random_layout(rng, most=4, negative=True), random_layout(rng, most=2)
        wanted = [at(a, index) for index in values(b)]
        try:
            result = a.compose(b)
        except LayoutError as error:
            assert not some_refinement_has(wanted, b.shape)
            assert 0 < error.index < len(wanted) and f"index {error.index}" in str(error)
        else:
            assert values(result) == wanted and cl.compatible(b.shape, result.shape)


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("(4,1):(1,7)", "8:1", "(4,2):(1,7)"),
        ("(4,3):(3,1)", "4:5", "4:4"),
        ("(2,2,4):(1,3,5)", "3:3", "3:4"),  # two carries cancel
        ("(4,3):(1@0,5@0)", "2:5", "2:6@0"),
        ("(4,3,1099511627776):(3,1,12)", "(2,1099511627776):(5,12)", "(2,1099511627776):(4,12)"),
        ("((2,3),4):((12,1),3)", "(3,2,4):(1@1@0,1@0@0,1@1)", "(3,2,4):(1,12,3)"),
        ("(4,8):(8,1)", "(0,3):(1,5)", "(0,3):(1,9)"),
    ],
)
def test_compositions(a, b, result):
    found, wanted = L(a).compose(L(b)), L(result)
    assert found == wanted if wanted.size() else found.shape == wanted.shape


@pytest.mark.parametrize(
    ("a", "b", "words", "index"),
    [
        ("(4,6,8):(2,3,5)", "6:3", "shape divisibility", 4),
        ("(2,2):(1,10)", "(2,2):(1,1)", "carry", 3),
        ("(1048576,1048576):(1,2097152)", "(1048576,1048576):(1,1)", "carry", 2**40 - 1),
        ("(4,3):(3,1)", "(2,2):(1,-1)", "negative", 2),
        ("(4,3):(1@0,1@1)", "2:5", "several axes", None),
        ("(0,3):(1,7)", "2:1", "empty", None),
        ("(2,2,4):(1,3,5)", "(2,2):(1@0,2)", "mixes", None),
    ],
)
def test_a_refusal_names_the_condition_and_the_index(a, b, words, index):
    with pytest.raises(LayoutError, match=words) as caught:
        L(a).compose(L(b))
    assert index in (None, caught.value.index)


def test_the_search_says_when_it_gives_up(monkeypatch):
    a, b = L("(2,2,4):(1,3,5)"), L("(2,2):(3,3)")
    assert values(a.compose(b)) == [0, 4, 4, 8]
    monkeypatch.setattr("cute_layout.search.SEARCH_LIMIT", 3)
    with pytest.raises(LayoutError, match="limit of 3"):
        a.compose(b)


def test_by_mode_tilers_with_none():
    layout = L("(8,6,2):(1,10,100)")
    assert layout.compose((None, 3)) == L("(8,3):(1,10)")
    assert layout.logical_divide([None, 3]) == L("(8,(3,2),2):(1,(10,30),100)")
    assert layout.zipped_divide((None, 3)) == L("((8,3),(1,2,2)):((1,10),(0,30,100))")
    assert layout.logical_product((2, None)) == L("((8,2),6,2):((1,8),10,100)")
    with pytest.raises(LayoutError, match="only 3"):
        layout.logical_divide((1, 1, 1, 1))


@quick
@given(plain_layouts)
def test_rearranging_keeps_the_values(layout):
    for same in (layout.coalesce(), layout.flatten(), layout.group(0), layout.append(), layout.prepend()):
        assert values(same) == values(layout)
    assert layout.coalesce().coalesce() == layout.coalesce() and layout.coalesce().depth() <= 1
    assert set(values(layout.filter())) == set(values(layout))
    assert layout.cosize() == max(values(layout)) - min(values(layout)) + 1
    assert {at(layout, index) for index in values(layout.nullspace())} == {0}
    for index in range(0, layout.size(), 7):
        coord = layout.idx2crd(index)
        assert cl.crd2idx(coord, layout.shape) == index and layout(coord) == layout(index) == at(layout, index)


@quick
@given(plain_layouts | swizzled(plain_layouts), generators)
def test_a_slice_and_its_offset_give_the_same_values(layout, rng):
    layout = layout.append(Layout(2, 5))
    coord = tuple(rng.choice([None, rng.randrange(extent)]) for extent in cl.product_each(layout.shape))
    part, offset = layout.slice_and_offset(coord)
    for index in range(part.size()):
        digits = iter(cl.idx2crd(index, cl.product_each(part.shape)))
        assert layout(tuple(next(digits) if digit is None else digit for digit in coord)) == offset + part(index)


@quick
@given(plain_layouts, st.integers(1, 200))
def test_complement_is_increasing_and_disjoint(layout, within):
    if rest := attempt(cl.complement, layout, within):
        own, starts = set(values(layout)), values(rest)
        assert starts == sorted(set(starts))
        assert len({offset + start for offset in own for start in starts}) == len(own) * len(starts)


@quick
@given(permutations(gaps=True), st.integers(1, 200))
def test_complement_fills_the_gaps(layout, within):
    covered = sorted(values(cl.make_layout(layout, layout.complement(within))))
    assert covered == list(range(len(covered))) and len(covered) >= within


@quick
@given(plain_layouts | swizzled(permutations()))
def test_inverses(layout):
    if right := attempt(cl.right_inverse, layout):
        assert [layout(index) for index in right.values()] == list(range(right.size()))
    if left := attempt(cl.left_inverse, layout):
        assert [left(offset) for offset in layout.values()] == list(range(layout.size()))


@quick
@given(permutations(), permutations(gaps=True))
def test_inverses_exist(compact, spread):
    assert compact.right_inverse().size() == compact.size()
    assert spread.left_inverse().compose(spread).coalesce() == Layout(spread.size()).coalesce()


@quick
@given(plain_layouts, permutations(most=2, gaps=True) | layouts(most=2))
def test_a_divide_is_the_composition_and_covers_every_element(layout, tile):
    if divided := attempt(cl.logical_divide, layout, tile):
        assert set(values(layout)) <= set(values(divided)) and cl.compatible(tile.shape, divided[0].shape)
        if layout.size() == divided.size() and tile.is_injective():
            assert values(divided) == [
                at(layout, i) for i in values(cl.make_layout(tile, tile.complement(layout.size())))
            ]


@quick
@given(permutations(), permutations(), st.integers(1, 3), st.integers(1, 3))
def test_the_divides_differ_only_in_nesting(rows, columns, m, n):
    layout = cl.make_layout(rows, columns)
    if logical := attempt(cl.logical_divide, layout, (m, n)):
        (tile_m, rest_m), (tile_n, rest_n) = logical
        assert layout.flat_divide((m, n)) == cl.make_layout(tile_m, tile_n, rest_m, rest_n)
        assert layout.tiled_divide((m, n)) == layout.flat_divide((m, n)).group(0, 2)
        assert layout.zipped_divide((m, n)) == layout.tiled_divide((m, n)).group(1)


def test_a_divide_pads_an_inner_mode_but_drops_no_element():
    assert L("(5,4):(1,8)").logical_divide(2) == L("(2,(3,4)):(1,(2,8))")
    with pytest.raises(LayoutError, match="reaches the index 2"):
        Layout(12).logical_divide(L("(2,2):(1,3)"))


@quick
@given(plain_layouts, layouts(most=2, negative=True) | permutations(most=2))
def test_the_copies_in_a_product_never_overlap(block, tiler):
    if logical := attempt(cl.logical_product, block, tiler):
        assert logical[0] == block and cl.compatible(tiler.shape, logical[1].shape)
        assert len(set(values(logical))) == len(set(values(block))) * len(set(values(tiler)))
        for product in (cl.zipped_product, cl.tiled_product, cl.flat_product, cl.blocked_product, cl.raked_product):
            assert sorted(values(product(block, tiler))) == sorted(values(logical))


@quick
@given(permutations(), generators)
def test_tile_to_shape_fills_the_shape(block, rng):
    extents = cl.product_each(block.shape)
    shape = (*(extent * rng.randint(1, 2) for extent in extents), 2)
    filled = block.tile_to_shape(shape, rng.sample(range(len(shape)), len(shape)))
    assert cl.product_each(filled.shape) == shape and sorted(values(filled)) == list(range(math.prod(shape)))
    assert values(filled.compose(extents)) == values(block)


@quick
@given(plain_layouts | swizzled(permutations()), st.sampled_from([1, 2, 3, 4, 8]))
def test_casts_cover_the_same_memory(layout, factor):
    def parts(whole):
        return {offset * factor + part for offset in whole.values() for part in range(factor)}

    if wide := attempt(cl.upcast, layout, factor):
        assert set(wide.values()) == {offset // factor for offset in layout.values()}
    if exact := attempt(cl.recast, layout, 8, 8 * factor):
        assert parts(exact) == set(layout.values())
    if narrow := attempt(cl.downcast, layout, factor):
        assert set(narrow.values()) == parts(layout)
        assert set(narrow.recast(8, 8 * factor).values()) == set(layout.values())


@pytest.mark.parametrize("text", ["8:-1", "6:1", "4:2", "(4,2):(1,6)"])
def test_a_recast_to_other_bytes_is_refused(text):
    with pytest.raises(LayoutError, match="4 times as wide"):
        L(text).recast(8, 32)


@quick
@given(plain_layouts | swizzled(permutations()), permutations())
def test_common_vectors_are_contiguous_in_both(a, b):
    common = cl.max_common_layout(a, b)
    assert (
        [a(i) - a(0) for i in values(common)] == [b(i) for i in values(common)] == list(range(a.max_common_vector(b)))
    )
    assert b.max_common_vector(b) == b.size()


def test_ordered_and_thread_value_layouts():
    assert cl.make_ordered_layout((2, (3, 4), 5), (1, 2, 0)) == L("(2,(3,4),5):(5,(10,30),1)")
    assert L("(2,3,4):(100,0,7)").make_layout_like() == L("(2,3,4):(4,0,1)")
    tile, tv = cl.make_layout_tv(L("(4,32):(32,1)"), L("(4,8):(8,1)"))
    assert (tile, tv) == ((16, 256), L("((32,4),(8,4)):((128,4),(16,1))"))
    with pytest.raises(LayoutError, match="once"):
        cl.make_layout_tv(L("(4,32):(64,1)"), Layout(1))


def test_identity_layouts():
    shape = ((2, 3), 4)
    nested = cl.make_identity_layout(shape, nested=True)
    assert str(nested) == "((2,3),4):((1@0@0,1@1@0),1@1)"
    assert nested.values() == [cl.idx2crd(index, shape) for index in range(24)]
    assert cl.make_identity_layout(shape)(23) == (1, 2, 3)
    assert cl.make_identity_layout((5, 4)).zipped_divide((2, 2))((1, 1), (2, 1)) == (5, 3)


@quick
@given(swizzled(permutations()), layouts(most=2))
def test_a_swizzled_layout_goes_through_the_algebra(layout, tiler):
    assert layout.coalesce().values() == layout.flatten().values() == layout.values()
    assert layout.cosize() == max(layout.values()) + 1
    if composed := attempt(cl.composition, layout, tiler):
        assert composed.values() == [layout(index) for index in values(tiler)]
    if divided := attempt(cl.zipped_divide, layout, 2):
        assert set(layout.values()) <= set(divided.values())
    assert tiler.compose(layout).values() == [at(tiler, index) for index in layout.values()]


def test_swizzles_that_trip_other_implementations():
    layout = Swizzle(3, 4, 3).compose(L("(10,2):(2,1)"))
    assert layout(None, 0).values() == layout.slice((None, 0)).values() == list(range(0, 20, 2))
    assert [Swizzle(0, 4, 0)(offset) for offset in range(300)] == list(range(300))
    with pytest.raises(LayoutError, match="overlap"):
        Swizzle(3, 4, 2)


@pytest.mark.parametrize("text", ["0:1", "(0,4):(1,8)", "(4,0):(1,4)", "(2,(0,3)):(0,(0,5))"])
def test_an_extent_of_zero_is_an_empty_layout(text):
    empty = L(text)
    assert (empty.size(), empty.cosize(), empty.values(), empty.offsets().size) == (0, 0, [], 0)
    results = [empty.coalesce(), empty.filter(), empty.right_inverse(), empty.left_inverse(), empty.logical_divide(2)]
    results += [empty.logical_product(3), Layout(4).logical_product(empty), L("(3,5):(5,1)").compose(empty)]
    assert [result.size() for result in results] == [0] * len(results)
    assert empty.is_bijective() and empty.is_contiguous()
