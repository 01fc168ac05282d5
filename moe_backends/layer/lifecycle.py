"""What a layer holds and how torch may change that: building, rebalancing and casting."""

import dataclasses
import uuid
from collections.abc import Callable
from typing import Self

import torch
from torch import nn

from moe_backends.backend import Backend, BackendError, CanonicalExperts
from moe_backends.base.checks import check_type
from moe_backends.base.devices import DeviceLike, resolve_device
from moe_backends.checkpoints.schema import ROUTED, expected_tensors
from moe_backends.config import MoEConfig
from moe_backends.layer.adapter_pool import AdapterPool
from moe_backends.layer.expert_map import SlotMap
from moe_backends.layer.experts import ExpertBank
from moe_backends.layer.marks import mark_empty
from moe_backends.layer.router import Gates
from moe_backends.layer.shared_expert import SharedRoutes
from moe_backends.parallel.migration import Moves
from moe_backends.parallel.options import Parallel
from moe_backends.parallel.placement import Placement
from moe_backends.parallel.ranks import Identity, Ranks
from moe_backends.parallel.recovery import rejoin
from moe_backends.parallel.token_dispatcher import Share
from moe_backends.runtime.discovery import select
from moe_backends.runtime.runner import Runner, runner_for
from moe_backends.specs import router_spec


class LayerState(nn.Module):
    """The part of `MoELayer` that holds tensors."""

    _unloaded: tuple[str, ...]

    def __init__(
        self,
        config: MoEConfig,
        device: DeviceLike = None,
        backend: str | Backend | None = None,
        parallel: Parallel | None = None,
    ) -> None:
        super().__init__()
        self.device, self._requested_backend, self._ranks = resolve_device(device), backend, Ranks(parallel)
        with self._ranks.together("building a layer", self.device) as facts:
            check_type("config", config, MoEConfig)
            facts |= vars(config) | self._ranks.options.settings
            self.config, self._share = config, Share.of(config, self._ranks)
            self._allocate()
        self._identity = Identity(self._ranks.gather(uuid.uuid4().hex, self.device)[0])

    @property
    def backend(self) -> Backend:
        return self.experts.runner.backend

    @property
    def placement(self) -> Placement:
        return self.slot_map.placement

    @torch.no_grad()
    def rebalance(self, placement: Placement) -> None:
        """Move the experts to the slots of `placement`, in place. Every rank must call it. The output does not change.

        An error before the move leaves the old placement serving. After one during it the layer refuses to run until
        its routed experts are loaded again.
        """
        bank, routed = self.experts, [name for name in expected_tensors(self.config) if name in ROUTED]
        with self._ranks.together("rebalancing", self.device) as facts:
            self.slot_map.check(placement)
            loaded = [name for name in routed if name not in self._unloaded]
            tensors = {**(bank.movable() if loaded else {}), **(self.adapters.movable() if self.adapters else {})}
            layout = "canonical" if isinstance(bank.runner.experts, CanonicalExperts) else self.backend.name
            facts |= {"which layer this is": self._identity.name, "the placement": placement, "what is loaded": loaded}
            facts["the weights' layout"] = layout, {name: tensor.dtype for name, tensor in tensors.items()}
            moves = Moves(self.placement, placement, self._share.holders, self._ranks, self.device)
        try:
            moves.run(tensors.values())
            with self._ranks.together("finishing a rebalance", self.device):
                pass
        except BaseException as error:
            self._unloaded = tuple(dict.fromkeys([*routed, *self._unloaded]))
            for slot in self.adapters.slots if self.adapters else ():
                self.adapters.remove(slot)  # type: ignore[union-attr]
            for tensor in bank.state_dict().values():  # or a captured graph would run on
                mark_empty(tensor)
            error.add_note(
                "The routed experts were left half moved. Load them and any adapters again, or build a new layer."
            )
            raise
        finally:  # so that all ranks have the same one, whichever of them saw an error
            self.slot_map.assign(placement)

    def expert_load(self, *, reset: bool = False) -> torch.Tensor:
        """int64 [E]: the tokens that each logical expert has been given, less those with non-finite logits.

        They are counted over all ranks, each of which must call this. `reset` starts the count anew.
        """
        rejoin(self._ranks.shared_groups)
        load = self.slot_map.load[: self.config.num_logical_experts].clone()
        for group in self._share.apart:
            load = group.sum(load)
        if reset:
            self.slot_map.load.zero_()
        return load

    def extra_repr(self) -> str:
        config = self.config
        formats = ", ".join(map(str, filter(None, (config.dtype, config.quantization))))
        return f"top {config.top_k} of {config.num_logical_experts}, {formats}, backend={self.backend.name}"

    def _allocate(self) -> None:
        config, share = self.config, self._share
        runners = self._runners(config, self.device)
        shapes = {name: expected.shape for name, expected in expected_tensors(config).items()}
        with torch.inference_mode(False):  # or the tensors could not be written to outside that mode
            self.gates = Gates(shapes, self.device)
            self.slot_map = SlotMap(config.counts, self._ranks.expert.size, share.holders, share.holder, self.device)
            self.experts, *shared = map(ExpertBank, runners, share.shards)
            self.shared = shared[0] if shared else None
            if shared:
                self.shared_routes = SharedRoutes(share.turn, share.turns, self.device)
            self.adapters: AdapterPool | None = None
            self._forget_weights()

    def _runners(self, config: MoEConfig, device: torch.device) -> list[Runner]:
        routed, *shared = specs = self._share.specs(config)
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
        if (pool := self.adapters) is not None:
            spec = dataclasses.replace(runners[0].spec, adapter_rank=pool.runner.spec.adapter_rank)
            backend = select([spec], probe.device, runners[0].backend)
            adapted = runner_for(backend, spec, runners[0].router_spec, probe.device)
        with torch.inference_mode(False):
            super()._apply(fn, recurse)
            self.slot_map.assign(self.placement)  # to_empty() leaves the tables undefined
            if self.device.type == "meta" or _discards_values(fn):
                self.slot_map.load.zero_()
                self._forget_weights()
                self.adapters = None
        if pool is not None:
            pool.runner = adapted
        for bank, runner in zip(banks, runners, strict=True):
            bank.runner = runner
        self.config, self.device = config, probe.device
        return self


def _discards_values(convert: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """Whether this is `to_empty`, which a parent module passes down only as a function."""
    return "to_empty" in getattr(convert, "__qualname__", "")
