"""What the losses share: their targets, and the mean or the sum over the rows that count."""

from __future__ import annotations

import numbers
from typing import NamedTuple

import ctm_py as ctm
import cute_py as cute
from cute_py import host

_REDUCTIONS = ("mean", "sum", "none")
_THREADS = 1024


def checked_label(label: ctm.Scalar, ignore_index: ctm.Scalar, classes: ctm.Index) -> ctm.Condition:
    """Whether the row counts."""
    counts = label != ignore_index
    assert not counts or 0 <= label < classes, "a `target` is neither a class of the logits nor `ignore_index`"
    return counts


@ctm.kernel(block=_THREADS)
def total_kernel(values: cute.Tensor, target: cute.Tensor | None, out: cute.TensorMut, ignore_index: ctm.Int64) -> None:
    """The sum of `values`, divided by the number of targets that count if there is `target`. It is one block."""
    ctm.launch_with(grid=1)
    cute.follow_previous_kernel()
    total, count = ctm.Float32(0), ctm.Int64(0)
    for index in ctm.runtime_range(ctm.thread.index(), values.size, _THREADS, unroll=4):
        total += values.T[index]
    total = cute.block_reduce(total)
    if target is not None:
        for index in ctm.runtime_range(ctm.thread.index(), target.size, _THREADS, unroll=4):
            count += ctm.Int64(target.T[index] != ignore_index)
        total /= ctm.Float32(cute.block_reduce(count))
    if ctm.thread.index() == 0:
        out[0] = total


def _flat(view: ctm.ArrayView) -> ctm.ArrayView:
    return host.with_fewest_axes(view, whole=0)[0]


class Targets(NamedTuple):
    """A class for each row, and how the rows' losses are combined."""

    labels: ctm.ArrayView
    ignore_index: int
    reduction: str
    smoothing: float

    @property
    def loss_shape(self) -> tuple[int, ...]:
        return self.labels.shape if self.reduction == "none" else ()

    def row_losses(self, loss: ctm.ArrayView) -> ctm.ArrayView:
        """Where a kernel should leave them, for `reduce`."""
        return loss if self.reduction == "none" else host.scratch(self.labels.shape, ctm.Float32, like=loss)

    def reduce(self, row_losses: ctm.ArrayView, loss: ctm.ArrayView, options: ctm.LaunchOptions) -> None:
        if self.reduction != "none":
            counted = _flat(self.labels) if self.reduction == "mean" else None
            total_kernel.launch(_flat(row_losses), counted, _flat(loss), self.ignore_index, **options)

    def row_gradients(self, gradient: ctm.Array, options: ctm.LaunchOptions) -> ctm.ArrayView:
        """Those of the rows' losses, from that of the loss."""
        view = loss_view(gradient, "gradient", self.loss_shape)
        host.require_one_device(target=self.labels, gradient=view)
        if self.reduction == "mean":
            whole, view = view, host.scratch((), ctm.Float32, like=view)
            self.reduce(whole, view, options)
        return view.broadcast_to(self.labels.shape)


def loss_view(array: ctm.Array, name: str, shape: tuple[int, ...]) -> ctm.ArrayView:
    """As `host.float_view`, but it may have no axis."""
    view = ctm.as_array_view(array, name)
    if view.shape != shape:
        raise ctm.LaunchError(f"`{name}` has the shape {view.shape}, but must have {shape}")
    host.float_view(view.with_layout((1,), (1,)), name)
    return view


def checked_targets(
    target: ctm.Array, shape: tuple[int, ...], ignore_index: int, reduction: str, label_smoothing: float, hint: str = ""
) -> Targets:
    labels = ctm.as_array_view(target, "target")
    if labels.dtype not in (ctm.Int32, ctm.Int64):
        raise ctm.LaunchError(f"`target` holds {labels.dtype.short_name}, but must hold class indices in i32 or i64")
    if labels.shape != shape:
        raise ctm.LaunchError(f"`target` has the shape {labels.shape}, but must have {shape}{hint}")
    if not isinstance(ignore_index, numbers.Integral) or not ctm.Int64.min <= int(ignore_index) <= ctm.Int64.max:
        raise ctm.LaunchError(f"`ignore_index` must be a whole number of 64 bits, not {ignore_index!r}")
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ctm.LaunchError(f'`reduction` is "mean", "sum" or "none", not {reduction!r}')
    if not isinstance(label_smoothing, numbers.Real) or not 0 <= float(label_smoothing) <= 1:
        raise ctm.LaunchError(f"`label_smoothing` must be a number from 0 to 1, not {label_smoothing!r}")
    return Targets(labels, int(ignore_index), reduction, float(label_smoothing))
