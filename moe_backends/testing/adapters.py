"""The conformance kit's LoRA check."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from moe_backends import reference
from moe_backends.config import MoEConfig
from moe_backends.lora.factors import Factors, LayerAdapter
from moe_backends.parallel.placement import Placement
from moe_backends.testing.subject import Subject, Tensors, expect, expect_close


def random_adapter(config: MoEConfig, rank: int, shared_outer: bool = False, seed: int = 0) -> LayerAdapter:
    """Return an adapter that changes each projection's output by about that output's own magnitude.

    With `shared_outer`, gate and up also share their A.
    """
    generator, experts = torch.Generator().manual_seed(seed), config.num_logical_experts
    hidden, inner, outer = config.hidden_size, config.intermediate_size, 1 if shared_outer else experts

    def draw(*shape: int) -> torch.Tensor:
        return (torch.randn(shape, generator=generator) * shape[-1] ** -0.5).to(config.dtype)

    up = Factors(draw(outer, rank, hidden), draw(experts, inner, rank), 0.7)
    gate = Factors(up.a if shared_outer else draw(outer, rank, hidden), draw(experts, inner, rank), 0.7)
    down = Factors(draw(experts, rank, inner), draw(outer, hidden, rank), 1.3)
    return LayerAdapter(experts, gate if config.activations[0].parts == 2 else None, up, down)


def mixed_reference(
    config: MoEConfig,
    weights: Tensors,
    adapters: Mapping[int, LayerAdapter],
    x: torch.Tensor,
    logits: torch.Tensor,
    ids: torch.Tensor,
) -> torch.Tensor:
    """Return the reference output for a batch with mixed adapters, computing each adapter's rows separately."""
    x, logits, ids = x.cpu(), logits.cpu(), ids.cpu()
    y = torch.empty(x.shape, dtype=torch.float64)
    for slot in ids.unique().tolist():
        rows, updates = ids == slot, _updates(config, adapters[slot]) if slot >= 0 else None
        y[rows] = reference.forward(config, weights, x[rows], router_logits=logits[rows], updates=updates)
    return y


def _updates(config: MoEConfig, adapter: LayerAdapter) -> dict[str, torch.Tensor]:
    def delta(factors: Factors | None, rows: int, depth: int) -> torch.Tensor:
        zeros = torch.zeros(config.num_logical_experts, rows, depth, dtype=torch.float64)
        return zeros if factors is None else zeros + factors.scale * factors.b.double() @ factors.a.double()

    hidden, inner, first = config.hidden_size, config.intermediate_size, (adapter.gate, adapter.up)
    gate_up = [delta(factors, inner, hidden) for factors in first[-config.activations[0].parts :]]
    return {"gate_up": torch.cat(gate_up, 1), "down": delta(adapter.down, hidden, inner)}


def mixed_adapters(subject: Subject, config: MoEConfig, counts: Sequence[int] = (1, 19)) -> None:
    """Check adapters of different ranks in one batch, after one was replaced and the experts were rebalanced."""
    config = dataclasses.replace(config, num_redundant_experts=1)
    (layer, weights), adapters = subject.layer(config), {}
    replaced = layer.add_adapter(random_adapter(config, 5, seed=3))
    for seed, (rank, shared_outer) in enumerate([(16, False), (3, True), (20, False)]):
        adapter = random_adapter(config, rank, shared_outer, seed)
        adapters[layer.add_adapter(adapter)] = adapter
        if not seed:
            layer.remove_adapter(replaced)
    layer.rebalance(Placement([*range(1, config.num_logical_experts), 1, 0]))
    for tokens in counts:
        (x, logits), ids = subject.inputs(config, tokens), ((torch.arange(tokens) + 1) % 4 - 1).to(subject.device)
        y, want = layer(x, logits, adapter_ids=ids), mixed_reference(config, weights, adapters, x, logits, ids)
        expect_close(config, y, want, f"the output for {tokens} tokens with adapters")
    expect(torch.equal(layer(x, logits, adapter_ids=ids), y), "a second call with adapters was not bit-identical")
