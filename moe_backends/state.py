"""What a layer holds and how torch may change that: building, rebalancing, casting and state dicts."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from moe_backends.backend import Backend, BackendError, CanonicalExperts
from moe_backends.bank import ExpertBank
from moe_backends.checks import FLOATS, INTEGERS, check_shape, check_tensor, check_type
from moe_backends.config import MoEConfig
from moe_backends.devices import DeviceLike, resolve_device
from moe_backends.discovery import select
from moe_backends.gates import Gates
from moe_backends.loading import check_tensors, expected_tensors, holds_values, mark_empty
from moe_backends.placement import Placement, SlotMap, default_placement
from moe_backends.runner import Runner, runner_for
from moe_backends.specs import experts_specs, router_spec

_PACKING_VERSION = 1


class LayerState(nn.Module):
    """The part of `MoELayer` that holds tensors."""

    _unloaded: tuple[str, ...]

    def __init__(
        self, config: MoEConfig, device: DeviceLike = None, backend: str | Backend | None = None, parallel: None = None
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
            self._forget_weights()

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
        formats = ", ".join(map(str, filter(None, (config.dtype, config.quantization))))
        return f"top {config.top_k} of {config.num_logical_experts}, {formats}, backend={self.backend.name}"

    def _runners(self, config: MoEConfig, device: torch.device) -> list[Runner]:
        routed, *shared = specs = experts_specs(config)
        backend = select(specs, device, self._requested_backend)
        return [
            runner_for(backend, routed, router_spec(config), device),
            *(runner_for(backend, spec, None, device) for spec in shared),
        ]

    def _forget_weights(self) -> None:
        self._unloaded = tuple(expected_tensors(self.config))
        for tensor in self.state_dict().values():
            mark_empty(tensor)

    def _require(self, *names: str, otherwise: str = "") -> None:
        if missing := [name for name in self._unloaded if name in names]:
            keywords = ", ".join(f"{name}=..." for name in missing)
            raise RuntimeError(f"{', '.join(missing)} not loaded: call layer.load_weights({keywords}){otherwise}")

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follow `.to()`, `.half()` and the like, choosing the backend anew before any tensor changes."""
        probe = fn(torch.empty(0, dtype=self.config.dtype, device=self.device))
        config = dataclasses.replace(self.config, dtype=probe.dtype)
        banks = [bank for bank in (self.experts, self.shared) if bank is not None]
        runners = [bank.runner for bank in banks]
        if (config, probe.device) != (self.config, self.device):
            runners = self._runners(config, probe.device)
            if not all(isinstance(runner.experts, CanonicalExperts) for runner in (self.experts.runner, *runners)):
                raise BackendError(
                    f"the layer cannot be converted to {probe.dtype} on {probe.device}, because a backend keeps "
                    "weights in a layout of its own; build a new layer there and load it"
                )
        with torch.inference_mode(False):
            super()._apply(fn, recurse)
            self.slot_map.assign(self.placement)  # to_empty() leaves the tables undefined
            if self.device.type == "meta" or _discards_values(fn):
                self.slot_map.load.zero_()
                self._forget_weights()
        for bank, runner in zip(banks, runners, strict=True):
            bank.runner = runner
        self.config, self.device = config, probe.device
        return self

    def _packing(self) -> list[int]:
        """What the shapes of quantized tensors leave open: the layout's version, and each bank's group size."""
        sizes = [quantization and quantization.group_size for quantization in self.config.quantizations]
        return [_PACKING_VERSION, *(size if isinstance(size, int) else 0 for size in sizes)]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if any(self.config.quantizations):
            destination[f"{prefix}packing"] = torch.tensor(self._packing(), device="cpu")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        """Runs before the tensors are copied. It takes the saved placement, which gives their order."""
        own, saved = self.state_dict(), state_dict.pop(f"{prefix}packing", None)
        state = {key: state_dict[prefix + key] for key in own if prefix + key in state_dict}
        packed = {key for key, _ in self.named_buffers() if key.startswith(("experts.", "shared."))}
        for key, tensor in state.items():
            dtypes = (own[key].dtype,) if key in packed else FLOATS if own[key].is_floating_point() else INTEGERS
            check_tensor(prefix + key, tensor, dtypes)
            check_shape(prefix + key, tensor, own[key].shape, "as in this layer")
        if saved is not None and saved.tolist() != self._packing():
            raise ValueError(
                f"{prefix}packing has the version and group sizes {saved.tolist()}; this layer has {self._packing()}"
            )
        for name, bank in self.named_children():
            if isinstance(bank, ExpertBank):
                bank.check_state(state, f"{name}.")
        placement = (
            Placement(state["slot_map.logical_ids"].long()) if "slot_map.logical_ids" in state else self.placement
        )
        self.slot_map.check(placement)
        has_experts = any(key.startswith("experts.") for key in state)
        if has_experts and "slot_map.logical_ids" not in state and placement != default_placement(self.config.counts):
            raise ValueError(f"the layer was rebalanced, so the experts' order needs {prefix}slot_map.logical_ids")
        if (bias := state.get("gates.selection_bias")) is not None and holds_values(bias):
            check_tensors(self.config, {"selection_bias": bias})

        if metadata.get("assign_to_params_buffers"):  # the tensors will bring their own dtype and device
            for weight in [tensor for key, tensor in state.items() if key.startswith("experts.")][:1]:
                self.to(self.config.dtype if self.config.quantization else weight.dtype)
                (self.to_empty if self.device.type == "meta" else self.to)(device=weight.device)
            own = self.state_dict()
            state_dict |= {prefix + key: tensor.to(own[key]) for key, tensor in state.items()}
        self.rebalance(placement)
        holds = {_keyword(key): holds_values(state.get(f"{key}_scale", tensor)) for key, tensor in state.items()}
        names = expected_tensors(self.config)
        self._unloaded = tuple(name for name in names if not holds.get(name, name not in self._unloaded))
        super()._load_from_state_dict(state_dict, prefix, metadata, *others)


def _discards_values(convert: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """Whether this is `to_empty`, which a parent module passes down only as a function."""
    return "to_empty" in getattr(convert, "__qualname__", "")


def _keyword(key: str) -> str:
    """The keyword of `load_weights` for a key of the state dict."""
    return key.removeprefix("experts.").removeprefix("gates.").replace("shared.", "shared_")
