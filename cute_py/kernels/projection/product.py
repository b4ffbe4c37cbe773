"""What a CTA of either projection does: it multiplies a few whole rows of weights by every token.

The rows go into registers, all at once. If they are constant, that happens before the wait for the previous kernel.
CTAs are small, so those of one kernel take the places that the last ones of the kernel before it leave, and memory
stays busy from one to the other:

    first kernel     load load load load ... load  multiply
    second kernel                              load load  (wait)  multiply load load ...

What follows the wait is latency, so the dot products are MMAs, on the vectors just as they were loaded. A quad (four
neighbouring lanes) holds the rows q and q + 8 of mma.sync's A, and the column q of its B. With two rows of weights in A
and a token in B, the quad's own two dot products are at (q, q) and (q + 8, q) of the accumulator. The rest is not used.

RMSNorm needs no pass of its own, since rmsnorm(x, g) · w = ((x g) · w) / rms(x).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import ctm_py as ctm
import cute_py as cute

VECTOR = cute.vector_size(ctm.Float16)
MOST_TOKENS = 4
_QUAD = 4
_PADDING = 4  # floats after the quads' sums of one row, against bank conflicts


@dataclass(frozen=True)
class ProjectionConfig:
    """A CTA of `threads` threads takes `rows` rows of weights, and each thread `vectors` vectors of each row."""

    rows: int
    threads: int
    vectors: int

    def __post_init__(self) -> None:
        if self.rows not in (2, 4, 8, 16) or self.threads not in range(32, 1025, 32) or self.vectors < 1:
            raise ctm.LaunchError(f"a projection needs 2, 4, 8 or 16 rows, whole warps and 1 or more vectors: {self}")


class RowProducts:
    """Making it loads the rows and waits for the previous kernel. Then call `multiply` once, and `result`."""

    def __init__(
        self, rows: Sequence[cute.Tensor], norm: cute.Tensor | None, constant: bool, config: ProjectionConfig
    ) -> None:
        self.depth, self.config = rows[0].size, config
        vectors, threads = ctm.on_host(ctm.Int32(self.depth) // VECTOR), config.threads
        fits = (vectors > (config.vectors - 1) * threads) & (vectors <= config.vectors * threads)
        ctm.require(fits, f"{threads} threads with {config.vectors} vectors each do not fit a row of the weights")
        ctm.launch_with(block=threads)
        *whole, last = (ctm.thread.index() + step * threads for step in ctm.static_range(config.vectors))
        # Threads beyond the end of a row read its last vector again, so that no load is in a branch.
        self.places, self.has_last = [*whole, min(last, vectors - 1)], last < vectors

        if not constant:
            cute.follow_previous_kernel()
        self.weights = [[cute.load_streaming(vector) for vector in self._own_vectors(row)] for row in rows]
        self.gains = None if norm is None else [vector.load() for vector in self._own_vectors(norm)]
        if constant:
            cute.follow_previous_kernel()

    def _own_vectors(self, row: cute.Tensor) -> list[cute.Tensor]:
        return [row.local_tile(VECTOR, place) for place in self.places]

    def multiply(self, x: cute.Tensor, tokens: int) -> None:
        """By each row of `x`. It leaves every quad's sums in shared memory, with the sum of squares last."""
        inputs = [[vector.load() for vector in self._own_vectors(x[token, :])] for token in ctm.static_range(tokens)]
        quads, count = self.config.threads // _QUAD, self.config.rows + (self.gains is not None)
        self.sums = cute.shared_tensor(ctm.Float32, cute.Layout((quads + _PADDING, count, tokens)))
        quad, member = divmod(ctm.thread.index(), _QUAD)
        for token, (*whole, last) in enumerate(inputs):
            sums = self._quad_sums([*whole, cute.where(self.has_last, last.recast(ctm.Uint32), 0).recast(x.dtype)])
            if member == quad % 8 // 2:  # the lane that holds the diagonal
                self.sums[quad, :, token] = cute.Fragment(sums)
        ctm.block.sync()

    def _quad_sums(self, x: list[cute.Fragment]) -> list[ctm.Scalar]:
        if self.gains is None:
            return _quad_dots(self.weights, x)
        scaled, scale = _times_gains(x, self.gains)
        return [*(dot * scale for dot in _quad_dots(self.weights, scaled)), _quad_dots([x, x], x)[0]]

    def result(self, row: ctm.Index, token: ctm.Index, eps: ctm.Number) -> ctm.Scalar:
        """The product of one of the rows and one token. Any thread may ask."""

        def total(row: ctm.Index) -> ctm.Scalar:
            return self.sums[:, row, token].local_tile(self.config.threads // _QUAD, 0).load().sum()

        if self.gains is None:
            return total(row)
        return total(row) * ctm.math.fast.rsqrt(total(self.config.rows) / ctm.Float32(self.depth) + eps)


def _quad_dots(rows: Sequence[Sequence[cute.Fragment]], x: Sequence[cute.Fragment]) -> list[ctm.Scalar]:
    """Of an even number of rows with `x`, over the vectors of this quad. One lane of the quad gets them."""
    mma = cute.TiledMma(cute.MmaSyncAtom(x[0].dtype))
    acc = mma.accumulator((8 * len(rows), 8), initial=0)
    for step, vector in enumerate(x):
        # A vector is (2 elements of a register, 2 registers of an MMA, 2 MMAs along K).
        a = cute.Fragment([value for row in rows for value in row[step]], (2, 2, 2, 2, len(rows) // 2))
        a_registers = cute.in_registers(a).select(0, 3, 1, 4, 2).group_modes(0, 3)
        b_registers = cute.in_registers(vector.reshape((2, 2, 1, 2))).group_modes(0, 2)
        cute.gemm(mma, acc, a_registers, b_registers)
    columns, is_even = acc.load().reshape((2, len(rows))), ctm.thread.index() // _QUAD % 2 == 0
    return [ctm.where(is_even, columns[0, row], columns[1, row]) for row in ctm.static_range(len(rows))]


def _times_gains(
    x: Sequence[cute.Fragment], gains: Sequence[cute.Fragment]
) -> tuple[list[cute.Fragment], ctm.Scalar | float]:
    """In the type of `x`, and their divisor. A product need not fit f16, so there the quad's largest becomes 1."""
    dtype = x[0].dtype
    if dtype is ctm.BFloat16:
        return [(vector * gain).to(dtype) for vector, gain in zip(x, gains, strict=True)], 1.0
    products = [vector.to(ctm.Float32) * gain.to(ctm.Float32) for vector, gain in zip(x, gains, strict=True)]
    largest = cute.Fragment([abs(product).max() for product in products]).max()
    scale = ctm.math.fmax(cute.warp_reduce(largest, ctm.math.fmax, _QUAD), 1e-30)
    return [(product * ctm.math.fast.reciprocal(scale)).to(dtype) for product in products], scale
