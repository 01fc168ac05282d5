"""Writing tensors into a model in place, by their stock names or by their names in a checkpoint."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from moe_backends.base.checks import FLOATS, check_shape, check_tensor, check_type
from moe_backends.checkpoints.schema import check_values, check_weight, expected_tensors
from moe_backends.integrations.transformers.accelerated import AcceleratedBlock, accelerated_blocks
from moe_backends.integrations.transformers.lenders import Role, role_of
from moe_backends.integrations.transformers.model_guard import changes_of
from moe_backends.layer import host_experts
from moe_backends.layer.loading import write_expert_tensor

WRAPPERS = re.compile(r"\.(?:base_layer|original_module|_checkpoint_wrapped_module)\b|\b_orig_mod\.")


class InBlock(NamedTuple):
    """A tensor of an accelerated block. `key` is its name within the block."""

    block: AcceleratedBlock
    key: str
    role: Role


class Names:
    """Finds the place in a model of a tensor with a given name.

    Attributes:
        tensors: The model's parameters and buffers, by their stock names.
    """

    def __init__(self, model: nn.Module) -> None:
        named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
        self.tensors: dict[str, torch.Tensor] = dict(named)
        self._unwrapped = {WRAPPERS.sub("", name): name for name in self.tensors}
        self._blocks: dict[str, AcceleratedBlock] = {}
        for host, block in accelerated_blocks(model):
            host = WRAPPERS.sub("", host)
            self._blocks[host if block.stock.block else host.rpartition(".")[0]] = block
            if block.stock.shared and block.stock.shared_name is None:  # it is a child of the decoder layer
                self._blocks[host.rpartition(".")[0]] = block
        self._model, self._modules = model, set(model.modules())
        self._renamings: list[Any] | None = None

    def find(self, name: str) -> tuple[str | None, InBlock | None]:
        """Return the tensor's key in `tensors` if it has one, and its role if it is part of an accelerated block."""
        for candidate in self._spellings(name):
            key = candidate if candidate in self.tensors else self._unwrapped.get(candidate)
            if (found := self._in_block(WRAPPERS.sub("", candidate))) or key:
                return key, found
        return None, None

    def _spellings(self, name: str) -> Iterable[str]:
        yield name
        if isinstance(self._model, PreTrainedModel):
            if self._renamings is None:
                conversions = get_model_conversion_mapping(self._model)
                self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
            renamed, prefix = rename_source_key(name, self._renamings, [])[0], f"{self._model.base_model_prefix}."
            yield from (renamed, renamed.removeprefix(prefix), prefix + renamed)

    def _in_block(self, name: str) -> InBlock | None:
        words = name.split(".")
        for count in reversed(range(len(words))):
            if block := self._blocks.get(".".join(words[:count])):
                key = ".".join(words[count:])
                role = role_of(key, block.layer.config.activations[0].parts == 2)
                if role is None or not block.weights.lenders[role.part].is_within(self._modules):
                    return None
                known = [each.role.keyword for each in block.weights.lenders[role.part].stock.values()]
                return InBlock(block, key, role) if role.keyword in known else None
        return None


def update_weights(model: nn.Module, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    check_type("model", model, nn.Module)
    names, changing, written = Names(model), changes_of(model), list[str]()
    try:
        for name, tensor in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
            check_type("each tensor's name", name, str)
            key, found = names.find(name)
            if key is not None and (found is None or found.role.part == "router"):
                with changing():
                    _write_plain(name, names.tensors[key], tensor, found)
            elif found is not None:
                tensor = checked_for_block(name, found, tensor)
                with changing():
                    write_to_block(found, tensor)
            else:
                raise ValueError(
                    f"the model has no tensor {name}; pass unquantized tensors by stock or checkpoint name"
                )
            written.append(name)
    except BaseException as error:
        error.written = written  # type: ignore[attr-defined]
        listed = ", ".join(written if len(written) <= 6 else [*written[:3], "...", *written[-3:]])
        error.add_note(
            f"The {len(written)} tensors before it were written: {listed}. The error's `written` attribute lists them."
            if written
            else "No tensor was written."
        )
        raise


@torch.no_grad()
def _write_plain(name: str, target: torch.Tensor, tensor: torch.Tensor, found: InBlock | None) -> None:
    _check_source(name, tensor, FLOATS if target.is_floating_point() else (target.dtype,))
    if found is not None and found.role.keyword == "selection_bias" and tensor.numel() == target.numel():
        tensor = tensor.view(target.shape)
    check_shape(name, tensor, target.shape, "as in the model")
    if found is not None:
        check_weight(name, tensor, target.dtype)
    _check_target(name, [target])
    target.copy_(tensor)


def checked_for_block(name: str, found: InBlock, tensor: torch.Tensor) -> torch.Tensor:
    """Check a tensor of a block, and return it with its rows and columns as `load_weights` takes them."""
    (block, key, (keyword, half, expert)), parts = found, found.block.layer.parts
    _check_source(name, tensor, FLOATS)
    shape = list(expected_tensors(parts.config)[keyword].shape)
    rows = int(found.role.part == "experts")  # the dimension that has gate and up
    if half is not None:
        shape[rows] //= 2
    if expert is not None and expert >= shape.pop(0):
        raise ValueError(f"{name} names expert {expert}, but the layer has {parts.config.num_logical_experts}")
    if stock := block.weights.lenders[found.role.part].stock.get(key):
        check_shape(name, tensor, stock.shape, "as in the stock model")
        tensor = block.weights.lenders["experts"].view(stock.role, tensor) if rows else tensor
        if rows and block.is_interleaved and keyword.startswith("gate_up"):
            tensor = torch.cat([tensor[:, 0::2], tensor[:, 1::2]], 1)
    check_shape(name, tensor, tuple(shape), "by the config")
    check_values(parts.config, keyword, tensor, name)
    module = {"router": parts.router, "experts": parts.experts, "shared": parts.shared}[found.role.part]
    assert module is not None
    lender = block.weights.lenders[found.role.part]
    _check_target(name, [each.get() for each in lender.stock.values()] if module.lender else module.weights.values())
    return tensor


@torch.no_grad()
def write_to_block(found: InBlock, tensor: torch.Tensor) -> None:
    """Write the result of `checked_for_block`."""
    block, _, (keyword, half, expert) = found
    layer = block.layer
    if found.role.part == "router":
        layer.load_weights(**{keyword: tensor})
        return
    with layer.guard.changing([layer.device], finish=lambda: host_experts.follow(layer.parts)):
        earlier = block.rewritten.pop(keyword, set())
        write_expert_tensor(layer.parts, keyword, tensor, expert, half)
        if keyword in layer.unloaded.names:  # An earlier write was interrupted, so all pieces have to come again.
            everyone = range(layer.config.num_logical_experts) if found.role.part == "experts" else [None]
            pieces = itertools.product(everyone if expert is None else [expert], (0, 1) if half is None else [half])
            block.rewritten[keyword] = earlier | set(pieces)
            if len(block.rewritten[keyword]) == 2 * len(everyone):
                del block.rewritten[keyword]
                layer.unloaded.remove([keyword])


def _check_source(name: str, tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_tensor(name, tensor, dtypes)
    if tensor.is_meta or type(tensor.data) is not torch.Tensor:
        raise ValueError(f"{name} must be a whole tensor with values; for a DTensor, pass its full_tensor()")


def _check_target(name: str, targets: Iterable[torch.Tensor]) -> None:
    if any(target.is_meta for target in targets):
        raise ValueError(f"{name} is offloaded or on the meta device, so it cannot be written in place")
