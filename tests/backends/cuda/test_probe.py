"""The CUDA backend identifies a GPU through NVML, without creating a CUDA context. NVML is mocked."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import moe_backends as mb
from moe_backends_cuda import card
from moe_backends_cuda.backend import CudaBackend

GPU = torch.device("cuda", 0)
A100, L4, H200, T4 = ("NVIDIA A100", 8, 0), ("NVIDIA L4", 8, 9), ("NVIDIA H200", 9, 0), ("Tesla T4", 7, 5)


def mock_nvml(monkeypatch, gpus, failing):
    """Only this function knows the binding. `gpus` is None without a driver, and `failing` names a call that fails."""

    def write(references, values):
        for reference, value in zip(references, values, strict=True):
            getattr(reference, "_obj", reference).value = value
        return 0

    calls = {
        "nvmlInit_v2": lambda: 0,
        "nvmlDeviceGetCount_v2": lambda count: write([count], [len(gpus)]),
        "nvmlDeviceGetHandleByIndex_v2": lambda index, handle: write([handle], [index + 1]),
        "nvmlDeviceGetName": lambda handle, name, size: write([name], [gpus[handle.value - 1][0].encode()]),
        "nvmlDeviceGetCudaComputeCapability": lambda handle, *version: write(version, gpus[handle.value - 1][1:]),
    }
    calls |= {name: lambda *arguments: 999 for name in calls if name.removesuffix("_v2") == failing}
    load = mock.Mock(return_value=SimpleNamespace(**calls), side_effect=OSError if gpus is None else None)
    monkeypatch.setattr(card, "ctypes", SimpleNamespace(**vars(card.ctypes) | {"CDLL": load}))


@pytest.fixture
def machine(monkeypatch):
    """Sets up the GPUs that NVML shows, and returns the mock of the torch call that would create a context."""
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
    gpu = card.find_card(GPU)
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
        ([A100], "nvmlDeviceGetCudaComputeCapability"),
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


def test_the_probe_refuses_an_old_gpu(machine):
    pytest.importorskip("triton")
    machine([T4])
    with pytest.raises(mb.BackendError, match=r"Tesla T4 has compute capability 7\.5"):
        CudaBackend().probe(GPU)


@pytest.mark.parametrize(
    ("gpus", "failing", "cause"),
    [(None, None, "driver is missing"), ([A100], "nvmlInit", "driver is missing"), ([], None, "shows no GPU")],
)
def test_the_diagnosis_tells_a_missing_driver_from_a_missing_gpu(machine, gpus, failing, cause):
    machine(gpus, failing)
    assert cause in CudaBackend().diagnose()
