"""The weights of a set of experts, in a backend's layout."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from moe_backends.backend import Addend, BackendError, Batch, CanonicalExperts, ReadableExperts, Routing, Weights
from moe_backends.base.modes import keeping_dtype, keeping_on_host
from moe_backends.layer.adapter_pool import AdapterPool
from moe_backends.layer.borrowed import Lender, check_borrowed
from moe_backends.layer.gradient_sums import GradientSums
from moe_backends.layer.unloaded import is_loaded, mark_unloaded
from moe_backends.offload.experts import OffloadedExperts, Source
from moe_backends.offload.options import Offload
from moe_backends.parallel.dtensors import gathered, write_back
from moe_backends.parallel.sharding import Shard
from moe_backends.quantization.packing import Matrix, dequantize, layouts
from moe_backends.quantization.quantizer import quantize
from moe_backends.quantization.repack import E4M3_NEGATIVE_ZERO, has_e4m3_nan
from moe_backends.routes import LocalRoutes, LogicalRoutes
from moe_backends.runtime.repacking import as_repacked, slots_of, write_slots
from moe_backends.runtime.runner import Runner
from moe_backends.specs import ExpertsSpec


class GroupedExperts(nn.Module):
    """Holds the tensors that the backend allocates, each with the local slot as its first dimension.

    Every write is in place. Dense weights and biases are parameters. Quantized tensors are buffers: they have no
    gradient, and a cast does not change them. With a `lender` it allocates nothing, and runs on the lender's tensors.
    `sums` is None for a layer on one rank without redundant experts, whose gradients need no sum. With `offload`
    the tensors are in host memory, and `offloaded` runs them.
    """

    def __init__(
        self,
        runner: Runner,
        shard: Shard,
        lender: Lender | None = None,
        sums: GradientSums | None = None,
        offload: Offload | None = None,
    ) -> None:
        super().__init__()
        self.sums, self._is_shared = sums, runner.router_spec is None
        self.runner, self.shard, self.lender = runner, shard, lender
        count = runner.spec.num_local_experts
        self._shapes = {name: (count, *layout.shape) for name, layout in runner.spec.tensors.items()}
        self.offloaded = None if offload is None else OffloadedExperts(offload, Source.of(self))
        self._hold({} if lender else (self.offloaded or runner.experts).allocate())

    def _hold(self, weights: Weights) -> None:
        for name, tensor in weights.items():
            if self.is_quantized(name):
                self.register_buffer(name, tensor)
            else:
                self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))

    def is_quantized(self, name: str) -> bool:
        return self.runner.spec.quantization is not None and not name.endswith("_bias")

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("gate_up", "down")) and self.lender is not None and name in self.weights:
            return self.weights[name]
        return super().__getattr__(name)

    @property
    def weights(self) -> Weights:
        if self.lender is not None:
            return self.lender.tensors()
        tensors: Any = {**self._buffers, **self._parameters} if self._buffers else self._parameters
        return tensors

    @property
    def is_repacked(self) -> bool:
        """Whether the weights are in a backend's own layout, while the state dict has canonical copies on the CPU."""
        return self.lender is None and as_repacked(self.runner.experts) is not None

    @property
    def stored(self) -> Weights:
        """Tensors with the names, shapes and dtypes that the state dict has. They may be on the meta device."""
        if not self.is_repacked:
            return self.weights
        layouts = self.runner.spec.tensors.items()
        return {name: torch.empty(self._shapes[name], dtype=dtype, device="meta") for name, (_, dtype) in layouts}

    def run(self, batch: Batch, routes: LocalRoutes) -> torch.Tensor:
        """Do what `run_term` does, for a caller outside the layer's forward path, which prepares the input for it."""
        x = batch.x if self.sums is None else self.sums.of_input(batch.x)
        dtypes = [weight.dtype for weight in self._parameters.values() if weight is not None]  # FSDP may have cast them
        return self.run_term(Batch(x.to(dtypes[0]) if dtypes else x, batch.addend), routes).to(x.dtype)

    def run_term(self, batch: Batch, routes: LocalRoutes, adapters: AdapterPool | None = None) -> torch.Tensor:
        """Return the weighted sum over each token's local experts, [T, H]."""
        if self.offloaded is not None:
            return self.offloaded.run(batch, routes)
        runner, weights = self._for_call(batch, adapters)
        return runner.run(weights, batch, routes)

    def route_and_run(
        self, batch: Batch, routing: Routing, addend: Addend | None, adapters: AdapterPool | None
    ) -> torch.Tensor:
        """Route and run in one backend call, as `Runner.route_and_run` does."""
        runner, weights = self._for_call(batch, adapters)
        return runner.route_and_run(weights, batch, routing, addend)

    def run_routes(
        self, batch: Batch, routes: LogicalRoutes, routing: Routing, adapters: AdapterPool | None
    ) -> torch.Tensor:
        """Map the caller's routes, count them and run them in one backend call. See `backend.MappingStep`."""
        runner, weights = self._for_call(batch, adapters)
        assert runner.mapping_step is not None
        return runner.mapping_step.run_routes(weights, batch, routes, routing.slots, routing.load)

    def _for_call(self, batch: Batch, adapters: AdapterPool | None) -> tuple[Runner, Weights]:
        weights = self.weights
        if self.lender is not None:
            check_borrowed(weights, self._shapes, self.runner.spec.dtype, batch.x.device)
        if self.sums is not None and torch.is_grad_enabled():
            weights = self.sums.of_experts(weights, self._is_shared)
        if batch.adapters is None or adapters is None:
            return self.runner, weights
        if self.sums is not None and adapters.trainable is not None and torch.is_grad_enabled():
            return adapters.runner, {**weights, **adapters.weights_with(self.sums.of_adapter(adapters.trainable))}
        return adapters.runner, {**weights, **adapters.weights}

    @property
    def _e4m3(self) -> tuple[str, ...]:
        """The names of the tensors that are loaded as canonical e4m3 bytes."""
        spec = self.runner.spec
        is_e4m3 = spec.quantization is not None and spec.quantization.format.weights.element == "e4m3"
        is_known = is_e4m3 and isinstance(self.runner.experts, CanonicalExperts | ReadableExperts)
        return tuple(spec.matrices) if is_known else ()

    def load(self, expert: Mapping[str, torch.Tensor], slots: Sequence[int]) -> None:
        """Write this rank's shard of some or all of one expert's tensors to its slots."""
        self.write(self.pack(expert), slots)

    def pack(self, expert: Mapping[str, torch.Tensor], half: bool = False) -> dict[str, torch.Tensor]:
        """Return this rank's shard of one expert's tensors, ready for `write`.

        A matrix that comes without scales is quantized before it is sharded, so that every parallel layout has the
        same weights. With `half`, the tensors have only the gate's rows or only up's.
        """
        spec = self.runner.spec
        expert = quantized(spec, expert, self.runner.device, half)
        expert = {name: self.shard.take(spec, name, tensor, 1 if half else None) for name, tensor in expert.items()}
        return self._without_negative_zero(expert)

    def write(self, packed: Mapping[str, torch.Tensor], slots: Sequence[int], half: int | None = None) -> None:
        """Copy the result of `pack` to `slots`. `half` is 0 if it has only the gate's rows, and 1 if only up's."""
        interleaved = self.runner.spec.interleaved
        for slot in slots:
            tensors = packed
            if half is not None:
                old = self.packed(slot, packed)
                tensors = {name: _with_half(old[name], half, tensor) for name, tensor in packed.items()}
            if self.lender is None:
                with self.offloaded.writing([slot]) if self.offloaded else contextlib.nullcontext():
                    self.runner.experts.load(self.weights, slot, tensors)
                continue
            for name, tensor in tensors.items():
                self.lender.write(name, slot, _interleave(tensor) if interleaved and "gate_up" in name else tensor)

    def packed(self, slot: int | slice | list[int], names: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
        """Return the tensors of one or more slots in the canonical layout. They may be views."""
        if self.lender is None and (repacked := as_repacked(self.runner.experts)):
            own = {name: tensor.detach() for name, tensor in self.weights.items()}
            if isinstance(slot, int):
                return {name: tensor for name, tensor in repacked.read(own, slot).items() if not names or name in names}
            slots = range(self.runner.spec.num_local_experts)[slot] if isinstance(slot, slice) else slot
            each = [self.packed(index, names) for index in slots]
            return {name: torch.stack([expert[name] for expert in each]) for name in each[0]}
        if self.lender is None and not isinstance(self.runner.experts, CanonicalExperts):
            raise BackendError(f"backend {self.runner.backend.name} keeps weights in a layout that cannot be read back")
        weights, rows = self.weights, 0 if isinstance(slot, int) else 1
        tensors = {name: weights[name].detach()[slot] for name in names or weights}
        for name in tensors if self.runner.spec.interleaved else ():
            if name.startswith("gate_up"):
                tensors[name] = tensors[name].unflatten(rows, (-1, 2)).transpose(rows, rows + 1).flatten(rows, rows + 1)
        return tensors

    def read(self, slots: Sequence[int]) -> dict[str, torch.Tensor]:
        """Return copies of the tensors in `slots`, with quantized matrices dequantized to float32."""
        return dequantized(self.runner.spec, self.packed(list(slots)))

    def check_state(self, state: Mapping[str, torch.Tensor], prefix: str, outer: str = "") -> None:
        """Raise unless each quantized matrix in `state` is complete and safe for the kernels, which trust it.

        `prefix` starts this module's keys in `state`, and an error puts `outer` before those.
        """
        spec = self.runner.spec
        for name, matrix in spec.matrices.items() if spec.quantization else ():
            keys = [prefix + key for key in self.stored if key.startswith(name) and self.is_quantized(key)]
            if (absent := [key for key in keys if key not in state]) and absent != keys:
                raise ValueError(f"{outer}{absent[0]} is missing; a quantized matrix loads whole or not at all")
            is_loaded_e4m3 = name in self._e4m3 and not absent and is_loaded(state[f"{prefix}{name}_scale"])
            if is_loaded_e4m3 and any(map(has_e4m3_nan, state[prefix + name])):
                raise ValueError(f"{outer}{prefix}{name} holds NaN")
            if (index := state.get(f"{prefix}{name}_group_index")) is not None:
                assert spec.quantization is not None
                groups = layouts(spec.quantization, matrix)["_scale"].shape[1]
                if index.min() < 0 or index.max() >= groups:
                    raise ValueError(f"{outer}{prefix}{name}_group_index names a group outside 0 to {groups - 1}")

    def movable(self) -> dict[str, torch.Tensor]:
        """Return the tensors that must move with an expert in a rebalance: its weights and their gradients."""
        gradients = {f"{name}.grad": tensor.grad for name, tensor in self.weights.items() if tensor.grad is not None}
        return {**self.weights, **gradients}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(tensor.shape)}" for name, tensor in self.weights.items())

    def repack(self, runner: Runner) -> None:
        """Give the weights the layout, device and dtype of `runner`. Parameters keep their identity."""
        weights, parameters = runner.experts.allocate(), dict(self.named_parameters())
        if "meta" not in (self.runner.device.type, runner.device.type):
            write_slots(runner.experts, runner.spec, weights, self.packed)
            _copy_marks(runner.spec, self.weights, weights)
        self._parameters.clear()
        self._buffers.clear()
        self._hold(weights)
        for name, old in parameters.items():
            if name in weights and torch._has_compatible_shallow_copy_type(old, weights[name]):
                old.data, self._parameters[name] = weights[name], old
        for name, new in self.named_parameters():
            new.requires_grad_(parameters.get(name, next(iter(parameters.values()))).requires_grad)

    def in_own_layout(self, state: Weights) -> Weights:
        """Return all the tensors of the module's state dict in the layout of `weights`."""
        if not self.is_repacked:
            return state
        if any(tensor.is_meta for tensor in state.values()):
            return self.weights
        return write_slots(self.runner.experts, self.runner.spec, self.runner.experts.allocate(), slots_of(state))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.lender is not None or (repacked := as_repacked(self.runner.experts)) is None:
            super()._save_to_state_dict(destination, prefix, keep_vars)
            return
        own, state = {name: gathered(tensor.detach()) for name, tensor in self.weights.items()}, self.stored
        if not any(tensor.is_meta for tensor in own.values()):
            state = {name: torch.empty_like(tensor, device="cpu") for name, tensor in state.items()}
            for slot in range(self.runner.spec.num_local_experts):
                for name, tensor in repacked.read(own, slot).items():
                    state[name][slot] = tensor
            _copy_marks(self.runner.spec, own, state)
        destination.update({prefix + name: tensor for name, tensor in state.items()})

    @torch.no_grad()
    def _load_repacked(self, saved: Weights, missing: list[str], unexpected: list[str], prefix: str) -> None:
        stored, spec = self.stored, self.runner.spec
        missing += [prefix + name for name in stored if name not in saved]
        unexpected += [prefix + name for name in saved if name not in stored]
        state = {name: gathered(saved[name]) for name in stored if name in saved}
        own = {name: gathered(tensor) for name, tensor in self.weights.items()}
        if state and not any(tensor.is_meta for tensor in (*state.values(), *own.values())):
            write_slots(self.runner.experts, spec, own, lambda slot: self._without_negative_zero(slots_of(state)(slot)))
            _copy_marks(spec, state, own)
            for name, tensor in self.weights.items():
                if tensor is not own[name]:
                    write_back(tensor, own[name])

    def _without_negative_zero(self, expert: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        names = expert.keys() & self._e4m3
        return {**expert, **{name: expert[name].masked_fill(expert[name] == E4M3_NEGATIVE_ZERO, 0) for name in names}}

    def _load_from_state_dict(self, saved: dict[str, Any], prefix: str, *others: Any) -> None:
        if self.is_repacked:
            _, _, missing, unexpected, _ = others
            own = {key.removeprefix(prefix): tensor for key, tensor in saved.items() if key.startswith(prefix)}
            self._load_repacked(own, missing, unexpected, prefix)
            return
        is_new = {name: saved.get(prefix + name) is not self.weights[name] for name in self._e4m3}
        super()._load_from_state_dict(saved, prefix, *others)
        for name in filter(is_new.get, self._e4m3):
            for codes in () if self.weights[name].is_meta else self.weights[name]:
                if (is_negative_zero := codes == E4M3_NEGATIVE_ZERO).any():
                    codes.masked_fill_(is_negative_zero, 0)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # FSDP refills its parameters' memory for each call, so a lender must not move them.
        if self.lender is not None and not any("_is_fsdp_managed_module" in vars(m) for m in self.lender.owners()):
            self.lender.convert(fn)
        fn = keeping_on_host(fn) if self.offloaded else fn
        packed, move = {id(tensor) for tensor in self.buffers()}, keeping_dtype(fn)
        return super()._apply(lambda tensor: move(tensor) if id(tensor) in packed else fn(tensor), recurse)


def quantized(
    spec: ExpertsSpec, expert: Mapping[str, torch.Tensor], device: torch.device, half: bool = False
) -> dict[str, torch.Tensor]:
    """Return one expert's tensors, after quantizing on `device` those without scales. `half` is as in `pack`."""
    tensors = dict(expert)
    for name, matrix in spec.matrices.items():
        if spec.quantization and name in tensors and f"{name}_scale" not in tensors:
            (rows, depth), parts = tensors[name].shape, 1 if half else matrix.parts
            packed = quantize(spec.quantization, Matrix(parts, rows // parts, depth), tensors[name].to(device))
            tensors |= {name + suffix: tensor for suffix, tensor in packed.items()}
    return tensors


def dequantized(spec: ExpertsSpec, packed: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the tensors of one or more experts, with each quantized matrix as one float32 tensor."""
    tensors = dict(packed)
    for name, matrix in spec.matrices.items():
        if spec.quantization:
            own = {suffix: tensors.pop(name + suffix) for suffix in layouts(spec.quantization, matrix)}
            tensors[name] = dequantize(spec.quantization, matrix, own)
    return tensors


def _copy_marks(spec: ExpertsSpec, source: Weights, target: Weights) -> None:
    """Mark as not loaded each tensor of `target` that is so in `source`, which has another layout."""
    for name in source.keys() & target.keys():
        if (spec.quantization is None or name.endswith(("_scale", "_bias"))) and not is_loaded(source[name]):
            mark_unloaded(target[name].detach())


def _with_half(whole: torch.Tensor, half: int, rows: torch.Tensor) -> torch.Tensor:
    halves = list(whole.chunk(2))
    halves[half] = rows.to(whole)
    return torch.cat(halves)


def _interleave(gate_up: torch.Tensor) -> torch.Tensor:
    return gate_up.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
