"""Every plain torch operator that a layer calls has an NPU kernel. torch_npu would run any other on the CPU."""

import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moe_backends as mb
from moe_backends.testing.adapters import random_adapter
from moe_backends.testing.weights import random_tensors
from tests.backends.ascend.modelled import on_model
from tests.backends.ascend.test_backend import FORMATS
from tests.support.cases import ACTIVATIONS, EVERY_OPTION
from tests.support.npu.wheel import aten_kernels
from tests.support.ranks import Layout, run_ranks

CONFIG = dataclasses.replace(EVERY_OPTION, dtype=torch.bfloat16)


def has_kernel(operator):
    """A structured operator is computed by its `out` form, and another composite one by further operators."""
    name, has = operator.__name__.removesuffix(".default"), operator.has_kernel_for_dispatch_key
    if name in aten_kernels() or has(torch._C.DispatchKey.CompositeExplicitAutograd):
        return True
    outs = {
        each for each in aten_kernels() if each.startswith(name.partition(".")[0].rstrip("_") + ".") and "out" in each
    }
    return has(torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional) and bool(outs)


class Fallbacks(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "aten" and not has_kernel(operator):
            self.found.add(operator.__name__)
        return operator(*arguments, **keywords or {})


def fallbacks_of(backend, config, parallel=None):
    """Load, run, train, rebalance and read a layer."""
    layer, weights = mb.MoELayer(config, "cpu", backend, parallel=parallel), random_tensors(config, torch.device("cpu"))
    adapter, x = random_adapter(config, 2), torch.randn(5, config.hidden_size).to(config.dtype)
    with Fallbacks() as mode:
        layer.load_weights(**weights)
        layer(x)
        layer.add_adapter(adapter)
        layer.rebalance(mb.Placement([1, 2, 3, 4, 5, 5, 1, 0], layer.placement.num_ranks))
        layer.requires_grad_()(x.requires_grad_(), adapter_ids=torch.tensor([0, -1, 0, 0, -1])).sum().backward()
        layer.state_dict()
    return mode.found


def test_the_check_finds_operators_without_a_kernel():
    with Fallbacks() as mode:
        (torch.ones(2).copysign(torch.ones(2)) + 1).nonzero_static(size=2)
    assert mode.found == {"copysign.Tensor", "nonzero_static.default"}


@pytest.mark.parametrize(("quantization", "activation"), list(zip(FORMATS, ACTIVATIONS[::-1], strict=True)), ids=str)
def test_no_operator_falls_back_to_the_cpu(ascend, quantization, activation):
    config = dataclasses.replace(CONFIG, quantization=quantization, activation=activation)
    assert fallbacks_of(ascend("A5").backend, config) == set()


def no_dispatcher_falls_back():
    backend = on_model("A2").backend
    for parallel in Layout(experts=2).every_way():
        assert fallbacks_of(backend, dataclasses.replace(CONFIG, quantization="w8a8-int8"), parallel) == set()


def test_no_dispatcher_falls_back_to_the_cpu():
    run_ranks(2, no_dispatcher_falls_back)
