"""The path of a token: route, place, run the experts, add what is shared."""

import torch

from moe_backends.backend import Batch, Routing
from moe_backends.checks import FLOATS, as_rows, check_tensor, check_tokens, check_type
from moe_backends.routes import LocalRoutes, LogicalRoutes, check_id_range, checked_routes
from moe_backends.weights import EXPERT_TENSORS, LayerWeights


class MoELayer(LayerWeights):
    """A Mixture-of-Experts layer. Build it, call `load_weights`, then call it.

    Parameters start frozen, for serving; `requires_grad_()` makes them trainable.

    Args:
        device: By default the best one present.
        backend: A backend's name. It beats `MOE_BACKEND`, which beats automatic selection.
        parallel: None, for one rank that holds every expert.
    """

    def forward(
        self, x: torch.Tensor, router_logits: torch.Tensor | None = None, routes: LogicalRoutes | None = None
    ) -> torch.Tensor:
        """[..., H] to [..., H], finished: routed, shared and zero experts summed.

        Args:
            router_logits: [T, E + zero experts], in place of the layer's own router.
            routes: Used as given, in place of all routing.
        """
        config, bank, slot_map = self.config, self.experts, self.slot_map
        runner = bank.runner
        check_tokens(x, config.hidden_size, config.dtype, self.device)
        self._require(*EXPERT_TENSORS)
        tokens, weights = x if x.dim() == 2 else x.reshape(-1, config.hidden_size), bank.weights
        given = routes is not None
        if routes is not None:
            routes = self._checked_routes(routes, router_logits, x)
            addend = self._shared_output(tokens)
        else:
            logits, bias = self._logits(router_logits, x), self._selection_bias()
            addend = self._shared_output(tokens)
            batch = Batch(tokens, addend)
            if not config.num_zero_experts and runner.can_fuse(weights, batch, logits):
                y = runner.route_and_run(weights, batch, Routing(logits, bias, slot_map.slots, slot_map.load))
                return y if x.dim() == 2 else y.view(x.shape)
            routes = runner.route(logits, bias)
        if config.num_zero_experts:
            identity = routes.weights.where(routes.ids >= config.num_logical_experts, 0).sum(1, keepdim=True)
            passed = tokens.where(identity != 0, 0) * identity
            addend = passed if addend is None else passed + addend
        local = slot_map.localize(slot_map.place(slot_map.admit(routes) if given else routes))
        return runner.run(weights, Batch(tokens, addend), local).view(x.shape)

    def route(self, router_logits: torch.Tensor) -> LogicalRoutes:
        """The routes for logits [..., E + zero experts]: int64 ids and float32 weights, each [T, K]."""
        columns = self.slot_map.columns
        check_tensor("router_logits", router_logits, FLOATS, self.device)
        if router_logits.shape[-1:] != (columns,):
            raise ValueError(
                f"router_logits has shape {list(router_logits.shape)}; "
                f"its last dimension must be logical + zero experts = {columns}"
            )
        return self.experts.runner.route(router_logits.reshape(-1, columns), self._selection_bias())

    def _logits(self, router_logits: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
        if router_logits is None:
            self._require("router", "router_bias", otherwise=", or pass router_logits= or routes=")
            return self.gates.logits(x.reshape(-1, x.shape[-1]))
        check_tensor("router_logits", router_logits, FLOATS, self.device)
        return as_rows("router_logits", router_logits, x, self.slot_map.columns, "logical + zero experts")

    def _selection_bias(self) -> torch.Tensor | None:
        if not self.config.router.selection_bias:
            return None
        self._require("selection_bias")
        return self.gates.selection_bias

    def _checked_routes(
        self, routes: LogicalRoutes, router_logits: torch.Tensor | None, x: torch.Tensor
    ) -> LogicalRoutes:
        if router_logits is not None:
            raise ValueError("pass router_logits or routes, not both")
        check_type("routes", routes, LogicalRoutes)
        ids, weights = checked_routes(routes.ids, routes.weights, x, self.config.top_k)
        check_id_range(ids, self.slot_map.columns)
        return LogicalRoutes(ids, weights)

    def _shared_output(self, tokens: torch.Tensor) -> torch.Tensor | None:
        if self.shared is None:
            return None
        ones = tokens.new_ones((tokens.shape[0], 1), dtype=torch.float32)
        everyone = LocalRoutes(torch.zeros_like(ones, dtype=torch.int32), ones)
        output = self.shared.runner.run(self.shared.weights, Batch(tokens), everyone)
        return output * self.gates.shared_weights(tokens) if self.config.shared_expert_gate else output
