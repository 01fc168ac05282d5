"""`MoELayer`: its constructor, its forward path, and public methods that delegate to the other files here."""

import dataclasses
import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import nn

from moe_backends.backend import Backend, Batch
from moe_backends.base.checks import FLOATS, check_int, check_out, check_tensor, check_tokens, check_type
from moe_backends.base.devices import DeviceLike, resolve_device
from moe_backends.base.guard import Guard
from moe_backends.base.modes import is_transformed
from moe_backends.checkpoints.files import locate
from moe_backends.checkpoints.hub import HubOptions
from moe_backends.checkpoints.schema import EXPERT_TENSORS, expected_tensors
from moe_backends.config import MoEConfig
from moe_backends.layer import (
    adapters,
    conversion,
    ddp,
    fsdp,
    host_experts,
    lifecycle,
    loading,
    optimizers,
    precision,
    router_training,
    state_dict,
    whole_state,
)
from moe_backends.layer.adapter_pool import AdapterPool
from moe_backends.layer.borrowed import Borrowed
from moe_backends.layer.call import (
    Call,
    checked_adapter_ids,
    checked_logical_routes,
    checked_padding,
    logits_for,
    without_padding,
)
from moe_backends.layer.expert_map import ExpertMap, is_recomputing
from moe_backends.layer.experts import GroupedExperts
from moe_backends.layer.gradient_sums import GradientSums
from moe_backends.layer.latent import Latent
from moe_backends.layer.parts import Parts
from moe_backends.layer.router import Router
from moe_backends.layer.router_training import OuterGroup
from moe_backends.layer.shared_expert import SharedRoutes, shared_expert_output, zero_experts_output
from moe_backends.layer.state_dict import check_keys
from moe_backends.layer.unloaded import Unloaded
from moe_backends.lora.factors import LayerAdapter
from moe_backends.offload.options import Offload
from moe_backends.parallel import recovery
from moe_backends.parallel.options import Parallel
from moe_backends.parallel.partial import Partial
from moe_backends.parallel.placement import Placement
from moe_backends.parallel.ranks import LayerId, Ranks
from moe_backends.parallel.token_dispatcher import TokenDispatcher
from moe_backends.routes import LogicalRoutes
from moe_backends.runtime.ranges import profiled

_NOTHING = Borrowed()

RoutingOverride = Callable[["MoELayer", torch.Tensor, torch.Tensor | None, LogicalRoutes | None], LogicalRoutes | None]
"""Takes a layer and a call's x, router_logits and routes. Returns the routes to use, or None to change nothing."""


class MoELayer(nn.Module):
    """A Mixture-of-Experts layer. Build it, call `load_weights`, then call it.

    Parameters start frozen, for serving; `requires_grad_()` makes them trainable.

    Args:
        device: By default the best one present.
        backend: A backend's name. It takes precedence over `MOE_BACKEND` and over automatic selection.
        parallel: The ranks that share the layer, all of which must build it and call it. None for a single rank.
        offload: Keeps the routed experts in host memory, and runs those that are not resident on the CPU.
    """

    _is_fsdp_managed_module = False  # FSDP sets it on every module inside one that it wraps

    def __init__(
        self,
        config: MoEConfig,
        device: DeviceLike = None,
        backend: str | Backend | None = None,
        parallel: Parallel | None = None,
        *,
        offload: Offload | None = None,
        _borrowed: Borrowed = _NOTHING,
    ) -> None:
        super().__init__()
        device, ranks = resolve_device(device), Ranks(parallel)
        self.device, self._requested_backend, self._ranks, self._borrowed = device, backend, ranks, _borrowed
        self.guard = Guard()
        self.routing_override: RoutingOverride | None = None  # set while routes are recorded or replayed
        # Tensors that are created in inference mode could not be written to outside it.
        with ranks.together("building a layer", device) as facts, torch.inference_mode(False):
            check_type("config", config, MoEConfig)
            host_experts.check_offload(offload, config, device, parallel)
            facts |= vars(config) | ranks.options.settings
            self.config, self.dispatcher = config, TokenDispatcher(config, ranks)
            layout = self.dispatcher.layout
            runners = lifecycle.select_runners(config, layout, device, backend, _borrowed)
            expert_map = ExpertMap(
                config.counts, ranks.expert.size, layout.slots_by_rank, layout.rank, device,
                self.dispatcher.dp_rank, is_fixed=_borrowed.experts is not None, is_alone=ranks.is_alone,
            )  # fmt: skip
            has_sums = ranks.groups or config.num_redundant_experts
            self._sums = sums = GradientSums(self.dispatcher, expert_map) if has_sums else None

            # These submodules' names are the keys of stored state dicts, so they cannot change.
            self.gates = Router(config, runners[0], _borrowed.router, sums)
            self.slot_map = expert_map
            lenders = _borrowed.experts, _borrowed.shared
            self.experts, *shared = map(GroupedExperts, runners, layout.shards, lenders, (sums, sums), (offload, None))
            self.shared = shared[0] if shared else None
            if shared:
                self.shared_routes = SharedRoutes(layout.shared_offset, layout.shared_stride, device)
            self.latent = Latent(config, device, sums) if config.latent_size else None
            self.adapters: AdapterPool | None = None
            self.unloaded = Unloaded(expected_tensors(config))
            lifecycle.discard_weights(self.parts)
            host_experts.follow(self.parts)
            # torch's `get_state_dict` and Accelerate's offloading expect a tensor of the same shape behind each key.
            for name, record in state_dict.saved_records(self.parts).items():
                self.register_buffer(name, record.to(device))
        self._id = LayerId(ranks.gather(uuid.uuid4().hex, device)[0])
        self._watch()

    def _watch(self) -> None:
        """Install the hooks by which DDP and optimizers learn which of the layer's tensors are not whole."""
        ddp.watch(self)
        optimizers.watch(self, is_whole=not (self._ranks.groups or self.expert_map.is_permuted))

    # The forward path.

    def forward(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor | None = None,
        routes: LogicalRoutes | None = None,
        *,
        adapter_ids: torch.Tensor | None = None,
        capacity: int | None = None,
        add_shared: bool = True,
        token_mask: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the sum of the routed, shared and zero experts over all ranks. `x` and the result are [..., H].

        Args:
            router_logits: [T, E + zero experts], to use instead of the logits of the layer's own router.
            routes: The experts and weights to use as given, instead of routing.
            adapter_ids: For each token, a slot from `add_adapter`, or -1 for no adapter.
            capacity: Overrides `Parallel.capacity` for this call. It must be the same on every rank.
            add_shared: False leaves out the shared expert, for a caller that runs it by itself.
            token_mask: bool [...], False for padding. Such a token's output is zero, and it counts as no load.
            out: A contiguous tensor like `x`, or `x` itself, to which the result is copied. It is returned.
        """
        y = self.partial(
            x, router_logits, routes,
            adapter_ids=adapter_ids, capacity=capacity, add_shared=add_shared, token_mask=token_mask, out=out,
        ).finish()  # fmt: skip  # 6. reduce
        return y if out is None or y is out else out.copy_(y)

    def _forward_local(self, call: Call, progress: recovery.Progress) -> torch.Tensor:
        """Return this rank's term of the output, [T, H]."""
        x, expert_map, experts = call.x, self.expert_map, self._routed_experts
        if self._can_fuse(call):  # steps 1 to 5 in one backend call
            shared_expert = self._shared_expert if call.add_shared else None
            routing = expert_map.routing(call.logits, call.bias)
            with profiled("fused"):
                if call.routes:
                    batch = Batch(x, shared_expert(x) if shared_expert else None, call.adapter_ids)
                    return experts.run_routes(batch, call.routes, routing, self.adapters)
                return experts.route_and_run(Batch(x, None, call.adapter_ids), routing, shared_expert, self.adapters)

        with profiled("route"):  # 1. route: logical ids [T, K]
            if call.routes:
                routes = expert_map.normalize(call.routes)
            else:
                skip = expert_map.columns + 1  # as `normalize` writes `SKIP`
                routes = without_padding(experts.runner.route(call.logits, call.bias), call.padding, skip)
        if call.anchor is not None and self._sums is not None:
            x, routes = self._sums.of_input(x), LogicalRoutes(routes.ids, self._sums.of_input(routes.weights))
        physical = expert_map.to_physical(routes, call.adapter_ids)

        zero = zero_experts_output(self.config, x, routes, self.dispatcher.reduce_groups)
        capacity, anchor = call.capacity, call.anchor
        with profiled("dispatch"):  # 2. dispatch
            handle = self.dispatcher.dispatch(x, physical, zero, capacity, progress, self._id, anchor)
        shared = self._shared_expert(handle.x) if call.add_shared else None  # 3. shared expert, during the exchange
        with profiled("receive"):
            batch, physical = handle.receive(addend=shared)
        with profiled("experts"):  # 4. routed experts
            y = experts.run_term(batch, expert_map.to_local(physical), self.adapters)
        with profiled("combine"):  # 5. combine
            y = handle.combine(y)
        expert_map.record_load(routes, anchor is not None)
        return y

    def _forward_latent(self, latent: Latent, call: Call, progress: recovery.Progress) -> torch.Tensor:
        """Return the whole output, [T, H], of a layer whose routed experts work at a latent width."""
        x, shared = call.x, None
        routed = self._forward_local(dataclasses.replace(call, x=latent.project(x), add_shared=False), progress)
        if call.add_shared:
            shared = self._shared_expert(x if call.anchor is None or self._sums is None else self._sums.of_input(x))
        return latent.output(routed, shared, self.dispatcher.reduce_groups)

    def partial(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor | None = None,
        routes: LogicalRoutes | None = None,
        *,
        adapter_ids: torch.Tensor | None = None,
        capacity: int | None = None,
        add_shared: bool = True,
        token_mask: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> Partial:
        """Run the layer without its final all-reduce, for a caller that merges that with an all-reduce of its own."""
        is_eager = not torch.compiler.is_compiling()
        if self.dispatcher.moves_tokens and not is_eager:  # it cannot trace asynchronous collectives
            return torch.compiler.disable(self.partial)(
                x, router_logits, routes,
                adapter_ids=adapter_ids, capacity=capacity, add_shared=add_shared, token_mask=token_mask, out=out,
            )  # fmt: skip
        if self._ranks.groups:
            recovery.begin_call(self._ranks.groups, self._id)
        progress = recovery.Progress()
        try:
            if is_eager:
                self.guard.enter(progress)
            call = self._checked_call(x, router_logits, routes, adapter_ids, capacity, add_shared, token_mask)
            if out is not None:
                check_out(out, x, call.anchor is not None)
            if self.latent is None:
                y, groups = call.output(self._forward_local(call, progress)), self.dispatcher.reduce_groups
            else:
                y, groups = call.output(self._forward_latent(self.latent, call, progress)), ()
            return Partial(y if out is None else out.copy_(y), groups)
        except BaseException:
            recovery.report_error(self._ranks.groups, self._id.name, progress)
            raise
        finally:
            if is_eager:
                self.guard.leave(progress)

    def route(self, router_logits: torch.Tensor) -> LogicalRoutes:
        """Return the routes for logits [..., E + zero experts]: int64 ids and float32 weights, each [T, K]."""
        columns = self.expert_map.columns
        check_tensor("router_logits", router_logits, FLOATS, self.device)
        if router_logits.shape[-1:] != (columns,):
            raise ValueError(
                f"router_logits has shape {list(router_logits.shape)}; "
                f"its last dimension must be logical + zero experts = {columns}"
            )
        return self.experts.runner.route(router_logits.reshape(-1, columns), self._selection_bias())

    def _checked_call(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor | None,
        routes: LogicalRoutes | None,
        adapter_ids: torch.Tensor | None,
        capacity: int | None,
        add_shared: bool,
        token_mask: torch.Tensor | None,
    ) -> Call:
        config, is_under_fsdp = self.config, self._is_fsdp_managed_module
        if is_under_fsdp and self._ranks.groups:
            fsdp.follow(self._id.name)
        is_mixed = is_under_fsdp or torch._C._is_any_autocast_enabled()
        dtype = precision.accepted_dtype(self.parts, x, is_under_fsdp) if is_mixed else config.dtype
        check_tokens(x, config.hidden_size, dtype, self.device)
        if capacity is not None:
            check_int("capacity", capacity, 1)
        self.unloaded.require(EXPERT_TENSORS)
        padding = None if token_mask is None else checked_padding(token_mask, x)
        if padding is not None and torch.is_grad_enabled():  # or a NaN in padding would reach the weights' gradients
            x = x.masked_fill(padding.view(*x.shape[:-1], 1), 0)
        if self.routing_override and (replaced := self.routing_override(self, x, router_logits, routes)) is not None:
            routes, router_logits = replaced, None
        adapter_ids, invalid = checked_adapter_ids(adapter_ids, x, self.adapters, self.dispatcher.moves_tokens, padding)
        logits = bias = None
        if routes is None:
            with profiled("logits"):
                logits, bias = logits_for(x, router_logits, self.router, self.unloaded), self._selection_bias()
            if padding is not None:
                logits = logits.masked_fill(padding, math.nan)  # a fused call then leaves them out of the load
        else:
            routes = checked_logical_routes(routes, router_logits, x, config, padding)
        tokens = x if x.dim() == 2 else x.reshape(-1, config.hidden_size)
        anchor = self._anchor(tokens, routes.weights if routes else logits) if torch.is_grad_enabled() else None
        if is_mixed:
            is_trained = anchor is not None or (self.training and self._anchor() is not None)
            tokens = tokens.to(precision.compute_dtype(self.parts, x, is_trained, is_under_fsdp))
        add_shared = add_shared and config.shared_intermediate_size > 0
        return Call(tokens, x, routes, logits, bias, adapter_ids, invalid, capacity, add_shared, anchor, padding)

    def _can_fuse(self, call: Call) -> bool:
        """Whether nothing has to happen between routing and the experts, and the backend can do both at once."""
        config, experts = self.config, self._routed_experts
        runner = experts.runner
        if not runner.can_fuse or call.anchor is not None or config.num_zero_experts or call.x.dtype != config.dtype:
            return False
        if self.dispatcher.moves_tokens or self.expert_map.has_remote_replicas or experts.offloaded is not None:
            return False
        if torch.compiler.is_compiling():
            return not call.routes
        if call.routes and not (runner.mapping_step and call.x.numel()):
            return False
        return not (is_transformed() or is_recomputing())  # a recomputation would count the load again

    def _anchor(self, *inputs: torch.Tensor | None) -> torch.Tensor | None:
        """Return `Call.anchor`. A parameter is preferred, since that requires a gradient on all ranks or on none."""
        tensors: list[torch.Tensor | None] = [*self._routed_experts.weights.values()]
        if self.shared is not None:
            tensors += [*self.shared.weights.values(), self.router.tensor("shared_expert_gate")]
        if self.adapters is not None:
            tensors += [*self.adapters.parameters()]  # torch 2.11 cannot compile the addition of a generator
        if self.latent is not None:
            tensors += self.latent.weights.values()
        for tensor in (*tensors, *inputs):
            if tensor is not None and tensor.requires_grad:
                return tensor
        return None

    def _selection_bias(self) -> torch.Tensor | None:
        if not self.config.router.selection_bias:
            return None
        self.unloaded.require(("selection_bias",))
        return self.router.in_float32("selection_bias")

    def _shared_expert(self, x: torch.Tensor) -> torch.Tensor:
        assert self.shared is not None
        with profiled("shared_expert"):
            return shared_expert_output(x, self.shared, self.shared_routes, self.router)

    # The parts. `nn.Module.__getattr__` takes half a microsecond, and the host's time bounds a one-token call, so the
    # forward path reads `_modules` directly.

    @property
    def router(self) -> Router:
        return self._modules["gates"]  # type: ignore[return-value]

    @property
    def expert_map(self) -> ExpertMap:
        return self._modules["slot_map"]  # type: ignore[return-value]

    @property
    def _routed_experts(self) -> GroupedExperts:
        return self._modules["experts"]  # type: ignore[return-value]

    @property
    def parts(self) -> Parts:
        return Parts(
            self.config, self.device, self._ranks, self.dispatcher,
            self.router, self.expert_map, self.experts, self.shared, self.adapters, self.unloaded, self.latent,
        )  # fmt: skip

    @property
    def backend(self) -> Backend:
        return self._routed_experts.runner.backend

    @property
    def placement(self) -> Placement:
        return self.expert_map.placement

    @property
    def resident_experts(self) -> tuple[int, ...]:
        """The logical ids of the experts that run on the layer's device, in ascending order."""
        return host_experts.resident_experts(self.parts)

    # Weights.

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
        latent_in: torch.Tensor | None = None,
        latent_out: torch.Tensor | None = None,
        latent_norm: torch.Tensor | None = None,
        **input_scales: torch.Tensor,
    ) -> None:
        """Copy in whole tensors, indexed by logical expert, from any device and float dtype.

        `gate_up` is [E, 2I, H] with the gate rows first, or [E, I, H] if the activation has no gate, and `down`
        is [E, H, I]. Tensors that are left out keep their values. Writes are in place, so captured graphs see them,
        and they start only once every tensor has been checked. Each rank of a parallel layer is given the whole
        tensors, and keeps its own part.

        A quantized layer quantizes them one expert at a time. With static activations it also needs
        `gate_up_input_scale` and `down_input_scale`, each [E], and the same with `shared_` in front, each [1].
        """
        keywords = {**locals(), **input_scales, "self": None, "input_scales": None}
        with self._changing():
            loading.load_weights(self.parts, {name: tensor for name, tensor in keywords.items() if tensor is not None})

    def read_weights(self) -> dict[str, torch.Tensor]:
        """Return copies of the loaded tensors, named as in `load_weights`. Quantized ones are dequantized to float32.

        Loading those would quantize them again, so use a state dict to keep a quantized layer exactly.
        """
        with self._changing():  # so that no other thread's change is read half done
            return loading.read_weights(self.parts)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        layer: int | str = 0,
        device: DeviceLike = None,
        *,
        backend: str | Backend | None = None,
        parallel: Parallel | None = None,
        offload: Offload | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        **overrides: Any,
    ) -> Self:
        """Load the MoE block of decoder layer number `layer` from a folder or a hub id, one expert at a time.

        `layer` may also be the block's name, such as "mtp.layers.0.mlp" for multi-token prediction.
        `overrides` replace fields of its config. By default `dtype` and `quantization` are the checkpoint's. A
        `quantization` is applied to dense weights. Weights that are already quantized must be in that format.
        Each rank of a parallel layer reads only its own part. The arguments from `revision` on are as in transformers.
        """
        device = resolve_device(device)
        location = locate(model, HubOptions(revision, token, cache_dir, local_files_only))
        reader = loading.open_checkpoint(location, layer, overrides, Ranks(parallel), device)
        built = cls(reader.config, device, backend, parallel, offload=offload)
        loading.read_checkpoint(built.parts, reader)
        return built

    # Preparing to serve.

    def warm_up(self, max_tokens: int) -> None:
        """Compile the kernels of every inference call with up to `max_tokens` tokens on each rank."""
        with self._changing():
            lifecycle.warm_up(self.parts, max_tokens)

    def workspace_bytes(self, tokens: int) -> int:
        """Return the peak memory of an inference call with up to `tokens` tokens, output included.

        It measures one trial call, which counts no load. Every rank must call it, and gets the largest rank's figure.
        """
        with self._changing():
            return lifecycle.workspace_bytes(self.parts, self.forward, tokens)

    # Load balancing.

    def expert_load(self, *, reset: bool = False) -> torch.Tensor:
        """Return the number of tokens routed to each logical expert so far, as int64 [E].

        Tokens with non-finite logits are not counted. The counts are summed over all ranks, so every rank must call
        this. `reset` sets them back to zero.
        """
        recovery.begin_call(self._ranks.groups, f"expert_load of {self._id.name}")
        return self.expert_map.total_load(self.dispatcher.data_groups, reset)

    def rebalance(self, placement: Placement, *, optimizer: optimizers.Optimizers = None) -> None:
        """Move the experts to the slots of `placement`, in place. Every rank must call it. The output does not change.

        Gradients move with the experts, and so does their state in `optimizer`, which may be a list of several.
        After an error before the move, the layer keeps its old placement. After an error during the move, it refuses
        to run until its routed experts are loaded again.
        """
        with self._changing():
            fsdp.reshard(self.parts)
            lifecycle.check_peers(self.parts, placement)
            if (given := optimizers.listed(optimizer)) is None:
                optimizers.warn_of_state_left_behind(self.parts, placement)
            lifecycle.rebalance(self.parts, placement, self._id.name, given)
            self._watch()

    # Training the router. Every rank of a parallel layer must make the same calls.

    def router_logits(self, x: torch.Tensor) -> torch.Tensor:
        """Return the float32 logits of the layer's router for x [..., H], as [..., E + zero experts]."""
        check_tensor("x", x, FLOATS, self.device)
        check_tokens(x, self.config.hidden_size, x.dtype, self.device)
        if self._is_fsdp_managed_module:
            if fsdp.register_router_logits(self, self.parts):
                return self.router_logits(x)  # which is now FSDP's wrapper around this method
            if self._ranks.groups:
                fsdp.follow(self._id.name)
        logits, shape = logits_for(x, None, self.router, self.unloaded), (*x.shape[:-1], self.expert_map.columns)
        return logits.view(shape).clone() if self._is_fsdp_managed_module else logits.view(shape)  # see `as_output`

    def load_balancing_loss(
        self, logits: torch.Tensor, mask: torch.Tensor | None = None, *, group: OuterGroup = None
    ) -> torch.Tensor:
        """Return the load-balancing loss of Switch Transformer, which is 1 for an even load, over all ranks' tokens.

        Args:
            logits: [..., E + zero experts].
            mask: One entry for each token, which is false or 0 for padding.
            group: Further ranks with tokens of their own, over which DDP or FSDP averages the gradients.
        """
        return router_training.balancing_loss(self.parts, logits, mask, group)

    def z_loss(
        self, logits: torch.Tensor, mask: torch.Tensor | None = None, *, group: OuterGroup = None
    ) -> torch.Tensor:
        """Return the mean of the squared log-sum-exp of `logits`. The arguments are as in `load_balancing_loss`."""
        return router_training.z_loss(self.parts, logits, mask, group)

    def update_selection_bias(
        self,
        rate: float = 1e-3,
        *,
        logits: torch.Tensor | None = None,
        mask: torch.Tensor | None = None,
        group: OuterGroup = None,
    ) -> torch.Tensor:
        """Raise the selection bias of each expert below the mean load by `rate`, and lower that of each above it.

        The load is `expert_load(reset=True)`, or if `logits` are given, that of their tokens. It is returned. The other
        arguments are as in `load_balancing_loss`, but `group` defaults to the ranks of a DDP or FSDP around the layer.
        """
        wrapper = ddp.data_parallel_groups(self.parts) or fsdp.data_parallel_groups(self.parts)
        return router_training.update_selection_bias(self.parts, rate, logits, mask, group, wrapper)

    # LoRA adapters. Every rank of a parallel layer must make the same calls.

    def reserve_adapters(self, rank: int) -> None:
        """Allocate memory for adapters whose ranks add up to `rank`. Do so before capturing a call with adapters."""
        with self._changing():
            self.adapters = adapters.reserve(self.parts, rank)

    def add_adapter(self, adapter: LayerAdapter, *, trainable: bool = False) -> int:
        """Copy an adapter in, in the layer's dtype. Return its slot for `adapter_ids`, which is the lowest free one.

        With `trainable`, its factors become parameters of the layer.
        """
        with self._changing():
            self.adapters, slot = adapters.add(self.parts, adapter, trainable)
        return slot

    def read_adapter(self, slot: int) -> LayerAdapter:
        """Return a whole copy of the adapter in `slot`, as it is now."""
        with self._changing():
            return adapters.read(self.parts, slot)

    def remove_adapter(self, slot: int) -> None:
        """Remove an adapter. Later adapters reuse its slot and its memory."""
        with self._changing():
            adapters.remove(self.parts, slot)

    # Overrides of nn.Module.

    def extra_repr(self) -> str:
        config = self.config
        formats = ", ".join(map(str, filter(None, (config.dtype, config.quantization))))
        return f"top {config.top_k} of {config.num_logical_experts}, {formats}, backend={self.backend.name}"

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the borrowed parameters too. A parent module does not call this, so it lists each of them once."""
        yield from super().named_parameters(prefix, recurse, remove_duplicate)
        for name, module in self.parts.modules.items() if recurse else ():
            for key, parameter in module.lender.named_parameters() if module.lender else ():
                yield ".".join(filter(None, (prefix, name, key))), parameter

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch()

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        """As torch's. It holds this rank's part, in values from which a distributed checkpoint makes the whole."""
        state = super().state_dict(*arguments, **keywords)
        given = dict(zip(("destination", "prefix", "keep_vars"), arguments, strict=False)) | keywords
        if not given.get("keep_vars"):
            whole_state.mark(self.parts, state, given.get("prefix", ""))
        return state

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: each for name, each in state_dict.saved_records(self.parts).items()})
        if not prefix:  # In a model's state dict, the owners of borrowed tensors save them.
            state_dict.save_borrowed(self.parts, destination)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As torch's, except that nothing is copied if `strict` finds a missing or unexpected key."""
        if strict and isinstance(state_dict, Mapping):
            check_keys(self.parts, state_dict)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, saved: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any) -> None:
        """Check `saved`, adopt its placement, which gives the experts' order, and load it."""
        assign = metadata.get("assign_to_params_buffers", False)
        with self._changing():
            fsdp.reshard(self.parts)
            tensors, placement = state_dict.checked(self.parts, saved, prefix)
            for weight in [tensor for key, tensor in tensors.items() if key.startswith("experts.") and assign][:1]:
                self.to(self.config.dtype if self.config.quantization else weight.dtype)
                device = self.device if self.experts.offloaded else weight.device
                (self.to_empty if self.device.type == "meta" else self.to)(device=device)
            in_order = state_dict.overwritten(self.parts, saved, prefix)
            lifecycle.rebalance(self.parts, placement, self._id.name, in_order=in_order)
            self._watch()
            state_dict.load(self.parts, tensors, placement, assign)
            state_dict.skip_loaded(self.parts, saved, prefix)
        saved |= {prefix + name: buffer for name, buffer in self._buffers.items()}  # the records were checked above
        super()._load_from_state_dict(saved, prefix, metadata, *others)

    def _plan_conversion(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> conversion.Conversion:
        """Return what the layer would be after `_apply(fn)`, or raise if it cannot be converted. Nothing changes."""
        return conversion.plan(self.parts, fn, self._requested_backend, self._borrowed)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follow `.to()`, `.half()` and the like. The backend is selected again before any tensor changes."""
        with self._changing(conversion.probe_for(self.parts, fn).device), torch.inference_mode(False):
            parts, is_emptied = self.parts, self.device.type == "meta" or conversion.is_to_empty(fn)
            config, device, runners = self._plan_conversion(fn)
            with conversion.undoing_on_error(self, parts):
                conversion.repack(runners)
                # Accelerate may have offloaded the records, whose values are never read, but not the weights.
                absent = {name: each for name, each in self._buffers.items() if each is not None and each.is_meta}
                absent = {} if is_emptied else absent
                self._buffers.update(dict.fromkeys(absent))
                super()._apply(fn, recurse)
                self._buffers.update(absent)
                self.expert_map.assign(self.placement)  # to_empty() leaves its tables undefined
                for module, runner in runners.items():
                    module.runner = runner
                self.config, self.device = config, device
                if is_emptied:
                    lifecycle.discard_weights(self.parts)
                    self.adapters = None
                if (config, device) != (parts.config, parts.device):
                    host_experts.convert(self.parts)
        return self

    def _changing(self, *devices: torch.device) -> AbstractContextManager[None]:
        return self.guard.changing([self.device, *devices], finish=lambda: host_experts.follow(self.parts))
