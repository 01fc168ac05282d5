"""The layer: route, place, run the experts, add what is shared."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import nn

from moe_backends.backend import Backend, BackendError, Batch, DenseExperts, Routing
from moe_backends.bank import ExpertBank
from moe_backends.checks import FLOATS, as_rows, check_tensor, check_tokens, check_type
from moe_backends.config import MoEConfig
from moe_backends.devices import DeviceLike, resolve_device
from moe_backends.discovery import select
from moe_backends.gates import Gates
from moe_backends.loading import check_tensors, expected_tensors
from moe_backends.placement import Placement, SlotMap
from moe_backends.routes import LocalRoutes, LogicalRoutes, check_id_range, checked_routes
from moe_backends.runner import Runner, runner_for
from moe_backends.specs import experts_specs, router_spec

_ROUTED = ("gate_up", "down", "gate_up_bias", "down_bias")
_SHARED = {"shared_gate_up": "gate_up", "shared_down": "down"}
_EXPERT_TENSORS = (*_ROUTED, *_SHARED, "shared_expert_gate")


class MoELayer(nn.Module):
    """A Mixture-of-Experts layer. Build it, call `load_weights`, then call it.

    Parameters start frozen, for serving; `requires_grad_()` makes them trainable.

    Args:
        device: By default the best one present.
        backend: A backend's name. It beats `MOE_BACKEND`, which beats automatic selection.
        parallel: None, for one rank that holds every expert.
    """

    def __init__(
        self,
        config: MoEConfig,
        device: DeviceLike = None,
        backend: str | Backend | None = None,
        parallel: None = None,
    ) -> None:
        super().__init__()
        check_type("config", config, MoEConfig)
        if parallel is not None:
            raise ValueError(f"parallel={parallel!r} is not supported: the layer runs on one rank")
        self.config, self.device, self._requested_backend = config, resolve_device(device), backend
        routed, *shared = self._runners(config, self.device)
        shapes = {name: expected.shape for name, expected in expected_tensors(config).items()}
        with torch.inference_mode(False):  # or the tensors could not be written to outside that mode
            self.gates = Gates(shapes, self.device)
            self.slot_map = SlotMap(config.counts, self.device)
            self.experts = ExpertBank(routed)
            self.shared = ExpertBank(shared[0]) if shared else None
        self._unloaded = tuple(shapes)

    def forward(
        self, x: torch.Tensor, router_logits: torch.Tensor | None = None, routes: LogicalRoutes | None = None
    ) -> torch.Tensor:
        """[..., H] to [..., H], finished: routed, shared and zero experts summed.

        Args:
            router_logits: [T, E + zero experts], in place of the layer's own router.
            routes: Used as given, in place of all routing.
        """
        config, runner, slot_map = self.config, self.experts.runner, self.slot_map
        check_tokens(x, config.hidden_size, config.dtype, self.device)
        self._require(*_EXPERT_TENSORS)
        tokens, weights = x if x.dim() == 2 else x.reshape(-1, config.hidden_size), self.experts.weights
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
        local = slot_map.localize(slot_map.place(routes))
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

    @torch.no_grad()
    def load_weights(
        self,
        *,
        gate_up: torch.Tensor | None = None,
        down: torch.Tensor | None = None,
        router: torch.Tensor | None = None,
        selection_bias: torch.Tensor | None = None,
        router_bias: torch.Tensor | None = None,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        shared_gate_up: torch.Tensor | None = None,
        shared_down: torch.Tensor | None = None,
        shared_expert_gate: torch.Tensor | None = None,
    ) -> None:
        """Copy in whole logical tensors, from any device and float dtype. Those left out keep their values.

        `gate_up` is [E, 2I, H] with the gate rows first, or [E, I, H] if the activation has no gate, and `down`
        is [E, H, I]. Writes are in place, so captured graphs see them, and start only once all have been checked.
        """
        given = {name: tensor for name, tensor in locals().items() if name != "self" and tensor is not None}
        check_tensors(self.config, given)
        if self.device.type == "meta":
            raise ValueError("the layer is on the meta device; call layer.to_empty(device=...) before loading")
        own = {tensor.untyped_storage().data_ptr() for tensor in self.parameters()}
        given = {name: t.clone() if t.untyped_storage().data_ptr() in own else t for name, t in given.items()}
        self.experts.load({name: given[name] for name in _ROUTED if name in given}, self.placement.logical_ids)
        if self.shared is not None:
            self.shared.load({part: given[name][None] for name, part in _SHARED.items() if name in given}, [0])
        for name in given.keys() & Gates.NAMES:
            getattr(self.gates, name).copy_(given[name])
        self._unloaded = tuple(name for name in self._unloaded if name not in given)

    @property
    def backend(self) -> Backend:
        return self.experts.runner.backend

    @property
    def placement(self) -> Placement:
        return self.slot_map.placement

    @torch.no_grad()
    def rebalance(self, placement: Placement) -> None:
        """Move the experts to the slots of `placement`, in place. The output does not change."""
        self.slot_map.check(placement)
        self.experts.move([self.slot_map.serving_slots[logical_id] for logical_id in placement.logical_ids])
        self.slot_map.assign(placement)

    def expert_load(self) -> torch.Tensor:
        """int64 [E]: the tokens that each logical expert has been given, less those with non-finite logits."""
        return self.slot_map.load[: self.config.num_logical_experts].clone()

    def extra_repr(self) -> str:
        config = self.config
        return f"top {config.top_k} of {config.num_logical_experts}, {config.dtype}, backend={self.backend.name}"

    def _runners(self, config: MoEConfig, device: torch.device) -> list[Runner]:
        routed, *shared = specs = experts_specs(config)
        backend = select(specs, device, self._requested_backend)
        return [
            runner_for(backend, routed, router_spec(config), device),
            *(runner_for(backend, spec, None, device) for spec in shared),
        ]

    def _require(self, *names: str, otherwise: str = "") -> None:
        if missing := [name for name in self._unloaded if name in names]:
            keywords = ", ".join(f"{name}=..." for name in missing)
            raise RuntimeError(f"{', '.join(missing)} not loaded: call layer.load_weights({keywords}){otherwise}")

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

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follow `.to()`, `.half()` and the like, choosing the backend anew before any tensor changes."""
        probe = fn(torch.empty(0, dtype=self.config.dtype, device=self.device))
        if (probe.dtype, probe.device) == (self.config.dtype, self.device):
            super()._apply(fn, recurse)
        else:
            config = dataclasses.replace(self.config, dtype=probe.dtype)
            runners = self._runners(config, probe.device)
            if not all(isinstance(runner.experts, DenseExperts) for runner in (self.experts.runner, *runners)):
                raise BackendError(
                    f"the layer cannot be converted to {probe.dtype} on {probe.device}, because a backend keeps "
                    "weights in a layout of its own; build a new layer there and load it"
                )
            super()._apply(fn, recurse)
            for bank, runner in zip(filter(None, (self.experts, self.shared)), runners, strict=True):
                bank.runner = runner
            if self.device.type == "meta":
                self.slot_map.load.zero_()
                self._unloaded = tuple(expected_tensors(config))
            self.config, self.device = config, probe.device
        with torch.inference_mode(self.slot_map.slots.is_inference()):
            self.slot_map.assign(self.placement)  # to_empty() leaves the tables undefined
        return self

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *others: Any) -> None:
        """Take the saved placement along with the weights that are in its order."""
        state = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        own = self.state_dict()
        for key in state.keys() & own.keys():
            check_tensor(prefix + key, state[key], (own[key].dtype, *FLOATS))
            if state[key].shape != own[key].shape:
                raise ValueError(f"{prefix}{key} has shape {list(state[key].shape)}, not {list(own[key].shape)}")
        if "slot_map.logical_ids" in state:
            placement = Placement(state["slot_map.logical_ids"].long())
            if placement != self.placement:
                self.rebalance(placement)
        keys = {name: f"experts.{name}" for name in _ROUTED} | {name: f"shared.{part}" for name, part in _SHARED.items()}
        loaded = {name for name, key in keys.items() if key in state}
        loaded |= {name for name in Gates.NAMES if f"gates.{name}" in state and not state[f"gates.{name}"].isnan().all()}
        self._unloaded = tuple(name for name in self._unloaded if name not in loaded)
        super()._load_from_state_dict(state_dict, prefix, *others)
