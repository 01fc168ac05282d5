"""Where the weights of an accelerated block are, and keeping its layer on their device and in their dtype."""

from collections.abc import Container, Mapping

import torch
from torch import nn

from moe_backends.config import DTYPES
from moe_backends.integrations.transformers.lenders import StockLender
from moe_backends.layer import MoELayer


class BlockWeights:
    """The weights of one block. The layer either borrows a part's stock tensors or owns weights that replace them.

    Attributes:
        lenders: The stock tensors of "router", "experts" and "shared", whether or not the layer borrows them.
        borrows: The parts that the layer borrows.
        borrowed: Their tensors.
    """

    def __init__(self, layer: MoELayer, lenders: Mapping[str, StockLender]) -> None:
        self.layer, self.lenders, self._routed = layer, lenders, layer.experts
        modules = {"router": layer.router, "experts": layer.experts, "shared": layer.shared}
        self.borrows = tuple(name for name, module in modules.items() if module is not None and module.lender)
        self.borrowed = [tensor for name in self.borrows for tensor in lenders[name].stock.values()]
        self._down = next(each for each in lenders["experts"].stock.values() if each.role.keyword == "down")

    @property
    def storage(self) -> str:
        """Why the layer owns its experts, in words for an error message."""
        if self._routed.offloaded:
            return "in host memory"
        if self.layer.config.quantization:
            return "quantized"
        return "in a backend's own layout" if self.layer.parts.ranks.is_alone else "sharded over ranks"

    def check_owners(self, name: str, modules: Container[nn.Module]) -> None:
        """Raise if the layer owns weights for a module that is no longer among the model's `modules`."""
        if not all(lender.is_within(modules) for part, lender in self.lenders.items() if part not in self.borrows):
            raise ValueError(
                f"experts of {name} were replaced after they were {self.storage}, so its layer no longer has the "
                "weights that run; call moe_backends.restore(model) before replacing or copying such a module"
            )

    def are_usable(self) -> bool:
        """Whether the layer can run the routed experts as they are now."""
        lender, layer = self.lenders["experts"], self.layer
        if "experts" not in self.borrows:
            return not self._down.members and self.follow()  # a user may have given the module new weights
        return lender.fits(layer.device, layer.config.dtype) or (
            self.follow() and lender.fits(layer.device, layer.config.dtype)
        )

    def has_no_shared_tensors(self) -> bool:
        """Whether the shared expert, whose weights the layer owns, has not been given new ones."""
        return not any([each.name in each.members for each in self.lenders["shared"].stock.values()])  # noqa: C419

    def follow(self) -> bool:
        """Convert the layer if its experts were moved or cast without it. Return whether they can be used."""
        layer, borrows = self.layer, "experts" in self.borrows
        if self._routed.offloaded:  # only the layer can convert those
            return True
        weight = self._down.get() if borrows else next(iter(self._routed.weights.values()))
        dtype = weight.dtype if borrows else layer.config.dtype
        if weight.is_meta or dtype not in DTYPES:
            return False
        if weight.device != layer.device or dtype != layer.config.dtype:
            self._convert_layer(weight.device, dtype)
        return True

    @torch.compiler.disable
    def _convert_layer(self, device: torch.device, dtype: torch.dtype) -> None:
        layer = self.layer
        try:
            for lender in self.lenders.values():
                lender.follows_layer = False
            (layer.to_empty if layer.device.type == "meta" else layer.to)(device=device).to(dtype)
        finally:
            for lender in self.lenders.values():
                lender.follows_layer = True
