"""The 128 bytes of a tensor map: they survive a round trip, and they are the driver's own."""

import ctypes
import random

import numpy as np
import pytest

import cute_sim
from ctm_py.interop import driver
from cute_sim.tensor_maps import DRIVER_TYPES, TensorMapFields, decode, from_driver, replace

ADDRESS = 0x7F12_3456_7800
HOPPER_TYPES = range(13)  # the narrow types, and swizzles of wider atoms, need a Blackwell


def arguments(seed, types=HOPPER_TYPES, swizzles=range(4)):
    """Those of `from_driver` after the address, for a random map that is allowed. Every third is for im2col."""
    rng = random.Random(seed)
    is_im2col, data_type = seed % 3 == 0, rng.choice(types)
    rank = rng.randint(3 if is_im2col else 1, 5)
    bits = TensorMapFields(0, DRIVER_TYPES[data_type], (), (), ()).bits
    interleave = rng.choice((0, 0, 1, 2)) if rank >= 3 else 0
    swizzle = 1 if interleave == 2 else rng.choice(swizzles)
    shape = [rng.choice((1, rng.randint(2, 999), rng.randint(1, 2**31))) for _ in range(rank)]
    strides = [32 * rng.randrange(rng.choice((99, 2**35))) for _ in range(rank - 1)]
    row = 16 * rng.randint(1, 1 << min(swizzle or 3, 3))
    box = [row * 8 // (8 if "_p" in DRIVER_TYPES[data_type] else bits), *(rng.randint(1, 6) for _ in range(rank - 1))]
    if rank > 1 and seed % 5 == 0:
        box[1:] = rng.sample([rng.randint(200, 256), *[1] * (rank - 2)], rank - 1)
    steps = [rng.randint(1, 8) if seed % 2 else 1 for _ in range(rank)]
    corners = None
    if is_im2col:
        half = 1 << 16 // (rank - 2) - 1
        shape = [rng.randint(2 * half + 1, 2**20) for _ in range(rank)]
        box[1:] = [rng.randint(1, 1024)]
        corners = tuple(tuple(rng.randrange(-half, half) for _ in range(rank - 2)) for _ in range(2))
    if "_p" in DRIVER_TYPES[data_type]:  # padded rows come in whole runs of 128 values
        shape[0], box[0], interleave, swizzle = -(-shape[0] // 128) * 128, 128, 0, 3 * (swizzle % 2)
    fill = rng.randint(0, 1) if "f" in DRIVER_TYPES[data_type] else 0
    return data_type, shape, strides, box, steps, interleave, swizzle, fill, corners


def by_the_driver(address, data_type, shape, strides, box, steps, interleave, swizzle, fill, corners, promotion=0):
    api = driver.cuda()
    head = api.CUtensorMapDataType(data_type), len(shape), address
    extents = [api.cuuint64_t(each) for each in shape], [api.cuuint64_t(each) for each in strides or (16,)]
    tail = (
        [api.cuuint32_t(step) for step in steps],
        api.CUtensorMapInterleave(interleave),
        api.CUtensorMapSwizzle(swizzle),
        api.CUtensorMapL2promotion(promotion),
        api.CUtensorMapFloatOOBfill(fill),
    )
    if corners is None:
        status, made = api.cuTensorMapEncodeTiled(*head, *extents, [api.cuuint32_t(each) for each in box], *tail)
    else:
        status, made = api.cuTensorMapEncodeIm2col(*head, *extents, *map(list, corners), *box, *tail)
    return None if status else ctypes.string_at(made.getPtr(), 128)


def test_every_field_survives_its_bytes():
    for seed in range(300):
        fields = from_driver(ADDRESS, *arguments(seed, range(16), range(7)))
        assert len(fields.encode()) == 128 and decode(fields.encode()) == fields


def test_replacing_one_field_leaves_the_others():
    fields = TensorMapFields(ADDRESS, "bf16", (64, 9, 5), (128, 2048), (64, 8, 1), 128)
    assert decode(replace(fields.encode(), "global_dim", 77, 1)) == fields._replace(shape=(64, 77, 5))
    assert decode(replace(fields.encode(), "global_stride", 2**39, 0)) == fields._replace(strides=(2**39, 2048))
    assert decode(replace(fields.encode(), "elemtype", 11)) == fields._replace(type="tf32")


def test_an_array_is_encoded_from_its_fastest_axis_on():
    array = np.zeros((5, 9, 64), np.float16)
    assert decode(cute_sim.TensorMap(array, (1, 8, 32), 64).encode()) == TensorMapFields(
        array.ctypes.data, "f16", (64, 9, 5), (128, 1152), (32, 8, 1), 64
    )


ALLOWED = {"address": ADDRESS, "data_type": 6, "shape": (64, 9), "strides": (128,), "box": (32, 8)}
ALLOWED |= {"steps": (1, 1), "interleave": 0, "swizzle": 2, "fill": 0, "corners": None}
REFUSED = {
    "address must": {"address": ADDRESS + 8},
    "each extent": {"shape": (64, 0)},
    "strides must": {"strides": (136,)},
    "box must be within": {"box": (32, 257)},
    "element stride": {"steps": (1, 9)},
    "multiple of 16 bytes": {"box": (12, 8)},
    "longer than the swizzle": {"box": (64, 8)},
    "only floats": {"data_type": 1, "fill": 1},
}


@pytest.mark.parametrize("rule", REFUSED)
def test_a_map_that_the_driver_refuses_is_refused(rule):
    with pytest.raises(ValueError, match=rule):
        from_driver(*(ALLOWED | REFUSED[rule]).values())


@pytest.mark.gpu
def test_the_drivers_maps_decode_to_what_it_was_given():
    if driver.default_device().chip.number < 90:
        pytest.skip("this GPU has no TMA")
    with driver.default_device().current():
        for seed in range(3000):
            given = arguments(seed)
            raw = by_the_driver(ADDRESS, *given, promotion=seed // 7 % 4)
            assert raw is not None and decode(raw) == from_driver(ADDRESS, *given), given
        assert by_the_driver(*ALLOWED.values())
        assert [rule for rule, change in REFUSED.items() if by_the_driver(*(ALLOWED | change).values())] == []
