"""The backward of `moe_experts`. The forward pass keeps nothing, so the sort and the first GEMM are done again.

A weight's gradient is ⟨dy, h @ downᵀ⟩ = ⟨dy @ down, h⟩, so the second GEMM's result is never needed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from .arguments import checked_layer
from .formats import Plain
from .launch import multiply_along_k, multiply_groups
from .matrices import as_rows
from .permutation import combine_kernel, sort_by_expert

GRADIENTS = ("x", "weights", "gate_up", "down")
_THREADS, _WARP = 256, ctm.warp.SIZE


@ctm.kernel(block=_THREADS)
def activation_backward_kernel(
    gate_up: cute.TensorMut,
    hidden: cute.TensorMut,
    places: cute.Tensor,
    weights: cute.Tensor,
    d_weights: cute.TensorMut,
) -> None:
    """A warp takes a pair. `gate_up` becomes its gradient, and `hidden`, from dy @ down, the weighted activation."""
    vector = cute.vector_size(hidden.dtype)
    ctm.require(hidden.shape[1] % vector == 0, f"the width must be a multiple of {vector}")
    ctm.require_tensor(gate_up, shape=(hidden.shape[0], 2 * hidden.shape[1]))
    ctm.launch_with(grid=cute.ceil_div(places.size, _THREADS // _WARP))
    pair, vectors = ctm.block.index() * (_THREADS // _WARP) + ctm.warp.index(), hidden.shape[1] // vector
    cute.follow_previous_kernel()
    if pair < places.size:
        at = divmod(pair, max(places.shape[1], 1))
        row, weight, total = places[at], ctm.Float32(weights[at]), ctm.Float32(0)
        for column in range(ctm.warp.lane(), vectors, _WARP):
            gates, ups = (gate_up[row, :].local_tile(vector, column + half * vectors) for half in (0, 1))
            own = hidden[row, :].local_tile(vector, column)
            gate, up, incoming = (part.load().to(ctm.Float32) for part in (gates, ups, own))
            sigmoid = ctm.math.fast.reciprocal(1 + ctm.math.fast.exp(-gate))
            activated = gate * sigmoid
            total += (incoming * activated * up).sum()
            gates.store(weight * incoming * up * (sigmoid + activated * (1 - sigmoid)))
            ups.store(weight * incoming * activated)
            own.store(weight * activated * up)
        total = cute.warp_reduce(total)
        if ctm.warp.lane() == 0:
            d_weights[at] = d_weights.dtype(total)


def _fake(
    gradient: object, x: Any, indices: object, weights: Any, gate_up: Any, down: Any, wanted: list[int]
) -> object:
    likes = x, weights, gate_up, down
    return [likes[at].new_empty(likes[at].shape) for at in wanted]


_OP = library.Op(
    "moe_experts_backward(Tensor gradient, Tensor x, Tensor indices, Tensor weights, Tensor gate_up, Tensor down, "
    "SymInt[] wanted) -> Tensor[]",
    _fake,
)


@library.function(needs=["tma"], ops=[_OP])
def moe_experts_backward(
    gradient: ctm.Array,
    x: ctm.ArrayT,
    indices: ctm.Array,
    weights: ctm.Array,
    gate_up: ctm.Array,
    down: ctm.Array,
    *,
    wanted: Sequence[int],
    **options: Unpack[ctm.LaunchOptions],
) -> tuple[ctm.ArrayT, ...]:
    """The gradients at the `wanted` positions of (x, weights, gate_up, down)."""
    likes = [ctm.as_array_view(array) for array in (x, weights, gate_up, down)]
    layer, (_, _, first, second) = checked_layer(likes[0], indices, weights, gate_up, down, options), likes
    made = {at: ctm.empty(likes[at].shape, likes[at].dtype, like=likes[0]) for at in wanted}
    results = {GRADIENTS[at]: ctm.as_array_view(new) for at, new in made.items()}
    if not (pairs := layer.indices.size):
        for result in results.values():
            host.fill(result, 0, options)
        return tuple(made.values())

    def product(a: ctm.ArrayView, b: ctm.ArrayView) -> ctm.ArrayView:
        result = host.scratch((pairs, b.shape[2]), a.dtype, like=a)
        multiply_groups(Plain(a, [b]), order.offsets, result, options, trusted=True)
        return result

    incoming = as_rows(host.float_view(gradient, "gradient", likes[0].shape), options)
    if incoming.dtype is not layer.x.dtype:
        incoming, given = host.scratch(incoming.shape, layer.x.dtype, like=incoming), incoming
        host.copy_into(incoming, given, options)
    order = sort_by_expert(layer.indices, layer.experts, [layer.x, incoming], options)
    xs, dys = order.copies
    projected, hidden = product(xs, host.transposed(first)), product(dys, second)
    d_weights = results.get("weights") or host.scratch(layer.weights.shape, ctm.Float32, like=xs)
    arguments = projected, hidden, order.places, layer.weights, as_rows(d_weights, options)
    activation_backward_kernel.launch(*arguments, **options)
    for name, left, right in (("down", dys, hidden), ("gate_up", projected, xs)):
        if name in results:
            multiply_along_k(left, right, order.offsets, results[name], options)
    if "x" in results:
        dx = as_rows(results["x"], options)
        combine_kernel.launch(product(projected, first), order.places, None, None, dx, **options)
    return tuple(made.values())
