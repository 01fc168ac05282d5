"""One Mixture-of-Experts layer for PyTorch that gives the same answer on every device."""

from moe_backends import reference
from moe_backends.backend import BackendError
from moe_backends.config import Activation, ExpertCounts, MoEConfig, RouterConfig
from moe_backends.discovery import current_backend, explain
from moe_backends.functional import fused_experts
from moe_backends.layer import MoELayer
from moe_backends.placement import Placement
from moe_backends.quantization.formats import Quantization
from moe_backends.routes import LogicalRoutes

__all__ = [
    "Activation",
    "BackendError",
    "ExpertCounts",
    "LogicalRoutes",
    "MoEConfig",
    "MoELayer",
    "Placement",
    "Quantization",
    "RouterConfig",
    "current_backend",
    "explain",
    "fused_experts",
    "reference",
]
