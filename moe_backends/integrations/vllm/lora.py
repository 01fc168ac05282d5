"""vLLM's LoRA adapters on our kernels. vLLM still loads, shards, activates and evicts them."""

import dataclasses
from typing import Any

import torch

from moe_backends.backend import BackendError
from moe_backends.integrations.engine import EngineLayer, Unsupported, refuse_any
from moe_backends.runtime.discovery import select
from moe_backends.runtime.runner import Runner, runner_for
from moe_backends.specs import ADAPTER_RANK_STEP

MAX_TOTAL_RANK = 256  # our kernels multiply each token by every adapter, and vLLM's only by its own


def check_lora(vllm_config: Any, moe: Any, layer: EngineLayer, runner: Runner) -> None:
    """Raise `Unsupported` unless `Adapters` can serve this deployment's adapters."""
    lora, total = vllm_config.lora_config, vllm_config.lora_config.max_loras * vllm_config.lora_config.max_lora_rank
    sleeps = getattr(vllm_config.model_config, "enable_sleep_mode", False)
    refuse_any({
        f"max_loras times max_lora_rank is {total}, more than {MAX_TOTAL_RANK}": total > MAX_TOTAL_RANK,
        "its LoRA adapters are fully sharded": lora.fully_sharded_loras,
        "its LoRA adapters share factors between experts": lora.enable_moe_shared_loras,
        f"its LoRA adapters are in {lora.lora_dtype}": lora.lora_dtype not in (None, "auto", layer.dtype),
        "it has LoRA adapters, and its gate and up rows are interleaved": layer.interleaved,
        "it has LoRA adapters, and receives other ranks' tokens": moe.dp_size * moe.pcp_size * moe.sp_size > 1,
        "it has LoRA adapters, which sleep mode would discard": sleeps,
    })  # fmt: skip
    try:
        _runner_with_adapters(runner, total)
    except BackendError as error:
        raise Unsupported(f"backend {runner.backend.name} cannot add LoRA adapters to it") from error


def _runner_with_adapters(runner: Runner, total_rank: int) -> Runner:
    spec = dataclasses.replace(runner.spec, adapter_rank=total_rank + -total_rank % ADAPTER_RANK_STEP)
    return runner_for(select([spec], runner.device, runner.backend), spec, None, runner.device)


class Adapters:
    """The adapters of one layer in our layout, given vLLM's `MoELoRAContext`.

    vLLM's stacked factors, [adapters, E, ...], become views of `tensors`. So whatever vLLM writes is in place at once,
    also for a captured graph.
    """

    def __init__(self, context: Any, runner: Runner) -> None:
        self._context, (self._count, _, rank, _) = context, context.w2_lora_a_stacked[0].shape
        self.runner = _runner_with_adapters(runner, self._count * rank)
        spec, device = self.runner.spec, runner.device
        self.tensors = {
            name: torch.zeros(shape, dtype=dtype, device=device)
            for name, (shape, dtype) in spec.adapter_tensors.items()
        }
        stacks = {
            "gate_up": zip(context.w13_lora_a_stacked, context.w13_lora_b_stacked, strict=True),
            "down": zip(context.w2_lora_a_stacked, context.w2_lora_b_stacked, strict=True),
        }
        for name, parts in stacks.items():
            a, b, owners, scales = (self.tensors[f"{name}_lora_{key}"] for key in ("a", "b", "owners", "scales"))
            owners.copy_(torch.arange(len(owners), device=device) % spec.adapter_rank // rank)
            scales.fill_(1)  # vLLM multiplies B by an adapter's scale
            for part, (their_a, their_b) in enumerate(parts):  # gate and up, or both as one
                rows, first = their_b.shape[2], part * spec.adapter_rank
                columns, split = slice(first, first + self._count * rank), (self._count, rank)
                views = a[:, columns].unflatten(1, split), b[:, part * rows :][:, :rows, columns].unflatten(2, split)
                their_a.data = views[0].transpose(0, 1).copy_(their_a)
                their_b.data = views[1].permute(2, 0, 1, 3).copy_(their_b)

    def ids(self, tokens: int) -> torch.Tensor:
        """Return each token's adapter, or -1. vLLM leaves the entries of padding rows undefined."""
        return self._context.punica_wrapper._token_lora_indices[:tokens].clamp(-1, self._count - 1).int()
