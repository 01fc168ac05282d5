"""The projections around routed experts that work at a latent width L, as in Nemotron-3 Super and Kimi-K3."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from moe_backends.backend import Weights
from moe_backends.checkpoints.schema import LATENT, expected_tensors
from moe_backends.config import MoEConfig
from moe_backends.layer.borrowed import Lender
from moe_backends.layer.gradient_sums import GradientSums
from moe_backends.parallel.partial import Partial


class Latent(nn.Module):
    """Holds the two projections and the norm, dense and whole on every rank. Tokens cross ranks at the latent width."""

    lender: Lender | None = None  # it always owns its tensors

    def __init__(self, config: MoEConfig, device: torch.device, sums: GradientSums | None) -> None:
        super().__init__()
        self._sums, self._eps = sums, config.latent_norm_eps
        for name, (shape, _) in expected_tensors(config).items():
            if name in LATENT:
                tensor = torch.empty(shape, dtype=config.dtype, device=device)
                self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))

    @property
    def weights(self) -> Weights:
        return {name: tensor for name, tensor in self._parameters.items() if tensor is not None}

    def project(self, x: torch.Tensor) -> torch.Tensor:
        """Return the routed experts' input [T, L] for x [T, H]."""
        return self._linear(x, "latent_in")

    def output(
        self, routed: torch.Tensor, shared: torch.Tensor | None, groups: tuple[dist.ProcessGroup, ...]
    ) -> torch.Tensor:
        """Return the layer's output [T, H] from this rank's terms, `routed` [T, L] and `shared` [T, H].

        The norm needs the whole sum, so the all-reduce over `groups` cannot be left to the caller. One serves both.
        """
        dtype = routed.dtype
        if groups and shared is not None:
            both = Partial(torch.cat([routed, shared.to(dtype)], 1), groups).finish()
            routed, shared = both.tensor_split([routed.shape[1]], 1)
        else:
            routed = Partial(routed, groups).finish()
        if self._eps is not None:
            routed = F.rms_norm(routed.float(), routed.shape[1:], self._weight("latent_norm").float(), self._eps)
        y = self._linear(routed.to(dtype), "latent_out")
        return y if shared is None else (y + shared).to(dtype)

    def _linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        """The layer has chosen the dtype of `x` already, so autocast must not choose another."""
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x, self._weight(name).to(x.dtype))

    def _weight(self, name: str) -> torch.Tensor:
        tensor = self._parameters[name]
        assert tensor is not None
        return tensor if self._sums is None or not torch.is_grad_enabled() else self._sums.of_router(tensor)
