"""`doctor`: lists the installed software and the devices, and which backend each device gets."""

import dataclasses
import importlib.metadata
import os
import platform

import torch

from moe_backends.base.devices import accelerators, resolve_device
from moe_backends.cli.output import complain, print_json, print_table
from moe_backends.runtime.discovery import VARIABLE, explain


def report(as_json: bool) -> bool:
    """Print the report. Return whether the default device has a usable backend."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: _version(name) for name in ("moe-backends", "triton", "torch_npu", "transformers")}
    default = resolve_device(None)
    explanations = [explain(device=device) for device in (*accelerators(), torch.device("cpu"))]
    problem = next(found.problem for found in explanations if found.device == default)
    if as_json:
        devices = [{**dataclasses.asdict(found), "device": str(found.device)} for found in explanations]
        print_json(
            {
                "versions": versions,
                VARIABLE: os.environ.get(VARIABLE),
                "default_device": str(default),
                "devices": devices,
            }
        )
    else:
        print_table("Software", [], [*versions.items(), (VARIABLE, os.environ.get(VARIABLE, "not set"))])
        for found in explanations:
            print()
            title = f"Device {found.device}{' (default)' if found.device == default else ''}"
            print_table(title, ["backend", "status", "why"], [dataclasses.astuple(v) for v in found.verdicts])
    if problem:
        complain("error", problem)
    return problem is None


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
