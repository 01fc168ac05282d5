import gc
import os
import sys

import hypothesis
import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
os.environ.pop("MOE_BACKEND", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from tests.support.cases import Target, with_platform  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests that take an hour or more")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_collection_finish():
    """Scanning all that has been imported for garbage would take a twentieth of the tests' time."""
    gc.freeze()
    gc.set_threshold(10_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Use an empty cache, so that the user's tuning tables are not read, unless MOE_BACKENDS_CACHE is set."""
    os.environ.setdefault("MOE_BACKENDS_CACHE", str(tmp_path_factory.mktemp("cache")))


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


@pytest.fixture(scope="session")
def rocm(kernels):
    """A function from an AMD architecture to a `Target` with its tiles, in the interpreter or on an NVIDIA GPU."""
    from tests.support.interpreter import InterpretedRocm

    def on(target):
        backend = InterpretedRocm(target)
        if not HAS_GPU:
            return Target(backend, kernels.device)
        platform = backend.platform(kernels.device)
        if platform.instructions.fp8 == torch.float8_e4m3fnuz:
            pytest.skip("NVIDIA has no FNUZ")
        return with_platform(kernels, tiles=platform.tiles, instructions=platform.instructions)

    return on


@pytest.fixture(
    scope="session", params=["portable", "cpu", "kernels", pytest.param("portable-gpu", marks=pytest.mark.gpu)]
)
def target(request):
    """Each backend on each device that it can be run on here."""
    if request.param == "kernels":
        return request.getfixturevalue("kernels")
    if request.param == "portable-gpu":
        return Target("portable", torch.device("cuda", 0))
    return Target(request.param, torch.device("cpu"))


@pytest.fixture
def frequent_switches():
    """Makes Python switch between threads as often as it can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
