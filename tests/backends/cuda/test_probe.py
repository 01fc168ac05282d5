"""The CUDA backend identifies a GPU through NVML, without creating a CUDA context. NVML is mocked."""

import sys
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest
import torch

import moe_backends as mb
from moe_backends.runtime.discovery import select
from moe_backends_cuda import gpu_info
from moe_backends_cuda.backend import CudaBackend

GPU = torch.device("cuda", 0)
A100, L4, H200, T4 = ("NVIDIA A100", 8, 0), ("NVIDIA L4", 8, 9), ("NVIDIA H200", 9, 0), ("Tesla T4", 7, 5)


def mock_nvml(monkeypatch, gpus, failing):
    """`gpus` is None without a driver. `failing` names a call that fails, or is "import" if pynvml is missing."""
    calls = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": lambda index: gpus[index],
        "nvmlDeviceGetName": lambda handle: handle[0],
        "nvmlDeviceGetCudaComputeCapability": lambda handle: handle[1:],
    }
    if gpus is None:
        calls["nvmlInit"] = mock.Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    if failing == "import":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    elif failing:
        calls[failing] = mock.Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN))
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)


@pytest.fixture
def machine(monkeypatch):
    """Return a function that sets NVML's GPUs, and returns a mock of the torch call that would create a context."""
    properties = SimpleNamespace(name="from torch", major=8, minor=6, shared_memory_per_block_optin=1234)
    ask_torch = mock.Mock(return_value=properties)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", ask_torch)

    def with_gpus(gpus, failing=None):
        mock_nvml(monkeypatch, gpus, failing)
        return ask_torch

    return with_gpus


def found():
    gpu = gpu_info.find_gpu(GPU)
    return gpu.name, *gpu.capability, gpu.shared_memory


@pytest.mark.parametrize(("gpu", "kibibytes"), [(A100, 163), (L4, 99), (H200, 227)])
def test_identical_gpus_are_identified_without_a_context(machine, gpu, kibibytes):
    ask_torch = machine([gpu, gpu])
    assert found() == (*gpu, kibibytes * 1024)
    ask_torch.assert_not_called()


@pytest.mark.parametrize(
    ("gpus", "failing"),
    [
        ([A100, L4], None), ([], None), (None, None), ([A100], "nvmlInit"), ([A100], "nvmlDeviceGetCount"),
        ([A100], "nvmlDeviceGetHandleByIndex"), ([A100], "nvmlDeviceGetName"),
        ([A100], "nvmlDeviceGetCudaComputeCapability"), ([A100], "import"),
    ],
)  # fmt: skip
def test_torch_is_asked_when_nvml_cannot_tell(machine, gpus, failing):
    machine(gpus, failing)
    assert found() == ("from torch", 8, 6, 1234)


def test_torch_is_asked_once_it_has_a_context(machine, monkeypatch):
    machine([A100])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert found() == ("from torch", 8, 6, 1234)


def test_the_probe_names_a_supported_gpu(machine):
    pytest.importorskip("triton")
    ask_torch = machine([A100])
    assert "NVIDIA A100 (sm_80)" in CudaBackend().probe(GPU).summary
    ask_torch.assert_not_called()


@pytest.mark.parametrize("failing", ["import", "nvmlInit"])
def test_the_cuda_backend_is_selected_without_nvml(machine, failing):
    pytest.importorskip("triton")
    machine([A100], failing)
    backend = select((), GPU, None)
    assert (backend.name, backend.platform(GPU).name) == ("cuda", "from torch")


def test_the_probe_refuses_an_old_gpu(machine):
    pytest.importorskip("triton")
    machine([T4])
    with pytest.raises(mb.BackendError, match=r"Tesla T4 has compute capability 7\.5"):
        CudaBackend().probe(GPU)


@pytest.mark.parametrize(
    ("gpus", "failing", "cause"),
    [
        (None, None, "driver is missing"),
        ([A100], "nvmlInit", "driver is missing"),
        ([], None, "shows no GPU"),
        ([A100], "import", "install nvidia-ml-py"),
    ],
)
def test_the_diagnosis_tells_a_missing_driver_from_a_missing_gpu(machine, gpus, failing, cause):
    machine(gpus, failing)
    assert cause in CudaBackend().diagnose()
