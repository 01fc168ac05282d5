"""Attaching a layer to a stock block, and detaching it again."""

import functools
from typing import Any, NoReturn

import torch
from torch import nn

from moe_backends.backend import Backend
from moe_backends.checkpoints.names import is_shared
from moe_backends.config import MoEConfig
from moe_backends.integrations.transformers.accelerated import ATTRIBUTE, AcceleratedBlock
from moe_backends.integrations.transformers.activations import has_hook
from moe_backends.integrations.transformers.block_weights import BlockWeights
from moe_backends.integrations.transformers.blocks import MoEBlock
from moe_backends.integrations.transformers.changes import Snapshot
from moe_backends.integrations.transformers.lenders import StockLender, StockTensor, role_of
from moe_backends.integrations.transformers.offloading import forget
from moe_backends.integrations.transformers.stock import Ref, set_forward, stock_copy, submodule, unwrap
from moe_backends.integrations.transformers.verdicts import REMEMBERED, StockModules
from moe_backends.layer import MoELayer
from moe_backends.layer.borrowed import Borrowed
from moe_backends.offload.options import Offload
from moe_backends.parallel.options import Parallel
from moe_backends.runtime.discovery import select
from moe_backends.specs import experts_specs

_REPLICATE = "_replicate_for_data_parallel"


def roots(block: MoEBlock, is_whole: bool) -> dict[str, nn.Module]:
    """Return the modules that a layer stands in for, by the prefix of their tensors' names within the block."""
    if not is_whole:
        return {"experts.": block.experts}
    return {"": block.module, **{f"{name}.": module for name, module in block.siblings.items()}}


def stock_lenders(block: MoEBlock, config: MoEConfig, is_whole: bool) -> dict[str, StockLender]:
    tensors: dict[str, dict[str, StockTensor]] = {"router": {}, "experts": {}, "shared": {}}
    for prefix, root in roots(block, is_whole).items():
        for key in stock_copy(root).state_dict():
            (path, _, name), role = key.rpartition("."), role_of(prefix + key, config.activations[0].parts == 2)
            if role is None:
                raise ValueError(f"a layer has no place for {block.name}.{prefix}{key}")
            tensors[role.part][prefix + key] = StockTensor(submodule(root, path), name, role)
    if has_hook(block.experts):
        is_transposed = block.experts.is_transposed
    else:  # Only the shapes tell, and at least one of the two matrices is not square.
        matrices = experts_specs(config)[0].matrices
        shapes = {each.role.keyword: each.shape[1:] for each in tensors["experts"].values()}
        is_transposed = any(shapes[name] != (parts * width, depth) for name, (parts, width, depth) in matrices.items())
    return {part: StockLender(own, config.num_logical_experts, is_transposed) for part, own in tensors.items()}


def borrowable(
    block: MoEBlock, config: MoEConfig, device: torch.device, backend: str | Backend | None, parallel: Parallel | None
) -> tuple[bool, bool]:
    """Return whether a layer can run on the stock tensors of the routed experts, and of the shared expert."""
    features = select(experts_specs(config), device, backend).probe(device).features
    if parallel is not None or not {"borrowed", *["interleaved"] * block.interleaved} <= features:
        return False, False
    routed, shared = config.quantizations
    return routed is None, shared is None and config.shared_intermediate_size > 0


def build_layer(
    block: MoEBlock,
    config: MoEConfig,
    is_whole: bool,
    device: torch.device,
    backend: str | Backend | None,
    parallel: Parallel | None,
    borrows: tuple[bool, bool],
    offload: Offload | None = None,
) -> AcceleratedBlock:
    """Return a layer for the block, with the weights that it owns still to be loaded. The block does not change."""
    lenders = stock_lenders(block, config, is_whole)
    experts, shared = (
        lenders[part] if flag else None for part, flag in zip(("experts", "shared"), borrows, strict=True)
    )
    borrowed = Borrowed(lenders["router"], experts, shared, block.interleaved)
    layer = MoELayer(config, device, backend, parallel, offload=offload, _borrowed=borrowed)
    layer.train(block.module.training)
    for part, module in (("experts", layer.experts), ("shared", layer.shared)):
        parameters = {} if module is None or module.offloaded else module._parameters
        for stock in lenders[part].stock.values():
            own = parameters.get(stock.role.keyword.removeprefix("shared_"))
            if own is not None and stock.get().requires_grad:
                own.requires_grad_()
    return AcceleratedBlock(_stock_modules(block, is_whole), BlockWeights(layer, lenders), block.interleaved)


def _stock_modules(block: MoEBlock, is_whole: bool) -> StockModules:
    if not is_whole:
        return StockModules(None, Snapshot(block.experts), None, None, Ref(None), "", 0)
    children = {name: unwrap(child) for name, child in block.module.named_children() if is_shared(name)}
    shared, shared_name = next(iter((children | block.siblings).values()), None), next(iter(children), None)
    return StockModules(
        block=Snapshot(block.module, without=("experts", shared_name or "")),
        experts=Snapshot(block.experts),
        shared=None if shared is None else Snapshot(shared),
        shared_name=shared_name,
        recorded=Ref(block.recorded_module),
        returns=block.model_config.family.returns,
        jitter=getattr(block.module, "jitter_noise", 0),
    )


def install(accelerated: AcceleratedBlock) -> None:
    """Make the block use the layer, and free the stock tensors that the layer's own weights replace."""
    for part, lender in accelerated.weights.lenders.items():
        if part in accelerated.weights.borrows:
            lender.join()
            continue
        for key, stock in lender.stock.items():
            module, old = stock.module.get(), stock.members.pop(stock.name)
            accelerated.removed[key] = nn.Parameter(torch.empty_like(old, device="meta"), old.requires_grad)
            vars(module)[stock.name] = Replaced(key, accelerated.weights.storage)
            vars(module)["_is_hf_initialized"] = True
            forget(module, stock.name)
    for module, forward in _forwards(accelerated):
        set_forward(module, forward)
        vars(module)[_REPLICATE] = functools.partial(_stock_replica, accelerated, Ref(module))
    host = _forwards(accelerated)[0][0]
    host.add_module("layer", accelerated.layer)
    vars(host).update({ATTRIBUTE: accelerated, REMEMBERED: (None, None)})


def uninstall(accelerated: AcceleratedBlock, values: dict[str, torch.Tensor]) -> None:
    """Undo `install`. `values` has a tensor for each parameter that was removed."""
    try:
        _uninstall(accelerated, values)
    except BaseException:  # After Ctrl-C, finish the block, so that it is not left half way. Each step can be repeated.
        _uninstall(accelerated, values)
        raise


def _uninstall(accelerated: AcceleratedBlock, values: dict[str, torch.Tensor]) -> None:
    stock = {key: each for lender in accelerated.weights.lenders.values() for key, each in lender.stock.items()}
    for key, removed in accelerated.removed.items():
        module, name = stock[key].module.get(), stock[key].name
        if isinstance(vars(module).get(name), Replaced):
            module._parameters[name] = nn.Parameter(values[key], removed.requires_grad)
            del vars(module)[name]
    for module, _ in _forwards(accelerated):
        set_forward(module, None)
        vars(module).pop(_REPLICATE, None)
    host = _forwards(accelerated)[0][0]
    host._modules.pop("layer", None)
    for name in (ATTRIBUTE, REMEMBERED):
        vars(host).pop(name, None)


def _forwards(accelerated: AcceleratedBlock) -> list[tuple[nn.Module, Any]]:
    """Return the modules whose `forward` is replaced, with the replacements. The first has the layer as a child."""
    pairs = [
        (accelerated.stock.block, accelerated.block_forward),
        (accelerated.stock.experts, accelerated.experts_forward),
    ]
    if "shared" not in accelerated.weights.borrows:
        pairs.append((accelerated.stock.shared, accelerated.shared_forward))
    return [(snapshot.module.get(), forward) for snapshot, forward in pairs if snapshot and snapshot.module.get()]


def _stock_replica(accelerated: AcceleratedBlock, module: Ref) -> nn.Module:
    """Return a replica for `nn.DataParallel`. It runs the module's own code, since the layer is on one device."""
    if accelerated.removed or accelerated.adapter_ids is not None or accelerated.layer.routing_override:
        raise RuntimeError(
            "nn.DataParallel cannot replicate a block with quantized or sharded weights, adapters or recorded routes "
            "of moe_backends; use DistributedDataParallel, as torchrun and accelerate launch do, or a single GPU"
        )
    replica: nn.Module = nn.Module._replicate_for_data_parallel(module.get())
    set_forward(replica, None)
    return replica


class Replaced:
    """Stands where a stock parameter was, so that code which uses the parameter is told what became of it."""

    def __init__(self, name: str, storage: str) -> None:
        self._message = (
            f"{name} is {storage}, so it is no longer a tensor. Read it with the layer's read_weights(), change it "
            "with moe_backends.update_weights, or call moe_backends.restore(model) to get the stock tensors back"
        )

    def __repr__(self) -> str:
        return f"<{self._message}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(vars(self).get("_message", name))

    def __setattr__(self, name: str, value: object) -> None:
        if name != "_message":
            raise AttributeError(self._message)
        vars(self)[name] = value

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(self._message)

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, arguments: Any = (), keywords: object = None
    ) -> NoReturn:
        found = (each._message for each in arguments if isinstance(each, Replaced))
        raise TypeError(next(found, "a parameter that moe_backends replaced was used as a tensor"))
