"""`python -m benchmarks.gemm_model`: the measurements behind the Hopper GEMM's model of time, and its fit to them.

`sweep FILE` times the likely configurations of many bf16 shapes on this GPU. `fit FILE ...` needs SciPy but no GPU, and
prints the `Costs` for cute_py/kernels/matmul/hopper_model.py.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from cute_py.kernels.matmul.config import GemmShape
from cute_py.kernels.matmul.hopper_model import Costs, cycles, preference
from cute_py.kernels.matmul.hopper_options import Option

_MULTIPROCESSORS = 132
_CYCLES_PER_SECOND = 1.75e9
_DOUBT = 0.02  # of the model, as a share of the time: options so close are about as likely to be chosen


def shape_of(m: Any, n: Any, k: Any) -> GemmShape:
    return GemmShape(1, m, n, k, 16, _MULTIPROCESSORS, whole_lines=k % 64 == 0)


class Measurements:
    """One entry for each option of each problem."""

    def __init__(self, problems: list[dict[str, Any]]) -> None:
        entries = [(index, *p["shape"], *option) for index, p in enumerate(problems) for option, _ in p["times"]]
        self.problem, m, n, k, *option = np.array(entries).T
        self.shape, self.option = shape_of(m, n, k), Option(*option)
        self.seconds = np.array([seconds for problem in problems for _, seconds in problem["times"]])
        self.peer = np.array([problem["cublas"] for problem in problems])
        self._steady = np.clip(np.sqrt(self.peer / 20e-6), 1, 4)  # long runs are measured best, and matter most
        self._starts = np.flatnonzero(np.diff(self.problem, prepend=-1))
        self.regret = np.log(self.seconds / self._least(self.seconds))

    def _least(self, values: Any) -> Any:
        return np.minimum.reduceat(values, self._starts)[self.problem]

    def _mean(self, values: Any, weights: Any) -> Any:
        return np.bincount(self.problem, values * weights) / np.bincount(self.problem, weights)

    def residuals(self, costs: Costs) -> Any:
        """Errors among the quick options of one problem count most, and so does what the choice loses."""
        expected = cycles(self.shape, self.option, costs) / _CYCLES_PER_SECOND
        error, weight = np.log(expected / self.seconds), np.exp(-3 * self.regret)
        chance = (self._least(expected) / expected) ** (1 / _DOUBT)
        within = (error - 0.8 * self._mean(error, weight)[self.problem]) * weight
        return np.r_[within * self._steady[self.problem], 4 * self._mean(self.regret, chance) * self._steady]

    def chosen(self, costs: Costs) -> Any:
        return np.lexsort((preference(self.shape, self.option, costs), self.problem))[self._starts]

    def summary(self, costs: Costs) -> str:
        chosen = self.chosen(costs)
        ratios, lost = self.peer / self.seconds[chosen], np.exp(self.regret[chosen].mean())
        mean = np.exp(np.log(ratios).mean())
        return f"{lost:.3f} × the best option's time; {mean:.3f} × cuBLAS, and {ratios.min():.2f} at the least"


def fit(measurements: Measurements) -> Costs:
    from scipy.optimize import least_squares

    present = np.array(Costs())

    def residuals(change: Any) -> Any:
        return np.r_[measurements.residuals(Costs(*present * np.exp(change))), 0.1 * change]

    return Costs(*present * np.exp(least_squares(residuals, 0 * present, max_nfev=60).x))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gemm_model", description=__doc__)
    parser.add_argument("action", choices=("sweep", "fit"))
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep's random shapes")
    options = parser.parse_args()
    if options.action == "sweep":
        from .gemm_sweep import sweep

        return sweep(options.files[0], options.seed)
    problems = [problem for file in options.files for problem in json.loads(file.read_text())]
    every, even, odd = map(Measurements, (problems, problems[::2], problems[1::2]))
    costs = fit(every)
    print(*(f"{name} = {value:.3g}" for name, value in costs._asdict().items()), sep="\n")
    print(f"present costs: {every.summary(Costs())}\nthese costs:   {every.summary(costs)}")
    print(f"fitted to half of the shapes, on the others: {odd.summary(fit(even))}")


if __name__ == "__main__":
    main()
