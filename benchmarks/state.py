"""Time what keeps a layer's state safe: the guard around a call, and adding many adapters to one layer.

python -m benchmarks.state
"""

import statistics
import time
import timeit

import torch

import moe_backends as mb
from moe_backends.base.guard import Guard
from moe_backends.testing.adapters import random_adapter

_CALLS, _ROUNDS = 100_000, 9


def guard_us() -> float:
    """Return the microseconds that the guard adds to an eager call, with the check for `torch.compile`."""
    guard, call = Guard(), object()

    def guarded() -> None:
        if not torch.compiler.is_compiling():
            try:
                guard.enter(call)
            finally:
                guard.leave(call)

    return statistics.median(timeit.repeat(guarded, number=_CALLS, repeat=_ROUNDS)) / _CALLS * 1e6


def adding_seconds(count: int) -> float:
    config = mb.MoEConfig(128, 128, 4, 2)
    layer, adapter = mb.MoELayer(config, "cpu"), random_adapter(config, 8)
    start = time.perf_counter()
    for _ in range(count):
        layer.add_adapter(adapter)
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    print(f"The guard takes {guard_us():.2f} us.")
    rounds = [(adding_seconds(30), adding_seconds(300)) for _ in range(_ROUNDS)]
    few, many = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(many / few for few, many in rounds)
    print(f"Adding 30 adapters of rank 8 takes {few:.3f} s, and 300 take {many:.3f} s, {ratio:.1f} times as long.")


if __name__ == "__main__":
    main()
