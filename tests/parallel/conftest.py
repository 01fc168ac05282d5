import pytest
import torch

from tests.support.cases import Target


@pytest.fixture(params=["portable", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    """The backend and device. With CUDA, all ranks share one GPU."""
    return Target(request.param, torch.device("cpu") if request.param == "portable" else torch.device("cuda", 0))
