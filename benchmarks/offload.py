"""Time a layer of Qwen3-30B-A3B's dimensions with offloaded experts, beside the CPU alone and the GPU alone.

    python -m benchmarks.offload [--formats w4a16 bf16]

One token is timed from hidden states to output, as the mean of 16 calls that route differently. On the GPU they are in
one CUDA graph. A prefill is an eager call. Each time is the median of three rounds in which the layers alternate.
"""

import argparse
import dataclasses
import statistics
import time

import torch

import moe_backends as mb
from benchmarks import grid
from moe_backends.offload.streaming import crossover

PREFILL = 8192


def cpu_us(layer: mb.MoELayer, batches: grid.Batches) -> float:
    rows, times = [x.cpu() for x, _ in batches], []
    for _ in range(9):
        start = time.perf_counter()
        for x in rows:
            layer(x)
        times.append(1e6 * (time.perf_counter() - start) / len(rows))
    return statistics.median(times[2:])


def from_hidden(layer: mb.MoELayer) -> grid.Layer:
    return lambda x, logits: layer(x)


@torch.no_grad()
def measure(label: str) -> None:
    shape = dataclasses.replace(grid.SHAPES["qwen3-30b"], quantization=None if label == "bf16" else label)
    resident, on_cpu = mb.MoELayer(shape, "cuda"), mb.MoELayer(shape, "cpu")
    resident.load_weights(**grid.weights(shape), router=grid.router(shape))
    counts = 0, shape.num_logical_experts // 2
    layers = {f"{count} resident": mb.MoELayer(shape, "cuda", offload=mb.Offload(count)) for count in counts}
    for layer in (on_cpu, *layers.values()):
        layer.load_state_dict(resident.state_dict())
    host, calls = layers["0 resident"].experts, {name: from_hidden(layer) for name, layer in layers.items()}
    calls["GPU alone"], one, many = from_hidden(resident), grid.inputs(shape, 1), grid.inputs(shape, PREFILL)
    for batch in (one[0], many[0]):
        assert all(mb.reference.relative_error(call(*batch), resident(batch[0])) < 1e-2 for call in calls.values())

    times = grid.in_turns(grid.graph_us, calls, one) | {"CPU alone": cpu_us(on_cpu, one)}
    times["0 resident, eager"] = grid.eager_us(calls["0 resident"], one)
    print(f"{label}, 1 token, us:", ", ".join(f"{name} {us:.0f}" for name, us in times.items()))
    times = grid.in_turns(grid.eager_us, calls, many)
    times["copy alone"] = grid.median_us(lambda: [each.cuda(non_blocking=True) for each in host.weights.values()])
    print(f"{label}, {PREFILL} tokens, ms:", ", ".join(f"{name} {us / 1e3:.2f}" for name, us in times.items()))
    print(f"{label} streams from {crossover(host.runner, host.weights)} tokens on", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", default=["w4a16", "bf16"])
    formats = parser.parse_args().formats
    torch.manual_seed(0)
    processor = mb.current_backend("cpu").probe(torch.device("cpu")).summary
    print(f"{torch.cuda.get_device_name()}; {torch.get_num_threads()} threads of {processor}")
    for label in formats:
        measure(label)


if __name__ == "__main__":
    main()
