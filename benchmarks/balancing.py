"""Print how well `balance` evens out log-normal loads, and how many experts it moves when the loads then drift.

python -m benchmarks.balancing
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import moe_backends as mb
from moe_backends.balancing.policy import moved_slots, rank_loads
from moe_backends.parallel.placement import default_placement

CASES = ((256, 32, 32), (128, 16, 8))  # logical experts, redundant ones, ranks


class Step(NamedTuple):
    excess: float  # the fraction by which the busiest rank's load exceeds the mean
    moved: float
    seconds: float


def steps(experts: int, redundant: int, ranks: int, seed: int) -> Iterator[Step]:
    """Balance log-normal loads of sigma 1 from the default placement, and then again after adding 5% noise."""
    random = np.random.default_rng(seed)
    load, previous = random.lognormal(0, 1, experts), default_placement(mb.ExpertCounts(experts, redundant), ranks)
    for current in (load, load * random.normal(1, 0.05, experts)):
        start = time.perf_counter()
        placement = mb.balance(current, previous)
        seconds, totals = time.perf_counter() - start, rank_loads(current, placement)
        yield Step(totals.max() / totals.mean() - 1, moved_slots(previous, placement) / (experts + redundant), seconds)
        previous = placement


def main() -> None:
    print("| Experts | Ranks | Step | Busiest rank over the mean | Slots that change rank | Milliseconds |")
    print("| --- | ---: | --- | ---: | ---: | ---: |")
    for experts, redundant, ranks in CASES:
        runs = np.array([list(steps(experts, redundant, ranks, seed)) for seed in range(200)]) * (100, 100, 1000)
        for name, figures in zip(("first", "after noise"), runs.transpose(1, 2, 0), strict=True):
            cells = (f"{f.mean():.1f}{u} ({f.max():.1f}{u})" for f, u in zip(figures, ("%", "%", ""), strict=True))
            print(f"| {experts} + {redundant} | {ranks} | {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
