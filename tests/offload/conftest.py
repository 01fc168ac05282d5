import pytest
import torch

from moe_backends.offload import streaming


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    """The accelerator. With "cpu", both sides are on the CPU."""
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch):
    """Stream these small experts one or two at a time, as large ones would be."""
    monkeypatch.setattr(streaming, "_MIN_GROUP_BYTES", 1)
