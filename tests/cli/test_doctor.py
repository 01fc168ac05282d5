"""`doctor` on simulated machines that lack a driver or a package."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

import moe_backends as mb
from moe_backends.runtime import discovery
from moe_backends_ascend import machine
from moe_backends_cuda import backend as cuda
from moe_backends_rocm import gpu_info
from tests.support.processes import python

RELEASE = torch.__version__.partition("+")[0]
COMMAND = "-c", "from moe_backends_command import main; main()"


@pytest.fixture
def why(monkeypatch):
    monkeypatch.setattr(discovery, "accelerators", list)
    return lambda name: next(v.reason for v in mb.explain(device="cpu").verdicts if v.name == name)


def install_torch_npu(folder, version, source):
    """Write a fake torch_npu. Like the real one, it has an entry point that makes torch import it."""
    (metadata := folder / f"torch_npu-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch_npu\nVersion: {version}\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    (folder / "torch_npu.py").write_text(source)


def test_a_missing_nvidia_driver(why, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cuda, "has_driver", lambda: False)
    assert "NVIDIA's driver is missing" in why("cuda")


def test_a_missing_amd_driver(why, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "hip", None)
    assert "not built for AMD" in why("rocm")
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(gpu_info, "DRIVER", tmp_path / "kfd")
    assert "AMD's driver is missing" in why("rocm")
    gpu_info.DRIVER.touch()
    assert "HIP_VISIBLE_DEVICES" in why("rocm")


def test_each_thing_that_ascend_needs_in_turn(why, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "DRIVER", tmp_path / "davinci_manager")
    assert f"torch_npu is not installed: with CANN in place, pip install 'torch_npu=={RELEASE}.*'" in why("ascend")
    install_torch_npu(tmp_path, f"{RELEASE}.post1", "raise ImportError('libhccl.so: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    assert why("ascend").split("there are none: ")[1].startswith("Ascend's driver is missing")
    machine.DRIVER.touch()
    assert "libhccl.so: cannot open); is CANN installed" in why("ascend")
    for count, reason in [(0, "shows no NPU"), (1, "import it first")]:
        monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=SimpleNamespace(device_count=count.__int__)))
        assert reason in why("ascend")


def test_a_chip_is_identified_by_name_without_initializing_it_or_else_by_version(monkeypatch):
    def family(name, get_soc_version):
        npu = SimpleNamespace(get_device_name=lambda: name, get_soc_version=get_soc_version)
        monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=npu))
        return machine.find_npu().chip.name

    assert (family("Ascend910B4", None), family("Ascend910_9599", lambda: 260)) == ("A2", "A5")
    with pytest.raises(mb.BackendError, match="an Ascend910B, which is in none"):
        family("Ascend910B", lambda: 104)


def test_asking_for_a_backend_by_name_says_what_is_missing():
    with pytest.raises(mb.BackendError, match="torch_npu is not installed"):
        mb.MoELayer(mb.MoEConfig(8, 8, 2, 1), "cpu", "ascend")


def test_a_torch_npu_for_another_torch_that_breaks_importing_it(tmp_path):
    install_torch_npu(tmp_path, "2.9.0", "raise ImportError('undefined symbol')")
    result = python(*COMMAND, "doctor", "--json", path=tmp_path, check=False)
    verdicts = {verdict["name"]: verdict["reason"] for verdict in json.loads(result.stdout)["devices"][-1]["verdicts"]}
    assert f"torch_npu 2.9.0 needs torch 2.9.0, not {RELEASE}" in verdicts["ascend"]
    assert (result.returncode, "undefined symbol" in result.stderr) == (1, True)
    result = python(*COMMAND, "check", path=tmp_path, check=False)
    assert (result.returncode, "moe-backends doctor" in result.stderr, "Traceback" in result.stderr) == (1, True, False)
