"""The conformance kit with Blackwell's tiles and instructions, in the interpreter."""

import pytest
import torch

from moe_backends.kernels.backend import FEATURES
from moe_backends.testing.cases import cases_for
from moe_backends.testing.subject import Subject
from moe_backends_cuda.gpu_info import GpuInfo
from tests.support.cases import with_platform
from tests.testing.test_conformance import NEED_A_DEVICE

pytest.importorskip("triton")
from moe_backends_cuda.platform import CudaPlatform


@pytest.mark.exhaustive
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the kit with its own tiles")
@pytest.mark.parametrize(
    "case", [case for case in cases_for(FEATURES) if case.title not in NEED_A_DEVICE], ids=lambda case: case.name
)
@pytest.mark.parametrize("architecture", [100, 120], ids="sm_{}".format)
def test_the_kit_passes(kernels, architecture, case):
    platform = CudaPlatform(GpuInfo.of("Blackwell", divmod(architecture, 10)))
    members = {name: getattr(platform, name) for name in ("tiles", "backward_tiles", "instructions")}
    case.run(Subject(**vars(with_platform(kernels, **members))))
