"""Fit the constants of the GEMM's model of time, ``plans.Costs``, to this GPU.

For each shape, it times the plans that the model ranks first, in bfloat16. It then fits the
logarithms of the times by least squares, and prints the new constants. The fit starts from the
shipped constants and is held near them, since a few shapes cannot determine them all.
"""

import argparse
import statistics
from collections.abc import Callable
from unittest import mock

import numpy as np
import torch
from gemm import TUNED, gemm_of_this_gpu, microseconds, operands

from tirx_sync import kernels
from tirx_sync.kernels.gemm import api, plans
from tirx_sync.kernels.gemm.tiling import BLACKWELL, HOPPER

Times = dict[plans.Product, dict[plans.Plan, float]]  # In nanoseconds.

STEPS = 6  # Of Gauss-Newton.
PULL = 0.2  # Toward the shipped constants.
SHARED_ERROR = 0.8  # How much is forgiven of an error that all of a shape's plans have.


def time_plans(gemm: Callable, product: plans.Product, count: int) -> dict[plans.Plan, float]:
    family = HOPPER if gemm is kernels.gemm_sm90 else BLACKWELL
    A, weights = operands(*product[:3], torch.bfloat16)
    options = plans.Options(sm_count=api.sm_count_of(A.device, family))
    candidates = plans.candidates(family, product, options)
    times = {}
    for plan in sorted(candidates, key=lambda plan: plans.estimate(product, plan))[:count]:
        with mock.patch.object(plans, "choose", return_value=plans.with_slots(product, plan)):
            (measured,) = microseconds([lambda B: gemm(A, B)], weights)
        times[plan], expected = 1000 * measured, plans.estimate(product, plan) / 1000
        print(f"{measured:.1f} us, {expected:.1f} expected:", plan.tiling[1:], plan[1:4])
    return times


def errors(times: Times, costs: plans.Costs) -> np.ndarray:
    """Only the order of a shape's plans matters, and most of all that of the fastest."""
    rows = []
    for product, timed in times.items():
        measured = np.array(list(timed.values()))
        error = np.log([plans.estimate(product, plan, costs) for plan in timed] / measured)
        weight = (measured.min() / measured) ** 4
        rows.append(weight * (error - SHARED_ERROR * np.average(error, weights=weight**2)))
    return np.concatenate(rows)


def fit(times: Times) -> plans.Costs:
    def costs(logs: np.ndarray) -> plans.Costs:
        return plans.Costs(*(plans.COSTS * np.exp(logs)).tolist())

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([errors(times, costs(logs)), PULL * logs])

    logs, h = np.zeros(len(plans.COSTS)), 1e-3
    for _ in range(STEPS):
        here = residuals(logs)
        slopes = [(residuals(logs + h * axis) - here) / h for axis in np.eye(len(logs))]
        logs -= np.linalg.lstsq(np.transpose(slopes), here, rcond=None)[0] / 2
    return costs(logs)


def loss(times: Times, costs: plans.Costs) -> float:
    """How much slower the model's pick is than the fastest plan timed, on average."""
    ratios = [
        timed[min(timed, key=lambda plan: plans.estimate(product, plan, costs))]
        / min(timed.values())
        for product, timed in times.items()
    ]
    return statistics.geometric_mean(ratios) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="MxNxK", help="instead of gemm.py's table")
    parser.add_argument("--plans", type=int, default=12, help="how many to time for each shape")
    arguments = parser.parse_args()
    gemm, times = gemm_of_this_gpu(), {}
    for shape in [tuple(map(int, each.split("x"))) for each in arguments.shapes] or TUNED:
        print(*shape, sep=" x ")
        product = plans.Product(*shape, torch.bfloat16.itemsize)
        times[product] = time_plans(gemm, product, arguments.plans)
    fitted = fit(times)
    for name, old, new in zip(fitted._fields, plans.COSTS, fitted, strict=True):
        print(f"{name:14}{old:10.3g}{new:10.3g}")
    before, after = loss(times, plans.COSTS), loss(times, fitted)
    print(f"The picks are {before:.1%} slower than the best, and {after:.1%} after the fit.")


if __name__ == "__main__":
    main()
