"""`save_pretrained` for an accelerated model.

transformers writes all the stock tensors. The experts that layers own, because they are quantized or sharded, are then
added in further shards. All of it goes to a staging folder, and replaces the earlier checkpoint once it is complete.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import HfApi
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import create_and_tag_model_card

from moe_backends.base.storage import read_json, user_path
from moe_backends.checkpoints.methods import QuantizedPart
from moe_backends.checkpoints.names import find_block, layer_number
from moe_backends.checkpoints.schema import EXPERT_TENSORS
from moe_backends.checkpoints.shards import ShardWriter, index_name, parse_size
from moe_backends.checkpoints.staging import set_quantization, staged, write_config
from moe_backends.checkpoints.tensors import TensorsInMemory
from moe_backends.checkpoints.writer import ExpertEncoder
from moe_backends.integrations.transformers import trained_folder
from moe_backends.integrations.transformers.accelerated import AcceleratedBlock, accelerated_blocks
from moe_backends.integrations.transformers.blocks import MoEBlock
from moe_backends.integrations.transformers.exporting import dense_modules, expert_encoder
from moe_backends.integrations.transformers.lenders import StockTensor
from moe_backends.integrations.transformers.model_guard import guards_of
from moe_backends.integrations.transformers.offloading import onloaded
from moe_backends.integrations.transformers.restoring import gather_stock_values
from moe_backends.layer import fsdp
from moe_backends.layer.experts import GroupedExperts
from moe_backends.layer.loading import gather_expert
from moe_backends.layer.spread import spreads
from moe_backends.layer.whole_state import unmarked
from moe_backends.parallel.dtensors import gathered, is_dtensor
from moe_backends.parallel.ranks import Ranks
from moe_backends.specs import experts_specs

_MAX_BUFFER = 2 * 10**9  # a shard of experts is a copy in CPU memory until it is written


class _Part(NamedTuple):
    """Routed experts or a shared expert whose weights a layer owns.

    Attributes:
        name: "experts" or "shared".
        stock_names: The model's name for each stock tensor that it replaced, by its name within the block.
        given: Its tensors in the state dict that is being saved.
        quantized: None if it is dense.
    """

    block: AcceleratedBlock
    name: str
    stock_names: dict[str, str]
    given: dict[str, torch.Tensor]
    quantized: QuantizedPart | None


def save_pretrained(model: Any, stock_save: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    """`arguments` are all those of `stock_save`, with their defaults. Its variable keywords are under "kwargs"."""
    blocks = dict(accelerated_blocks(model))
    if any(map(_has_frozen_selected, blocks.values())):
        warnings.warn(
            "the selected adapter is not saved, so the checkpoint will give the logits of the model without it; "
            "keep the adapter's own files, and pass them to load_adapter after loading",
            stacklevel=3,
        )
    options = dict(arguments)
    folder, hub_options = str(user_path(options.pop("save_directory"))), options.pop("kwargs")
    is_dense = not any(block.removed for block in blocks.values())
    is_distributed = options.get("distributed_checkpoint") or getattr(model.config, "distributed_config", None)
    is_writer = model.should_save_on_this_rank(options["is_main_process"])
    options["state_dict"] = _with_whole_parts(model, blocks, options["state_dict"])
    adapter = trained_folder.gather(model, options["state_dict"], is_writer)
    if getattr(model, "_hf_peft_config_loaded", False) or (is_dense and is_distributed):
        trained_folder.write(adapter, Path(folder))
        stock_save(model, folder, **options, **hub_options)  # only an adapter, or a collective of transformers' own
        return

    layer = next((b.layer for b in blocks.values() if b.layer.parts.ranks.groups), next(iter(blocks.values())).layer)
    ranks = layer.parts.ranks
    save = _Save(model, ranks, layer.device, options)
    if not any(ranks.gather(bool(is_writer), layer.device)):
        if is_dense:  # as in the stock model, where it may take part in a collective
            stock_save(model, folder, **options, **hub_options)
        return
    with contextlib.ExitStack() as stack:
        with save.step() as facts:
            if is_distributed or (not is_dense and getattr(model, "hf_quantizer", None) is not None):
                raise ValueError(
                    "transformers itself has sharded or quantized this model, so its checkpoint cannot hold these "
                    "experts too; call moe_backends.restore(model) first"
                )
            if options["state_dict"] is None:
                _check_whole(model, blocks)
            state, parts = _split_state(model, blocks, options["state_dict"])
            facts["the experts to save"] = [min(part.stock_names.values()) for part in parts]
            if is_writer:
                is_pushed = options["push_to_hub"]
                push = _prepare_push(model, Path(folder), options["token"], hub_options) if is_pushed else None
                stage = stack.enter_context(staged(Path(folder), options["variant"]))
                stock_save(model, stage, **options | {"state_dict": state, "push_to_hub": False})
                trained_folder.write(adapter, stage)
                save.begin(stage, parts)
        for part in parts:
            save.add(part)
        with save.step():
            if is_writer:
                save.finish()
                stack.close()
                if push:
                    push()


class _Save:
    """Adds the experts to a staged checkpoint. Every rank gathers them, and the one that called `begin` writes them."""

    def __init__(self, model: Any, ranks: Ranks, device: torch.device, options: Mapping[str, Any]) -> None:
        self._model, self._ranks, self._device, self._options = model, ranks, device, options
        self._shards: ShardWriter | None = None
        self._encoder: ExpertEncoder | None = None

    def step(self) -> contextlib.AbstractContextManager[dict[str, object]]:
        """Return a context whose error is raised on every rank, so that none waits in the next collective."""
        return self._ranks.together("saving a model", self._device)

    def begin(self, stage: Path, parts: Sequence[_Part]) -> None:
        if parts:
            size, variant = parse_size("max_shard_size", self._options["max_shard_size"]), self._options["variant"]
            (stage / index_name(variant)).unlink(missing_ok=True)
            self._stage, self._shards = stage, ShardWriter(stage, min(size, _MAX_BUFFER), variant)
            self._quantized = [part.quantized for part in parts if part.quantized]
            self._encoder = expert_encoder(self._model, self._quantized) if self._quantized else None

    @torch.no_grad()
    def add(self, part: _Part) -> None:
        layer = part.block.layer
        with onloaded(layer.children()), _using(getattr(layer, part.name), part.given):
            if part.quantized is None:
                self._add_dense(part)
                return
            for logical_id in [None] if part.name == "shared" else range(layer.config.num_logical_experts):
                expert = gather_expert(layer.parts, logical_id)
                with self.step():
                    if self._shards and self._encoder:
                        self._shards.add(self._encoder.encode(part.quantized, logical_id, expert))

    def finish(self) -> None:
        shapes = self._shards.finish() if self._shards else {}
        if self._shards and self._encoder:
            config = read_json(self._stage / "config.json")
            set_quantization(config, self._encoder.config(dense_modules(self._model, self._quantized, shapes)))
            write_config(self._stage, config)

    def _add_dense(self, part: _Part) -> None:
        """Write one block's stock tensors as transformers would. Only the writing rank allocates them."""
        dtype, device = part.block.layer.config.dtype, "cpu" if self._shards else "meta"
        with self.step():
            values = {
                key: torch.zeros(part.block.removed[key].shape, dtype=dtype, device=device) for key in part.stock_names
            }
        gather_stock_values(part.block, part.name, values)
        with self.step():
            if self._shards:
                tensors = {name: values[key] for key, name in part.stock_names.items()}
                is_original = self._options["save_original_format"]
                self._shards.add(revert_weight_conversion(self._model, tensors) if is_original else tensors)


def _has_frozen_selected(block: AcceleratedBlock) -> bool:
    trainable = block.layer.adapters and block.layer.adapters.trainable
    selected = set() if block.adapter_ids is None else set(block.adapter_ids.tolist())
    return bool(selected - {-1, trainable.slot if trainable else -1})


def _with_whole_parts(model: Any, blocks: Mapping[str, AcceleratedBlock], given: Any) -> Any:
    """Gather this rank's part of each parallel layer that FSDP has sharded, which no full state dict does.

    Every rank of FSDP's mesh takes part, also one whose own layer has no rank that writes.
    """
    sharded: dict[str, torch.Tensor] = {}
    for host, block in blocks.items():
        if (parts := block.layer.parts).ranks.groups:
            fsdp.reshard(parts)
            own = {f"{host}.layer.{key}": spread for key, spread in spreads(parts).items()}
            sharded |= {key: each.tensor for key, each in own.items() if each.groups and is_dtensor(each.tensor)}
    if not sharded:
        return given
    state = dict(model.state_dict() if given is None else given)
    for key, tensor in sharded.items():
        whole = gathered(unmarked(tensor, state.get(key, tensor.detach())))
        if key in state:
            state[key] = whole
    return state


def _check_whole(model: Any, blocks: Mapping[str, AcceleratedBlock]) -> None:
    """Raise if the model would refuse a call, so that a half-changed model does not replace a good checkpoint."""
    for guard in guards_of(model):
        if guard.interrupted:
            raise RuntimeError(guard.interrupted)
    for block in blocks.values():
        block.layer.unloaded.require(EXPERT_TENSORS)


def _split_state(
    model: Any, blocks: Mapping[str, AcceleratedBlock], given: Mapping[str, Any] | None
) -> tuple[dict[str, Any], list[_Part]]:
    """Return the stock tensors of a state dict, and the parts for which it has a layer's own tensors."""
    state, parts = dict(model.state_dict() if given is None else given), []
    paths = {module: name for name, module in model.named_modules()}
    for host, block in blocks.items():
        prefix, layer = f"{host}.layer.", block.layer
        own = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
        if "slot_map.logical_ids" in own and own["slot_map.logical_ids"].tolist() != list(layer.expert_map.order):
            raise ValueError(f"state_dict has another placement of the experts than {host}; load it before saving")
        stock = [each for name in ("experts", "shared") for each in block.weights.lenders[name].stock.values()]
        names = {each: f"{paths.get(each.module.get())}.{each.name}" for each in stock}
        for name in ("experts", "shared"):
            module = getattr(layer, name)
            tensors = {key.removeprefix(f"{name}."): t for key, t in own.items() if key.startswith(f"{name}.")}
            if module is None or name in block.weights.borrows or not tensors:
                continue
            block.weights.check_owners(host, paths)
            _check_given(f"{prefix}{name}", module, tensors)
            stock_names = {key: names[each] for key, each in block.weights.lenders[name].stock.items()}
            parts.append(_Part(block, name, stock_names, tensors, _quantized_part(model, host, block, name, names)))
    return state, parts


def _check_given(prefix: str, module: GroupedExperts, tensors: Mapping[str, torch.Tensor]) -> None:
    for name, own in module.stored.items():
        if name not in tensors:
            raise ValueError(f"state_dict lacks {prefix}.{name}; a layer's experts are saved whole or not at all")
        given = tensors[name]
        if given.shape != own.shape or (module.is_quantized(name) and given.dtype != own.dtype):
            raise ValueError(
                f"state_dict has {prefix}.{name} as {given.dtype} {list(given.shape)}, "
                f"but the model has it as {own.dtype} {list(own.shape)}"
            )
    with _using(module, tensors):  # indexing a tensor that FSDP has sharded would be a collective
        module.packed(0)  # which raises if the backend's layout cannot be read


def _quantized_part(
    model: Any, host: str, block: AcceleratedBlock, name: str, names: Mapping[StockTensor, str]
) -> QuantizedPart | None:
    config, number = block.layer.config, layer_number(host)
    spec = experts_specs(config)[name == "shared"]
    if spec.quantization is None:
        return None
    path = host if block.stock.block else host.rpartition(".")[0]
    if number is None or MoEBlock(model, path).model_config.family.modalities:
        raise ValueError(
            f"{path} cannot be saved quantized, because load_model finds experts by the number of a decoder layer, "
            "and that does not identify these; call moe_backends.restore(model) to save them dequantized"
        )
    # Find out the checkpoint's names from what transformers would call the dense tensors.
    stock = [each for part in {"experts", name} for each in block.weights.lenders[part].stock.values()]
    shapes = {names[each]: each.shape for each in stock} | {f"{path}.router.weight": ()}  # which marks Granite's block
    dense = revert_weight_conversion(model, {key: torch.empty(shape, device="meta") for key, shape in shapes.items()})
    if any(".experts." in key for key in dense):  # they mark the block, and a rule may have renamed them but no router
        dense = {key: tensor for key, tensor in dense.items() if not key.endswith(".router.weight")}
    found = find_block(TensorsInMemory(dense), number, experts_only=name == "experts")
    return QuantizedPart(number, name == "shared", spec, found)


@contextlib.contextmanager
def _using(module: GroupedExperts, tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Make the module hold the tensors of a state dict for a while. Offloaded ones are on the meta device there."""
    saved = [(members, dict(members)) for members in (vars(module)["_parameters"], vars(module)["_buffers"])]
    tensors = module.in_own_layout(tensors)
    try:
        for members, own in saved:
            members.update({name: tensors[name] for name in own if name in tensors and not tensors[name].is_meta})
        yield
    finally:
        for members, own in saved:
            members.update(own)


def _prepare_push(model: Any, folder: Path, token: Any, keywords: Mapping[str, Any]) -> Callable[[], None]:
    """Create the repository as transformers does, and return a function that uploads the files that change from now."""
    options = dict(keywords)
    upload = {"commit_message": options.pop("commit_message", None), "create_pr": options.pop("create_pr", False)}
    repo_id = HfApi().create_repo(options.pop("repo_id", folder.name), exist_ok=True, token=token, **options).repo_id
    timestamps = model._get_files_timestamps(folder) if folder.is_dir() else {}

    def push() -> None:
        create_and_tag_model_card(repo_id, model.model_tags, token=token).save(folder / "README.md")
        model._upload_modified_files(os.fspath(folder), repo_id, timestamps, token=token, **upload)

    return push
