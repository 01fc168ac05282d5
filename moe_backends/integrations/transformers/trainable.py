"""A model's trainable adapter: creating it, finding it, and reading it back."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from moe_backends.base.checks import check_int, check_positive, check_type
from moe_backends.checkpoints.names import layer_number
from moe_backends.integrations.transformers import adapters, peft_adapter
from moe_backends.integrations.transformers.accelerated import AcceleratedBlock, accelerated_blocks
from moe_backends.integrations.transformers.model_guard import outermost_models
from moe_backends.integrations.transformers.updating import WRAPPERS
from moe_backends.layer import MoELayer
from moe_backends.layer.trainable import TrainableAdapter
from moe_backends.lora import Adapter, Factors, LayerAdapter
from moe_backends.lora.factors import named_factors, with_factors
from moe_backends.specs import MAX_ADAPTER_RANK


class Trained(NamedTuple):
    """A block that has a trainable adapter. `host` is as in `accelerated_blocks`."""

    host: str
    block: AcceleratedBlock
    adapter: TrainableAdapter


def trained_blocks(model: nn.Module) -> list[Trained]:
    pools = ((host, block, block.layer.adapters) for host, block in accelerated_blocks(model))
    return [Trained(host, block, pool.trainable) for host, block, pool in pools if pool and pool.trainable]


def add_trainable(model: nn.Module, rank: int, alpha: float, shared_outer: bool) -> int:
    check_int("rank", rank, 1, MAX_ADAPTER_RANK)
    check_positive("alpha", alpha)
    check_type("shared_outer", shared_outer, bool)
    blocks = adapters.blocks_of(model)
    _check_numbers(blocks)
    for host, block in blocks.items():
        experts = block.stock.experts.module.get()
        if any(module._modules.get("base_layer") is experts for module in model.modules()):
            raise ValueError(
                f"PEFT has an adapter for the experts of {host} already; leave them out of its target_parameters and "
                "target_modules, or merge it first"
            )
    return adapters.install(model, lambda block: _initial(block.layer, rank, alpha / rank, shared_outer), True)


def _check_numbers(blocks: Mapping[str, AcceleratedBlock]) -> None:
    numbers = [layer_number(host) for host in blocks]
    for host, number in zip(blocks, numbers, strict=True):
        if number is None or numbers.count(number) > 1:
            raise ValueError(
                f"an adapter for {host} could not be saved, because adapters name experts by the number of a decoder "
                "layer, and that does not identify these; train them with PEFT"
            )


def _initial(layer: MoELayer, rank: int, scale: float, shared_outer: bool) -> LayerAdapter:
    """Return PEFT's initial factors: A uniform within 1 / sqrt(its width), and B zero. Gate and up share their A."""
    config = layer.config
    experts, hidden, inner = config.num_logical_experts, config.hidden_size, config.intermediate_size
    outer = 1 if shared_outer else experts
    # The ranks may be seeded differently, so all of them use the first one's seed.
    seed = layer.parts.ranks.gather(int(torch.randint(2**62, (), device="cpu")), layer.device)[0]
    generator = torch.Generator().manual_seed(seed)

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.float32, device="cpu")

    def uniform(count: int, width: int) -> torch.Tensor:
        return zeros(count, rank, width).uniform_(-(width**-0.5), width**-0.5, generator=generator)

    up = Factors(uniform(outer, hidden), zeros(experts, inner, rank), scale)
    down = Factors(uniform(experts, inner), zeros(outer, hidden, rank), scale)
    return LayerAdapter(experts, up if config.activations[0].parts == 2 else None, up, down)


def from_model(model: nn.Module) -> Adapter:
    if not trained_blocks(model):
        raise ValueError(f"this {type(model).__name__} has no trainable adapter; call lora.add_trainable on it first")
    found, adapter = peft_adapter.read(model, base_of(model)), experts_adapter(model)
    ours = {id(factor) for each in trained_blocks(model) for factor in each.adapter.parameters()}
    trainable = [
        name for name, each in base_of(model).named_parameters() if each.requires_grad and id(each) not in ours
    ]
    if left := [name for name in trainable if not found.has(name)]:
        warnings.warn(
            f"{len(left)} trainable parameters are not part of an adapter, such as {left[0]}, so what they learned is "
            "left out; keep them with save_pretrained, or call model.requires_grad_(False) before adding adapters",
            stacklevel=3,
        )
    factors = [item for each in trained_blocks(model) for item in each.adapter.factors.items()]
    is_zero = not any(each.b.any() for layer in adapter.layers.values() for each in layer.projections.values())
    if is_zero and not any(factor.requires_grad for name, factor in factors if name.endswith("_b")):
        warnings.warn(
            "the experts' adapter is frozen and every B is still zero, so it has learned nothing; freeze the model "
            "before lora.add_trainable, not after it",
            stacklevel=3,
        )
    config = {**found.config, **adapter.source_config}
    return dataclasses.replace(adapter, others=found.tensors, other_scales=found.scales, source_config=config)


def experts_adapter(model: nn.Module) -> Adapter:
    """Return the trainable adapter alone, on the CPU, with the names that the stock model has for its blocks."""
    base: Any = base_of(model)
    trained, layers = trained_blocks(base), dict[Any, LayerAdapter]()
    for host, block, adapter in trained:
        path, whole = WRAPPERS.sub("", host), block.layer.read_adapter(adapter.slot)
        tensors = {name: factor.cpu() for name, factor in named_factors(whole).items()}
        name = path if block.stock.block else path.rpartition(".")[0]
        layers[layer_number(host)] = with_factors(whole, tensors, name=name, order_is_guessed=False)
    kind = next(each for each in type(base).__mro__ if not each.__name__.startswith("FSDP"))
    config = {
        "base_model_name_or_path": getattr(base, "name_or_path", None) or None,
        "auto_mapping": {"base_model_class": kind.__name__, "parent_library": kind.__module__},
    }
    block = trained[0].block
    is_gated = block.layer.config.activations[0].parts == 2
    return Adapter(layers, interleaved=block.is_interleaved, gated=is_gated, source_config=config)


def base_of(model: nn.Module) -> nn.Module:
    """Return the transformers model that has the trainable adapter, without wrappers such as PEFT's or DDP's."""
    found = [each for each in outermost_models(model) if trained_blocks(each)]
    if len(found) > 1:
        raise ValueError(f"this {type(model).__name__} holds {len(found)} models with trainable adapters; pass one")
    return found[0] if found else model


@contextlib.contextmanager
def deselected(model: nn.Module) -> Iterator[None]:
    """Within the block, the sequences for which the trainable adapter is selected use none."""
    with contextlib.ExitStack() as undo:
        for _, block, adapter in trained_blocks(model):
            if (ids := block.adapter_ids) is not None:
                undo.callback(setattr, block, "adapter_ids", ids)
                block.adapter_ids = _without(ids, adapter.slot)
        yield


def set_enabled(model: nn.Module, is_enabled: bool) -> None:
    """Deselect the trainable adapter, or undo that unless `select_adapters` has been called since."""
    for _, block, adapter in trained_blocks(model):
        if is_enabled and adapter.suspended_ids is not None:
            block.adapter_ids, adapter.suspended_ids = adapter.suspended_ids, None
        elif not is_enabled and (ids := block.adapter_ids) is not None and adapter.slot in ids:
            block.adapter_ids, adapter.suspended_ids = _without(ids, adapter.slot), ids


def _without(ids: torch.Tensor, slot: int) -> torch.Tensor | None:
    others = ids.masked_fill(ids == slot, -1)
    return others if (others >= 0).any() else None
