"""Deciding how much of a stock block its layer can compute, and caching the decision while nothing changes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import _has_any_global_hook

from moe_backends.integrations.transformers.block_weights import BlockWeights
from moe_backends.integrations.transformers.changes import Fingerprint, Snapshot
from moe_backends.integrations.transformers.graphs import Graphs
from moe_backends.integrations.transformers.lenders import is_plain
from moe_backends.integrations.transformers.stock import Ref, instance_forward

REMEMBERED = "_moe_backends_verdict"
"""The attribute under which the module that has the layer keeps its last verdict, with a fingerprint of its state."""


class StockModules(NamedTuple):
    """A block's modules as `accelerate` found them.

    Attributes:
        block: The block without its experts and its shared expert, or None if only the experts were taken.
        shared_name: The block's name for the shared expert. None if the decoder layer calls it, or there is none.
        recorded: The module whose output transformers records as `router_logits`.
        returns: As in `Family`.
        jitter: The size of the noise by which the block multiplies its input in training.
    """

    block: Snapshot | None
    experts: Snapshot
    shared: Snapshot | None
    shared_name: str | None
    recorded: Ref
    returns: str
    jitter: float


class Verdict(NamedTuple):
    """The result of a check that passed: what the layer computes in place of a module.

    Attributes:
        add_shared: Whether the layer runs the shared expert too.
        is_direct: Whether the block's output is just the layer's, and nothing watches the call.
    """

    add_shared: bool
    is_direct: bool


class Verdicts:
    """The checks of one block. A check gives None if the module's own code must run.

    Args:
        graphs: The layer's graphs, which are refreshed whenever a verdict is forgotten.
        experts_forward, shared_forward: The functions with which we replace the `forward` of those modules.
    """

    def __init__(
        self,
        stock: StockModules,
        weights: BlockWeights,
        graphs: Graphs,
        experts_forward: object,
        shared_forward: object,
    ) -> None:
        self._stock, self._weights, self._layer, self._graphs = stock, weights, weights.layer, graphs
        self._experts_forward, self._shared_forward = experts_forward, shared_forward

    def of(self, host: Any, check: Callable[[Any], Verdict | None]) -> Verdict | None:
        """Return the result of `check` for `host`, the module that has the layer. It is cached until a change."""
        if torch.compiler.is_compiling():
            return check(host)
        if _has_any_global_hook() and self._stock.block is not None:
            return None
        fingerprint, verdict = (None, None) if host is None else host.__dict__.get(REMEMBERED, (None, None))
        if fingerprint is not None and fingerprint.matches(host):
            return verdict
        if host is not None and host._modules.get("layer", self._layer) is not self._layer:
            raise RuntimeError(
                "this block's `layer` was replaced, but a block can run only the one that it was built with; "
                "put that back, and change it with load_weights or moe_backends.update_weights"
            )
        # If the module is gone, the caller has kept only its bound `forward`, so nothing can have been changed.
        verdict = Verdict(self._stock.shared_name is not None, False) if host is None else check(host)
        self.forget(host)
        if host is None or verdict is None or "parametrizations" in host._modules:
            return verdict
        if all(map(is_plain, (*host.parameters(), *host.buffers()))):
            lookups = [
                lookup
                for each in (self._stock.block, self._stock.experts, self._stock.shared)
                if each
                for lookup in each.lookups()
            ]
            lookups.append((self._layer.unloaded, "names"))
            host.__dict__[REMEMBERED] = Fingerprint(host, set(self._layer.children()), lookups), verdict
        return verdict

    def forget(self, host: Any) -> None:
        if not torch.compiler.is_compiling():
            if host is not None:
                host.__dict__[REMEMBERED] = None, None
            self._graphs.refresh(self._layer, self._weights.borrowed)

    def check_experts(self, experts: Any) -> Verdict | None:
        return (
            Verdict(False, False)
            if self._stock.experts.has_same_inside(experts) and self._weights.are_usable()
            else None
        )

    def check_block(self, block: Any) -> Verdict | None:
        if not self.can_run_block(block):
            return None
        layer, recorded = self._layer, self._stock.recorded.get()
        add_shared = self._stock.shared_name is not None and self._can_run_shared(
            block._modules[self._stock.shared_name]
        )
        if torch.compiler.is_compiling():
            return Verdict(add_shared, False)
        has_extras = (
            (self._stock.jitter and layer.training)
            or "logits" in self._stock.returns
            or (self._stock.shared_name and not add_shared)
        )
        is_watched = layer.routing_override or layer._forward_hooks or layer._forward_pre_hooks
        return Verdict(add_shared, not (has_extras or is_watched or (recorded and recorded._forward_hooks)))

    def can_run_block(self, block: Any) -> bool:
        assert self._stock.block is not None
        return (
            self._stock.block.has_same_inside(block)
            and self._stock.experts.is_untouched(block._modules.get("experts"), self._experts_forward)
            and self._has_own_forward(block._modules["experts"])
            and self._weights.are_usable()
            and self._weights.lenders["router"].fits(self._layer.device)
        )

    def _has_own_forward(self, experts: Any) -> bool:
        """Whether their `forward` was not taken from the experts of another accelerated block."""
        return instance_forward(experts) is None or instance_forward(experts).__self__.layer is self._layer

    def _can_run_shared(self, shared: Any) -> bool:
        assert self._stock.shared is not None
        layer = self._layer
        if "shared" in self._weights.borrows:
            # A compiled graph would have to join gate and up on every call, so there the module's own code is faster.
            is_same = not torch.compiler.is_compiling() and self._stock.shared.is_untouched(shared)
            return is_same and self._weights.lenders["shared"].fits(layer.device, layer.config.dtype)
        is_same = (
            self._stock.shared.is_untouched(shared, self._shared_forward) and self._weights.has_no_shared_tensors()
        )
        return is_same and "_hf_hook" not in layer._modules["shared"].__dict__

    def has_same_shared_inside(self) -> bool:
        assert self._stock.shared is not None
        return (
            self._stock.shared.has_same_inside(self._stock.shared.module.get())
            and self._weights.has_no_shared_tensors()
        )
