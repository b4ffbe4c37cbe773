"""Compares a function's results and gradients with f64, beside those of torch's own kernels in the same type."""

import torch


def random(*shape, dtype=torch.bfloat16, seed=0, scale=1.0, offset=0.0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return (values * scale + offset).to(dtype)


def _results_and_gradients(function, tensors, like=None):
    """The upstream gradients are rounded as those of the results `like` are, so that every type gets the same."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    upstream = [
        random(*result.shape, dtype=model.dtype, seed=100 + place).to(result)
        for place, (result, model) in enumerate(zip(results, like or results, strict=False))
    ]
    return [tensor.detach().cpu() for tensor in (*results, *torch.autograd.grad(results, leaves, upstream))], results


def assert_as_accurate_as_torch(ours, torchs, *tensors, device="cpu"):
    """Each gradient's error is at most twice torch's, in the root mean square. NaN must be where f64 has it.

    Torch is charged at least half a unit in the last place, which it can beat by luck on a few elements.
    """
    got, results = _results_and_gradients(ours, [tensor.to(device) for tensor in tensors])
    peer, _ = _results_and_gradients(torchs, [tensor.to(device) for tensor in tensors], results)
    exact, _ = _results_and_gradients(torchs, [tensor.double() for tensor in tensors], results)
    for place, (mine, theirs, wanted) in enumerate(zip(got, peer, exact, strict=True)):
        finite = wanted.isfinite()
        assert mine.shape == wanted.shape and torch.equal(mine.isfinite(), finite), f"tensor {place}"
        torch.testing.assert_close(mine[~finite].double(), wanted[~finite], equal_nan=True)
        error, torchs_error = ((tensor.double() - wanted)[finite].norm() for tensor in (mine, theirs))
        rounding = torch.finfo(mine.dtype).eps / 2 * wanted[finite].norm() * (finite.sum() < 100)
        bound = 2 * max(torchs_error, rounding)
        assert error <= bound, f"tensor {place} is off by {error:.3g}, and torch's by {torchs_error:.3g}"
    return got
