"""Finding torch_npu, the driver and the chip, and saying which of them is missing."""

import importlib
import importlib.metadata
import re
from pathlib import Path

import torch

from moe_backends.backend import BackendError
from moe_backends_ascend.chips import CHIPS, Npu

DRIVER = Path("/dev/davinci_manager")


def find_npu() -> Npu:
    try:
        ops = importlib.import_module("torch_npu")
        version = ops.npu.get_soc_version()
    except Exception as error:  # it raises several kinds, from its own checks and from the loader
        cure = "is CANN installed, and its set_env.sh sourced?"
        raise BackendError(
            _missing() or f"torch_npu does not load ({type(error).__name__}: {error}); {cure}"
        ) from error
    for chip in CHIPS.values():
        if version in chip.versions:
            return Npu(ops, chip)
    raise BackendError(f"the NPU has SoC version {version}, which is none of the families {', '.join(CHIPS)}")


def diagnose() -> str:
    if missing := _missing():
        return missing
    try:
        count = find_npu().ops.npu.device_count()
    except BackendError as error:
        return str(error)
    if count:
        return "torch did not load torch_npu by itself; import it first, or unset TORCH_DEVICE_BACKEND_AUTOLOAD"
    return "Ascend's driver shows no NPU; check npu-smi info and ASCEND_RT_VISIBLE_DEVICES"


def _missing() -> str:
    """All that can be seen without importing torch_npu, which may fail in ways that hide the cause."""
    causes, own = [], _release(torch.__version__)
    try:
        if (theirs := _release(importlib.metadata.version("torch_npu"))) != own:
            causes.append(f"torch_npu {theirs} needs torch {theirs}, not {own}: install the same version of both")
    except importlib.metadata.PackageNotFoundError:
        causes.append(f"torch_npu is not installed: with CANN in place, pip install 'torch_npu=={own}.*'")
    if not DRIVER.exists():
        causes.append(f"Ascend's driver is missing, as there is no {DRIVER}: install it, or pass it to the container")
    return "; ".join(causes)


def _release(version: str) -> str:
    return ".".join(re.findall(r"\d+", version)[:3])
