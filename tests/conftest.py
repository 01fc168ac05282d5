import os

import hypothesis
import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
os.environ.pop("MOE_BACKEND", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from tests.support.cases import Target  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def kernels():
    """The Triton kernels: on the GPU if there is one, else in the interpreter."""
    pytest.importorskip("triton")
    if HAS_GPU:
        from moe_backends_cuda.backend import CudaBackend

        return Target(CudaBackend(), torch.device("cuda", 0))
    from tests.support.interpreter import InterpretedBackend, repair

    repair()
    return Target(InterpretedBackend(), torch.device("cpu"))


@pytest.fixture(scope="session", params=["portable", "kernels", pytest.param("portable-gpu", marks=pytest.mark.gpu)])
def target(request):
    """Each backend on each device that it can be run on here."""
    if request.param == "kernels":
        return request.getfixturevalue("kernels")
    return Target("portable", torch.device("cpu") if request.param == "portable" else torch.device("cuda", 0))
