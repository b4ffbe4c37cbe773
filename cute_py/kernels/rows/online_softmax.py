"""A row's maximum and its sum of exponentials, in one pass."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

import ctm_py as ctm
import cute_py as cute

from .row import Row, RowTile

_LOWEST = float(np.finfo(np.float32).min)  # as a row's maximum it stands in for -inf, which would give exp(-inf + inf)
MaxAndSum = tuple[ctm.Scalar, ctm.Scalar]  # a maximum, and the sum of exp(x - maximum)
exp, fmax = ctm.math.fast.exp, ctm.math.fmax


def no_scores() -> MaxAndSum:
    return ctm.Float32(_LOWEST), ctm.Float32(0)


def add_scores(so_far: MaxAndSum, scores: cute.Fragment) -> MaxAndSum:
    row_max, row_sum = so_far
    new_max = fmax(row_max, scores.reduce(fmax))
    return new_max, row_sum * exp(row_max - new_max) + exp(scores - new_max).reduce(operator.add)


def merge(a: MaxAndSum, b: MaxAndSum) -> MaxAndSum:
    row_max = fmax(a[0], b[0])
    return row_max, a[1] * exp(a[0] - row_max) + b[1] * exp(b[0] - row_max)


def max_and_sum(row: Row, values: Callable[[RowTile], cute.Fragment]) -> MaxAndSum:
    """Of the whole row, in all of its threads. `values` must be -inf outside the row."""
    return row.reduce(row.fold(lambda so_far, tile: add_scores(so_far, values(tile)), no_scores()), merge)
