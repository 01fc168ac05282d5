"""Opening a checkpoint as a model: transformers builds it without its experts, and our reader brings those."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moe_backends.backend import Backend
from moe_backends.base.checks import check_choice
from moe_backends.base.devices import DeviceLike, resolve_device
from moe_backends.checkpoints.files import find_file, find_optional_file
from moe_backends.checkpoints.model_config import ModelConfig
from moe_backends.checkpoints.names import find_block, layer_number
from moe_backends.checkpoints.non_experts import dense_tensors
from moe_backends.checkpoints.reader import LayerReader, Source
from moe_backends.checkpoints.schemes import Scheme
from moe_backends.checkpoints.tensors import TensorFiles
from moe_backends.config import DTYPES
from moe_backends.integrations.transformers.accelerating import reported, take
from moe_backends.integrations.transformers.blocks import MoEBlock, find_blocks
from moe_backends.integrations.transformers.report import Entry
from moe_backends.layer import MoELayer
from moe_backends.layer.loading import read_checkpoint
from moe_backends.quantization.formats import Quantization
from moe_backends.runtime.discovery import select
from moe_backends.specs import experts_specs

_METHOD = "moe_backends"


def load_model(
    name: str | os.PathLike[str],
    device: DeviceLike,
    dtype: torch.dtype | None,
    quantization: str | Quantization | None,
    backend: str | Backend | None,
) -> Any:
    device, asked = resolve_device(device), Quantization.of(quantization)
    if device.type == "meta":
        raise ValueError("the meta device holds no values; name a real one")
    select((), device, backend)
    kind, config = _class_and_config(name)
    dtype = dtype or config.dtype or torch.bfloat16
    check_choice("dtype", dtype, DTYPES)
    with torch.device("meta"), _reading(f"the configuration of {name}"):  # before any weight is fetched
        skeleton = kind._from_config(config, dtype=dtype)
    if not (sites := find_blocks(skeleton)):
        raise ValueError(f"{name} ({config.model_type}) has no experts")

    files, scheme = TensorFiles(name), ModelConfig.open(name).scheme()
    plans = {site.name: plan for site in sites if (plan := _plan(site, files, scheme, quantization))}
    for reader, _, _ in plans.values():
        select(experts_specs(reader.config), device, backend)
    ours = {tensor for _, _, tensors in plans.values() for tensor in tensors}
    others = dense_tensors(files, scheme, [tensor for tensor in files.shards if tensor not in ours], dtype)

    layers: dict[str, MoELayer] = {}
    entries: dict[str, Entry] = {}

    def make_room(model: nn.Module) -> None:
        """Each layer stays out of the model until transformers has done, which would take it for unloaded."""
        for place, (reader, reason, _) in plans.items():
            layers[place] = MoELayer(reader.config, device, backend)
            entries[place] = MoEBlock(model, place).replace(layers[place], reason)
            _module(model, entries[place]).layer = None

    options = {"dtype": dtype, "quantization_config": _Edit(make_room), "output_loading_info": True}
    with _reading(f"the weights of {name}"):
        model, found = kind.from_pretrained(None, config=config, state_dict=others, **options)
    _check_loaded(name, found)
    model.hf_quantizer.remove_quantization_config(model)
    for module in model.modules():
        vars(module).pop("is_quantized", None)
        vars(getattr(module, "config", module)).pop("_is_quantized", None)
    model.to(device)
    for place, (reader, _, _) in plans.items():
        read_checkpoint(layers[place].parts, reader)
        _module(model, entries[place]).layer = layers[place].eval().requires_grad_()
    model.name_or_path = model.config.name_or_path = str(name)
    if path := find_optional_file(name, "generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(path.parent)
    model.moe_report = reported(
        model, [entries.get(s.name) or take(MoEBlock(model, s.name), asked, backend) for s in sites]
    )
    return model


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    """transformers meets a bad file with an exception of any kind."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{what} could not be loaded: {type(error).__name__}: {error}") from error


def _class_and_config(name: str | os.PathLike[str]) -> tuple[Any, Any]:
    """Only classes of transformers itself, so that no code from the checkpoint runs."""
    path = find_file(name, "config.json")
    with _reading(f"the configuration of {name}"):
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    named = (getattr(transformers, each, None) for each in config.architectures or ())
    fitting = [kind for kind in named if getattr(kind, "config_class", None) is type(config)]
    if fitting or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return fitting[0] if fitting else transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config
    raise ValueError(f"transformers has no class for {config.architectures} of model_type {config.model_type}")


def _plan(
    site: MoEBlock, files: TensorFiles, scheme: Scheme | None, quantization: str | Quantization | None
) -> tuple[LayerReader, str, list[str]] | None:
    """A reader, why it takes only the experts if it does, and its tensors. None leaves them to transformers."""
    reason, number, is_known = "", layer_number(site.name), False
    try:
        if number is None or site.model_config.family.modalities:
            raise ValueError("its experts cannot be found by the number of a decoder layer")
        try:
            config, block, is_known = site.block_config(), find_block(files, number), True
        except ValueError as error:
            config, block, reason = site.experts_config(), find_block(files, number, experts_only=True), str(error)
        reader = LayerReader(config, Source(files, block, scheme, site.interleaved), {"quantization": quantization})
    except ValueError as error:
        if is_known:
            raise
        if scheme is None:  # transformers may know their layout
            return None
        raise ValueError(f"{site.name} cannot be loaded without expanding its experts: {error}") from error
    return reader, reason, block.names


def _module(model: nn.Module, entry: Entry) -> Any:
    return model.get_submodule(entry.name + ".experts" * (entry.taken == "experts"))


def _check_loaded(name: object, found: dict[str, Any]) -> None:
    if missing := sorted(found["missing_keys"]):  # transformers has filled them with random values
        raise ValueError(f"the weights of {name} lack {', '.join(missing[:3])}")
    if unused := sorted(found["unexpected_keys"]):
        warnings.warn(f"{len(unused)} tensors of {name} are unused, such as {', '.join(unused[:3])}", stacklevel=4)


@register_quantization_config(_METHOD)
class _Edit(QuantizationConfigMixin):  # type: ignore[misc]
    """A quantizer is the one thing that transformers lets change a model between building and loading it."""

    def __init__(self, edit: Callable[[nn.Module], None]) -> None:
        self.quant_method, self.edit = _METHOD, edit

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Editor(HfQuantizer):  # type: ignore[misc]
    requires_calibration, is_trainable = False, True

    def _process_model_before_weight_loading(self, model: nn.Module, **keywords: Any) -> None:
        self.quantization_config.edit(model)

    def is_serializable(self, *arguments: Any) -> bool:
        return False
