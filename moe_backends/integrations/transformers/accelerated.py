"""Running a stock MoE block on a `MoELayer`.

The block stays in the model with its class, submodules and attributes. Only `forward` is replaced, on the block and on
its experts. While the block is as `accelerate` found it, one call of the layer does all its work. Once something in it
is changed, wrapped, hooked or offloaded, the block's own code runs, and the layer computes only the experts.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from moe_backends.backend import Batch
from moe_backends.checkpoints.schema import SHARED
from moe_backends.integrations.transformers.block_weights import BlockWeights
from moe_backends.integrations.transformers.compiled import Plan, plan_for, run_plan, signature_of
from moe_backends.integrations.transformers.graphs import Graphs, avoids_cublas, call, router_logits
from moe_backends.integrations.transformers.offloading import onloaded
from moe_backends.integrations.transformers.verdicts import REMEMBERED, StockModules, Verdicts
from moe_backends.parallel.partial import Partial
from moe_backends.routes import SKIP

ATTRIBUTE = "_moe_backends"
"""The attribute under which the module that has the layer as a child keeps its `AcceleratedBlock`."""


def accelerated_blocks(model: nn.Module) -> Iterator[tuple[str, "AcceleratedBlock"]]:
    """Yield each with the name of the module that has it: the block, or its experts if only those were taken."""
    return ((name, vars(module)[ATTRIBUTE]) for name, module in model.named_modules() if ATTRIBUTE in vars(module))


class AcceleratedBlock:
    """The forward methods of one block, and what they need.

    Attributes:
        is_interleaved: Whether the stock experts have the gate's and up's rows interleaved.
        reason: Why only the experts were taken, as in the report.
        removed: The stock parameters that the layer's own weights replaced, on the meta device.
        rewritten: For a tensor whose update was interrupted, the experts and halves that were written since.
        adapter_slots: The layer's slot for each of the model's adapters. It is -1 if the adapter has nothing for this
            layer, and None once it is unloaded.
        adapter_samples: For each loaded adapter, values by which `AdapterGuard` recognizes it.
        adapter_ids: The slot for each sequence of a batch, or one for all.
    """

    def __init__(self, stock: StockModules, weights: BlockWeights, is_interleaved: bool) -> None:
        self.stock, self.weights, self.is_interleaved = stock, weights, is_interleaved
        self.layer, self.graphs = weights.layer, Graphs()
        self._verdicts = Verdicts(stock, weights, self.graphs, type(self).experts_forward, type(self).shared_forward)
        self._routed, self._guard = self.layer.experts, self.layer.guard
        self._host = (stock.block or stock.experts).module
        self._argument_names = list(inspect.signature(type(stock.experts.module.get()).forward).parameters)[1:]
        self._signature = signature_of(stock, weights)
        self.reason = ""
        self.removed: dict[str, nn.Parameter] = {}
        self.rewritten: dict[str, set[tuple[int | None, int]]] = {}
        self.adapter_slots: list[int | None] = []
        self.adapter_samples: dict[int, dict[str, torch.Tensor]] = {}
        self.adapter_ids: torch.Tensor | None = None

    def block_forward(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 1 and not torch.compiler.is_compiling():
            if (y := self._replay(*arguments)) is not None:
                return (y, None) if self.stock.returns else y
        elif len(arguments) == 1 and not torch.is_grad_enabled() and self.adapter_ids is None:
            fields = self._plan(self._signature)
            if fields is not None:
                plan, block, (x,) = Plan(*fields), self._host.get(), arguments
                if (y := run_plan(plan, block, self, x)) is not None:
                    y = self._add_shared_module(block._modules[plan.shared], x, y) if plan.shared else y
                    return (y, None) if plan.returns_pair else y
        return self._guarded(self._block_forward, arguments, keywords)

    @torch.compiler.assume_constant_result
    def _plan(self, signature: str) -> tuple[Any, ...] | None:
        """Run at trace time. The guard on `signature` keeps a graph from serving a block that was built otherwise."""
        plan = plan_for(self.stock, self.weights, self._verdicts)
        return plan and tuple(plan)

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
        assert self.stock.block is not None
        block, layer = self.stock.block.module.get(), self.layer
        if (verdict := self._verdicts.of(block, self._verdicts.check_block)) is None:
            return type(block).forward(block, *arguments, **keywords)
        (x,), add_shared = (*arguments, *keywords.values()), verdict.add_shared
        if self.stock.jitter and layer.training:
            x = x * torch.empty_like(x).uniform_(1 - self.stock.jitter, 1 + self.stock.jitter)
        if self.stock.returns == "flat logits":
            x = x.view(-1, layer.config.hidden_size)

        recorded, dtype, logits = self.stock.recorded.get(), layer.config.dtype, None
        recorders = () if recorded is None else recorded._forward_hooks.values()
        needs_logits = recorders or "logits" in self.stock.returns or torch.compiler.is_compiling()
        if x.dtype == dtype and not needs_logits and avoids_cublas(layer, x):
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
        if self.stock.shared_name is not None and not add_shared:
            y = self._add_shared_module(block._modules[self.stock.shared_name], x, y)

        if logits is not None and self.stock.returns == "flat logits":
            return y.flatten(), logits.flatten()
        return (y, logits if self.stock.returns == "logits" else None) if self.stock.returns else y

    def _add_shared_module(self, shared: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        rows, router = x.reshape(-1, x.shape[-1]), self.layer.router
        term = shared(rows) * router.shared_weights(rows) if router.has_shared_gate else shared(rows)
        return (y + term.view(y.shape)).to(y.dtype)

    def _experts_forward(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        experts = self.stock.experts.module.get()
        arguments = (*arguments, *[keywords[name] for name in self._argument_names[len(arguments) :]])
        if "_hf_hook" in self._routed.__dict__ and "experts" not in self.weights.borrows:
            with onloaded(self.layer.children()):
                return self._run_experts(experts, *arguments)
        if experts is not None and "parametrizations" in experts._modules:
            with parametrize.cached():  # or each look at a weight would compute it again
                return self._run_experts(experts, *arguments)
        return self._run_experts(experts, *arguments)

    def _shared_forward(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        assert self.stock.shared is not None
        (x,), layer = (*arguments, *keywords.values()), self.layer
        if not self._verdicts.has_same_shared_inside():
            raise RuntimeError(_UNREACHABLE.format("shared expert", self.weights.storage))
        if layer.parts.ranks.options.sequence_parallel:
            raise RuntimeError("with sequence_parallel, the shared expert can run only as part of an unchanged block")
        assert layer.shared is not None
        layer.unloaded.require(SHARED)
        rows = x.reshape(-1, x.shape[-1]).to(layer.config.dtype)
        if "_hf_hook" in layer.shared.__dict__:
            with onloaded(layer.children()):
                self.weights.follow()
                y = layer.shared.run(Batch(rows), layer.shared_routes.of(rows))
        else:
            self.weights.follow()
            y = layer.shared.run(Batch(rows), layer.shared_routes.of(rows))
        return Partial(y, layer.dispatcher.reduce_groups).finish().view(x.shape).to(x.dtype)

    def _run_experts(self, experts: Any, x: torch.Tensor, *routes: torch.Tensor) -> torch.Tensor:
        if self.stock.block is None:
            is_same = self._verdicts.of(experts, self._verdicts.check_experts) is not None
        else:  # The block's own code called this, and what the block's last check found may no longer hold.
            is_same = experts is None or self._verdicts.check_experts(experts) is not None
            self._verdicts.forget(self.stock.block.module.get())
        if is_same and routes:
            return self._run_routes(x, *routes)
        is_ordinary = self.adapter_ids is None and self.layer.routing_override is None
        if not is_ordinary:
            raise RuntimeError(
                "this block's experts were changed, or are called without routes, so they cannot use the adapters or "
                "the recorded routes of moe_backends; undo the change, or call accelerate after making it"
            )
        if "experts" in self.weights.borrows:
            return type(experts).forward(experts, x, *routes)
        if not is_same:
            raise RuntimeError(_UNREACHABLE.format("experts", self.weights.storage))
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
