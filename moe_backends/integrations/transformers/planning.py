"""Working out from a checkpoint's config and headers what each MoE block will be, before any weight is read."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from moe_backends.base.checks import check_choice
from moe_backends.base.storage import as_utf8
from moe_backends.checkpoints.files import Location
from moe_backends.checkpoints.hub import HubModel
from moe_backends.checkpoints.keys import EXPERTS
from moe_backends.checkpoints.model_config import ModelConfig
from moe_backends.checkpoints.names import Block, Projections, find_block, layer_number
from moe_backends.checkpoints.reader import LayerReader, Source
from moe_backends.checkpoints.schemes import Scheme
from moe_backends.checkpoints.tensors import WEIGHTS_KEY, TensorFiles
from moe_backends.config import DTYPES
from moe_backends.integrations.transformers.accelerating import Options
from moe_backends.integrations.transformers.blocks import MoEBlock, find_blocks
from moe_backends.integrations.transformers.generation import read_generation_config
from moe_backends.layer.loading import agreed_reader
from moe_backends.parallel.ranks import Ranks


class BlockPlan(NamedTuple):
    """How one block is read.

    Attributes:
        reason: Why only the routed experts are taken, or "" if the whole block is.
        names: The block's tensors in the checkpoint.
    """

    reader: LayerReader
    reason: str
    names: Block

    def tensors(self, part: str) -> list[str]:
        """Return the checkpoint's names for the tensors of "experts" or of "shared"."""
        groups: list[Projections] = [self.names.stacked, *self.names.per_expert.values()]
        groups = groups if part == "experts" else [self.names.shared]
        return [name for modules in groups for module in modules.values() for name in module.tensors.values()]


@dataclass(frozen=True)
class ModelPlan:
    """A checkpoint as a model on the meta device, with a plan for each block whose experts our reader can find."""

    config: Any
    skeleton: Any
    dtype: torch.dtype
    files: TensorFiles
    scheme: Scheme | None
    blocks: dict[str, BlockPlan]
    generation_config: Any


def plan_model(name: Location, dtype: torch.dtype | str | None, options: Options, device: torch.device) -> ModelPlan:
    """`device` is used only for the ranks of a parallel model to agree."""
    ranks = Ranks(options.parallel)
    with ranks.together("opening a checkpoint", device) as facts:
        config, skeleton, chosen = build_skeleton(name, dtype)
        facts["the commit on the hub"] = name.revision if isinstance(name, HubModel) else None
        if not (blocks := find_blocks(skeleton)):
            raise ValueError(f"{name} ({config.model_type}) has no experts")
        options.check_layers(blocks)
        files, scheme = TensorFiles(name), ModelConfig.open(name).scheme()
        generation_config = read_generation_config(name)
    plans = {block.name: _plan(block, files, scheme, options, ranks, device) for block in blocks}
    found = {name: plan for name, plan in plans.items() if plan}
    return ModelPlan(config, skeleton, chosen, files, scheme, found, generation_config)


def build_skeleton(name: Location, dtype: torch.dtype | str | None) -> tuple[Any, Any, torch.dtype]:
    """Return the checkpoint's config, its model on the meta device, and that model's dtype."""
    model_config = ModelConfig.open(name)
    if dtype in (None, "auto"):
        model_config.check_dtype()
    if model_config.keys.get(EXPERTS, 0):  # a dense model is refused later, without downloading its weights
        model_config.check_routing()
        model_config.check_layers(TensorFiles(name))
    kind, config = _class_and_config(model_config.path)
    dtype = (config.dtype or torch.bfloat16) if dtype in (None, "auto") else dtype
    chosen: Any = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    check_choice("dtype", chosen, DTYPES)
    with torch.device("meta"), reading(str(model_config.path), config):
        return config, kind._from_config(copy.deepcopy(config), dtype=chosen), chosen


@contextlib.contextmanager
def reading(what: str, config: Any = None) -> Iterator[None]:
    """Name the file in an error from transformers, which can raise any kind of exception for a bad one.

    For an unknown name in `config`, such as an activation's, transformers gives only the value. This adds its key.
    """
    try:
        yield
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        if isinstance(error, KeyError) and config is not None:
            settings = vars(config) | vars(config.get_text_config())
            keys = [key for key, value in settings.items() if (value,) == error.args and not key.startswith("_")]
            cause = f"{' or '.join(keys)} is {error}, which transformers does not know" if keys else cause
        raise ValueError(f"{what} could not be loaded: {cause}") from error


def _class_and_config(path: Path) -> tuple[Any, Any]:
    """Use only the classes of transformers itself, so that no code from the checkpoint runs."""
    with as_utf8(path.parent, [path.name]) as folder, reading(str(path)):
        config = transformers.AutoConfig.from_pretrained(folder / path.name, trust_remote_code=False)
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    vars(config).pop(WEIGHTS_KEY, None)
    named = (getattr(transformers, each, None) for each in config.architectures or ())
    fitting = [kind for kind in named if getattr(kind, "config_class", None) is type(config)]
    if fitting or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return fitting[0] if fitting else transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config
    raise ValueError(f"{path}: transformers has no class for {config.architectures} of model_type {config.model_type}")


def _plan(
    block: MoEBlock, files: TensorFiles, scheme: Scheme | None, options: Options, ranks: Ranks, device: torch.device
) -> BlockPlan | None:
    """Return None for dense experts in a layout that only transformers knows. It then loads them."""
    reason, number, is_known = "", layer_number(block.name), False
    try:
        if number is None or block.model_config.family.modalities:
            raise ValueError("its experts cannot be found by the number of a decoder layer")
        try:
            config, names, is_known = block.block_config(), find_block(files, number), True
        except ValueError as error:
            config, names, reason = block.experts_config(), find_block(files, number, experts_only=True), str(error)
        source = Source(files, names, scheme, block.interleaved)
        asked = {"quantization": options.format_of(block), "requantize": options.requantize}
        reader = agreed_reader(lambda size, rank: LayerReader(config, source, asked, size, rank), ranks, device, number)
    except ValueError as error:
        if is_known:
            raise
        if scheme is None:
            return None
        raise ValueError(f"{block.name} cannot be loaded without dequantizing its experts: {error}") from error
    return BlockPlan(reader, reason, names)
