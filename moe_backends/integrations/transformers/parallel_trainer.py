"""Making transformers' Trainer clip, save and resume a model whose experts are on several ranks.

Trainer takes every rank to hold the same parameters. Other models pass straight through the methods here.
"""

import functools
import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from moe_backends.base.patching import Method, wrap_method
from moe_backends.integrations.transformers.accelerated import accelerated_blocks
from moe_backends.integrations.transformers.updating import Names
from moe_backends.layer import MoELayer
from moe_backends.layer.clipping import clip_grad_norm_
from moe_backends.layer.parts import layers_in
from moe_backends.layer.spread import spreads
from moe_backends.layer.state_dict import saved_records
from moe_backends.parallel.placement import Placement
from moe_backends.parallel.tensor_part import plain

_OWN_FILE = "optimizer_experts/rank_{}.safetensors"  # Trainer's optimizer.pt has only the first rank's state
_VERSION = 1


def install_for(model: nn.Module) -> None:
    """Wrap Trainer's methods if `model` has a parallel layer. Trainer is slow to import."""
    if _parallel_layers(model) and importlib.util.find_spec("accelerate"):
        _install()


@functools.cache
def _install() -> None:
    _wrap("train", _train)
    _wrap("_clip_grad_norm", _clip)
    _wrap("_get_grad_norm", _norm)
    _wrap("save_model", _save_model)
    _wrap("_save_optimizer_and_scheduler", _save_optimizer)
    _wrap("_load_optimizer_and_scheduler", _load_optimizer)
    _wrap("_issue_warnings_after_load", _warn_of_other_keys)


def _wrap(name: str, replacement: Method) -> None:
    """For a parallel model, replace a method by a function that takes the old method first."""

    def method(stock: Method, self: Any, *arguments: Any, **keywords: Any) -> Any:
        chosen = functools.partial(replacement, stock) if _parallel_layers(self.model) else stock
        return chosen(self, *arguments, **keywords)

    wrap_method(transformers.Trainer, name, method)


def _parallel_layers(model: nn.Module) -> list[MoELayer]:
    return [layer for _, layer in layers_in(model) if layer.parts.ranks.groups]


def _train(stock: Method, self: Any, *arguments: Any, **keywords: Any) -> Any:
    if self.is_fsdp_enabled or self.is_deepspeed_enabled:
        raise ValueError(
            "Trainer's FSDP and DeepSpeed would mix the experts of a parallel model's ranks; leave out fsdp= and "
            "deepspeed=, or accelerate the model without parallel="
        )
    if self.args.save_strategy != "no":
        _saved_model(self)
    return stock(self, *arguments, **keywords)


def _clip(stock: Method, self: Any, model: nn.Module) -> torch.Tensor:
    self.accelerator.unscale_gradients()
    return clip_grad_norm_(model, self.args.max_grad_norm)


def _norm(stock: Method, self: Any, model: nn.Module, grad_norm: Any = None) -> Any:
    if grad_norm is not None:
        return grad_norm
    self.accelerator.unscale_gradients()
    return clip_grad_norm_(model, float("inf"))


def _saved_model(trainer: Any) -> Any:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if not (isinstance(model, transformers.PreTrainedModel) or transformers.trainer._is_peft_model(model)):
        raise ValueError(
            f"Trainer would save only one rank's experts of a {type(model).__name__}; give it the transformers model "
            'itself, or set save_strategy="no" and save with torch.distributed.checkpoint'
        )
    return model


def _save_model(stock: Method, self: Any, output_dir: str | None = None, *arguments: Any, **keywords: Any) -> Any:
    model = _saved_model(self)
    if not self.args.should_save:  # the writing rank needs this one's experts
        model.save_pretrained(self.args.output_dir if output_dir is None else output_dir, is_main_process=False)
    return stock(self, output_dir, *arguments, **keywords)


def _save_optimizer(stock: Method, self: Any, output_dir: str) -> None:
    stock(self, output_dir)
    layers = _parallel_layers(self.model)
    with layers[0].parts.ranks.together("saving an optimizer", layers[0].device):
        own = {id(spread.tensor) for layer in layers for spread in spreads(layer.parts).values()}
        parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        state = {key: each for key, each in self.optimizer.state_dict()["state"].items() if id(parameters[key]) in own}
        placements = [list(layer.placement.logical_ids) for layer in layers]
        _write(_own_file(self, output_dir), state, {"layout": _layout(layers), "placements": placements})
    self.accelerator.wait_for_everyone()  # Trainer goes on to delete older checkpoints


def _load_optimizer(stock: Method, self: Any, checkpoint: str | None) -> None:
    if checkpoint is None:
        return
    layers, file = _parallel_layers(self.model), _own_file(self, checkpoint)
    with layers[0].parts.ranks.together("resuming an optimizer", layers[0].device) as facts:
        facts["whether the checkpoint has one"] = has_optimizer = Path(checkpoint, "optimizer.pt").is_file()
        saved = _read(file) if file.is_file() else {}
        if has_optimizer and saved.get("layout") != _layout(layers):
            raise ValueError(
                f"the optimizer in {checkpoint} was not saved with this rank's part of the experts; resume with the "
                "same ranks and Parallel, or load the folder as a model and start a new run"
            )
    if not has_optimizer:
        stock(self, checkpoint)
        return
    for layer, ids in zip(layers, saved["placements"], strict=True):
        if (placement := Placement(ids, layer.placement.num_ranks)) != layer.placement:
            self.optimizer.state.clear()  # it is about to be replaced, so it need not move
            layer.rebalance(placement)

    def add_own_state(_: object, loaded: dict[str, Any]) -> dict[str, Any]:
        return loaded | {"state": loaded["state"] | saved["state"]}

    optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # inside Accelerate's wrapper
    with optimizer.register_load_state_dict_pre_hook(add_own_state, prepend=True):
        stock(self, checkpoint)


def _write(file: Path, state: dict[int, dict[str, Any]], header: dict[str, Any]) -> None:
    """Store the state's tensors as `INDEX.NAME`. Its other values and the header are JSON in the metadata."""
    values = {f"{index}.{name}": value for index, entry in state.items() for name, value in entry.items()}
    tensors = {key: plain(each).contiguous() for key, each in values.items() if isinstance(each, torch.Tensor)}
    scalars = {key: each for key, each in values.items() if key not in tensors}
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, partial := file.with_suffix(".partial"), {"header": json.dumps(header | {"scalars": scalars})})
    partial.replace(file)


def _read(file: Path) -> dict[str, Any]:
    """Return the header that `_write` stored, with the state under "state"."""
    try:
        with safe_open(file, "pt", "cpu") as opened:
            header, values = json.loads(opened.metadata()["header"]), load_file(file)
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged ({error}); resume from an earlier checkpoint") from error
    state: dict[int, dict[str, Any]] = {}
    for key, value in (values | header["scalars"]).items():
        index, name = key.split(".", 1)
        state.setdefault(int(index), {})[name] = value
    return {**header, "state": state}


def _warn_of_other_keys(stock: Method, self: Any, load_result: Any) -> Any:
    """Trainer compares a checkpoint's keys with the model's, which differ for experts that were loaded all the same."""
    names = Names(self.model)
    found = {key: names.find(key) for key in load_result.unexpected_keys}
    blocks = {each[0] for _, each in found.values() if each is not None}
    loaded = tuple(f"{host}.layer." for host, block in accelerated_blocks(self.model) if block in blocks)
    missing = [key for key in load_result.missing_keys if not key.startswith(loaded)]
    return stock(self, type(load_result)(missing, [key for key, (_, each) in found.items() if each is None]))


def _own_file(trainer: Any, folder: str) -> Path:
    return Path(folder, _OWN_FILE.format(trainer.args.process_index))


def _layout(layers: list[MoELayer]) -> list[Any]:
    """Return the file's version, and then this rank's slots and shards of each layer."""
    return [_VERSION, *(saved_records(layer.parts)["share"].tolist() for layer in layers)]
