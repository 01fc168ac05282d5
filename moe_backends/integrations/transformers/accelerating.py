"""`accelerate`: giving each MoE block of a model that is in memory a layer."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from moe_backends.backend import Backend
from moe_backends.base.checks import check_int, check_type
from moe_backends.checkpoints.names import Block, layer_number
from moe_backends.checkpoints.reader import LayerReader, Source
from moe_backends.checkpoints.schema import check_weight
from moe_backends.checkpoints.tensors import TensorsInMemory
from moe_backends.integrations.transformers import parallel_trainer, state_dicts
from moe_backends.integrations.transformers.accelerated import AcceleratedBlock
from moe_backends.integrations.transformers.blocks import MoEBlock, find_blocks
from moe_backends.integrations.transformers.installing import borrowable, build_layer, install, roots, uninstall
from moe_backends.integrations.transformers.model_guard import changes_of, guards_of
from moe_backends.integrations.transformers.offloading import offload_folder, offload_hook, offload_layer, onloaded
from moe_backends.integrations.transformers.probing import check_block
from moe_backends.integrations.transformers.report import Entry, Report
from moe_backends.integrations.transformers.stock import stock_copy
from moe_backends.layer import MoELayer
from moe_backends.layer.experts import dequantized
from moe_backends.layer.loading import gather_expert, read_checkpoint
from moe_backends.parallel.options import Parallel
from moe_backends.quantization.formats import Quantization, simplest
from moe_backends.specs import experts_specs

Format = str | Quantization | None

_INTERRUPTED = "accelerate was interrupted, so only some blocks are converted; call it again with the same arguments"


@dataclass(frozen=True)
class Options:
    """The arguments that `accelerate` and `load_model` share."""

    quantization: Format | Mapping[int, Format] = None
    backend: str | Backend | None = None
    graphs: bool = True
    parallel: Parallel | None = None
    requantize: bool = False

    def __post_init__(self) -> None:
        check_type("graphs", self.graphs, bool)
        check_type("requantize", self.requantize, bool)
        if self.parallel is not None:
            check_type("parallel", self.parallel, Parallel)
        formats = self.quantization if isinstance(self.quantization, Mapping) else {0: self.quantization}
        for number, each in formats.items():
            check_int("each key of quantization, a decoder layer's number,", number, 0)
            Quantization.of(each)
        if self.requantize and not any(formats.values()):
            raise ValueError("requantize=True needs a quantization to convert to")

    def check_layers(self, blocks: Iterable[MoEBlock]) -> None:
        """Raise if `quantization` names a layer that has no experts."""
        known = {layer_number(block.name) for block in blocks}
        if isinstance(self.quantization, Mapping) and (odd := self.quantization.keys() - known):
            listed = ", ".join(map(str, sorted(number for number in known if number is not None)))
            raise ValueError(f"quantization names layer {min(odd)}, but the layers with experts are: {listed}")

    def format_of(self, block: MoEBlock) -> Format:
        if isinstance(self.quantization, Mapping):
            number = layer_number(block.name)
            return None if number is None else self.quantization.get(number)
        return self.quantization


def accelerate(model: nn.Module, options: Options) -> Report:
    check_type("model", model, nn.Module)
    if not (blocks := find_blocks(model)):
        raise ValueError(f"this {type(model).__name__} has no experts")
    is_resumed = any(guard.interrupted == _INTERRUPTED for guard in guards_of(model))
    if not (options.requantize or is_resumed) and all(block.accelerated for block in blocks):
        raise ValueError(f"this {type(model).__name__} is accelerated already; requantize=True changes its format")
    options.check_layers(blocks)
    state_dicts.attach(model)
    with changes_of(model)(), _all_or_nothing(model, blocks):
        return finish(model, [(_convert if block.accelerated else take)(block, options) for block in blocks])


@contextlib.contextmanager
def _all_or_nothing(model: nn.Module, blocks: list[MoEBlock]) -> Iterator[None]:
    """After an error, undo what was done. Replaced weights are gone, so then the model refuses calls instead."""
    before, guards = [id(block.accelerated) for block in blocks], guards_of(model)
    try:
        yield
    except BaseException as error:
        changed = [
            b.accelerated for b, old in zip(blocks, before, strict=True) if b.accelerated and id(b.accelerated) != old
        ]
        if any(accelerated.removed for accelerated in changed):
            error.add_note("Some blocks' weights were replaced already. Call accelerate again to finish.")
            for guard in guards:
                guard.interrupted = _INTERRUPTED
        else:
            for accelerated in changed:
                uninstall(accelerated, {})
            if not any(block.accelerated for block in blocks):
                state_dicts.detach(model)
        raise
    for guard in guards:
        if guard.interrupted == _INTERRUPTED:
            guard.interrupted = None


def finish(model: nn.Module, entries: Iterable[Entry]) -> Report:
    """Return the report, and warn of the blocks that were left alone."""
    report = Report(tuple(entries))
    left = Report(tuple(entry for entry in report.entries if entry.taken == "nothing"))
    if left == report:
        raise ValueError(f"no experts of this {type(model).__name__} can be taken:\n{report}")
    state_dicts.attach(model)
    parallel_trainer.install_for(model)
    if left.entries:
        warnings.warn(f"moe_backends did not take every layer:\n{left}", RuntimeWarning, stacklevel=4)
    return report


def take(block: MoEBlock, options: Options) -> Entry:
    """Accelerate as much of the block as possible. It changes only once its layer is complete."""
    reason, is_offloaded = "", offload_hook(block.experts) is not None
    folder = offload_folder(block.experts, "down_proj") if is_offloaded else None
    with onloaded(module for root in (block.module, *_siblings(block)) for module in root.modules()):
        try:
            config, source = block.block_config(), _source(block, is_whole=True)
            if damage := _damage(source):
                return Entry(block.name, "nothing", reason=damage)
            check_block(block, LayerReader(config, source, {}))
        except ValueError as error:
            reason = str(error)
        try:
            if reason:
                config, source = block.experts_config(), _source(block, is_whole=False)
                if damage := _damage(source):
                    raise ValueError(damage)
            reader = LayerReader(config, source, {"quantization": options.format_of(block)})
            device = block.experts.down_proj.device
            borrows = borrowable(block, reader.config, device, options.backend, options.parallel)
            accelerated = build_layer(
                block, reader.config, not reason, device, options.backend, options.parallel, borrows
            )
            _check_replaceable(block, accelerated)
            read_checkpoint(accelerated.layer.parts, reader)
        except ValueError as error:
            return Entry(block.name, "nothing", reason=", and ".join(dict.fromkeys(filter(None, [reason, str(error)]))))
    install(accelerated)
    if is_offloaded:
        offload_layer(accelerated.layer, folder)
    return entry_for(block, accelerated, options, reason)


def entry_for(block: MoEBlock, accelerated: AcceleratedBlock, options: Options, reason: str) -> Entry:
    """Apply the options that remain, and return the block's line of the report."""
    config, accelerated.reason = accelerated.layer.config, reason
    accelerated.graphs.enabled = options.graphs and options.parallel is None
    stored = str(simplest(config.quantization) or config.dtype).removeprefix("torch.")
    entry = Entry(block.name, "experts" if reason else "block", accelerated.layer.backend.name, stored, reason)
    if (offloaded := accelerated.layer.experts.offloaded) is None:
        return entry
    split = f"{len(offloaded.resident_slots)} of {config.num_logical_experts} experts on {accelerated.layer.device}"
    return dataclasses.replace(entry, offload=f"{split} and the others on the host")


def _convert(block: MoEBlock, options: Options) -> Entry:
    """With `requantize`, give a block that is accelerated already another format, one expert at a time."""
    old: AcceleratedBlock = block.accelerated
    parts, wanted = old.layer.parts, Quantization.of(options.format_of(block))
    if not options.requantize or wanted is None or wanted == parts.config.quantizations[0]:
        return entry_for(block, old, dataclasses.replace(options, parallel=_parallel(old)), old.reason)
    if wanted.static_activations:
        raise ValueError("static_activations needs input scales, which only a calibrated checkpoint has")
    tensors = (parts.tensors() | parts.borrowed_tensors()).values()
    if any(tensor.is_meta for tensor in tensors) or parts.experts.offloaded or parts.adapters:
        raise ValueError(f"{block.name} is offloaded or has adapters; pass requantize=True to load_model instead")
    has_dense_shared = parts.config.quantizations[0] is not None and parts.config.quantizations[1] is None
    config = dataclasses.replace(
        parts.config, quantization=wanted, shared_quantization=None if has_dense_shared else "same"
    )
    options = dataclasses.replace(options, parallel=_parallel(old))
    borrows_shared = has_dense_shared and "shared" in old.weights.borrows
    placeholders = {key: removed.data for key, removed in old.removed.items()}
    uninstall(old, placeholders)
    try:
        new = build_layer(
            block, config, not old.reason, parts.device, options.backend, options.parallel, (False, borrows_shared)
        )
        _check_replaceable(block, new)
        _copy_experts(old.layer, new.layer)
    except BaseException:
        install(old)
        raise
    install(new)
    return entry_for(block, new, options, old.reason)


@torch.no_grad()
def _copy_experts(old: MoELayer, new: MoELayer) -> None:
    routed, *shared = experts_specs(old.config)

    def read(logical_id: int | None) -> dict[str, torch.Tensor]:
        tensors = dequantized(shared[0] if logical_id is None else routed, gather_expert(old.parts, logical_id))
        return {name: tensor for name, tensor in tensors.items() if not name.endswith("_input_scale")}

    for logical_id in range(old.config.num_logical_experts):
        new.experts.load(read(logical_id), new.expert_map.local_slots.get(logical_id, []))
    if new.shared is not None and new.shared.lender is None:
        new.shared.load(read(None), [0])
    new.unloaded.remove(set(new.unloaded.names) - set(old.unloaded.names))


def _parallel(accelerated: AcceleratedBlock) -> Parallel | None:
    ranks = accelerated.layer.parts.ranks
    return None if ranks.is_alone else ranks.options


def _damage(source: Source) -> str:
    """Return what is wrong with the values of the first tensor that no layer would load, or "" if there is none."""
    try:
        for name in source.files.shards:
            check_weight(name, source.files.whole(name), source.files.dtype(name))
    except ValueError as error:
        return str(error)
    return ""


def _siblings(block: MoEBlock) -> Iterable[nn.Module]:
    try:
        return block.siblings.values()
    except ValueError:  # `take` meets the same error again, and reports it
        return ()


def _source(block: MoEBlock, is_whole: bool) -> Source:
    """Present the block's tensors as a checkpoint, so that one reader accounts for each of them."""
    names, own = Block(f"{block.name}.", not is_whole), dict[str, Any]()
    for prefix, root in roots(block, is_whole).items():
        own |= stock_copy(root).state_dict(prefix=prefix)
    if any(tensor.is_meta for tensor in own.values()):
        raise ValueError("its weights are not loaded")
    if "experts.gate_up_proj" in own:  # LongCat may have rows for its zero experts, which it never reads
        own["experts.gate_up_proj"] = own["experts.gate_up_proj"][: len(block.experts.down_proj)]
    files = TensorsInMemory({names.prefix + name: tensor for name, tensor in own.items()})
    for name in own:
        names.add(files, names.prefix, name)
    if unplaced := sorted(files.shards.keys() - names.names):
        raise ValueError(f"a layer has no place for {unplaced[0]}")
    return Source(files, names, None, block.interleaved)


def _check_replaceable(block: MoEBlock, accelerated: AcceleratedBlock) -> None:
    """Raise if the user's adapters or hooks need stock tensors that the layer would replace."""
    outer = block.module._modules["experts"]
    if "experts" not in accelerated.weights.borrows and outer is not block.experts:
        raise ValueError(
            f"its experts have an adapter, which needs weights that are not {accelerated.weights.storage}; "
            "merge that first"
        )
    for part, snapshot in (("experts", accelerated.stock.experts), ("shared", accelerated.stock.shared)):
        if snapshot and part not in accelerated.weights.borrows and not snapshot.has_same_inside(snapshot.module.get()):
            raise ValueError(
                f"an adapter or a hook inside its {type(snapshot.module.get()).__name__} needs weights that are not "
                f"{accelerated.weights.storage}; merge or remove that first"
            )
