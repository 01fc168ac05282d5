"""The tutorial's code, as its page has it, and the reference page. `test_conformance.py` installs the package."""

import dataclasses
import importlib
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import moe_backends as mb
from moe_backends import reference
from moe_backends.backend import Batch, Routing
from moe_backends.parallel.protocol import DispatchSpec
from moe_backends.quantization.formats import FORMATS
from moe_backends.specs import ExpertsSpec, RouterSpec
from moe_backends.testing import report
from moe_backends.testing.adapters import random_adapter
from moe_backends.testing.cases import cases_for, matching
from moe_backends.testing.subject import Subject
from tests.support.cases import Target, assert_close
from tests.support.ranks import parallel_layer, run_ranks

DOCS, PACKAGE, CPU = Path(__file__).parents[2] / "docs", "moe_backends_example", torch.device("cpu")
TUTORIAL, REFERENCE = ((DOCS / f"{name}.md").read_text() for name in ("writing-a-backend", "backend-reference"))


def write_package(folder, page):
    (folder / PACKAGE).mkdir()
    for code, name in re.findall(r'```python\n("""(\w+\.py).*?)```', page, re.DOTALL):
        (folder / PACKAGE / name).write_text(code)


@pytest.fixture
def backend_from(tmp_path, monkeypatch):
    def load(page):
        write_package(tmp_path, page)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(PACKAGE).ExampleBackend()

    yield load
    for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
        del sys.modules[name]


FAULTS = {
    "swapped nibbles": ("[pairs << 4 >> 4, pairs >> 4]", "[pairs >> 4, pairs << 4 >> 4]", "quantization=w4a16: output"),
    "the offset of 8 kept": ("tensor.T ^ 0x88", "tensor.T", "quantization=w4a16: output"),
    "one group size": ("self.spec.quantization.group_width(depth)", "128", "w4a16: group_size=32"),
    "slot 0's scales": ('_scale"][slot]', '_scale"][0]', "quantization=w4a16: output"),
    "no partial group": ("scales[:depth]", "scales", "w4a16: widths that end in a partial block"),
    "a read that only transposes": ("_convert(name, weights[name][slot])", "weights[name][slot].T", "w4a16: output"),
    "a lost addend": (" if batch.addend is None else batch.addend.float()", "", "dense: a shared expert"),
    "16-bit routing weights": ("picks, None]", "picks, None].bfloat16()", "dtype=bfloat16: float32 sum"),
    "an invalid id ignored": (".masked_fill(has_invalid_id, torch.nan)", "", "w4a16: bad rows"),
    "a skipped route made NaN": ("routes.ids < SKIP", "routes.ids < 0", "w4a16: odd routes"),
    "ties to the highest id": ("descending=True, stable=True)", "stable=True).flip(1)", "scoring=softmax: routing by"),
    "NaN logits hidden": ("weights.where(is_valid, torch.nan)", "weights", "scoring=softmax: routing by"),
    "no renormalization": ("if self.spec.rule.renormalize:", "if False:", "renormalize: routing by softmax"),
    "detached routing weights": ('given["route_weights"]', "routes.weights", "dense: gradients of odd routes"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_kit_catches_a_fault_in_the_tutorials_backend(backend_from, fault):
    right, wrong, pattern = FAULTS[fault]
    assert TUTORIAL.count(right) == 1
    subject = Subject(backend_from(TUTORIAL.replace(right, wrong)), CPU)
    (case,) = matching(cases_for(subject.features), pattern)
    assert report.run_case(case, subject).status == "failed"


def test_the_tutorials_backend_is_saved_converted_and_trained(backend_from):
    config, target = mb.MoEConfig(64, 64, 4, 2, quantization="w4a16"), Target(backend_from(TUTORIAL), CPU)
    portable, weights = Target("portable", CPU).layer(config)
    layer, x = target.layer(config, weights)[0].float(), torch.randn(5, 64, requires_grad=True)
    torch.testing.assert_close(layer.state_dict(), portable.float().state_dict(), rtol=0, atol=0)
    assert_close(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (layer, portable)))


def the_dispatcher_matches_the_reference(folder):
    sys.path.insert(0, str(folder))
    backend = importlib.import_module(PACKAGE).ExampleBackend()
    parallel = mb.Parallel(dist.group.WORLD, dispatch=importlib.import_module(f"{PACKAGE}.dispatcher").GatherDispatcher)
    config = mb.MoEConfig(32, 32, 4, 2, shared_intermediate_size=16, dtype=torch.float32)
    whole, weights = Target("portable", CPU).layer(config)
    layer = parallel_layer(Target(backend, CPU), config, weights, parallel)
    for first, capacity in ((2, None), (0, None), (3, 4)):
        x, own = torch.randn(5, 32, requires_grad=True), slice(first, 5) if dist.get_rank() else slice(first)
        got, want = layer(x[own], capacity=capacity), reference.forward(config, weights, x)[own]
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (got, want)))

    layer, adapter = parallel_layer(Target("portable", CPU), config, weights, parallel), random_adapter(config, 2)
    ids = torch.tensor([whole.add_adapter(adapter), -1, -1, layer.add_adapter(adapter), 0])
    assert_close(layer(x[own], adapter_ids=ids[own]), whole(x, adapter_ids=ids)[own])


def test_the_dispatcher_matches_the_reference(tmp_path):
    write_package(tmp_path, TUTORIAL)
    run_ranks(2, the_dispatcher_matches_the_reference, tmp_path)


def test_the_reference_names_every_field():
    records = ExpertsSpec, RouterSpec, DispatchSpec, mb.Quantization
    fields = [field.name for record in records for field in dataclasses.fields(record)]
    assert [name for name in (*fields, *Batch._fields, *Routing._fields) if f"{name}`" not in REFERENCE] == []


def decoded(kind, codes, columns):
    """Follow the reference page's table of types."""
    if kind in ("int4", "e2m1"):
        codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)[:, :columns].long()
        return (
            codes - 8
            if kind == "int4"
            else torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - codes // 8 * 2)
        )
    if kind == "e8m0":
        return 2 ** (codes - 127.0)
    return (codes.view(torch.float8_e4m3fn) if kind == "e4m3" else codes).float()


@pytest.mark.parametrize("name", FORMATS)
def test_the_reference_is_enough_to_dequantize_each_format(name):
    ((element, group, scale),) = re.findall(rf"^\| `{name}` \| (\w+) \| (.+?) \| (.+?) \|", REFERENCE, re.MULTILINE)
    layer, _ = Target("portable", CPU).layer(mb.MoEConfig(163, 136, 1, 1, quantization=name))
    packed, size = layer.experts.packed(0), int({"The row": 163, "`group_size`": 128}.get(group, group))
    scales = decoded(scale, packed["gate_up_scale"], None).repeat_interleave(size, 1)[:, :163].unflatten(0, (2, -1))
    if name == "fp8-block":
        scales = scales.repeat_interleave(128, 1)[:, :136]
    if scale == "e4m3":
        scales = scales * packed["gate_up_global"][:, None, None]
    want = layer.read_weights()["gate_up"][0]
    assert torch.equal(decoded(element, packed["gate_up"], 163) * scales.flatten(0, 1), want)
