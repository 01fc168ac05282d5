"""The `offload` of `load_model`: working out how many experts fit on the accelerator, before any weight is read."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from moe_backends.base.checks import check_int, check_type
from moe_backends.chunks import MAX_SCRATCH_BYTES
from moe_backends.integrations.transformers.device_maps import packed_skeleton
from moe_backends.integrations.transformers.planning import ModelPlan
from moe_backends.offload.options import Offload
from moe_backends.offload.streaming import group_size
from moe_backends.specs import ExpertsSpec, experts_specs

CONTEXT_TOKENS = 8192  # space is left for the KV cache of this many tokens, and for one prefill of them
_FLOAT32_ROWS = 8  # the temporaries of attention, the norms and the streamed sum, in rows of hidden size for each token
_FRAGMENTATION = 1.6  # with an allocator's free blocks, which may be too small to reuse, and graphs' own pools


class MemoryPlan(NamedTuple):
    """`offload` is None if the whole model fits on the accelerator."""

    offload: Offload | None
    summary: str


def plan_memory(
    plan: ModelPlan, offload: Offload | str, device: torch.device, max_memory: Mapping[Any, Any] | None
) -> MemoryPlan:
    """Raise `MemoryError` if either side has too little memory."""
    if not plan.blocks:
        raise ValueError("this checkpoint stores its experts in a layout that cannot be offloaded; use device_map=")
    specs = [experts_specs(block.reader.config)[0] for block in plan.blocks.values()]
    most, (device_limit, host_limit) = min(spec.num_local_experts for spec in specs), _limits(device, max_memory)
    model, config = packed_skeleton(plan), plan.config.get_text_config()
    experts = sum(spec.expert_bytes * spec.num_local_experts for spec in specs)
    others = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) - experts
    tokens = min(CONTEXT_TOKENS, getattr(config, "max_position_embeddings", None) or CONTEXT_TOKENS)
    reserve = tokens * _cache_values(config) * plan.dtype.itemsize + max(_prefill_bytes(each, tokens) for each in specs)
    reserved = f"the KV cache and the activations of {tokens} tokens"
    if offload == "auto" and others + experts + reserve <= device_limit:
        if device.type == "cpu" and others + experts > host_limit:
            raise _too_little("the model", others + experts, "the host", host_limit)
        return MemoryPlan(None, f"{device}: all {_size(others + experts)} of weights fit, so nothing is offloaded")

    reserve += max(2 * group_size(spec, spec.num_local_experts) * spec.expert_bytes for spec in specs)
    per_resident = sum(spec.expert_bytes for spec in specs)
    if isinstance(offload, str):
        offload = Offload(int(min(most, max(0, (device_limit - others - reserve) // per_resident))))
    check_int("resident_experts", offload.resident_experts, 0, most)
    residents = offload.resident_experts * per_resident
    uses = f"{_size(residents)} of resident experts, {_size(others)} of other weights, {_size(reserve)} for {reserved}"
    if others + residents + reserve > device_limit:
        raise _too_little(f"the model ({uses})", others + residents + reserve, str(device), device_limit)
    if experts > host_limit:
        raise _too_little("offloading the experts", experts, "the host", host_limit)
    return MemoryPlan(offload, f"{device}: {uses}\nhost: {_size(experts)} of experts")


def _limits(device: torch.device, max_memory: Mapping[Any, Any] | None) -> tuple[float, float]:
    """Return the bytes that the accelerator and the host may use. A CPU as the accelerator has the number 0."""
    import psutil  # both come with Accelerate, which `load_model` needs only to offload
    from accelerate.utils import convert_file_size_to_int

    given, number = {} if max_memory is None else max_memory, device.index or 0
    check_type("max_memory", given, Mapping)
    if odd := given.keys() - {number, "cpu"}:
        raise ValueError(f'with offload=, max_memory takes only the keys {number} and "cpu"; got {odd.pop()!r}')
    free = {number: math.inf, "cpu": psutil.virtual_memory().available}
    if device.type != "cpu":
        module = torch.get_device_module(device)
        free[number] = module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    for key, size in given.items():
        if not isinstance(size, str):
            check_int(f"max_memory[{key!r}]", size, 0, 2**63)
        free[key] = min(free[key], convert_file_size_to_int(size))
    return free[number], free["cpu"]


def _cache_values(config: Any) -> int:
    """Return the keys and values that transformers caches for one token, as if every layer had full attention."""
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    widths = (getattr(config, name, None) or width for name in ("qk_head_dim", "v_head_dim"))
    return int(config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * sum(widths))


def _prefill_bytes(spec: ExpertsSpec, tokens: int) -> int:
    scratch = tokens * spec.top_k * (spec.hidden_size + 2 * spec.intermediate_size) * spec.dtype.itemsize
    return int(_FRAGMENTATION * (min(scratch, MAX_SCRATCH_BYTES) + tokens * _FLOAT32_ROWS * spec.hidden_size * 4))


def _too_little(what: str, needed: float, place: str, limit: float) -> MemoryError:
    remedy = 'use a smaller format, such as quantization="w4a16"' if place == "the host" else "keep fewer residents"
    return MemoryError(
        f"{what} needs {_size(needed)} on {place}, but only {_size(limit)} is free or allowed by max_memory; "
        f"raise that, or {remedy}"
    )


def _size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
