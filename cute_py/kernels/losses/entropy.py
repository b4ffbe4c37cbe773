"""`cross_entropy` and its backward. Each reads the logits once, and computes in f32."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Mapping
from typing import Any, Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from ..rows.launch import choose_kept, choose_read_once, float_output, with_axis_last, with_column
from ..rows.online_softmax import MaxAndSum, add_scores, max_and_sum, merge, no_scores
from ..rows.row import Row, RowConfig, RowTile, require_same_shape
from .targets import Targets, checked_label, checked_targets, loss_view

Statistics = tuple[MaxAndSum, ctm.Scalar]


def row_statistics(row: Row, logits: cute.Tensor, pivot: ctm.Number | None, wanted: ctm.Condition = True) -> Statistics:
    """In one pass: the row's `MaxAndSum`, and the sum of `logits - pivot` unless that is None."""
    values = row.keep(logits, outside=-math.inf)

    def add(so_far: Statistics, tile: RowTile) -> Statistics:
        scores, (exponentials, total) = values(tile), so_far
        if pivot is not None:
            total += cute.where(tile.inside, scores - pivot, 0).reduce(operator.add)
        return add_scores(exponentials, scores), total

    own: Statistics = no_scores(), ctm.Float32(0)
    if wanted:
        own = row.fold(add, own)
    return row.reduce(own, lambda a, b: (merge(a[0], b[0]), a[1] + b[1]))


@ctm.kernel
def cross_entropy_kernel(
    logits: cute.Tensor,
    target: cute.Tensor,
    losses: cute.TensorMut,
    ignore_index: ctm.Int64,
    smoothing: ctm.Float32,
    smoothed: ctm.Const[bool],
    config: ctm.Const[RowConfig],
) -> None:
    """`target` and `losses` have one column. An ignored row is not read."""
    for column in (target, losses):
        ctm.require_tensor(column, shape=(*logits.shape[:-1], 1))
    row = Row(config, logits.shape, lead=logits)
    label = row.of(target)[0]
    counts = checked_label(label, ignore_index, row.length)
    picked = ctm.Float32(row.of(logits)[label]) if counts else ctm.Float32(0)

    # Only differences of logits are added up, so that an offset which they share costs no precision.
    pivot = cute.where(ctm.math.isfinite(picked), picked, 0) if smoothed else None
    (row_max, row_sum), total = row_statistics(row, logits, pivot, wanted=counts)
    if row.is_leader:
        loss = (row_max - picked) + ctm.math.log(row_sum)
        if smoothed:
            loss -= smoothing * total / ctm.Float32(row.length)
        row.of(losses)[0] = cute.where(counts, loss, 0)


@ctm.kernel
def cross_entropy_backward_kernel(
    d_losses: cute.Tensor,
    logits: cute.Tensor,
    target: cute.Tensor,
    d_logits: cute.TensorMut,
    ignore_index: ctm.Int64,
    smoothing: ctm.Float32,
    config: ctm.Const[RowConfig],
    losses: cute.TensorMut | None = None,
    smoothed: ctm.Const[bool] = False,
) -> None:
    """(softmax(logits) - the smoothed one-hot target) * d_losses. The row stays on chip between its two passes.

    It can also give the `losses`, which must then know whether they are `smoothed`.
    """
    require_same_shape(logits, d_logits)
    for column in (target, d_losses, target if losses is None else losses):
        ctm.require_tensor(column, shape=(*logits.shape[:-1], 1))
    row = Row(config, logits.shape, lead=logits)
    values = row.keep(logits, outside=-math.inf)
    label, scale = row.of(target)[0], ctm.Float32(row.of(d_losses)[0])
    row_max, row_sum = max_and_sum(row, values)
    counts = checked_label(label, ignore_index, row.length)
    factor, floor = scale / row_sum, scale * ctm.math.fast.divide(smoothing, ctm.Float32(row.length))
    common = ctm.math.log(row_sum)  # the part of the loss that no label changes
    if smoothed:
        total = row.sum(lambda tile: cute.where(tile.inside, values(tile) - row_max, 0))
        common -= smoothing * total / ctm.Float32(row.length)

    def write(tile: RowTile) -> None:
        result = cute.apply(ctm.math.fma, ctm.math.fast.exp(values(tile) - row_max), factor, -floor)
        columns = tile.column_indices()
        own = columns.dtype(label)
        if columns[0] <= own <= columns[len(columns) - 1]:  # in one tile of the row
            result = cute.where(columns == own, result - scale * (1 - smoothing), result)
            if losses is not None and (is_label := tile.inside & (columns == own)).reduce(operator.or_):
                picked = cute.where(is_label, values(tile), 0).reduce(operator.add)
                row.of(losses)[0] = (1 - smoothing) * (row_max - picked) + common
        tile.store(row.of(d_logits), result)

    if counts:
        row.each(write)
    else:
        row.each(lambda tile: tile.store(row.of(d_logits), cute.full(tile.columns.shape, 0, ctm.Float32)))
        if losses is not None and row.is_leader:
            row.of(losses)[0] = 0


def _with_classes_last(view: ctm.ArrayView) -> ctm.ArrayView:
    return with_axis_last(view, min(len(view.shape) - 1, 1))


def _checked(
    logits: ctm.ArrayView, target: ctm.Array, ignore_index: int, reduction: str, label_smoothing: float
) -> Targets:
    *rows, classes = _with_classes_last(logits).shape
    if not classes:
        raise ctm.LaunchError(f"`logits` has the shape {logits.shape}, and so no classes")
    hint = ". As in torch, the classes are axis 1 of `logits`: flatten (batch, tokens, classes) first" * (len(rows) > 1)
    return checked_targets(target, tuple(rows), ignore_index, reduction, label_smoothing, hint)


@library.function(
    ops=[
        library.Op(
            "cross_entropy_backward(Tensor gradient, Tensor logits, Tensor target, SymInt ignore_index=-100, "
            'str reduction="mean", float label_smoothing=0.0) -> Tensor',
            lambda gradient, logits, *rest: logits.new_empty(logits.shape),
        )
    ]
)
def cross_entropy_backward(
    gradient: ctm.Array,
    logits: ctm.ArrayT,
    target: ctm.Array,
    ignore_index: int = -100,
    reduction: str = "mean",
    *,
    label_smoothing: float = 0.0,
    out: ctm.ArrayT | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """The gradient of `logits`, from that of `cross_entropy` with the same arguments. `out` may be `logits` itself."""
    scores = host.float_view(logits, "logits")
    targets = _checked(scores, target, ignore_index, reduction, label_smoothing)
    out, result = float_output(out, "out", scores)
    host.require_one_device(logits=scores, target=targets.labels, out=result)
    d_losses = targets.row_gradients(gradient, options)
    with host.written_safely(result, options, in_place=[scores], apart=[targets.labels, d_losses]) as written:
        scores, written, labels, d_losses = host.with_fewest_axes(
            *map(_with_classes_last, (scores, written)), *map(with_column, (targets.labels, d_losses))
        )
        config = choose_kept([scores], [written], options, compute_bound=True)
        cross_entropy_backward_kernel.launch(
            d_losses, scores, labels, written, targets.ignore_index, targets.smoothing, config, **options
        )
    return out


def _gradients(gradient: ctm.Array, arguments: Mapping[str, Any], needed: Collection[str]) -> dict[str, object]:
    given = {name: arguments[name] for name in ("logits", "target", "ignore_index", "reduction", "label_smoothing")}
    return {"logits": cross_entropy_backward(gradient, **given, **library.launch_options(arguments))}


def _fake(
    logits: Any, target: Any, ignored: int = 0, reduction: str = "mean", smoothing: float = 0, out_dtype: object = None
) -> object:
    return logits.new_empty(target.shape if reduction == "none" else (), dtype=out_dtype)


@library.function(
    backward=ctm.Backward(_gradients),
    ops=[
        library.Op(
            'cross_entropy(Tensor logits, Tensor target, SymInt ignore_index=-100, str reduction="mean", '
            "float label_smoothing=0.0, ScalarType? out_dtype=None) -> Tensor",
            _fake,
        )
    ],
)
def cross_entropy(
    logits: ctm.ArrayT,
    target: ctm.Array,
    ignore_index: int = -100,
    reduction: str = "mean",
    *,
    label_smoothing: float = 0.0,
    out: ctm.ArrayT | None = None,
    out_dtype: ctm.DTypeLike | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """-log(softmax(logits)[target]), as torch's: `logits` is (classes,), (rows, classes) or (rows, classes, ...).

    A row whose target is `ignore_index` has no loss and no gradient, and does not count towards the mean. Any other
    target outside the classes traps. The result has the type of `out`, else `out_dtype`, else that of `logits`.
    `options` are those of a launch.
    """
    scores = host.float_view(logits, "logits")
    targets = _checked(scores, target, ignore_index, reduction, label_smoothing)
    out, result = host.output(out, "out", targets.loss_shape, scores, out_dtype)
    host.require_one_device(logits=scores, target=targets.labels, out=loss_view(result, "out", targets.loss_shape))
    with host.written_safely(result, options, apart=[scores, targets.labels]) as loss:
        row_losses, smoothing = targets.row_losses(loss), targets.smoothing
        rows, labels, losses = host.with_fewest_axes(
            _with_classes_last(scores), with_column(targets.labels), with_column(row_losses)
        )
        cross_entropy_kernel.launch(
            rows, labels, losses, targets.ignore_index, smoothing, smoothing > 0, choose_read_once(rows), **options
        )
        targets.reduce(row_losses, loss, options)
    return out
