"""Telling AMD's GPUs from NVIDIA's and from each other, on a mock machine."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import moe_backends as mb
from moe_backends.runtime.discovery import select
from moe_backends_rocm import gpu_info

GPU = torch.device("cuda", 0)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def with_gpus(*versions):
        for node, version in enumerate([0, *versions]):
            (tmp_path / str(node)).mkdir()
            (tmp_path / f"{node}/properties").write_text(f"cpu_cores_count 0\ngfx_target_version {version}\n")

    pytest.importorskip("triton")
    monkeypatch.setattr(gpu_info, "TOPOLOGY", tmp_path)
    monkeypatch.delenv("HSA_OVERRIDE_GFX_VERSION", raising=False)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", None)  # it would start HIP
    return with_gpus


@pytest.mark.parametrize(
    ("version", "target"),
    [
        (90010, "gfx90a"),
        (90402, "gfx942"),
        (90500, "gfx950"),
        (110501, "gfx1151"),
        (120001, "gfx1201"),
        (120500, "gfx1250"),
    ],
)
def test_a_rocm_build_gets_the_rocm_backend(machine, version, target):
    machine(version, version)
    backend = select((), GPU, None)
    assert (backend.name, backend.platform(GPU).gpu.target) == ("rocm", target)
    with pytest.raises(mb.BackendError, match="not built for NVIDIA"):
        select((), GPU, "cuda")


def test_torch_is_asked_when_the_gpus_differ(machine, monkeypatch):
    machine(90402, 110000)
    properties = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert gpu_info.find_target(GPU) == "gfx942"


def test_torch_is_asked_when_the_architecture_is_overridden(machine, monkeypatch):
    machine(110002)
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(gcnArchName="gfx1100"))
    assert gpu_info.find_target(GPU) == "gfx1100"


def test_another_target_gets_the_portable_backend_and_one_warning(machine):
    machine(100300)
    with pytest.warns(RuntimeWarning, match="not rocm: the GPU is a gfx1030") as caught:
        assert select((), GPU, None).name == "portable"
    assert len(caught) == 1


def test_a_cuda_build_is_refused(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.raises(mb.BackendError, match="not built for AMD"):
        select((), GPU, "rocm")


def test_code_with_32bit_offsets_is_not_reused_for_a_large_tensor(machine):
    from moe_backends.kernels.launch import launcher
    from moe_backends_rocm.platform import RocmPlatform

    kernel = mock.MagicMock()
    launch = launcher.Launcher(kernel, RocmPlatform(gpu_info.GPUS["gfx942"]))
    with mock.patch.object(launcher, "_bind"):
        for size in (16, 2**31 - 1, 2**31, 2**32):
            launch(1, torch.empty(size, dtype=torch.uint8, device="meta")[:16])
    assert kernel.__getitem__.call_count == 2
