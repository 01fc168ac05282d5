"""Checking on a few tokens that a block computes what its family's entry says, before its code is given up."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from moe_backends import reference
from moe_backends.checkpoints.reader import LayerReader
from moe_backends.integrations.transformers.sites import Site
from moe_backends.modes import without_autocast
from moe_backends.sharding import Shard
from moe_backends.specs import experts_specs

_TOKENS = 8


class _Stack:
    """One of the reference's [E, ...] tensors, read an expert at a time."""

    def __init__(self, read: Callable[[int], dict[str, torch.Tensor]], name: str) -> None:
        self._read, self._name = read, name

    def __getitem__(self, expert: int) -> torch.Tensor:
        return self._read(expert)[self._name]


@torch.no_grad()
def check_block(site: Site, reader: LayerReader) -> None:
    """`reader` has the block's dense tensors. In 16 bits the block rounds its logits, which reroutes many tokens."""
    config, block, beside = reader.config, site.block, list(site.beside.values())
    routed, *shared = experts_specs(config)
    read = functools.lru_cache(1)(functools.partial(reader.expert, shard=Shard.whole(routed)))
    weights: dict[str, Any] = {**reader.gates(), **{name: _Stack(read, name) for name in routed.tensors}}
    for spec in shared:
        weights |= {f"shared_{name}": tensor for name, tensor in reader.shared_expert(Shard.whole(spec)).items()}

    x = torch.randn(_TOKENS, config.hidden_size, generator=torch.Generator().manual_seed(0), device="cpu")
    x, modes = x.to(block.experts.down_proj), {module: module.training for module in block.modules()}
    with without_autocast(x.device):
        try:
            theirs = block.eval()(x[None].clone())
        finally:
            for module, mode in modes.items():
                module.training = mode
        if isinstance(theirs, tuple) != bool(site.described.family.returns):
            raise ValueError("the block does not return what its family's entry says")
        theirs = (theirs[0] if isinstance(theirs, tuple) else theirs).view(x.shape) + sum(each(x) for each in beside)
        ours = reference.forward(config, weights, x, dtype=torch.float32)
    limit, needed = (1e-3, _TOKENS - 1) if config.dtype == torch.float32 else (3e-2, _TOKENS // 4)
    if ((theirs - ours).norm(dim=1) <= limit * ours.norm(dim=1)).sum() < needed:
        raise ValueError("on trial tokens the block does not compute what its config says")
