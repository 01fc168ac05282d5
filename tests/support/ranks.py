"""Running a function on several processes, and building parallel layers there."""

import contextlib
import dataclasses
import datetime
import multiprocessing
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh

import moe_backends as mb

# Each rank is forked from a server that has imported these, which takes a fraction of the time of a new interpreter.
multiprocessing.set_forkserver_preload(["pytest", "moe_backends", "tests.support.cases", "torch._dynamo"])
_COLLECTIVES = (
    "all_reduce", "all_gather", "all_gather_single", "all_gather_into_tensor", "all_to_all", "all_to_all_single",
    "reduce_scatter", "reduce_scatter_tensor", "broadcast", "barrier", "send", "isend",
)  # fmt: skip


def run_ranks(size, function, *arguments, backend="gloo"):
    """Call a module-level `function` on each of `size` ranks. An error on any of them is raised here."""
    with tempfile.TemporaryDirectory() as folder:
        start = size, f"file://{folder}/store", backend, function, arguments
        ranks = torch.multiprocessing.start_processes(_rank, start, size, join=False, start_method="forkserver")
        deadline = time.monotonic() + 600
        try:
            while not ranks.join(1):
                assert time.monotonic() < deadline, "the ranks hang"
        finally:
            for process in ranks.processes:
                process.kill()


def _rank(rank, size, store, backend, function, arguments):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(backend, store, datetime.timedelta(seconds=120), size, rank)
    function(*arguments)
    dist.destroy_process_group()


@dataclasses.dataclass(frozen=True)
class Layout:
    experts: int = 1
    tensor: int = 1

    def __str__(self):
        return f"ep{self.experts}-tp{self.tensor}"

    @property
    def size(self):
        return self.experts * self.tensor

    def groups(self):
        if self.experts == 1 or self.tensor == 1:
            return (dist.group.WORLD if size > 1 else None for size in (self.experts, self.tensor))
        mesh = init_device_mesh("cpu", (self.experts, self.tensor), mesh_dim_names=("experts", "tensor"))
        return mesh["experts"], mesh["tensor"]

    def every_way(self, **options):
        """Return a `Parallel` for each dispatcher, with and without sequence parallelism."""
        groups = tuple(self.groups())
        dispatchers = ["all-gather", "all-to-all"][: 1 + (self.experts > 1)]
        ways = [("replicated", False), *((name, False) for name in dispatchers if self.experts > 1)]
        ways += [(name, True) for name in dispatchers if self.tensor > 1]
        return [mb.Parallel(*groups, name, sequence_parallel=is_split, **options) for name, is_split in ways]

    def own_rows(self, parallel, counts):
        """Return this rank's rows and the total. Each rank with tokens of its own takes the next entry of `counts`."""
        owner, owners = dist.get_rank() if self.size > 1 else 0, self.size
        if parallel.dispatch == "replicated":
            owner, owners = 0, 1
        elif not parallel.sequence_parallel:
            owner, owners = owner // self.tensor, self.experts
        return slice(sum(counts[:owner]), sum(counts[: owner + 1])), sum(counts[:owners])


def parallel_layer(target, config, weights, parallel):
    layer = mb.MoELayer(config, target.device, target.backend, parallel)
    layer.load_weights(**weights)
    return layer


@contextlib.contextmanager
def recording():
    """Yield a list to which the name and the arguments of each collective are appended."""
    calls = []

    def record(name, real):
        return lambda *arguments, **keywords: calls.append((name, arguments)) or real(*arguments, **keywords)

    names = [name for name in _COLLECTIVES if hasattr(dist, name)]
    plain = {name: "all_gather" if name.startswith("all_gather") else name.removesuffix("_single") for name in names}
    with mock.patch.multiple(dist, **{name: record(plain[name], getattr(dist, name)) for name in names}):
        yield calls
