"""Random inputs and references, for `cute-build`."""

from __future__ import annotations

import numpy as np

import ctm_py as ctm
from cute_py.jobs import HostArray, Job, RandomInput, aligned, wide

from .entropy import cross_entropy, cross_entropy_backward
from .linear import linear_cross_entropy, linear_cross_entropy_backward


def _labels(rows: int, classes: int) -> HostArray:
    return aligned(np.random.default_rng(0).integers(0, classes, rows))


def _exact_lse(logits: HostArray) -> HostArray:
    return wide(np.logaddexp.reduce(wide(logits), -1))


def _exact_losses(logits: HostArray, labels: HostArray) -> HostArray:
    return wide(_exact_lse(logits) - wide(logits)[np.arange(len(labels)), labels])


def _exact_gradient(d_losses: HostArray, logits: HostArray, labels: HostArray) -> HostArray:
    probabilities = np.exp(wide(logits) - _exact_lse(logits)[:, None])
    return wide(wide(d_losses)[:, None] * (probabilities - (np.arange(logits.shape[1]) == labels[:, None])))


def cross_entropy_recipe(target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096) -> Job:
    """-log(softmax(logits)[target]) for each row of n classes"""
    logits, labels = RandomInput()((rows, n), dtype), _labels(rows, n)
    return Job.calling(cross_entropy, logits, labels, reduction="none").expecting(lambda: _exact_losses(logits, labels))


def cross_entropy_backward_recipe(target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096) -> Job:
    """the gradient of the logits, from that of each row's cross entropy over n classes"""
    random = RandomInput()
    gradient, logits, labels = random(rows, dtype), random((rows, n), dtype), _labels(rows, n)
    job = Job.calling(cross_entropy_backward, gradient, logits, labels, reduction="none")
    return job.expecting(lambda: _exact_gradient(gradient, logits, labels))


def _linear_problem(dtype: str, rows: int, hidden: int, n: int) -> tuple[HostArray, HostArray, HostArray]:
    random = RandomInput()
    x = random((rows, hidden), dtype)
    return x, aligned((wide(random((n, hidden), dtype)) / hidden**0.5).astype(x.dtype)), _labels(rows, n)


def linear_cross_entropy_recipe(
    target: ctm.Target, *, dtype: str = "bf16", rows: int = 24, hidden: int = 64, n: int = 512
) -> Job:
    """the cross entropy of each row of x @ weight.T, over n classes"""
    x, weight, labels = _linear_problem(dtype, rows, hidden, n)
    job = Job.calling(linear_cross_entropy, x, weight, labels, reduction="none")
    return job.expecting(lambda: _exact_losses(wide(x) @ wide(weight).T, labels))


def linear_cross_entropy_backward_recipe(
    target: ctm.Target, *, dtype: str = "bf16", rows: int = 24, hidden: int = 64, n: int = 256
) -> Job:
    """the gradients of x and weight, from that of each row's linear_cross_entropy"""
    (x, weight, labels), gradient = _linear_problem(dtype, rows, hidden, n), RandomInput()(rows, dtype)
    logits = wide(x) @ wide(weight).T
    d_logits, lse = _exact_gradient(gradient, logits, labels), aligned(_exact_lse(logits).astype(np.float32))
    job = Job.calling(linear_cross_entropy_backward, gradient, x, weight, labels, lse, reduction="none")
    return job.expecting(lambda: (d_logits @ wide(weight), d_logits.T @ wide(x)))
