"""The conformance checks. Most take a backend and a config, and such a check's name is the case's title in reports."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch

from moe_backends import reference
from moe_backends.backend import Batch
from moe_backends.checkpoints.schema import ROUTED
from moe_backends.config import MoEConfig
from moe_backends.layer import MoELayer
from moe_backends.layer.expert_map import ExpertMap
from moe_backends.layer.experts import GroupedExperts
from moe_backends.parallel.placement import Placement, divide
from moe_backends.parallel.sharding import Shard
from moe_backends.routes import STRAY, LocalRoutes, LogicalRoutes
from moe_backends.runtime.functional import fused_experts
from moe_backends.runtime.runner import runner_for
from moe_backends.specs import experts_specs
from moe_backends.testing.subject import NotApplicableError, Subject, as_stored, expect, expect_close

MODEL_SIZE: Mapping[str, Any] = {"hidden_size": 1024, "intermediate_size": 512, "num_logical_experts": 64, "top_k": 8}
MODEL_TOKENS = 32, 128, 512, 1120


def output(subject: Subject, config: MoEConfig) -> None:
    layer, weights = subject.layer(config)
    subject.compare(layer, weights, 1, 19)
    read_back(subject, layer)


def token_counts(subject: Subject, config: MoEConfig) -> None:
    """Check token counts on both sides of the thresholds at which backends tend to switch kernels."""
    subject.compare(*subject.layer(config), 0, 2, 3, 5, 33, 129, 515)


def several_tokens(subject: Subject, config: MoEConfig) -> None:
    layer, weights = subject.layer(config)
    subject.compare(layer, weights, 11)
    read_back(subject, layer)


def many_tokens(subject: Subject, config: MoEConfig) -> None:
    """Check a long batch that is not contiguous: it is every other column of a wider tensor."""
    (layer, weights), (x, logits) = subject.layer(config), subject.inputs(config, 301)
    want = reference.forward(config, weights, x.cpu(), router_logits=logits.cpu())
    expect_close(config, layer(x.repeat_interleave(2, 1)[:, ::2], logits), want, "the output for 301 strided tokens")


def model_size(subject: Subject, config: MoEConfig) -> None:
    """Check sizes that get the tiles of real models, with 4 to 140 rows per expert. A sample of rows is compared."""
    if subject.device.type == "cpu":
        raise NotApplicableError("too slow on a CPU")
    config = dataclasses.replace(config, **MODEL_SIZE)
    layer, weights = subject.layer(config)
    for tokens in MODEL_TOKENS:
        (x, logits), rows = subject.inputs(config, tokens), slice(None, None, tokens // 32)
        want = reference.forward(config, weights, x[rows].cpu(), router_logits=logits[rows].cpu(), dtype=torch.float32)
        expect_close(config, layer(x, logits)[rows], want, f"the output for {tokens} tokens")


def float32_sum(subject: Subject, config: MoEConfig) -> None:
    """Check two routes to one expert that nearly cancel. 16-bit routing weights or sums would lose the difference."""
    layer, weights = subject.layer(config)
    for tokens in (1, 19):
        x, _ = subject.inputs(config, tokens)
        ids, factors = torch.full((tokens, 2), 3), torch.tensor([[1.3 + 2**-12, -1.3]] * tokens)
        want = reference.forward(config, weights, x.cpu(), routes=LogicalRoutes(ids, 256 * factors))
        y = layer(x, routes=LogicalRoutes(ids.to(x.device), 256 * factors.to(x.device)))
        typical = (y.cpu() / want - 1).abs().median()  # the median, as the GEMMs may round a few values differently
        expect(typical <= 0.02, f"for {tokens} tokens the weighted sum is not in float32")


def routing(subject: Subject, config: MoEConfig) -> None:
    """Check that ties go to the lowest id, that non-finite logits get valid ids, and that load is counted once."""
    layer, weights = subject.layer(config)
    subject.compare(layer, weights, 1, 19)
    x, logits = subject.inputs(config, 9)
    logits[0], logits[1], logits[2, 1], logits[3, 0] = 0, math.nan, math.inf, -math.inf
    got, want = layer.route(logits), reference.route(config, logits.cpu().double(), weights.get("selection_bias"))
    expect(got.ids.tolist() == want.ids.tolist(), f"the ids are {got.ids.tolist()}, not {want.ids.tolist()}")
    close = torch.allclose(got.weights.cpu().double(), want.weights, 1e-5, 1e-7, equal_nan=True)
    expect(close, f"the weights are {got.weights.tolist()}, not {want.weights.tolist()}")
    layer.expert_load(reset=True)
    layer(x, logits)
    counted = want.ids[~want.weights.isnan()].bincount(minlength=config.num_logical_experts)
    expect(layer.expert_load().tolist() == counted.tolist(), "the load is not the number of routes to each expert")


def negative_bias(subject: Subject, config: MoEConfig) -> None:
    """Check biased scores that are all negative. An excluded group must lose to them, so its mask cannot be 0."""
    (layer, weights), (_, logits) = subject.layer(config), subject.inputs(config, 9)
    bias = weights["selection_bias"].float() - 4
    layer.load_weights(selection_bias=bias)
    got, want = layer.route(logits).ids.tolist(), reference.route(config, logits.cpu().double(), bias).ids.tolist()
    expect(got == want, f"the ids are {got}, not {want}")


def odd_routes(subject: Subject, config: MoEConfig) -> None:
    """Check skipped routes with NaN weights, tokens that list an expert twice, and mostly idle experts."""
    layer, weights = subject.layer(config)
    for rows in ([[0, -1]], [[-1, -1]], [[3, 3]], [[-1, -1]] * 7 + [[-1, 1]], [[2, 2], [-1, -1], [2, -1]] * 7):
        ids, (x, _) = torch.tensor(rows), subject.inputs(config, len(rows))
        factors = torch.full(ids.shape, 0.75).masked_fill(ids < 0, math.nan)
        want = reference.forward(config, weights, x.cpu(), routes=LogicalRoutes(ids, factors))
        y = layer(x, routes=LogicalRoutes(ids.to(x.device), factors.to(x.device)))
        expect_close(config, y, want, f"the output for ids {rows[-3:]}")


def bad_rows(subject: Subject, config: MoEConfig) -> None:
    """Check that a NaN input or an invalid id makes only its own row NaN, and that a row of zeros stays finite."""
    layer, _ = subject.layer(config)
    x, logits = subject.inputs(config, 12)
    x[4] = 0
    routes, experts = layer.route(logits), layer.experts
    ids = routes.ids.int()
    clean = experts.runner.run(experts.weights, Batch(x), LocalRoutes(ids, routes.weights))
    expect(clean.isfinite().all(), "a row of zeros gave NaN or infinity")
    x[0], ids[1, 0], ids[2, 1] = math.nan, STRAY, config.num_physical_experts
    y = experts.runner.run(experts.weights, Batch(x), LocalRoutes(ids, routes.weights))
    expect(y[:3].isnan().any(1).all(), "a row of NaN or an invalid id gave a finite output")
    expect_close(config, y[3:], clean[3:].cpu().double(), "the output for the other rows")


def arguments(subject: Subject, config: MoEConfig) -> None:
    """Check that `run` takes both dtypes of the addend and of the ids, and leaves the batch and routes unchanged."""
    layer, weights = subject.layer(config)
    dtypes = (config.dtype, torch.int64), (torch.float32, torch.int32)
    for tokens, (dtype, id_dtype) in itertools.product((1, 19), dtypes):
        x, logits = subject.inputs(config, tokens)
        routes, addend = layer.route(logits), subject.inputs(config, tokens, 1)[0].to(dtype) / 8
        ids = routes.ids.to(id_dtype)
        given = {"batch.x": x, "batch.addend": addend, "routes.ids": ids, "routes.weights": routes.weights}
        before = {name: tensor.clone() for name, tensor in given.items()}
        want = reference.forward(config, weights, x.cpu(), router_logits=logits.cpu()) + addend.cpu()
        y = layer.experts.runner.run(layer.experts.weights, Batch(x, addend), LocalRoutes(ids, routes.weights))
        for name, tensor in given.items():
            expect(torch.equal(tensor, before[name]), f"`run` wrote to {name}")
        expect_close(config, y, want, f"the output for {tokens} tokens with a {dtype} addend")


def int8_activations(subject: Subject, config: MoEConfig) -> None:
    """Check that each projection quantizes its input, which on random inputs changes less than the tolerance.

    Column 0 of the input sets the scale, and its weights are 0. The others are 1.375 steps, which round to 1.
    """

    def coarse(rows: torch.Tensor) -> torch.Tensor:
        rows = rows.sign() * 1.375 / 2
        rows[:, 0] = 127 / 2
        return rows

    (layer, _), (x, logits) = subject.layer(config), subject.inputs(config, 19)
    for name, tokens in itertools.product(("gate_up", "down"), (1, 19)):
        given = {key: tensor.clone() for key, tensor in subject.weights(config)[0].items()}
        given[name][..., 0], rows = 0, coarse(x)
        if name == "down":  # the tokens select column 0 of gate_up, where the gate is constant
            gate, up = given["gate_up"][..., 0].chunk(2, 1)
            gate[:], up[:], rows = 1, coarse(up), torch.zeros_like(x)
            rows[:, 0] = 1
        layer.load_weights(**given)
        weights = as_stored(config, given, subject.device)
        want = reference.forward(config, weights, rows[:tokens].cpu(), router_logits=logits[:tokens].cpu())
        what = f"the output for {tokens} tokens that depend on quantizing the input of {name}"
        expect_close(config, layer(rows[:tokens], logits[:tokens]), want, what)


def int8_range(subject: Subject, config: MoEConfig) -> None:
    """Check weights of -128 and scales of both signs, which a checkpoint may hold whatever the quantizer produces."""
    layer, portable = subject.layer(config)[0], MoELayer(config, subject.device, "portable")
    portable.load_weights(**subject.weights(config)[0])
    for slot in range(config.num_physical_experts):
        packed = {name: tensor.clone() for name, tensor in portable.experts.packed(slot).items()}
        for name in ("gate_up", "down"):
            packed[name].diagonal().fill_(-128)
            packed[f"{name}_scale"][::2] *= -1
        for each in (layer, portable):
            each.experts.load(packed, [slot])
    _expect_same_packing(layer, portable)
    subject.compare(layer, portable.cpu().read_weights(), 1, 19)


def reload(subject: Subject, config: MoEConfig) -> None:
    """Check that reloading one matrix or all of them leaves nothing of the old weights, and writes in place."""
    layer, old = subject.layer(config)
    subject.compare(layer, old, 3)
    addresses, (given, new) = (
        [tensor.data_ptr() for tensor in layer.experts.weights.values()],
        subject.weights(config, 1),
    )
    layer.load_weights(down=given["down"])
    subject.compare(layer, {**old, "down": new["down"]}, 3)
    layer.load_weights(**given)
    subject.compare(layer, new, 3)
    expect(addresses == [t.data_ptr() for t in layer.experts.weights.values()], "a reload moved the weights")


def read_back(subject: Subject, layer: MoELayer) -> None:
    """Check that a layout of the backend's own reads back bit for bit. `layer` is from `Subject.layer`."""
    if not layer.experts.is_repacked:
        return
    portable = MoELayer(layer.config, subject.device, "portable")
    portable.load_weights(**subject.weights(layer.config)[0])
    _expect_same_packing(layer, portable)


def _expect_same_packing(layer: MoELayer, portable: MoELayer) -> None:
    for slot in range(layer.config.num_physical_experts) if layer.experts.is_repacked else ():
        got = layer.experts.packed(slot)
        for name, want in portable.experts.packed(slot).items():
            is_alike = name in got and (got[name].shape, got[name].dtype) == (want.shape, want.dtype)
            expect(is_alike, f"`read` does not return {name} as {want.dtype} {list(want.shape)}")
            expect(torch.equal(got[name], want), f"`read` does not return the {name} that was loaded into slot {slot}")


def rebalance(subject: Subject, config: MoEConfig) -> None:
    """Check that all of an expert's state moves with its tensors, and that slots are not taken for logical ids."""
    layer, weights = subject.layer(dataclasses.replace(config, num_redundant_experts=2))
    subject.compare(layer, weights, 3)
    read_back(subject, layer)
    layer.rebalance(_scrambled(config, 1))
    subject.compare(layer, weights, 1, 19)


def expert_range(subject: Subject, config: MoEConfig) -> None:
    """Check that the outputs of two simulated ranks add up, with logical, physical and local counts all different."""
    config = dataclasses.replace(config, num_redundant_experts=2)
    (whole,), slots_by_rank = experts_specs(config), divide(range(config.num_physical_experts), 2)
    (given, weights), ranks = subject.weights(config), []
    for rank, slots in enumerate(slots_by_rank):
        subject.skip_if_refused(
            spec := dataclasses.replace(whole, num_local_experts=len(slots), local_route_fraction=0.5)
        )
        expert_map = ExpertMap(config.counts, 2, slots_by_rank, rank, subject.device)
        expert_map.assign(_scrambled(config, 2))
        experts = GroupedExperts(runner_for(subject.backend, spec, None, subject.device), Shard.whole(spec))
        for logical_id, own in expert_map.local_slots.items():
            experts.load({name: given[name][logical_id] for name in ROUTED if name in given}, own)
        ranks.append((expert_map, experts))
    for tokens in (1, 19):
        x, logits = subject.inputs(config, tokens)
        routes = reference.route(config, logits)
        terms = [experts.run(Batch(x), each.to_local(each.to_physical(routes))) for each, experts in ranks]
        want = reference.forward(config, weights, x.cpu(), router_logits=logits.cpu())
        expect_close(config, terms[0] + terms[1], want, f"the sum of two ranks' terms for {tokens} tokens")


def graph_replay(subject: Subject, config: MoEConfig) -> None:
    """Check that a captured graph sees new input, a rebalance and a reload, with and without a shared expert."""
    module = getattr(torch, subject.device.type, None)
    kind = getattr(module, f"{subject.device.type.upper()}Graph", None)
    if module is None or kind is None:
        raise NotApplicableError(f"torch has no graphs for {subject.device.type} devices")
    for shared, tokens in itertools.product((0, config.intermediate_size), (1, 19)):
        config = dataclasses.replace(config, num_redundant_experts=2, shared_intermediate_size=shared)
        (layer, _), (x, logits), graph = subject.layer(config), subject.inputs(config, tokens), kind()
        with module.device(subject.device):
            layer(x, logits)
            with module.graph(graph):
                y = layer(x, logits)
            given, weights = subject.weights(config, 1)
            layer.load_weights(**given)
            layer.rebalance(_scrambled(config, 1))
            for tensor, values in zip((x, logits), subject.inputs(config, tokens, 1), strict=True):
                tensor.copy_(values)
            graph.replay()
        want = reference.forward(config, weights, x.cpu(), router_logits=logits.cpu())
        expect_close(config, y, want, f"a replay with {tokens} tokens")


def borrowed(subject: Subject, config: MoEConfig, interleaved: bool = False) -> None:
    """Check `fused_experts` on the caller's own tensors, both contiguous and transposed."""
    subject.skip_if_refused(dataclasses.replace(experts_specs(config)[0], borrowed=True, interleaved=interleaved))
    (given, weights), (x, logits) = subject.weights(config), subject.inputs(config, 19)
    gate_up, down, routes = given["gate_up"], given["down"], reference.route(config, logits)
    if interleaved:
        gate_up = torch.stack(gate_up.chunk(2, 1), 2).flatten(1, 2)
    want = reference.forward(config, weights, x.cpu(), router_logits=logits.cpu())
    layouts = {"contiguous": (gate_up, down), "transposed": (_transposed(gate_up), _transposed(down))}
    for what, (first, second) in layouts.items():
        y = fused_experts(
            x, first, second, routes.ids, routes.weights,
            activation=config.activation, interleaved=interleaved, backend=subject.backend,
        )  # fmt: skip
        expect_close(config, y, want, f"the output for {what} weights")


def _transposed(weights: torch.Tensor) -> torch.Tensor:
    return weights.mT.contiguous().mT


def _scrambled(config: MoEConfig, ranks: int) -> Placement:
    """Return a placement with two redundant slots. Expert 1 is on both ranks, and expert 0 only in the last slot.

    That slot's index is beyond the logical count, so a backend that confuses the two counts fails.
    """
    others = range(1, config.num_logical_experts)
    return Placement([*others, others[-1], 1, 0], ranks)
