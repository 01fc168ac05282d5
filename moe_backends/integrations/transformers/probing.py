"""Checking on a few tokens that a block computes what its family's entry says, before its code is given up."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from moe_backends import reference
from moe_backends.base.modes import without_autocast
from moe_backends.checkpoints.reader import LayerReader
from moe_backends.config import MoEConfig
from moe_backends.integrations.transformers.blocks import MoEBlock
from moe_backends.integrations.transformers.stock import stock_copy
from moe_backends.parallel.sharding import Shard
from moe_backends.portable.router import route
from moe_backends.specs import experts_specs, router_spec

_TOKENS, _CANDIDATES = 8, 256


class _Stack:
    """One of the reference's [E, ...] tensors, read an expert at a time."""

    def __init__(self, read: Callable[[int], dict[str, torch.Tensor]], name: str) -> None:
        self._read, self._name = read, name

    def __getitem__(self, expert: int) -> torch.Tensor:
        return self._read(expert)[self._name]


@torch.no_grad()
def check_block(block: MoEBlock, reader: LayerReader) -> None:
    """Raise `ValueError` unless the block's own code agrees with the reference. `reader` has its dense tensors."""
    config, stock, siblings = reader.config, block.stock, [stock_copy(each) for each in block.siblings.values()]
    routed, *shared = experts_specs(config)
    read = functools.lru_cache(1)(functools.partial(reader.expert, shard=Shard.whole(routed)))
    weights: dict[str, Any] = {**reader.gates(), **{name: _Stack(read, name) for name in routed.tensors}}
    for spec in shared:
        weights |= {f"shared_{name}": tensor for name, tensor in reader.shared_expert(Shard.whole(spec)).items()}

    x = _stable_tokens(config, weights)
    x = x.to(stock.experts.down_proj)
    with without_autocast(x.device):
        try:
            theirs = stock.eval()(x[None].clone())
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # such as `grouped_mm` on a width that is not aligned
            raise ValueError(f"the block's own code failed on sample tokens: {error}") from error
        if isinstance(theirs, tuple) != bool(block.model_config.family.returns):
            raise ValueError("the block does not return what its family's entry says")
        theirs = (theirs[0] if isinstance(theirs, tuple) else theirs).view(x.shape) + sum(each(x) for each in siblings)
        ours = reference.forward(config, weights, x, dtype=torch.float32)
    limit, needed = (1e-3, _TOKENS - 1) if config.dtype == torch.float32 else (3e-2, _TOKENS - 2)
    if ((theirs - ours).norm(dim=1) <= limit * ours.norm(dim=1)).sum() < needed:
        raise ValueError("on sample tokens the block does not compute what its config says")


def _stable_tokens(config: MoEConfig, weights: dict[str, Any]) -> torch.Tensor:
    """Return the random tokens whose routes change least under noise, since a 16-bit block rounds its logits."""
    generator = torch.Generator().manual_seed(0)
    router, bias, selection_bias = (
        weights[name].float().cpu() if name in weights else None for name in ("router", "router_bias", "selection_bias")
    )
    assert router is not None
    x = torch.randn(_CANDIDATES, config.hidden_size, generator=generator, device="cpu").to(config.dtype)
    logits = torch.nn.functional.linear(x.float(), router, bias).float()
    sizes = logits.std(correction=0) * torch.logspace(-2.5, -0.5, 16, device="cpu")
    noisy = logits + sizes[:, None, None] * torch.randn(16, *logits.shape, generator=generator, device="cpu")
    ids = route(router_spec(config), torch.cat([logits, *noisy]), selection_bias).ids.sort().values
    ids = ids.unflatten(0, (-1, _CANDIDATES))
    return x[(ids == ids[0]).all(2).sum(0).topk(_TOKENS).indices]
