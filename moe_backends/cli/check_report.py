"""The file of `check --report`, which has all that a maintainer needs from a machine that they cannot reach."""

import dataclasses
import functools
import importlib.metadata
import json
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from moe_backends.base.storage import write_atomically
from moe_backends.cli.output import note, progress
from moe_backends.cli.setup import dtype_name
from moe_backends.cli.shapes import SHAPES
from moe_backends.cli.timing import eager_us, graph_us
from moe_backends.cli.workload import random_batches
from moe_backends.config import MoEConfig
from moe_backends.layer import MoELayer
from moe_backends.testing.cases import Case
from moe_backends.testing.report import Result, conforms
from moe_backends.testing.subject import Subject
from moe_backends.testing.weights import random_tensors

VERSION = 1
_PACKAGES = "moe-backends", "triton", "triton-rocm", "pytorch-triton-rocm", "torch_npu", "nvidia-cutlass"
_TIMED = "dense: output", *(f"quantization={name}: output" for name in ("fp8-block", "w8a8-int8", "w4a16"))


class ReportFile:
    """A report that is rewritten before each step, so that it names that step if a faulty kernel kills the process."""

    def __init__(self, path: Path, subject: Subject, patterns: Sequence[str]) -> None:
        self._path, self._subject = path, subject
        self._timings: list[dict[str, Any]] = []
        capabilities = subject.backend.probe(subject.device)
        self._header = {
            "version": VERSION,
            "versions": _versions(),
            "system": platform.platform(),
            "device": str(subject.device),
            "device_name": _device_name(subject.device),
            "backend": subject.backend.name,
            "summary": capabilities.summary,
            "features": sorted(capabilities.features),
            "patterns": list(patterns),
        }

    def write(self, results: Sequence[Result], running: str | None) -> None:
        outcome = {"passed": running is None and conforms(results), "running": running, "timings": self._timings}
        whole = self._header | outcome | {"cases": list(map(dataclasses.asdict, results))}
        write_atomically(self._path, json.dumps(whole, indent=1).encode() + b"\n")

    def finish(self, cases: Sequence[Case], results: Sequence[Result]) -> None:
        """Time the common formats whose plain case passed, and write the whole report."""
        for case, result in zip(cases, results, strict=True):
            if case.name in _TIMED and result.status == "passed":
                self.write(results, step := f"timing {case.feature}")
                with progress(step.capitalize()):
                    self._timings += _timings(self._subject, case.config)
        self.write(results, None)
        note(f"Wrote {self._path}")


def _timings(subject: Subject, plain: MoEConfig) -> Iterator[dict[str, Any]]:
    """Yield the times of a real model's experts, with the dtype, activation and format of `plain`."""
    device = subject.device
    shape, counts = ("granite-1b", (1, 128)) if device.type == "cpu" else ("olmoe", (1, 128, 4096))
    config = dataclasses.replace(
        SHAPES[shape], dtype=plain.dtype, activation=plain.activation, quantization=plain.quantization
    )
    about = {"shape": shape, "dtype": dtype_name(config.dtype), "quantization": config.quantization}
    try:
        layer = MoELayer(config, device, subject.backend)
        layer.load_weights(**random_tensors(config, device))
        for tokens, batches in zip(counts, random_batches(config, counts, device), strict=True):
            calls = [functools.partial(layer, *batch) for batch in batches]
            yield about | {"tokens": tokens, "eager_us": eager_us(calls, device), "graph_us": graph_us(calls, device)}
    except Exception as error:  # the cases' results are worth sending without the times
        yield about | {"failure": f"{type(error).__name__}: {error}"}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: version for name in ("cuda", "hip") if (version := getattr(torch.version, name))}
    return versions | {name: each.version for name in _PACKAGES for each in importlib.metadata.distributions(name=name)}


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    name_of = getattr(torch.get_device_module(device), "get_device_name", str)
    return name_of(device)
