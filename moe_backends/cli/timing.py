"""Wall-clock timing of a layer."""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence

import torch

_ROUNDS, _ENOUGH_SECONDS = 15, 1.0


def eager_us(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """Return the median microseconds per call, including the host's launch overhead."""
    return _median_us(lambda: [call() for call in calls], device) / len(calls)


def graph_us(calls: Sequence[Callable[[], object]], device: torch.device) -> float | None:
    """Return the median microseconds per call when replayed from a CUDA graph, or None if the device has no graphs."""
    if device.type != "cuda":
        return None
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            for call in calls:
                call()
        return _median_us(graph.replay, device) / len(calls)


def syncs_with_host(call: Callable[[], object]) -> bool:
    """Return whether a call on a CUDA device has a host sync, which a graph cannot capture."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    return False


def _median_us(work: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 3 or (len(times) < _ROUNDS and sum(times) < _ENOUGH_SECONDS):
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[1:])  # the first round warms up
