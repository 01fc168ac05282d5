"""Running a stock MoE block on a `MoELayer`.

The block stays in the model with its class, submodules and attributes. Only `forward` is replaced, on the block and on
its experts. While the block is as `accelerate` found it, one call of the layer does all its work. Once something in it
is changed, wrapped, hooked or offloaded, the block's own code runs, and the layer computes only the experts.
"""

import inspect
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import _has_any_global_hook
from torch.nn.utils import parametrize

from moe_backends.backend import Batch
from moe_backends.checkpoints.schema import SHARED
from moe_backends.config import DTYPES
from moe_backends.integrations.transformers.changes import Fingerprint, Snapshot
from moe_backends.integrations.transformers.graphs import Graphs, call, is_thin, router_logits
from moe_backends.integrations.transformers.lenders import StockLender, is_plain
from moe_backends.integrations.transformers.offloading import onloaded
from moe_backends.integrations.transformers.stock import Ref
from moe_backends.layer import MoELayer
from moe_backends.parallel.partial import Partial
from moe_backends.routes import SKIP

ATTRIBUTE = "_moe_backends"
"""The attribute under which the module that has the layer as a child keeps its `AcceleratedBlock`."""
REMEMBERED = "_moe_backends_verdict"
"""The attribute under which it keeps the verdict of its last check, with a fingerprint of its state then."""


class _Verdict(NamedTuple):
    """How the layer can stand in for a module.

    Attributes:
        add_shared: Whether the layer runs the shared expert too.
        is_direct: Whether the block's output is just the layer's, and nothing watches the call.
    """

    add_shared: bool
    is_direct: bool


def accelerated_blocks(model: nn.Module) -> Iterator[tuple[str, "AcceleratedBlock"]]:
    """Yield each with the name of the module that has it: the block, or its experts if only those were taken."""
    return ((name, vars(module)[ATTRIBUTE]) for name, module in model.named_modules() if ATTRIBUTE in vars(module))


class AcceleratedBlock:
    """The forward methods of one block, and what they need.

    Attributes:
        lenders: The stock tensors of "router", "experts" and "shared", whether or not the layer borrows them.
        block: The block without its experts and its shared expert, or None if only the experts were taken.
        experts, shared: Those modules.
        shared_name: The block's name for the shared expert. None if the decoder layer calls it, or there is none.
        recorded: The module whose output transformers records as `router_logits`.
        returns: As in `Family`.
        is_interleaved: Whether the stock experts have the gate's and up's rows interleaved.
        reason: Why only the experts were taken, as in the report.
        removed: The stock parameters that the layer's own weights replaced, on the meta device.
        rewritten: For a tensor whose update was interrupted, the experts and halves that were written since.
        adapter_slots: The layer's slot for each of the model's adapters. It is -1 if the adapter has nothing for this
            layer, and None once it is unloaded.
        adapter_samples: For each loaded adapter, values by which `AdapterGuard` recognizes it.
        adapter_ids: The slot for each sequence of a batch, or one for all.
    """

    def __init__(
        self,
        layer: MoELayer,
        lenders: Mapping[str, StockLender],
        block: nn.Module | None,
        experts: nn.Module,
        shared: nn.Module | None,
        shared_name: str | None,
        recorded: nn.Module | None,
        returns: str,
        is_interleaved: bool,
    ) -> None:
        self.layer, self.lenders, self.graphs = layer, lenders, Graphs()
        self.block = None if block is None else Snapshot(block, without=("experts", shared_name or ""))
        self.experts, self.shared = Snapshot(experts), None if shared is None else Snapshot(shared)
        self.shared_name, self.recorded, self.returns = shared_name, Ref(recorded), returns
        self.is_interleaved, self._jitter = is_interleaved, getattr(block, "jitter_noise", 0)
        modules = {"router": layer.router, "experts": layer.experts, "shared": layer.shared}
        self.borrows = tuple(name for name, module in modules.items() if module is not None and module.lender)
        self._stock = [tensor for name in self.borrows for tensor in lenders[name].stock.values()]
        self._routed, self._guard, self._host = layer.experts, layer.guard, (self.block or self.experts).module
        self._down = next(each for each in lenders["experts"].stock.values() if each.role.keyword == "down")
        self._argument_names = list(inspect.signature(type(experts).forward).parameters)[1:]
        self.reason = ""
        self.removed: dict[str, nn.Parameter] = {}
        self.rewritten: dict[str, set[tuple[int | None, int]]] = {}
        self.adapter_slots: list[int | None] = []
        self.adapter_samples: dict[int, dict[str, torch.Tensor]] = {}
        self.adapter_ids: torch.Tensor | None = None

    def block_forward(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 1 and not torch.compiler.is_compiling() and (y := self._replay(*arguments)) is not None:
            return (y, None) if self.returns else y
        return self._guarded(self._block_forward, arguments, keywords)

    def _replay(self, x: torch.Tensor) -> torch.Tensor | None:
        """Replay the block's CUDA graph, or return None if none is valid. Decode is bound by this method's CPU time."""
        block, guard, call = self._host.get(), self._guard, object()
        if block is None or self.adapter_ids is not None:
            return None
        try:
            guard.enter(call)
            fingerprint, verdict = block.__dict__[REMEMBERED]
            graph = fingerprint and verdict.is_direct and self.graphs.find(verdict.add_shared, x)
            return graph.replay(x) if graph and fingerprint.matches(block) else None
        finally:
            guard.leave(call)

    def experts_forward(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        return self._guarded(self._experts_forward, arguments, keywords)

    def shared_forward(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        """Replaces the `forward` of a shared expert whose weights the layer owns."""
        return self._guarded(self._shared_forward, arguments, keywords)

    def _guarded(self, forward: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Count all of `forward` as a call of the layer, since it reads the weights and replays graphs by itself."""
        if torch.compiler.is_compiling():
            return forward(*arguments, **keywords)
        guard, call = self._guard, object()
        try:
            guard.enter(call)
            return forward(*arguments, **keywords)
        finally:
            guard.leave(call)

    def _block_forward(self, *arguments: Any, **keywords: Any) -> Any:
        assert self.block is not None
        block, layer = self.block.module.get(), self.layer
        if (verdict := self._verdict(block, self._check_block)) is None:
            return type(block).forward(block, *arguments, **keywords)
        (x,), add_shared = (*arguments, *keywords.values()), verdict.add_shared
        if self._jitter and layer.training:
            x = x * torch.empty_like(x).uniform_(1 - self._jitter, 1 + self._jitter)
        if self.returns == "flat logits":
            x = x.view(-1, layer.config.hidden_size)

        recorded, dtype, logits = self.recorded.get(), layer.config.dtype, None
        recorders = () if recorded is None else recorded._forward_hooks.values()
        if x.dtype == dtype and not recorders and "logits" not in self.returns and is_thin(layer, x):
            y = self._run(add_shared, x)
        else:
            logits = router_logits(layer, x)
            for recorder in recorders:
                recorder(recorded, (x,), logits)
            # Under autocast, a float32 norm may come before a 16-bit block.
            y = (
                self._run(add_shared, x, logits)
                if x.dtype == dtype
                else self._run(add_shared, x.to(dtype), logits).to(x.dtype)
            )
        if self.shared_name is not None and not add_shared:
            shared, rows = block._modules[self.shared_name], x.reshape(-1, x.shape[-1])
            term = shared(rows) * layer.router.shared_weights(rows) if layer.config.shared_expert_gate else shared(rows)
            y = (y + term.view(y.shape)).to(y.dtype)

        if logits is not None and self.returns == "flat logits":
            return y.flatten(), logits.flatten()
        return (y, logits if self.returns == "logits" else None) if self.returns else y

    def _experts_forward(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        experts = self.experts.module.get()
        arguments = (*arguments, *[keywords[name] for name in self._argument_names[len(arguments) :]])
        if "_hf_hook" in self._routed.__dict__ and "experts" not in self.borrows:
            with onloaded(self.layer.children()):
                return self._run_experts(experts, *arguments)
        if experts is not None and "parametrizations" in experts._modules:
            with parametrize.cached():  # or each look at a weight would compute it again
                return self._run_experts(experts, *arguments)
        return self._run_experts(experts, *arguments)

    def _shared_forward(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        assert self.shared is not None
        (x,), layer = (*arguments, *keywords.values()), self.layer
        if not self._has_same_shared_inside():
            raise RuntimeError(_UNREACHABLE.format("shared expert", self.storage))
        if layer.parts.ranks.options.sequence_parallel:
            raise RuntimeError("with sequence_parallel, the shared expert can run only as part of an unchanged block")
        assert layer.shared is not None
        layer.unloaded.require(SHARED)
        rows = x.reshape(-1, x.shape[-1]).to(layer.config.dtype)
        if "_hf_hook" in layer.shared.__dict__:
            with onloaded(layer.children()):
                self._follow_weights()
                y = layer.shared.run(Batch(rows), layer.shared_routes.of(rows))
        else:
            self._follow_weights()
            y = layer.shared.run(Batch(rows), layer.shared_routes.of(rows))
        return Partial(y, layer.dispatcher.reduce_groups).finish().view(x.shape).to(x.dtype)

    @property
    def storage(self) -> str:
        """Why the layer owns its experts, in words for an error message."""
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

    def _verdict(self, host: Any, check: Callable[[Any], _Verdict | None]) -> _Verdict | None:
        """Return the result of `check` for the module that has the layer. While nothing changes, it is remembered."""
        if torch.compiler.is_compiling():
            return check(host)
        if _has_any_global_hook() and self.block is not None:
            return None
        fingerprint, verdict = (None, None) if host is None else host.__dict__.get(REMEMBERED, (None, None))
        if fingerprint is not None and fingerprint.matches(host):
            return verdict
        if host is not None and host._modules.get("layer", self.layer) is not self.layer:
            raise RuntimeError(
                "this block's `layer` was replaced, but a block can run only the one that it was built with; "
                "put that back, and change it with load_weights or moe_backends.update_weights"
            )
        # Without a host, the caller has kept only its bound `forward`, so nothing in it can have been changed.
        verdict = _Verdict(self.shared_name is not None, False) if host is None else check(host)
        self._forget_verdict(host)
        if host is None or verdict is None or "parametrizations" in host._modules:
            return verdict
        if all(map(is_plain, (*host.parameters(), *host.buffers()))):
            lookups = [lookup for each in (self.block, self.experts, self.shared) if each for lookup in each.lookups()]
            lookups.append((self.layer.unloaded, "names"))
            host.__dict__[REMEMBERED] = Fingerprint(host, set(self.layer.children()), lookups), verdict
        return verdict

    def _forget_verdict(self, host: Any) -> None:
        if not torch.compiler.is_compiling():
            if host is not None:
                host.__dict__[REMEMBERED] = None, None
            self.graphs.refresh(self.layer, self._stock)

    def _check_experts(self, experts: Any) -> _Verdict | None:
        return _Verdict(False, False) if self.experts.has_same_inside(experts) and self._has_usable_experts() else None

    def _check_block(self, block: Any) -> _Verdict | None:
        if not self._can_run_block(block):
            return None
        layer, recorded = self.layer, self.recorded.get()
        add_shared = self.shared_name is not None and self._can_run_shared(block._modules[self.shared_name])
        if torch.compiler.is_compiling():
            return _Verdict(add_shared, False)
        has_extras = (
            (self._jitter and layer.training) or "logits" in self.returns or (self.shared_name and not add_shared)
        )
        is_watched = layer.routing_override or layer._forward_hooks or layer._forward_pre_hooks
        return _Verdict(add_shared, not (has_extras or is_watched or (recorded and recorded._forward_hooks)))

    def _can_run_block(self, block: Any) -> bool:
        assert self.block is not None
        return (
            self.block.has_same_inside(block)
            and self.experts.is_untouched(block._modules.get("experts"), AcceleratedBlock.experts_forward)
            and self._has_usable_experts()
            and self.lenders["router"].fits(self.layer.device)
        )

    def _has_usable_experts(self) -> bool:
        lender, layer = self.lenders["experts"], self.layer
        if "experts" not in self.borrows:
            return not self._down.members and self._follow_weights()  # a user may have given the module new weights
        return lender.fits(layer.device, layer.config.dtype) or (
            self._follow_weights() and lender.fits(layer.device, layer.config.dtype)
        )

    def _can_run_shared(self, shared: Any) -> bool:
        assert self.shared is not None
        layer = self.layer
        if "shared" in self.borrows:
            # A compiled graph would have to join gate and up on every call, so there the module's own code is faster.
            is_same = not torch.compiler.is_compiling() and self.shared.is_untouched(shared)
            return is_same and self.lenders["shared"].fits(layer.device, layer.config.dtype)
        is_same = self.shared.is_untouched(shared, AcceleratedBlock.shared_forward) and self._has_no_shared_weights()
        return is_same and "_hf_hook" not in layer._modules["shared"].__dict__

    def _has_same_shared_inside(self) -> bool:
        assert self.shared is not None
        return self.shared.has_same_inside(self.shared.module.get()) and self._has_no_shared_weights()

    def _has_no_shared_weights(self) -> bool:
        return not any([each.name in each.members for each in self.lenders["shared"].stock.values()])  # noqa: C419

    def _follow_weights(self) -> bool:
        """Convert the layer if its experts were moved or cast behind its back. Return whether they can be used."""
        layer, borrows = self.layer, "experts" in self.borrows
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

    def _run_experts(self, experts: Any, x: torch.Tensor, *routes: torch.Tensor) -> torch.Tensor:
        if self.block is None:
            is_same = self._verdict(experts, self._check_experts) is not None
        else:  # The block's own code called this, and what the block's last check found may no longer hold.
            is_same = experts is None or self._check_experts(experts) is not None
            self._forget_verdict(self.block.module.get())
        if is_same and routes:
            return self._run_routes(x, *routes)
        is_ordinary = self.adapter_ids is None and self.layer.routing_override is None
        if not is_ordinary:
            raise RuntimeError(
                "this block's experts were changed, or are called without routes, so they cannot use the adapters or "
                "the recorded routes of moe_backends; undo the change, or call accelerate after making it"
            )
        if "experts" in self.borrows:
            return type(experts).forward(experts, x, *routes)
        if not is_same:
            raise RuntimeError(_UNREACHABLE.format("experts", self.storage))
        # Llama 4 passes no routes, but the same number of rows for each expert.
        ids = torch.arange(self.layer.config.num_logical_experts, device=x.device)
        ids = ids.repeat_interleave(len(x) // len(ids))[:, None]
        return self._run_routes(x, ids, torch.ones_like(ids, dtype=torch.float32))

    def _run_routes(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Run the routed experts. Only the block's code says how many routes a token has, so any number will do."""
        top_k, rows = self.layer.config.top_k, x.to(self.layer.config.dtype)
        if ids.shape[-1] == top_k:
            return self._run(False, rows, ids, weights).to(x.dtype)
        padding = 0, -ids.shape[-1] % top_k
        pieces = F.pad(ids, padding, value=SKIP).split(top_k, -1), F.pad(weights, padding).split(top_k, -1)
        terms = [self._run(False, rows, *routes) for routes in zip(*pieces, strict=True)]
        return torch.stack(terms).sum(0, dtype=torch.float32).to(x.dtype)

    def _run(self, add_shared: bool, x: torch.Tensor, *choice: torch.Tensor) -> torch.Tensor:
        """Call the layer. `choice` is as in `Graphs.run`."""
        ids = self.adapter_ids
        if ids is None:
            return self.graphs.run(self.layer, add_shared, x, *choice)
        if ids.device != x.device:
            ids = self.adapter_ids = ids.to(x.device)
        return call(
            self.layer, add_shared, x, *choice, adapter_ids=ids.repeat_interleave(x.shape[:-1].numel() // len(ids))
        )


_UNREACHABLE = (
    "something inside this block's {} was changed, wrapped or hooked, but the weights are {}, so the module's own "
    "code cannot run; undo the change, or call moe_backends.restore(model) first"
)
