"""`load_model`: transformers loads a model without its experts, and our reader then loads those one at a time."""

import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moe_backends.base.devices import DeviceLike, resolve_device
from moe_backends.base.storage import user_path
from moe_backends.checkpoints.files import Location, warn_of_adapter
from moe_backends.checkpoints.names import layer_number
from moe_backends.checkpoints.non_experts import dense_tensors
from moe_backends.integrations.transformers.accelerating import Options, entry_for, finish, take
from moe_backends.integrations.transformers.blocks import MoEBlock, find_blocks
from moe_backends.integrations.transformers.device_maps import Place, place_of, resolve_device_map
from moe_backends.integrations.transformers.installing import borrowable, build_layer, install, stock_lenders
from moe_backends.integrations.transformers.lenders import StockTensor
from moe_backends.integrations.transformers.memory_plan import MemoryPlan, plan_memory
from moe_backends.integrations.transformers.offloading import offload_layer
from moe_backends.integrations.transformers.planning import BlockPlan, ModelPlan, plan_model, reading
from moe_backends.integrations.transformers.report import Entry
from moe_backends.layer.loading import read_checkpoint
from moe_backends.offload.options import Offload
from moe_backends.runtime.discovery import select

_METHOD = "moe_backends"


class Devices(NamedTuple):
    """The arguments of `load_model` that say where the weights go."""

    device: DeviceLike
    device_map: Any
    max_memory: Mapping[Any, Any] | None
    offload_folder: str | os.PathLike[str] | None
    offload: Offload | str | None


class _Job(NamedTuple):
    """One block's plan and place.

    Attributes:
        borrows: Whether the layer borrows the stock tensors of the routed experts, and of the shared expert.
        offload: The layer's own offloading of its experts, as opposed to Accelerate's in `place`.
    """

    plan: BlockPlan
    place: Place
    borrows: tuple[bool, bool]
    offload: Offload | None

    @property
    def parts(self) -> list[str]:
        """The parts that our reader loads. Stock tensors that are to be offloaded are left to transformers."""
        return [p for p, b in zip(("experts", "shared"), self.borrows, strict=True) if not (b and self.place.offload)]


def load_model(
    name: Location, dtype: torch.dtype | str | None, options: Options, devices: Devices, attn_implementation: str | None
) -> Any:
    device = _checked_device(devices, options)
    plan = plan_model(name, dtype, options, device)
    warn_of_adapter(name)
    device_map = (
        None if devices.device_map is None else resolve_device_map(plan, devices.device_map, devices.max_memory)
    )
    folder = devices.offload_folder and str(user_path(devices.offload_folder))
    if device_map and "disk" in device_map.values() and not folder:
        raise ValueError("device_map puts some weights on disk; pass offload_folder=, or allow more with max_memory=")
    jobs, memory = {}, MemoryPlan(None, "")
    if devices.offload is not None:
        memory = plan_memory(plan, devices.offload, device, devices.max_memory)
    for path, block_plan in plan.blocks.items():
        place = Place(device) if device_map is None else place_of(path, device_map)
        block, config = MoEBlock(plan.skeleton, path), block_plan.reader.config
        routed, shared = borrowable(block, config, place.device, options.backend, options.parallel)
        # transformers loads the stock tensors that it offloads, and may not know how these are named.
        is_foreign = block_plan.reader.expansion or (block.interleaved and block_plan.names.per_expert)
        routed = routed and not (place.offload and is_foreign) and memory.offload is None
        jobs[path] = _Job(block_plan, place, (routed, shared), memory.offload)

    keywords = {"device_map": device_map, "offload_folder": folder, "attn_implementation": attn_implementation}
    model, withheld = _load_without_experts(name, plan, jobs, {k: v for k, v in keywords.items() if v is not None})
    if device_map is None:
        model.to(device)
    entries = {}
    for path, job in transformers.utils.logging.tqdm(jobs.items(), desc="Loading experts"):
        entries[path] = _load_experts(MoEBlock(model, path), job, withheld[path], options, folder)
    model.name_or_path = model.config.name_or_path = str(name)
    if model.can_generate():
        model.generation_config = plan.generation_config
    report = finish(model, [entries.get(block.name) or take(block, options) for block in find_blocks(model)])
    model.moe_report = dataclasses.replace(report, memory=memory.summary)
    return model


def _checked_device(devices: Devices, options: Options) -> torch.device:
    if devices.offload is not None:
        if devices.offload != "auto" and not isinstance(devices.offload, Offload):
            raise ValueError(f'offload must be "auto", an Offload or None; got {devices.offload!r}')
        if devices.device_map is not None or options.parallel is not None:
            raise ValueError("offload= is for one device, so it cannot be combined with device_map= or parallel=")
    elif devices.device_map is None:
        if devices.max_memory is not None:
            raise ValueError('max_memory needs a device_map, such as device_map="auto", or offload="auto"')
    elif devices.device is not None:
        raise ValueError("pass device or device_map, not both")
    elif options.parallel is not None:
        raise ValueError("each rank of a parallel model is on one device; pass device instead of device_map")
    device = resolve_device(devices.device)
    if device.type == "meta":
        raise ValueError("the meta device holds no values; name a real one")
    if devices.device_map is None:
        select((), device, options.backend)
    return device


def _load_without_experts(
    name: Location, plan: ModelPlan, jobs: Mapping[str, _Job], keywords: Mapping[str, Any]
) -> tuple[Any, dict[str, list[StockTensor]]]:
    """Return the model, and for each block the stock tensors that transformers was not shown."""
    ours = {tensor for job in jobs.values() for part in job.parts for tensor in job.plan.tensors(part)}
    others = dense_tensors(plan.files, plan.scheme, [each for each in _needed(plan) if each not in ours], plan.dtype)
    withheld: dict[str, list[StockTensor]] = {}

    def withhold(model: nn.Module) -> None:
        """Make the parameters plain attributes, so that transformers neither allocates them nor misses them."""
        for path, job in jobs.items():
            lenders = stock_lenders(MoEBlock(model, path), job.plan.reader.config, not job.plan.reason)
            withheld[path] = [stock for part in job.parts for stock in lenders[part].stock.values()]
            for stock in withheld[path]:
                vars(stock.module.get())[stock.name] = stock.members.pop(stock.name).detach()

    with reading(f"the weights of {name}"):
        model, found = type(plan.skeleton).from_pretrained(
            None, config=plan.config, state_dict=others, dtype=plan.dtype,
            quantization_config=_Edit(withhold), output_loading_info=True, **keywords,
        )  # fmt: skip
    _check_loaded(name, found)
    _note_conversions(model, plan.files.shards)
    model.hf_quantizer.remove_quantization_config(model)
    for module in model.modules():
        vars(module).pop("is_quantized", None)
        vars(getattr(module, "config", module)).pop("_is_quantized", None)
    return model, withheld


def _needed(plan: ModelPlan) -> Iterator[str]:
    """Yield the checkpoint's tensor names, without those for multi-token prediction that transformers would drop.

    Dequantizing that block's experts would only waste memory.
    """
    ignored = plan.skeleton._keys_to_ignore_on_load_unexpected or ()
    layers = {None, *map(layer_number, plan.skeleton.state_dict())}
    for name in plan.files.shards:
        is_extra = "mtp" in name.split(".") or layer_number(name) not in layers
        if not (is_extra and any(re.search(pattern, name) for pattern in ignored)):
            yield name


def _note_conversions(model: Any, names: Iterable[str]) -> None:
    """Make `save_pretrained` use the checkpoint's names. It reverses only the rules that matched a loaded tensor."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    for name in {re.sub(r"(?<=\.experts\.)\d+", "0", name) for name in names}:
        rename_source_key(name, renamings, converters)
    model._weight_conversions = [rule for rule in rules if rule.was_used()]


def _load_experts(block: MoEBlock, job: _Job, withheld: list[StockTensor], options: Options, folder: Any) -> Entry:
    (reader, reason, _), (device, offload) = job.plan, job.place
    borrowed = dict(zip(("experts", "shared"), job.borrows, strict=True))
    for stock in withheld:
        template = vars(stock.module.get()).pop(stock.name)
        target = device if borrowed[stock.role.part] else "meta"
        stock.members[stock.name] = nn.Parameter(torch.zeros_like(template, dtype=reader.config.dtype, device=target))
    accelerated = build_layer(
        block, reader.config, not reason, device, options.backend, options.parallel, job.borrows, job.offload
    )
    read_checkpoint(accelerated.layer.parts, reader, borrowed=not offload)
    install(accelerated)
    if offload:
        offload_layer(accelerated.layer, folder if offload == "disk" else None)
    return dataclasses.replace(entry_for(block, accelerated, options, reason), expansion=reader.expansion)


def _check_loaded(name: object, found: dict[str, Any]) -> None:
    if missing := sorted(found["missing_keys"]):  # transformers has filled them with random values
        raise ValueError(f"the weights of {name} lack {', '.join(missing[:3])}")
    if unused := sorted(found["unexpected_keys"]):
        warnings.warn(f"{len(unused)} tensors of {name} are unused, such as {', '.join(unused[:3])}", stacklevel=4)


@register_quantization_config(_METHOD)
class _Edit(QuantizationConfigMixin):  # type: ignore[misc]
    """Only a quantizer can change a model between transformers building it and loading it, so this poses as one."""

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
