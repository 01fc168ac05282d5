"""The conformance kit passes correct backends, and fails backends with planted faults."""

import dataclasses
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import moe_backends as mb
from moe_backends.backend import Capabilities
from moe_backends.kernels import backend as triton_backend
from moe_backends.layer.experts import dequantized
from moe_backends.portable import router
from moe_backends.portable.backend import FEATURES, PortableBackend
from moe_backends.portable.experts import PortableExperts
from moe_backends.routes import LocalRoutes
from moe_backends.testing import report
from moe_backends.testing.cases import cases_for, matching
from moe_backends.testing.subject import Subject
from moe_backends_ascend.chips import CHIPS
from moe_backends_cpu import backend as cpu_backend
from tests.support.processes import python
from tests.test_packaging import OFFLINE, PIP

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
NEED_A_DEVICE = "graph replay", "model size", "model size gradients"
DECLARED = {"portable": FEATURES, "cpu": cpu_backend.FEATURES, "cuda, rocm": triton_backend.FEATURES}
DECLARED |= {f"ascend {name}": chip.features for name, chip in CHIPS.items()}


def test_every_feature_of_the_built_in_backends_has_a_case():
    features = triton_backend.FEATURES | FEATURES
    assert {case.feature for case in cases_for(features)} == features | {"dense"}


def test_the_portable_backend_passes():
    results = [report.run_case(case, Subject.find("portable", CPU)) for case in cases_for(FEATURES)]
    assert [result for result in results if result.status != "passed" and result.title not in NEED_A_DEVICE] == []


@pytest.mark.gpu  # the interpreter is far too slow for these sizes
@pytest.mark.parametrize("case", cases_for(triton_backend.FEATURES), ids=lambda case: case.name)
def test_the_kernels_pass(kernels, case):
    case.run(Subject(kernels.backend, kernels.device))


class ZeroOutput(PortableExperts):
    def run(self, weights, batch, routes):
        return torch.zeros_like(batch.x)


class DoubledOutput(PortableExperts):
    def run(self, weights, batch, routes):
        return 2 * super().run(weights, batch, routes)


class GateAndUpSwapped(PortableExperts):
    def load(self, weights, slot, expert):
        swapped = {name: torch.cat(t.chunk(2)[::-1]) for name, t in expert.items() if name.startswith("gate_up")}
        super().load(weights, slot, {**expert, **swapped})


class LogicalIdsTakenForSlots(PortableExperts):
    def fuse(self, spec):
        def route_and_run(weights, batch, routing):
            routes = router.route(spec, routing.logits, routing.bias)
            return self.run(weights, batch, LocalRoutes(routes.ids, routes.weights))

        return route_and_run


class PhysicalIdsReadAsLogical(PortableExperts):
    def run(self, weights, batch, routes):
        is_replica = (routes.ids >= 5) & (routes.ids < self.spec.num_local_experts)
        return super().run(weights, batch, LocalRoutes(routes.ids - 5 * is_replica, routes.weights))


class ScaleLeftBehind(PortableExperts):
    """Keeps a private copy of down's scales from load time, which a rebalance does not move."""

    def load(self, weights, slot, expert):
        super().load(weights, slot, expert)
        weights["down"].kept = {name: t.clone() for name, t in weights.items() if name == "down_scale"}

    def run(self, weights, batch, routes):
        return super().run({**weights, **weights["down"].kept}, batch, routes)


class ClampIgnored(PortableExperts):
    def __init__(self, spec, device):
        super().__init__(dataclasses.replace(spec, activation=mb.Activation("silu")), device)


class ClampIgnoredWhenQuantized:
    def __new__(cls, spec, device):
        return ClampIgnored(spec, device) if spec.quantization else PortableExperts(spec, device)


class LongQuantizedBatchesLost(PortableExperts):
    def run(self, weights, batch, routes):
        return super().run(weights, batch, routes) * (not self.spec.quantization or len(batch.x) < 64)


class AddendLostWhenQuantized(PortableExperts):
    def run(self, weights, batch, routes):
        return super().run(weights, batch._replace(addend=None) if self.spec.quantization else batch, routes)


class LateRoutesDropped(PortableExperts):
    def run(self, weights, batch, routes):
        return super().run(
            weights, batch, LocalRoutes(routes.ids, routes.weights * (torch.arange(self.spec.top_k) < 8))
        )


class StridesIgnored(PortableExperts):
    def run(self, weights, batch, routes):
        return super().run(weights, batch._replace(x=batch.x.as_strided(batch.x.shape, (batch.x.shape[1], 1))), routes)


class RoutingWeightsDowncast(PortableExperts):
    def run(self, weights, batch, routes):
        return super().run(weights, batch, LocalRoutes(routes.ids, routes.weights.bfloat16().float()))


class AddendOverwritten(PortableExperts):
    def run(self, weights, batch, routes):
        y = super().run(weights, batch, routes)
        if batch.addend is not None:
            batch.addend.copy_(y)
        return y


class ScaleSignLost(PortableExperts):
    def load(self, weights, slot, expert):
        super().load(weights, slot, {name: t.abs() if name.endswith("_scale") else t for name, t in expert.items()})


class LowestInt8Clamped:
    """Has a layout of its own, as far as the core can tell, in which -128 becomes -127."""

    def __init__(self, spec, device):
        experts = PortableExperts(spec, device)
        self.allocate, self.run, self._load = experts.allocate, experts.run, experts.load

    def load(self, weights, slot, expert):
        self._load(weights, slot, {name: t.clamp(min=-127) for name, t in expert.items()})

    def read(self, weights, slot):
        return {name: tensor[slot] for name, tensor in weights.items()}


class IdleExpertsNotZeroed(PortableExperts):
    def backward(self, *arguments):
        found = super().backward(*arguments)
        return {name: each + 1e-6 * (name == "down") for name, each in found.items()}


class RoutingWeightsDetached(PortableExperts):
    def backward(self, *arguments):
        return {name: each * (name != "route_weights") for name, each in super().backward(*arguments).items()}


class Planted(PortableBackend):
    name = "planted"
    features = frozenset({
        "dtype=bfloat16", "activation=silu", "activation=swiglu_clamp_input", "quantization=w8a8-int8",
        "scoring=softmax", "renormalize",
    })  # fmt: skip

    def __init__(self, experts):
        self.build = experts

    def probe(self, device):
        return Capabilities(self.features, "a planted fault")


def failures(backend):
    results = [report.run_case(case, Subject(backend, CPU)) for case in cases_for(backend.features)]
    assert not report.conforms(results)
    return {f"{result.feature}: {result.title}" for result in results if result.status == "failed"}


@pytest.mark.parametrize("experts", [ZeroOutput, DoubledOutput, GateAndUpSwapped])
def test_an_obvious_fault_fails(experts):
    assert {"dense: output", "quantization=w8a8-int8: output"} <= failures(Planted(experts))


@pytest.mark.parametrize(
    ("experts", "caught_by"),
    [
        (LogicalIdsTakenForSlots, "dense: rebalance"),
        (PhysicalIdsReadAsLogical, "dense: rebalance"),
        (ScaleLeftBehind, "quantization=w8a8-int8: rebalance"),
        (ClampIgnored, "activation=swiglu_clamp_input: output"),
        (ClampIgnoredWhenQuantized, "quantization=w8a8-int8: a clamp"),
        (LongQuantizedBatchesLost, "quantization=w8a8-int8: many tokens"),
        (AddendLostWhenQuantized, "quantization=w8a8-int8: shared and zero experts"),
        (LateRoutesDropped, "dense: ten routes"),
        (StridesIgnored, "dense: many tokens"),
        (RoutingWeightsDowncast, "dtype=bfloat16: float32 sum"),
        (AddendOverwritten, "dense: arguments"),
        (ScaleSignLost, "quantization=w8a8-int8: int8 range"),
        (LowestInt8Clamped, "quantization=w8a8-int8: int8 range"),
        (IdleExpertsNotZeroed, "dense: gradients of odd routes"),
        (RoutingWeightsDetached, "dtype=bfloat16: gradients"),
    ],
)
def test_a_fault_that_a_plain_call_would_miss_fails(experts, caught_by):
    failed = failures(Planted(experts))
    assert caught_by in failed
    assert not {"dense: output", "quantization=w8a8-int8: output"} & failed


@pytest.mark.parametrize("unquantized", [None, "gate_up", "down"])
@pytest.mark.parametrize("name", ["w8a8-int8", "w4a8"])
def test_int8_activations_must_be_quantized_for_each_projection(name, unquantized):
    class Experts(PortableExperts):
        def run(self, weights, batch, routes):
            dense = dequantized(self.spec, weights)

            def project(matrix, rows):
                if matrix != unquantized:
                    rows = mb.reference.fake_quantize_inputs(self.spec.quantization.format.inputs, rows.bfloat16())
                return torch.einsum("nrd,nd->nr", dense[matrix][routes.ids.flatten()], rows.float())

            gate, up = project("gate_up", batch.x.repeat_interleave(self.spec.top_k, 0)).chunk(2, 1)
            rows = project("down", torch.nn.functional.silu(gate) * up).unflatten(0, routes.ids.shape)
            return (rows * routes.weights[..., None]).sum(1).to(self.spec.dtype)

    backend = Planted(Experts)
    backend.features |= {f"quantization={name}"}
    (case,) = matching(cases_for(backend.features), f"{name}: int8 activations")
    result = report.run_case(case, Subject(backend, CPU))
    assert f"the input of {unquantized}" in result.reason if unquantized else result.status == "passed"


@pytest.mark.parametrize(("mask", "status"), [(-torch.inf, "passed"), (0, "failed")])
def test_an_excluded_group_must_lose_to_negative_scores(mask, status):
    def build_router(spec, device):
        def top_k(logits, bias):
            groups = (logits.sigmoid() + bias).unflatten(1, (spec.rule.num_groups, -1))
            excluded = groups.amax(2).argsort(1, descending=True)[:, spec.rule.top_groups :, None]
            ids = groups.scatter(1, excluded.expand(-1, -1, groups.shape[2]), mask).flatten(1).topk(spec.top_k).indices
            return mb.LogicalRoutes(ids, logits.sigmoid().gather(1, ids))

        return top_k

    backend = Planted(PortableExperts)
    backend.features |= {"scoring=sigmoid", "selection_bias", "group_score=max"}
    backend.build_router = build_router
    (case,) = matching(cases_for(backend.features), "negative bias")
    assert report.run_case(case, Subject(backend, CPU)).status == status


def test_refusing_everything_does_not_pass():
    backend = Planted(PortableExperts)
    backend.refusals = lambda spec, device: ["no"]
    assert not failures(backend)


def test_the_example_package_is_discovered_and_chosen_and_passes(tmp_path):
    site, junit, matrix = tmp_path / "site", tmp_path / "junit.xml", tmp_path / "matrix.md"
    python(*PIP, "install", *OFFLINE, "--target", site, shutil.copytree(ROOT / "examples/backend", tmp_path / "source"))
    options = "--device", "cpu", "--json", "--junit", junit, "--matrix", matrix
    result = json.loads(python("-m", "moe_backends.cli", "check", *options, path=site).stdout)
    assert (result["backend"], result["passed"], result["support"]["bias"]) == ("example", True, "no")
    assert "| `dtype=float32` | yes (3 passed) |" in matrix.read_text()
    suite = ElementTree.parse(junit).find("testsuite")
    assert (len(suite), suite.get("failures")) == (len(result["cases"]), "0")
    assert "not a multiple of 8" in suite.find("testcase[@name='odd widths']/skipped").get("message")

    skipped = {case["title"] for case in result["cases"] if case["status"] == "skipped"}
    assert skipped == {*NEED_A_DEVICE, "odd widths", "gradients with odd widths"}

    pytest_options = "-m", "pytest", "--pyargs", "moe_backends.testing", "-k", "plain_layer or (w4a16 and odd)"
    assert "2 passed, 1 skipped" in python(*pytest_options, path=site, cwd=tmp_path, MOE_BACKEND="example").stdout


def test_the_support_matrix_in_the_docs_is_current():
    assert report.declared(DECLARED) in (ROOT / "docs/backends.md").read_text()
