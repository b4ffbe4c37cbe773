"""What every attention kernel does between its two products: it scales, modifies and masks scores, and weighs them.

A softmax over all keys is taken one tile of keys at a time. Each row keeps a `shift`, its largest score so far, and
the `total` of its weights 2^(score - shift). When the shift grows, what was summed before is corrected:

    scores (base 2)   shift   weights      correction   total
    1 3               3       1/4 1        0            5/4
    4 2               4       1   1/4      1/2          5/8 + 5/4
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

import ctm_py as ctm
import cute_py as cute

LOG2_E = math.log2(math.e)
MOST_SLACK = 14  # a weight of 2 to this power still fits f16
_LOWEST = float(np.finfo(np.float32).min)  # finite, so that a row of masked scores gets no ∞ - ∞


class RowHolder(Protocol):
    """How threads hold a tile of scores. A `cute.TiledMma` is one."""

    def per_row(self, rows: int, value: Any) -> cute.Fragment: ...

    def coordinates(self, shape: tuple[int, int]) -> tuple[cute.Fragment, ...]: ...

    def reduce_rows(self, values: cute.Fragment, function: Any = ..., *, partial: bool = ...) -> cute.Fragment: ...


class OnlineSoftmax:
    """For a tile of so many rows. A shift moves only when a score exceeds it by more than `slack`, in base 2."""

    def __init__(self, holder: RowHolder, rows: int, slack: float = 0) -> None:
        self.holder, self.slack = holder, slack
        self.shift, self.total = holder.per_row(rows, _LOWEST), holder.per_row(rows, 0.0)

    def weigh(self, scores: cute.Fragment, factor: Any = 1) -> tuple[cute.Fragment, cute.Fragment]:
        """The weights of scores that a positive `factor` brings to base 2, and each row's correction of older sums."""
        scaled = scores * factor  # rounded before the shift is taken off, so that a huge score still gets the weight 1
        largest = self.holder.reduce_rows(scaled, ctm.math.fmax)
        if self.slack:
            shift = cute.where(largest > self.shift + self.slack, largest, self.shift)
        else:
            shift = ctm.math.fmax(largest, self.shift)
        correction = ctm.math.fast.exp2(self.shift - shift)
        weights = ctm.math.fast.exp2(scaled - shift)
        self.total = ctm.math.fma(self.total, correction, self.holder.reduce_rows(weights, partial=True))
        self.shift = shift
        return weights, correction

    def weigh_settled(self, scores: cute.Fragment, factor: Any = 1) -> tuple[cute.Fragment, cute.Fragment]:
        """The same, for a later tile. It is faster, but holds the scores and the weights in registers at once.

        By now the shifts seldom move, so it looks for the largest scores only if some weight comes out too large.
        """
        weights = ctm.math.fast.exp2(ctm.math.fma(scores, factor, -self.shift))
        part, correction = self.holder.reduce_rows(weights, partial=True), cute.full(self.shift.shape, 1.0)
        if ctm.warp.any(any(part > 2.0**MOST_SLACK)):
            weights, correction = self.weigh(scores, factor)
        else:
            self.total += part
        return weights, correction

    def finish(self) -> tuple[cute.Fragment, cute.Fragment]:
        """What each row's sums are multiplied by, and its natural log-sum-exp. With no key they are 0 and -∞."""
        total = self.holder.reduce_rows(self.total)
        log_sum = (self.shift + ctm.math.fast.log2(total)) * math.log(2)
        return cute.where(total == 0, 0.0, ctm.math.fast.reciprocal(total)), log_sum


def correct(sums: cute.TensorMut, correction: cute.Fragment) -> None:
    """Multiplies each row of the sums by its correction, unless no row of this warp has any."""
    if ctm.warp.any(any(correction != 1)):
        sums.store(sums.load() * correction)


@dataclass(frozen=True)
class Scoring:
    """A kernel's argument that says how q · k becomes a score, and how far from its own position a query sees.

    A score is `modify(scale * q · k, batch, head, query, key, *inputs)`. Without `modify` the scale must be positive.
    A causal query sees 0 `ahead`, and None is no limit.
    """

    scale: ctm.Float32
    behind: ctm.Int32 | None = None
    ahead: ctm.Int32 | None = None
    modify: Callable[..., Any] | None = None
    inputs: tuple[cute.Tensor, ...] = ()

    def in_base_two(self, products: cute.Fragment, *place: Any) -> tuple[cute.Fragment, Any]:
        """Scores and their factor, for `OnlineSoftmax.weigh`. `place` is (batch, head, queries, keys)."""
        if self.modify is None:
            return products, self.scale * LOG2_E
        scores = cute.apply(self.modify, products * self.scale, *place, *self.inputs)
        return scores.to(ctm.Float32) * LOG2_E, 1.0


class KeyMask:
    """Which keys each query sees. The last query has the position of the last key, and the others come before it."""

    def __init__(self, scoring: Scoring, queries: Any, keys: Any) -> None:
        self.behind, self.ahead, self.keys, self.offset = scoring.behind, scoring.ahead, keys, keys - queries

    def start(self, query: Any) -> Any:
        """The first key that it sees."""
        return 0 if self.behind is None else ctm.math.maximum(query + (self.offset - self.behind), 0)

    def stop(self, query: Any) -> Any:
        """One past the last."""
        return self.keys if self.ahead is None else ctm.math.minimum(query + (self.offset + self.ahead + 1), self.keys)

    def key_tiles(self, first_query: Any, queries: int, width: int) -> tuple[Any, Any]:
        """The first and the last tile of `width` keys that a run of queries sees. There is always one."""
        last = max(self.stop(first_query + queries - 1) - 1, 0) // width
        return min(self.start(first_query) // width, last), last

    def hides_any(self, first_query: Any, queries: int, first_key: Any, keys: int) -> Any:
        hides_late = self.stop(first_query) < first_key + keys
        return hides_late if self.behind is None else hides_late | (self.start(first_query + queries - 1) > first_key)

    def apply(self, scores: cute.Fragment, queries: cute.Fragment, keys: cute.Fragment) -> cute.Fragment:
        """-∞ for each score that is hidden."""
        steps = keys - keys[0]  # constants, so that each score takes one comparison for each limit
        seen = steps < self.stop(queries) - keys[0]
        if self.behind is not None:
            seen &= steps >= self.start(queries) - keys[0]
        masked: cute.Fragment = cute.where(seen, scores, -math.inf)
        return masked
