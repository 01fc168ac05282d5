"""Replacing the MoE blocks of a model that is in memory."""

import warnings
from collections.abc import Iterable

from torch import nn

from moe_backends.backend import Backend
from moe_backends.base.checks import check_type
from moe_backends.checkpoints.names import Block
from moe_backends.checkpoints.reader import LayerReader, Source
from moe_backends.checkpoints.tensors import TensorsInMemory
from moe_backends.integrations.transformers.blocks import MoEBlock, find_blocks
from moe_backends.integrations.transformers.probing import check_block
from moe_backends.integrations.transformers.report import Entry, Report
from moe_backends.layer import MoELayer
from moe_backends.layer.loading import read_checkpoint
from moe_backends.quantization.formats import Quantization


def accelerate(model: nn.Module, quantization: Quantization | None, backend: str | Backend | None) -> Report:
    check_type("model", model, nn.Module)
    if not (sites := find_blocks(model)):
        is_done = any(isinstance(module, MoELayer) for module in model.modules())
        raise ValueError(f"this {type(model).__name__} {'is accelerated already' if is_done else 'has no experts'}")
    return reported(model, [take(site, quantization, backend) for site in sites])


def reported(model: nn.Module, entries: Iterable[Entry]) -> Report:
    report = Report(tuple(entries))
    left = Report(tuple(entry for entry in report.entries if entry.taken == "nothing"))
    if left == report:
        raise ValueError(f"no experts of this {type(model).__name__} can be taken:\n{report}")
    if left.entries:
        warnings.warn(f"moe_backends did not take every layer:\n{left}", RuntimeWarning, stacklevel=4)
    return report


def take(site: MoEBlock, quantization: Quantization | None, backend: str | Backend | None) -> Entry:
    """The site changes only once its layer is complete."""
    reason = ""
    try:
        config, source = site.block_config(), _source(site, experts_only=False)
        check_block(site, LayerReader(config, source, {}))
    except ValueError as error:
        reason = str(error)
    try:
        if reason:
            config, source = site.experts_config(), _source(site, experts_only=True)
        reader = LayerReader(config, source, {"quantization": quantization})
        layer = MoELayer(reader.config, site.module.experts.down_proj.device, backend)
        read_checkpoint(layer.parts, reader)
    except ValueError as error:
        return Entry(site.name, "nothing", reason=", and ".join(dict.fromkeys(filter(None, [reason, str(error)]))))
    _keep_trainable(site, source.block, layer)
    return site.replace(layer, reason)


def _source(site: MoEBlock, experts_only: bool) -> Source:
    """The block's tensors as if they were a checkpoint, so that one reader accounts for each of them."""
    block, experts = Block(f"{site.name}.", experts_only), site.module.experts
    members = {"experts.": experts} if experts_only else {"": site.module}
    members |= {} if experts_only else {f"{name}.": module for name, module in site.siblings.items()}
    own = {prefix + name: t for prefix, module in members.items() for name, t in module.state_dict().items()}
    if any(tensor.is_meta for tensor in own.values()):
        raise ValueError("its weights are offloaded or not loaded")
    if "experts.gate_up_proj" in own:  # LongCat may have rows for its zero experts, which it never reads
        own["experts.gate_up_proj"] = own["experts.gate_up_proj"][: len(experts.down_proj)]
    files = TensorsInMemory({block.prefix + name: tensor for name, tensor in own.items()})
    for name in own:
        block.add(files, block.prefix, name)
    if unplaced := sorted(files.shards.keys() - block.names):
        raise ValueError(f"a layer has no place for {unplaced[0]}")
    return Source(files, block, None, site.interleaved)


def _keep_trainable(site: MoEBlock, block: Block, layer: MoELayer) -> None:
    parameters = dict(site.module.named_parameters(site.name))
    for name, module in site.siblings.items():
        parameters |= dict(module.named_parameters(f"{site.name}.{name}"))
    for part, modules in ((layer.experts, block.stacked), (layer.shared, block.shared), (layer.router, block.gates)):
        for name, parameter in part.named_parameters() if part is not None else ():
            matrix, key = name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"
            roles = ("gate_up", "gate", "up") if matrix == "gate_up" else (matrix,)
            sources = [parameters.get(module.tensor(key)) for module in map(modules.get, roles) if module]
            parameter.requires_grad_(any(source is not None and source.requires_grad for source in sources))
