"""Every use of the package's internals by these tests. Update this file when they move or are renamed.

The imports are inside the functions, so that only the tuning tests need Triton.
"""

import dataclasses
from types import SimpleNamespace


def command_line_app():
    from moe_backends_command import app

    return app


def tuning_module():
    """Returns a namespace with `Chooser` and `record`, and for writing `menu`, `table_path` and `write_table`."""
    from moe_backends.kernels.launch import tuning

    return SimpleNamespace(**vars(tuning), Chooser=tuning.TileSelector, menu=tuning.candidates)


def make_platform(kind, name, capability=None):
    """Returns the platform of a GPU that need not be present."""
    from moe_backends_cuda.gpu_info import GpuInfo
    from moe_backends_cuda.hopper.platform import HopperPlatform
    from moe_backends_cuda.platform import CudaPlatform
    from moe_backends_rocm.gpu_info import GPUS
    from moe_backends_rocm.platform import RocmPlatform

    if kind == "rocm":
        return RocmPlatform(GPUS[name])
    return {"cuda": CudaPlatform, "hopper": HopperPlatform}[kind](GpuInfo.of(name, tuple(capability)))


def make_problem(platform, config, interleaved, tokens):
    """Returns the description of a call, with aligned weights, for which tiles are chosen."""
    from moe_backends.kernels.launch.strategy import QuantStrategy
    from moe_backends.kernels.launch.tiles import Problem
    from moe_backends.specs import experts_specs

    spec = dataclasses.replace(experts_specs(config)[0], interleaved=interleaved)
    return Problem(spec, tokens, True, QuantStrategy.for_gemm(spec, True, platform.instructions))
