"""Small random layouts, and a model of their values that shares no code with the package."""

import math

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from cute_layout import ComposedLayout, Layout, LayoutError, Swizzle

quick = settings(
    max_examples=120, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, tuple) else [value]


def at(layout, index):
    """An index past the end runs on along the last leaf."""
    *inner, (_, last_stride) = zip(flat(layout.shape), flat(layout.stride), strict=True)
    offset = 0
    for extent, stride in inner:
        index, digit = divmod(index, extent)
        offset += digit * stride
    return offset + index * last_stride


def values(layout):
    return [at(layout, index) for index in range(math.prod(flat(layout.shape)))]


def attempt(operation, *arguments):
    """None if it is refused."""
    try:
        return operation(*arguments)
    except LayoutError:
        return None


def _nested(rng, modes):
    if len(modes) == 1 and rng.random() < 0.8:
        return Layout(*modes[0])
    if len(modes) > 2 and rng.random() < 0.5:
        cut = rng.randrange(len(modes) - 1)
        modes = [*modes[:cut], tuple(zip(*modes[cut : cut + 2], strict=True)), *modes[cut + 2 :]]
    return Layout(*zip(*modes, strict=True))


def _extents(rng, most):
    return [rng.choice([1, 2, 2, 2, 3, 4, 4, 5, 6, 8]) for _ in range(rng.randint(1, most))]


def random_layout(rng, most=3, negative=False):
    strides = [0, 1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 16, 24] + [-1, -2, -8] * negative
    return _nested(rng, [(extent, rng.choice(strides)) for extent in _extents(rng, most)])


def random_permutation(rng, most=3, gaps=False):
    """Compact in a random order; with `gaps`, spread out so that a complement fills the spaces exactly."""
    extents, modes, reach = _extents(rng, most), [], 1
    for extent in extents:
        reach *= rng.choice([1, 1, 2, 3]) if gaps else 1
        modes.append((extent, reach))
        reach *= extent
    rng.shuffle(modes)
    return _nested(rng, modes)


# Drawing a seed, not each integer, makes an example several times cheaper.
generators = st.randoms(use_true_random=True)


def layouts(**options):
    return generators.map(lambda rng: random_layout(rng, **options))


def permutations(**options):
    return generators.map(lambda rng: random_permutation(rng, **options))


def swizzled(outers):
    swizzles = st.sampled_from([(0, 4, 0), (1, 0, 1), (2, 1, 2), (1, 2, 3), (3, 0, 3), (2, 0, -2), (1, 1, -3)])
    return st.builds(
        ComposedLayout, swizzles.map(lambda numbers: Swizzle(*numbers)), st.sampled_from([0, 0, 3, 8]), outers
    )


plain_layouts = layouts(negative=True) | permutations() | permutations(gaps=True)
any_layouts = plain_layouts | swizzled(plain_layouts)
