"""The gradients of the tensors that a score function reads, such as a learned bias.

The function runs twice more for each score. First it is differentiated by a 0 that is added to each value it reads.
Then each read adds its term to the same place of the tensor's gradient, atomically.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ctm_py as ctm
import cute_py as cute

from .softmax import Scoring

MOST_READS = 4  # of learned inputs, for one score

_OnRead = Callable[[int, Any, ctm.Scalar], ctm.Scalar]  # of the input's position, the coordinate and the value


class _Watched:
    """In place of a learned input."""

    def __init__(self, tensor: cute.Tensor, position: int, on_read: _OnRead) -> None:
        self._tensor, self._position, self._on_read = tensor, position, on_read
        self.shape, self.size, self.rank, self.dtype = tensor.shape, tensor.size, tensor.rank, tensor.dtype

    def _refusal(self) -> ctm.KernelError:
        return ctm.KernelError(
            f"`score_inputs[{self._position}]` has a gradient only if it is read one element at a time",
            remedy="Index all its axes at once, as in bias[head, query, key].",
        )

    def __getitem__(self, coordinate: Any) -> ctm.Scalar:
        value = self._tensor[coordinate]
        if not isinstance(value, ctm.Scalar):
            raise self._refusal()
        return self._on_read(self._position, coordinate, value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else self._refusal()


class _Run:
    """A thread's terms for one element, while they follow each other. All of a head's may be for the same one."""

    def __init__(self, sums: cute.TensorMut) -> None:
        self.sums, self.offset, self.total = sums, ctm.Int64(0), ctm.Float32(0)

    def add(self, coordinate: Any, term: ctm.Number) -> None:
        offset = ctm.Int64(self.sums.layout(coordinate))
        if offset != self.offset:
            self.flush()
        self.offset, self.total = offset, ctm.Float32(self.total + term)

    def flush(self) -> None:
        if self.total != 0:
            ctm.atomic.add(self.sums.pointer, self.offset, self.total)
        self.total = ctm.Float32(0)


def _nth(values: Sequence[ctm.Scalar], count: ctm.Index) -> ctm.Scalar:
    if isinstance(count, ctm.Scalar):
        assert count < MOST_READS, f"a score may read learned `score_inputs` at most {MOST_READS} times"
    elif count >= MOST_READS:
        raise ctm.KernelError(f"a score may read learned `score_inputs` at most {MOST_READS} times")
    chosen = values[0]
    for at in ctm.static_range(1, MOST_READS):
        chosen = ctm.where(count == at, values[at], chosen)
    return chosen


class InputGradients:
    """`sums` has zeros in f32 for each of the score function's inputs that is learned, and None for the others."""

    def __init__(self, scoring: Scoring, sums: Sequence[cute.TensorMut | None]) -> None:
        self.scoring, self.runs = scoring, {at: _Run(own) for at, own in enumerate(sums) if own is not None}
        for at, run in self.runs.items():
            ctm.require_tensor(run.sums, shape=scoring.inputs[at].shape)

    def _score(self, on_read: _OnRead, *arguments: object) -> ctm.Number:
        assert self.scoring.modify is not None
        inputs = [_Watched(own, at, on_read) if at in self.runs else own for at, own in enumerate(self.scoring.inputs)]
        return self.scoring.modify(*arguments, *inputs)

    def _slopes(self, *arguments: object) -> Sequence[ctm.Scalar]:
        """By the first value that is read, the second, and so on."""

        def nudged(*zeros: ctm.Scalar) -> ctm.Number:
            count = 0

            def nudge(position: int, coordinate: Any, value: ctm.Scalar) -> ctm.Scalar:
                nonlocal count
                zero, count = _nth(zeros, count), count + 1
                return (value + zero).to(value.dtype)

            return ctm.Float32(self._score(nudge, *arguments))

        slopes: Sequence[ctm.Scalar] = ctm.grad(nudged, tuple(ctm.static_range(MOST_READS)))(*[0.0] * MOST_READS)
        return slopes

    def _add_one(self, d_score: ctm.Scalar, *arguments: object) -> ctm.Scalar:
        slopes, count = self._slopes(*arguments), 0

        def add(position: int, coordinate: Any, value: ctm.Scalar) -> ctm.Scalar:
            nonlocal count
            self.runs[position].add(coordinate, d_score * _nth(slopes, count))
            count += 1
            return value

        if d_score != 0:  # a hidden score's slope may be NaN
            self._score(add, *arguments)
        return d_score

    def add(self, d_scores: cute.Fragment, products: cute.Fragment, *place: cute.Fragment | ctm.Index) -> None:
        """From the gradient of a tile of modified scores, and its q · k. `place` is (batch, head, queries, keys)."""
        cute.apply(self._add_one, d_scores, products * self.scoring.scale, *place)

    def finish(self) -> None:
        for run in self.runs.values():
            run.flush()
