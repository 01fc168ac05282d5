"""The path of a token: route, place, dispatch, run the experts, combine with what is shared, finish."""

import math
from collections.abc import Callable
from typing import Any

import torch

from moe_backends.backend import Batch, Weights
from moe_backends.base.checks import FLOATS, as_rows, check_int, check_tensor, check_tokens, check_type
from moe_backends.base.modes import needs_gradients
from moe_backends.layer.adapters import LayerAdapters
from moe_backends.layer.expert_map import SlotMap
from moe_backends.layer.experts import ExpertBank
from moe_backends.layer.loading import EXPERT_TENSORS
from moe_backends.parallel.capacity import check_overflow, fill
from moe_backends.parallel.partial import Partial
from moe_backends.parallel.recovery import leave, rejoin
from moe_backends.routes import LogicalRoutes, PhysicalRoutes, check_id_range, checked_routes
from moe_backends.runtime.runner import Runner


class MoELayer(LayerAdapters):
    """A Mixture-of-Experts layer. Build it, call `load_weights`, then call it.

    Parameters start frozen, for serving; `requires_grad_()` makes them trainable.

    Args:
        device: By default the best one present.
        backend: A backend's name. It beats `MOE_BACKEND`, which beats automatic selection.
        parallel: The ranks that share the layer, all of which must build it and call it. None for this one alone.
    """

    _steer: "Steer | None" = None  # set by `replay`, while routes are recorded or replayed

    def forward(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor | None = None,
        routes: LogicalRoutes | None = None,
        *,
        adapter_ids: torch.Tensor | None = None,
        capacity: int | None = None,
    ) -> torch.Tensor:
        """[..., H] to [..., H], finished: routed, shared and zero experts summed over all ranks.

        Args:
            router_logits: [T, E + zero experts], in place of the layer's own router.
            routes: Used as given, in place of all routing.
            adapter_ids: For each token a slot from `add_adapter`, or -1 for none.
            capacity: For this call, in place of that of `Parallel`. It must be the same on every rank.
        """
        return self.partial(x, router_logits, routes, adapter_ids=adapter_ids, capacity=capacity).finish()

    def partial(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor | None = None,
        routes: LogicalRoutes | None = None,
        *,
        adapter_ids: torch.Tensor | None = None,
        capacity: int | None = None,
    ) -> Partial:
        """As a call, but short of the last all-reduce, for a caller that has one of its own to join it to."""
        if self._share.exchanges and torch.compiler.is_compiling():  # it cannot follow collectives in flight
            return torch.compiler.disable(self.partial)(
                x, router_logits, routes, adapter_ids=adapter_ids, capacity=capacity
            )
        rejoin(self._ranks.shared_groups)
        try:
            return Partial(self._term(x, router_logits, routes, adapter_ids, capacity), self._share.owed)
        except BaseException as error:
            leave(self._ranks.shared_groups, self._identity.name, error)
            raise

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

    def _term(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor | None,
        routes: LogicalRoutes | None,
        adapter_ids: torch.Tensor | None,
        capacity: int | None,
    ) -> torch.Tensor:
        config, (bank, slot_map) = self.config, self._bank_and_map()
        check_tokens(x, config.hidden_size, config.dtype, self.device)
        if capacity is not None:
            check_int("capacity", capacity, 1)
        self._require(*EXPERT_TENSORS)
        if self._steer is not None and (steered := self._steer(self, x, router_logits, routes)) is not None:
            routes, router_logits = steered, None
        given = self._checked_adapter_ids(adapter_ids, x)
        adapters = None if self.adapters is None else given
        tokens = x if x.dim() == 2 else x.reshape(-1, config.hidden_size)
        if routes is not None:
            routes = self._checked_routes(routes, router_logits, x)
            self._wants_gradients(tokens, routes.weights)
            y = self._run(tokens, routes, adapters, capacity)
        else:
            logits, bias = self._logits(router_logits, x), self._selection_bias()
            has_steps_between = config.num_zero_experts or slot_map.spreads or self._share.exchanges
            if not (self._wants_gradients(tokens, logits) or has_steps_between) and bank.runner.can_fuse:
                runner, weights = self._routed(bank, adapters)
                shared = self._shared_output if config.shared_intermediate_size else None
                y = runner.route_and_run(weights, Batch(tokens, None, adapters), slot_map.routing(logits, bias), shared)
            else:
                y = self._run(tokens, bank.runner.route(logits, bias), adapters, capacity)
        if given is not None and adapters is None:  # looking would mean waiting, and no slot holds an adapter
            y = y.masked_fill((given != -1)[:, None], math.nan)
        return y if x.dim() == 2 else y.view(x.shape)

    def _bank_and_map(self) -> tuple[ExpertBank, SlotMap]:
        """Read as attributes they take half a microsecond each, and the host sets the time of a short call."""
        modules: Any = self._modules
        return modules["experts"], modules["slot_map"]

    def _routed(self, bank: ExpertBank, adapters: torch.Tensor | None) -> tuple[Runner, Weights]:
        if adapters is None or self.adapters is None:
            return bank.runner, bank.weights
        return self.adapters.runner, {**bank.weights, **self.adapters.weights}

    def _run(
        self, x: torch.Tensor, routes: LogicalRoutes, adapters: torch.Tensor | None, capacity: int | None
    ) -> torch.Tensor:
        (bank, slot_map), share, count = self._bank_and_map(), self._share, x.shape[0]
        runner, weights = self._routed(bank, adapters)
        physical, passed = slot_map.place(routes, share.first_replica), self._zero_output(x, routes)
        if adapters is not None:
            physical = PhysicalRoutes(physical.ids, physical.weights, adapters)
        capacity = (capacity or self._ranks.options.capacity) if share.exchanges else None
        if capacity is not None:
            x, physical, passed = fill(x, physical, passed, capacity)

        outer = share.over_tensor.dispatch(x, physical, capacity is not None)
        (x, passed, _), physical = outer.receive(passed)
        inner = share.over_experts.dispatch(x, physical, capacity is not None)
        shared = self._shared_output(x) if self.config.shared_intermediate_size else None  # while the tokens travel
        batch, physical = inner.receive(passed if shared is None else shared if passed is None else passed + shared)
        if adapters is not None:
            if physical.adapters is None:
                raise RuntimeError("this dispatcher does not carry the routes' adapters; use another")
            batch = Batch(batch.x, batch.addend, physical.adapters)
        y = outer.combine(inner.combine(runner.run(weights, batch, slot_map.localize(physical))))

        if capacity is not None:
            check_overflow(count, capacity, physical, self._ranks)
            y = y[:count]
        slot_map.count(routes)
        return y

    def _zero_output(self, x: torch.Tensor, routes: LogicalRoutes) -> torch.Tensor | None:
        """Of the ranks that are given the same tokens, the first adds it."""
        if not self.config.num_zero_experts or any(group.rank() for group in self._share.owed):
            return None
        is_zero = (routes.ids >= self.config.num_logical_experts) & (routes.ids < self.slot_map.columns)
        identity = routes.weights.where(is_zero, 0).sum(1, keepdim=True)
        return x.where(identity != 0, 0) * identity

    def _shared_output(self, x: torch.Tensor) -> torch.Tensor:
        bank = self.shared
        assert bank is not None
        output = bank.runner.run(bank.weights, Batch(x), self.shared_routes.of(x))
        return output * self.gates.shared_weights(x) if self.config.shared_expert_gate else output

    def _wants_gradients(self, *inputs: torch.Tensor) -> bool:
        if not torch.is_grad_enabled():
            return False
        shared = () if self.shared is None else (*self.shared.weights.values(), self.gates.shared_expert_gate)
        wanted = needs_gradients(*inputs, *self.experts.weights.values(), *shared)
        if wanted and not self._ranks.is_alone:
            raise RuntimeError("a parallel layer gives no gradients: call it under torch.no_grad() or inference_mode()")
        return wanted

    def _logits(self, router_logits: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
        if router_logits is None:
            self._require("router", "router_bias", otherwise=", or pass router_logits= or routes=")
            return self.gates.logits(x.reshape(-1, x.shape[-1]))
        check_tensor("router_logits", router_logits, FLOATS, self.device)
        return as_rows("router_logits", router_logits, x, self._bank_and_map()[1].columns, "logical + zero experts")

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
        return self.slot_map.admit(LogicalRoutes(ids, weights))


Steer = Callable[[MoELayer, torch.Tensor, torch.Tensor | None, LogicalRoutes | None], LogicalRoutes | None]
"""From a layer and the arguments of a call to the routes that it is to take, if those are to change."""
