"""Every floating-point MMA of Hopper, on data whose sums are not exact."""

import functools

import ml_dtypes
import numpy as np
from sim.collective_cases import DTYPES
from sim.harness import Kernel, copy_words, load_rows, registers, store_rows

THREADS = 512


def _normal(random, count, info, is_accumulator):
    return random.standard_normal(count)


def _spread(random, count, info, is_accumulator):
    """Exponents far enough apart that alignment drops whole terms."""
    return random.standard_normal(count) * 2.0 ** random.randint(-6, 4, count) * (random.rand(count) < 0.8)


def _tiny(random, count, info, is_accumulator):
    """Subnormal operands, and subnormal results."""
    low = np.log2(float(info.smallest_subnormal))
    centres = [low + 2] if is_accumulator else [low + 2, low // 2, low // 2]
    exponents = random.choice(centres, count) + random.randint(-3, 6, count)
    return random.standard_normal(count) * 2.0**exponents * (random.rand(count) < 0.4)


def _huge(random, count, info, is_accumulator):
    """Sums that overflow, and products that overflow and cancel."""
    return random.uniform(-1, 1, count) * (float(info.max) if is_accumulator else 0.9 * float(info.max) ** 0.5)


def _zeros(random, count, info, is_accumulator):
    """Zeros of either sign, beside large and small numbers."""
    values = [-0.0, 0.0, float(info.max) / 2, float(info.smallest_subnormal), -1.5, 1.0]
    return random.choice(values, count, p=[0.6, 0.2, 0.03, 0.07, 0.05, 0.05])


def _negative_zeros(random, count, info, is_accumulator):
    """The last half has the other sign, so that some sums have only -0 for terms."""
    return np.where((np.arange(count) < count // 2) | is_accumulator, -0.0, 0.0)


def _specials(random, count, info, is_accumulator):
    special = random.choice([np.inf, -np.inf, np.nan, 0.0], count, p=[0.2, 0.2, 0.05, 0.55])
    return np.where(random.rand(count) < (0.3 if is_accumulator else 0.04), special, random.standard_normal(count))


DATA = {
    each.__name__[1:].replace("_", " "): each
    for each in (_normal, _spread, _tiny, _huge, _zeros, _negative_zeros, _specials)
}


def values(data, name, words, seed, is_accumulator=False):
    dtype = np.dtype(DTYPES[name])
    count, random = 4 * words // dtype.itemsize, np.random.RandomState(seed)
    with np.errstate(all="ignore"):
        return DATA[data](random, count, ml_dtypes.finfo(dtype), is_accumulator).astype(dtype).view(np.uint32)


def mma(k, sums, a_type, b_type, data):
    b = k * np.dtype(DTYPES[a_type]).itemsize // 16
    a, c = 2 * b, 2 if sums == "f16" else 4
    operands = values(data, a_type, THREADS * a, 0), values(data, b_type, THREADS * b, 1)
    body = f"""{load_rows(0, 0, a + b, THREADS)} {load_rows(1, 20, c, THREADS)}
        mma.sync.aligned.m16n8k{k}.row.col.{sums}.{a_type}.{b_type}.{sums}
        {registers(20, c)}, {registers(0, a)}, {registers(a, b)}, {registers(20, c)}; {store_rows(1, 20, c, THREADS)}"""
    return Kernel(body, [np.concatenate(operands), values(data, sums, THREADS * c, 2, True)], THREADS)


def wgmma(sums, a_type, b_type, data, accumulates=1, sign=1):
    k, count = 32 // np.dtype(DTYPES[a_type]).itemsize, 16 if sums == "f16" else 32
    operands = values(data, a_type, 512, 0), values(data, b_type, 512, 1)
    body = f"""{copy_words(0, 4096, 128, True)} {load_rows(1, 20, count, 128)}
        shr.u32 %r9, %s, 4; cvt.u64.u32 %d0, %r9; or.b64 %d0, %d0, {128 >> 4 << 16 | 256 >> 4 << 32:#x};
        add.u64 %d1, %d0, 128; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n64k{k}.{sums}.{a_type}.{b_type} {registers(20, count)},
            %d0, %d1, {accumulates}, 1, {sign}{", 0, 0" * (k == 16)};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {store_rows(1, 20, count, 128)}"""
    return Kernel(body, [np.concatenate(operands), values(data, sums, 128 * count, 2, True)], 128)


_WIDE = [("f32", "f16", "f16"), ("f16", "f16", "f16"), ("f32", "bf16", "bf16")]
_TF32 = ("f32", "tf32", "tf32")
_FP8 = [(sums, *inputs) for sums in ("f32", "f16") for inputs in (("e4m3", "e4m3"), ("e5m2", "e5m2"), ("e4m3", "e5m2"))]
_MMAS = [(k, *types) for k in (8, 16) for types in _WIDE] + [(4, *_TF32), (8, *_TF32)]
_MMAS += [(k, *types) for k in (16, 32) for types in _FP8]

# Each takes the name of its data.
FORMS = {f"mma k{' '.join(map(str, form))}": functools.partial(mma, *form) for form in _MMAS}
FORMS |= {f"wgmma {' '.join(types)}": functools.partial(wgmma, *types) for types in (*_WIDE, _TF32, *_FP8)}
FORMS["wgmma with no accumulator, negated"] = functools.partial(wgmma, *_WIDE[2], accumulates=0, sign=-1)
