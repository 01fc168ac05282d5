"""One Mixture-of-Experts layer for PyTorch that gives the same answer on every device."""

from moe_backends import lora, reference
from moe_backends.backend import BackendError
from moe_backends.balancing.policy import balance
from moe_backends.config import Activation, ExpertCounts, MoEConfig, RouterConfig
from moe_backends.integrations.models import (
    accelerate,
    load_adapter,
    load_model,
    restore,
    select_adapters,
    unload_adapter,
    update_weights,
)
from moe_backends.layer import MoELayer
from moe_backends.layer.clipping import clip_grad_norm_
from moe_backends.layer.replay import record_routes, replay_routes
from moe_backends.layer.residents import update_residents
from moe_backends.offload.options import Offload
from moe_backends.parallel.options import Parallel
from moe_backends.parallel.placement import Placement
from moe_backends.quantization.formats import Quantization
from moe_backends.routes import LogicalRoutes
from moe_backends.runtime.discovery import current_backend, explain
from moe_backends.runtime.functional import fused_experts

__all__ = [
    "Activation",
    "BackendError",
    "ExpertCounts",
    "LogicalRoutes",
    "MoEConfig",
    "MoELayer",
    "Offload",
    "Parallel",
    "Placement",
    "Quantization",
    "RouterConfig",
    "accelerate",
    "balance",
    "clip_grad_norm_",
    "current_backend",
    "explain",
    "fused_experts",
    "load_adapter",
    "load_model",
    "lora",
    "record_routes",
    "reference",
    "replay_routes",
    "restore",
    "select_adapters",
    "unload_adapter",
    "update_residents",
    "update_weights",
]
