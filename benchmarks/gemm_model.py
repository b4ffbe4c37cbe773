"""`python -m benchmarks.gemm_model`: the measurements behind the Hopper GEMM's model of time, and its fit to them.

`sweep FILE` times the likely options of many bf16 shapes on this GPU. `fit FILE ...` needs SciPy but no GPU, and prints
the `Costs` for cute_py/kernels/matmul/hopper_model.py.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from cute_py.kernels.matmul.config import GemmShape
from cute_py.kernels.matmul.hopper_choice import options_of
from cute_py.kernels.matmul.hopper_kernels import FAMILIES, kernels_for
from cute_py.kernels.matmul.hopper_model import Costs, Option, Work, nanoseconds, work_of

_MULTIPROCESSORS = 132
_LIKELY = 1.3  # the most that the model may expect an option to take, over the best, for it to be timed
_COLD_SHARE = 0.6  # of a time, which is a geometric mean of those with cold and with warm weights
_DOUBT = 0.02  # of the model, as a share of the time: options so close are about as likely to be chosen
_KERNELS = {repr(kernel): kernel for family in FAMILIES.values() for kernel in family}


def shape_of(m: int, n: int, k: int) -> GemmShape:
    return GemmShape(m, k, n, 16, _MULTIPROCESSORS, whole_lines=k % 64 == 0)


def likely_options(shape: GemmShape) -> list[Option]:
    """The model's best first."""
    expected = {
        option: nanoseconds(work_of(shape, option), Costs()) for option in options_of(shape, kernels_for(shape))
    }
    return [
        option
        for option in sorted(expected, key=expected.__getitem__)
        if expected[option] < _LIKELY * min(expected.values())
    ]


def _blend(times: Any) -> Any:
    cold, warm = np.transpose(times)
    return cold**_COLD_SHARE * warm ** (1 - _COLD_SHARE)


class Measurements:
    """One entry for each option of each problem."""

    def __init__(self, problems: list[dict[str, Any]]) -> None:
        entries = [(index, shape_of(*p["shape"]), timed) for index, p in enumerate(problems) for timed in p["options"]]
        works = [work_of(shape, Option(_KERNELS[timed[0]], *timed[1:4])) for _, shape, timed in entries]
        self.work, self.problem = Work(*np.array(works, float).T), np.array([index for index, *_ in entries])
        self.seconds = _blend([timed[4:] for *_, timed in entries])
        self.peer = _blend([problem["cublas"] for problem in problems])
        self._starts = np.flatnonzero(np.diff(self.problem, prepend=-1))
        self.regret = np.log(self.seconds / self._least(self.seconds))

    def _least(self, values: Any) -> Any:
        return np.minimum.reduceat(values, self._starts)[self.problem]

    def _mean(self, values: Any, weights: Any) -> Any:
        return np.bincount(self.problem, values * weights) / np.bincount(self.problem, weights)

    def residuals(self, costs: Costs) -> Any:
        """Errors among the quick options of one problem count most, and so does what the choice loses."""
        expected = nanoseconds(self.work, costs) / 1e9
        error, weight = np.log(expected / self.seconds), np.exp(-3 * self.regret)
        chance = (self._least(expected) / expected) ** (1 / _DOUBT)
        within = (error - 0.85 * self._mean(error, weight)[self.problem]) * weight
        return np.r_[within, 8 * self._mean(self.regret, chance)]

    def chosen(self, costs: Costs) -> Any:
        return np.lexsort((nanoseconds(self.work, costs), self.problem))[self._starts]

    def summary(self, costs: Costs) -> str:
        chosen = self.chosen(costs)
        ratios, lost = self.peer / self.seconds[chosen], np.exp(self.regret[chosen].mean())
        mean, under = np.exp(np.log(ratios).mean()), (ratios < 0.97).mean()
        peer = f"{mean:.3f} × cuBLAS, {under:.0%} under 0.97, least {ratios.min():.2f}"
        return f"{lost:.3f} × the best option's time; {peer}"


def fit(measurements: Measurements) -> Costs:
    from scipy.optimize import least_squares

    present = np.array(Costs())

    def residuals(change: Any) -> Any:
        return np.r_[measurements.residuals(Costs(*present * np.exp(change))), 0.1 * change]

    return Costs(*present * np.exp(least_squares(residuals, 0 * present, max_nfev=40).x))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gemm_model", description=__doc__)
    parser.add_argument("action", choices=("sweep", "fit"))
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--shapes", type=int, default=600, help="how many random ones the sweep takes")
    parser.add_argument("--seed", type=int, default=0, help="of those shapes")
    options = parser.parse_args()
    if options.action == "sweep":
        from .gemm_sweep import sweep

        return sweep(options.files[0], options.shapes, options.seed)
    problems = [problem for file in options.files for problem in json.loads(file.read_text())]
    every, even, odd = map(Measurements, (problems, problems[::2], problems[1::2]))
    costs = fit(every)
    print(*(f"{name} = {value:.3g}" for name, value in costs._asdict().items()), sep="\n")
    print(f"present costs: {every.summary(Costs())}\nthese costs:   {every.summary(costs)}")
    print(f"fitted to half of the shapes, on the others: {odd.summary(fit(even))}")


if __name__ == "__main__":
    main()
