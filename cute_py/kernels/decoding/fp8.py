"""An e4m3 cache as the operands of an f16 mma.sync.

ldmatrix moves 16 bits, so a lane gets neighbouring columns in pairs. That only reorders the columns of each 16:

    the MMA's index    0  1  2  3 ...  7    8  9  10  11 ... 15
    column of K and Q  0  1  4  5 ... 13    2  3   6   7 ... 15
    column of V        0  2  4  6 ... 14    1  3   5   7 ... 15
"""

from __future__ import annotations

import ctm_py as ctm
import cute_py as cute

from .cache import TensorT

_UNIT = 16
_EXPONENT = 0x7F800000  # of an f32
_LARGEST_QUERY = 2.0**14  # so that a row's largest lies below 2¹⁵
_LEAST_POWER = 2.0**-100


def _pairs(mma: cute.TiledMma, tile: cute.Tensor) -> cute.Fragment:
    """The bytes of a B operand of 16-bit pairs."""
    return mma.load_b(tile).load().recast(ctm.Float8E4M3)


def load_keys(mma: cute.TiledMma, keys: cute.Tensor, step: int) -> cute.Tensor:
    """32 columns of a tile, as B of two MMAs along K."""
    count = keys[:, 0].size
    by_word = _pairs(mma, keys.recast(ctm.Float16).local_tile((count, _UNIT), (0, step))).reshape((4, 2, count // 8))
    ordered = cute.Fragment([*by_word[None, 0, None], *by_word[None, 1, None]], ((2, 2), count // 8, 2))
    return cute.in_registers(ordered.to(ctm.Float16))


def load_values(mma: cute.TiledMma, values: cute.Tensor, step: int) -> cute.Tensor:
    """16 keys of a tile, as B of one MMA along K."""
    width = values[0, :].size
    pairs = values.recast(ctm.Float16).local_tile((_UNIT, width // 2), (step, 0)).T
    by_column = _pairs(mma, pairs).to(ctm.Float16).reshape((2, 4, width // _UNIT))
    ordered = [
        value for unit in ctm.static_range(width // _UNIT) for odd in (0, 1) for value in by_column[odd, None, unit]
    ]
    return cute.in_registers(cute.Fragment(ordered, ((2, 2), width // 8, 1)))


def in_order_of_values(row: TensorT) -> TensorT:
    """A row of the result, in the order of the accumulator's columns."""
    return row.compose(cute.Layout(((8, 2, row.size // _UNIT),), ((2, 1, _UNIT),))[0])


def convert_queries(queries: cute.TensorMut, factors: cute.TensorMut) -> cute.Tensor:
    """One warp turns 16 rows in shared memory into f16 in the order of K, and returns them as that.

    bf16 has the wider range, so each row is first divided by a power of two, which goes to `factors`.
    """
    (row, half), width, converted = divmod(ctm.warp.lane(), 2), queries[0, :].size // 2, queries.recast(ctm.Float16)
    own, factor = queries[row, :].local_tile(width, half).load(), ctm.Float32(1)
    if queries.dtype is ctm.BFloat16:
        own = own.to(ctm.Float32)
        largest = cute.warp_reduce(abs(own).reduce(ctm.math.fmax), ctm.math.fmax, width=2)
        factor = ctm.math.fmax((largest.bitcast(ctm.Int32) & _EXPONENT).bitcast(ctm.Float32), _LEAST_POWER)
        factor /= _LARGEST_QUERY
        own *= ctm.math.fast.reciprocal(factor)
    order = cute.Layout((2, 4, 2, width // _UNIT), (1, 4, 2, _UNIT))
    ordered = cute.Fragment([own[order(index)] for index in ctm.static_range(width)])
    converted[row, :].local_tile(width, half).store(ordered)
    if half == 0:
        factors[row] = factor
    return converted
