"""The Ascend backend on a CPU, with the CPU model in place of torch_npu."""

import sys
from unittest import mock

import torch

from moe_backends_ascend.backend import AscendBackend
from tests.support.cases import Target
from tests.support.npu import modelled


class ModelledBackend(AscendBackend):
    device_type = "cpu"

    def __init__(self, chip):
        super().__init__()
        self.name, self.ops = f"modelled-{chip}", modelled(chip)
        with mock.patch.dict(sys.modules, torch_npu=self.ops):
            found = super().npu()
        self.npu = lambda: found


def on_model(chip):
    return Target(ModelledBackend(chip), torch.device("cpu"))
