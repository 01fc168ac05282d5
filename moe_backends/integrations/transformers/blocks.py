"""The places in a model where experts are, what each would be as a layer, and putting one there."""

import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from moe_backends.checkpoints.families import FAMILIES
from moe_backends.checkpoints.model_config import ModelConfig
from moe_backends.checkpoints.names import is_shared, layer_number
from moe_backends.config import DTYPES, MAX_TOP_K, Activation, MoEConfig
from moe_backends.integrations.transformers.activations import activation_of, has_hook, is_interleaved
from moe_backends.integrations.transformers.modules import Absorbed, Block, Experts
from moe_backends.integrations.transformers.report import Entry
from moe_backends.layer import MoELayer
from moe_backends.quantization.formats import simplest


def find_blocks(model: nn.Module) -> list["MoEBlock"]:
    """Each module with a child named `experts`. A site holds only names, so it keeps no weight alive."""
    names = [name for name, module in model.named_modules() if isinstance(module._modules.get("experts"), nn.Module)]
    return [MoEBlock(model, name) for name in names if not isinstance(model.get_submodule(name), MoELayer)]


@dataclasses.dataclass(frozen=True)
class MoEBlock:
    """Methods that give a config raise ValueError with the reason if there can be none."""

    model: nn.Module
    name: str

    @property
    def module(self) -> Any:
        return self.model.get_submodule(self.name)

    @property
    def siblings(self) -> dict[str, nn.Module]:
        """A shared expert that the decoder layer adds to the block's output, by its name there."""
        siblings = self._parent.named_children() if self.name and not self.model_config.family.modalities else ()
        return {name: module for name, module in siblings if is_shared(name)}

    @property
    def model_config(self) -> ModelConfig:
        return ModelConfig("", Path("the model's config"), self._owner.config.to_dict(), layer_number(self.name))

    @property
    def interleaved(self) -> bool:
        return has_hook(self.module.experts) and is_interleaved(self.module.experts)

    def block_config(self) -> MoEConfig:
        """By the family's entry."""
        experts, model_config, model_type = self._checked_experts(), self.model_config, self._owner.config.model_type
        family = model_config.family
        if model_type.removesuffix("_text") not in FAMILIES:
            raise ValueError(f"the routing of {model_type} has no entry")
        if family.caveat or len(inspect.signature(type(self.module).forward).parameters) != 2:
            raise ValueError(f"{model_type} routes in a way of its own")
        _refuse_hooks(self.module, *self.siblings.values())
        overrides = {"quantization": None, "dtype": experts.down_proj.dtype}
        if family.modalities:
            overrides |= {"intermediate_size": experts.down_proj.shape[2], "shared_intermediate_size": 0}
        config = model_config.layer_config(overrides)
        if has_hook(experts) and self._activation() != config.activations[0]:
            raise ValueError("the experts' activation is not what the config says")
        return config

    def experts_config(self) -> MoEConfig:
        """By what the module tells transformers' hook."""
        experts = self._checked_experts()
        if not has_hook(experts):
            raise ValueError(f"{type(experts).__name__} does not say how its weights are laid out")
        _refuse_hooks(experts)
        count, hidden, inner = (experts.down_proj.mT if experts.is_transposed else experts.down_proj).shape
        told = (getattr(module, "top_k", None) for module in (*self.module.children(), self.module))
        top_k = next((each for each in told if isinstance(each, int)), None) or self.model_config.top_k or 1
        return MoEConfig(
            hidden, inner, count, min(top_k, count, MAX_TOP_K),
            activation=self._activation(), expert_bias=experts.has_bias, dtype=experts.down_proj.dtype,
        )  # fmt: skip

    def replace(self, layer: MoELayer, reason: str) -> Entry:
        """The whole block, or only its experts if there is a `reason` for that."""
        block = self.module
        layer.train(block.training)
        if reason:
            block.experts = Experts(layer).train(block.training)
        else:
            jitter = getattr(block, "jitter_noise", 0)
            for name in self.siblings:
                setattr(self._parent, name, Absorbed())
            new = Block(layer, self.model_config.family.returns, jitter, self._recorded_module())
            self.model.set_submodule(self.name, new.train(block.training))
        quantization = simplest(layer.config.quantization)
        held = str(quantization or layer.config.dtype).removeprefix("torch.")
        return Entry(self.name, "experts" if reason else "block", layer.backend.name, held, reason)

    @property
    def _parent(self) -> nn.Module:
        return self.model.get_submodule(self.name.rpartition(".")[0])

    @property
    def _owner(self) -> Any:
        for module in self._ancestors():
            if isinstance(module, PreTrainedModel):
                return module
        raise ValueError("it is part of no transformers model")

    def _ancestors(self) -> Iterator[nn.Module]:
        parts = self.name.split(".")
        return (self.model.get_submodule(".".join(parts[:count])) for count in reversed(range(len(parts))))

    def _activation(self) -> Activation:
        activation, obstacle = activation_of(self.module.experts)
        if activation is None:
            raise ValueError(f"no layer can express {obstacle}")
        return Activation.of(activation)

    def _checked_experts(self) -> Any:
        experts = self.module.experts
        if isinstance(experts, Experts):
            raise ValueError("it is accelerated already")
        weight = experts._parameters.get("down_proj")
        if weight is None or weight.dim() != 3:
            cure = "; it is an adapter's, so merge that first" if type(experts).__module__.startswith("peft") else ""
            raise ValueError(f"{type(experts).__name__} has no stacked down_proj{cure}")
        if type(weight.data) is not torch.Tensor or getattr(experts, "_is_expert_parallel", False):
            raise ValueError("its weights are sharded or wrapped")
        if weight.dtype not in DTYPES:
            raise ValueError(f"its weights are {weight.dtype}; open a quantized checkpoint with load_model")
        return experts

    def _recorded_module(self) -> nn.Module | None:
        recorder = (self._owner._can_record_outputs or {}).get("router_logits")
        recorders = recorder if isinstance(recorder, list) else [recorder]
        kinds: Any = tuple(kind for each in recorders if isinstance(kind := getattr(each, "target_class", each), type))
        return next((module for module in self.module.modules() if isinstance(module, kinds)), None)


def _refuse_hooks(*roots: nn.Module) -> None:
    """They would be lost, all but those by which transformers records outputs or places inputs."""
    for module in (module for root in roots for module in root.modules()):
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values(), *module._backward_hooks.values()
        if any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks):
            raise ValueError(f"a {type(module).__name__} in it has a hook")
        if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
            raise ValueError(f"a {type(module).__name__} in it has a replaced forward")
