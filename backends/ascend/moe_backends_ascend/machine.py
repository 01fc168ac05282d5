"""Finding torch_npu, the driver and the chip, and reporting which of them is missing."""

import importlib
import importlib.metadata
import re
from pathlib import Path
from typing import Any

import torch

from moe_backends.backend import BackendError
from moe_backends_ascend.chips import CHIPS, Npu

DRIVER = Path("/dev/davinci_manager")


def find_npu() -> Npu:
    ops = _torch_npu()
    # get_soc_version() initializes the NPU, after which the process cannot fork. get_device_name() does not.
    name = ops.npu.get_device_name()
    found = [chip for chip in CHIPS.values() if re.match(chip.product, name)]
    found = found or [chip for chip in CHIPS.values() if ops.npu.get_soc_version() in chip.versions]
    if not found:
        raise BackendError(f"the NPU is an {name}, which is in none of the supported families: {', '.join(CHIPS)}")
    return Npu(ops, found[0])


def diagnose() -> str:
    if missing := _missing():
        return missing
    try:
        count = _torch_npu().npu.device_count()
    except BackendError as error:
        return str(error)
    if count:
        return "torch did not load torch_npu by itself; import it first, or unset TORCH_DEVICE_BACKEND_AUTOLOAD"
    return "Ascend's driver shows no NPU; check npu-smi info and ASCEND_RT_VISIBLE_DEVICES"


def _torch_npu() -> Any:
    try:
        return importlib.import_module("torch_npu")
    except Exception as error:  # its own checks and the dynamic loader raise several kinds of exception
        remedy = "is CANN installed, and its set_env.sh sourced?"
        raise BackendError(
            _missing() or f"torch_npu does not load ({type(error).__name__}: {error}); {remedy}"
        ) from error


def _missing() -> str:
    """Return the problems that can be found without importing torch_npu, whose errors may hide the cause."""
    causes, ours = [], _release(torch.__version__)
    try:
        if (theirs := _release(importlib.metadata.version("torch_npu"))) != ours:
            causes.append(f"torch_npu {theirs} needs torch {theirs}, not {ours}: install the same version of both")
    except importlib.metadata.PackageNotFoundError:
        causes.append(f"torch_npu is not installed: with CANN in place, pip install 'torch_npu=={ours}.*'")
    if not DRIVER.exists():
        causes.append(f"Ascend's driver is missing, as there is no {DRIVER}: install it, or pass it to the container")
    return "; ".join(causes)


def _release(version: str) -> str:
    return ".".join(re.findall(r"\d+", version)[:3])
