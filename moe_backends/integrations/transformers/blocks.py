"""Finding a model's MoE blocks, and working out what each would be as a layer."""

import functools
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
from moe_backends.integrations.transformers.accelerated import ATTRIBUTE
from moe_backends.integrations.transformers.activations import activation_of, has_hook, is_interleaved
from moe_backends.integrations.transformers.stock import instance_forward, stock_copy, unwrap
from moe_backends.layer import MoELayer


def find_blocks(model: nn.Module) -> list["MoEBlock"]:
    """Return each module that has a child named `experts`."""
    names = [name for name, module in model.named_modules() if isinstance(module._modules.get("experts"), nn.Module)]
    return [MoEBlock(model, name) for name in names if not isinstance(model.get_submodule(name), MoELayer)]


class MoEBlock:
    """One block of a model. The methods that return a config raise ValueError with the reason if there can be none."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self.model, self.name, self.module = model, name, model.get_submodule(name)
        self.experts = unwrap(self.module._modules["experts"])

    @functools.cached_property
    def stock(self) -> Any:
        """The block without the user's wrappers and hooks."""
        return stock_copy(self.module)

    @property
    def siblings(self) -> dict[str, nn.Module]:
        """A shared expert whose output the decoder layer adds to the block's, by its name in the decoder layer."""
        parent = self.model.get_submodule(self.name.rpartition(".")[0])
        siblings = parent.named_children() if self.name and not self.model_config.family.modalities else ()
        return {name: unwrap(module) for name, module in siblings if is_shared(name)}

    @functools.cached_property
    def model_config(self) -> ModelConfig:
        return ModelConfig("", Path("the model's config"), self._owner.config.to_dict(), layer_number(self.name))

    @property
    def interleaved(self) -> bool:
        return has_hook(self.experts) and is_interleaved(self.experts)

    @property
    def accelerated(self) -> Any:
        """Its `AcceleratedBlock`, or None."""
        return vars(self.module).get(ATTRIBUTE) or vars(self.experts).get(ATTRIBUTE)

    @property
    def recorded_module(self) -> nn.Module | None:
        """The submodule whose output transformers records as `router_logits`."""
        recorder = (self._owner._can_record_outputs or {}).get("router_logits")
        recorders = recorder if isinstance(recorder, list) else [recorder]
        kinds: Any = tuple(kind for each in recorders if isinstance(kind := getattr(each, "target_class", each), type))
        return next((each for each in [*self.module.modules()][1:] if isinstance(each, kinds)), None)

    def block_config(self) -> MoEConfig:
        """Return the config of the whole block, from the table of known families."""
        experts, model_type, family = self._checked_experts(), self._owner.config.model_type, self.model_config.family
        if model_type.removesuffix("_text") not in FAMILIES:
            raise ValueError(f"the routing of {model_type} is not in the table of known families")
        if family.caveat or len(inspect.signature(type(self.module).forward).parameters) != 2:
            raise ValueError(f"{model_type} routes in a way of its own")
        for module in (self.module, *self.siblings.values()):
            _refuse_replaced_forward(module)
        overrides = {"quantization": None, "dtype": experts.down_proj.dtype}
        if family.modalities:
            overrides |= {"intermediate_size": experts.down_proj.shape[2], "shared_intermediate_size": 0}
        config = self.model_config.layer_config(overrides)
        if config.latent_size:
            raise ValueError("its experts run in a latent space, and the block's own modules project to that")
        if has_hook(experts) and self._activation() != config.activations[0]:
            raise ValueError("the experts' activation is not what the config says")
        return config

    def experts_config(self) -> MoEConfig:
        """Return the config of the routed experts alone, from what they declare to transformers' experts interface."""
        experts = self._checked_experts()
        if not has_hook(experts):
            raise ValueError(f"{type(experts).__name__} does not say how its weights are laid out")
        self._check_routing()
        count, hidden, inner = (experts.down_proj.mT if experts.is_transposed else experts.down_proj).shape
        declared = (getattr(module, "top_k", None) for module in (*self.stock.children(), self.stock))
        top_k = next((each for each in declared if isinstance(each, int)), None) or self.model_config.top_k or 1
        return MoEConfig(
            hidden, inner, count, min(top_k, count, MAX_TOP_K),
            activation=self._activation(), expert_bias=experts.has_bias, dtype=experts.down_proj.dtype,
        )  # fmt: skip

    def _check_routing(self) -> None:
        try:
            model_config = self.model_config
        except ValueError:  # the experts declare their own sizes, so they need no config that we can read
            return
        model_config.check_routing()

    @property
    def _owner(self) -> Any:
        for module in self._ancestors():
            if isinstance(module, PreTrainedModel):
                return module
        raise ValueError("it is not part of a transformers model")

    def _ancestors(self) -> Iterator[nn.Module]:
        parts = self.name.split(".")
        return (self.model.get_submodule(".".join(parts[:count])) for count in reversed(range(len(parts))))

    def _activation(self) -> Activation:
        activation, obstacle = activation_of(self.experts)
        if activation is None:
            raise ValueError(f"no layer can express {obstacle}")
        return Activation.of(activation)

    def _checked_experts(self) -> Any:
        experts = self.experts
        if self.accelerated is not None:
            raise ValueError("it is accelerated already")
        weight = experts._parameters.get("down_proj")
        if weight is None or weight.dim() != 3:
            raise ValueError(f"{type(experts).__name__} has no stacked down_proj")
        if type(weight.data) is not torch.Tensor or getattr(experts, "_is_expert_parallel", False):
            raise ValueError("its weights are sharded or wrapped")
        if weight.dtype not in DTYPES:
            raise ValueError(f"its weights are {weight.dtype}; open a quantized checkpoint with load_model")
        _refuse_replaced_forward(experts)
        return experts


def _refuse_replaced_forward(module: nn.Module) -> None:
    if instance_forward(module) is not None:
        raise ValueError(f"the forward of its {type(module).__name__} was replaced")
