"""Reading the adapter that PEFT has put in a model, so that it can be saved together with the experts' one."""

import importlib
import json
from typing import Any, NamedTuple

import torch
from torch import nn

from moe_backends.integrations.transformers.updating import WRAPPERS
from moe_backends.lora.formats.config_reader import refuse_variants
from moe_backends.lora.formats.names import PREFIX, other_factor, seems_routed

# These narrow the targets, and would leave out experts too. PEFT starts a target that a file lacks with B zero.
_FILTERS = ("layers_to_transform", "layers_pattern", "exclude_modules")


class PeftAdapter(NamedTuple):
    """The `others`, `other_scales` and `source_config` of an `Adapter`, and PEFT's name for it."""

    tensors: dict[str, torch.Tensor]
    scales: dict[str, float]
    config: dict[str, Any]
    name: str | None

    def has(self, parameter: str) -> bool:
        """Whether it holds the model's parameter of this name."""
        return self.name in parameter.split(".") or PREFIX + parameter in self.tensors


def read(wrapper: nn.Module, model: Any) -> PeftAdapter:
    """Return the active adapter of the transformers `model`, which `wrapper` is or holds, or an empty one."""
    layers = {name: each for name, each in model.named_modules() if hasattr(type(each), "adapter_layer_names")}
    configs: Any = next((each.peft_config for each in wrapper.modules() if getattr(each, "peft_config", None)), {})
    active = sorted({name for each in layers.values() for name in each.active_adapters})
    # An adapter that was merged and unloaded leaves its config behind. Prompt tuning has a config and no layers.
    active = active or [name for name, config in configs.items() if config.is_prompt_learning]
    if not active:
        return PeftAdapter({}, {}, {}, None)
    if len(active) > 1:
        raise ValueError(f"PEFT has the adapters {active} active, and a file holds one; choose it with set_adapter")
    (name,) = active
    config = json.loads(json.dumps(configs[name].to_dict(), default=_plain))
    try:
        refuse_variants(config)
    except ValueError as error:
        raise ValueError(f"PEFT's adapter {name!r} cannot be saved together with the experts': {error}") from error

    state = importlib.import_module("peft").get_peft_model_state_dict(model, adapter_name=name)
    state = {
        PREFIX + key.removeprefix(PREFIX): each for key, each in state.items() if ".adapters.trainable." not in key
    }
    if routed := [key for key in state if seems_routed(key)]:
        raise ValueError(
            f"PEFT's adapter {name!r} has {routed[0]}, so the experts have two adapters and a file holds one; "
            "leave the experts out of PEFT's targets, or keep both with save_pretrained"
        )
    live = {WRAPPERS.sub("", key): each.scaling[name] for key, each in layers.items() if name in getattr(each, "r", ())}
    scales = {factor[0]: float(live[WRAPPERS.sub("", factor[0])]) for key in state if (factor := other_factor(key))}
    tensors = {key: each.detach().to("cpu", copy=True) for key, each in state.items()}
    return PeftAdapter(tensors, scales, {key: value for key, value in config.items() if key not in _FILTERS}, name)


def _plain(value: Any) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
