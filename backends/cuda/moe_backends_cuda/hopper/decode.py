"""The decode pipeline on the native GEMV."""

import functools
from collections.abc import Sequence

import torch

from moe_backends.backend import Batch, Routing, Weights
from moe_backends.kernels.launch.streams import Join
from moe_backends.kernels.routing import TritonRouter
from moe_backends.routes import LocalRoutes
from moe_backends_cuda.hopper.cache import cubin
from moe_backends_cuda.hopper.driver import Kernel, checked_addresses
from moe_backends_cuda.hopper.gemv_plan import GemvPlan
from moe_backends_cuda.hopper.toolchain import find_toolchain

_TYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_NO_ADDEND, _NO_LORA, _NO_ROUTES, _NO_ROUTER = (0,) * 2, (0,) * 5, (0,) * 3, (0,) * 5  # groups of `Arguments`


@functools.cache
def _load(plan: GemvPlan, device: int) -> Kernel:
    return Kernel(cubin(find_toolchain(), plan.header), b"decode_gemv", plan.threads, plan.shared_bytes)


class _Product:
    """The launch of one projection, preceded by that of its adapters' A if the layer has adapters."""

    def __init__(self, plan: GemvPlan) -> None:
        projection, device = plan.projection, torch.cuda.current_device()
        self._name, self._projection = plan.role, projection
        self._kernel, self._blocks = _load(plan, device), plan.blocks_per_token
        scales = plan.scale_dtype if plan.scale_dtype.itemsize > 1 else None
        self._dtypes = (
            None if projection.weight_quant else projection.dtype,
            projection.dtype,
            scales,
            None,
            torch.float32,
        )
        self._shrink = (
            (_load(plan.shrink, device), plan.shrink.blocks_per_token) if projection.adapter_columns else None
        )
        self._lora_names = [f"{plan.role}_lora_{suffix}" for suffix in ("a", "b", "owners", "scales")]

    def __call__(
        self,
        inputs: torch.Tensor,
        out: torch.Tensor,
        weights: Weights,
        batch: Batch,
        addend: Sequence[int],
        routes: Sequence[int],
    ) -> None:
        name, projection, tokens = self._name, self._projection, batch.x.shape[0]
        tensors = checked_addresses(name, (weights[name], *projection.tensors(weights)[:4]), self._dtypes)
        lora: Sequence[int] = _NO_LORA
        if self._shrink:
            kernel, blocks = self._shrink
            shrunk = out.new_empty(tokens * projection.top_k * projection.adapter_columns, dtype=torch.float32)
            dtypes = projection.dtype, projection.dtype, torch.int32, torch.float32, torch.int32
            a, *others = checked_addresses(name, (*map(weights.get, self._lora_names), batch.adapters), dtypes)
            lora = shrunk.data_ptr(), *others
            kernel(tokens * blocks, b"", [inputs.data_ptr(), lora[0], a, 0, 0, 0, 0, *_NO_ADDEND, *lora, *routes])
        self._kernel(tokens * self._blocks, b"", [inputs.data_ptr(), out.data_ptr(), *tensors, *addend, *lora, *routes])


class HopperDecode:
    """Implements `kernels.decode.pipeline.Decode`. `router` runs first if the plans have none of their own."""

    def __init__(self, gate_up: GemvPlan, down: GemvPlan, router: TritonRouter | None) -> None:
        self._gate_up, self._down = _Product(gate_up), _Product(down)
        self._router = None if gate_up.router else router
        self._activations = gate_up.projection.top_k * gate_up.projection.size_n  # for each token

    def __call__(
        self, weights: Weights, batch: Batch, routes: LocalRoutes | Routing, out: torch.Tensor | None, join: Join | None
    ) -> torch.Tensor:
        x, addend, _ = batch
        if isinstance(routes, Routing) and self._router:
            routes = self._router.local_routes(routes)
        if isinstance(routes, Routing):
            logits = routes.logits if routes.logits.dtype in _TYPE_CODES else routes.logits.float()
            dtypes: tuple[torch.dtype, ...] = logits.dtype, torch.float32, torch.int32, torch.int64
            address, *tables = checked_addresses("the router", (logits, *routes[1:]), dtypes)
            words = [*_NO_ROUTES, address, _TYPE_CODES[logits.dtype], *tables]
        else:
            ids_are_64_bits = routes.ids.dtype == torch.int64
            dtypes = torch.int64 if ids_are_64_bits else torch.int32, torch.float32
            words = [
                *checked_addresses("the routes", (routes.ids, routes.weights), dtypes),
                ids_are_64_bits,
                *_NO_ROUTER,
            ]
        if x.data_ptr() % 16:
            x = x.clone()
        activated, out = x.new_empty(x.shape[0] * self._activations), torch.empty_like(x) if out is None else out
        self._gate_up(x, activated, weights, batch, _NO_ADDEND, words)
        if join:
            join()
        self._down(
            activated,
            out,
            weights,
            batch,
            _NO_ADDEND if addend is None else (addend.data_ptr(), _TYPE_CODES[addend.dtype]),
            words,
        )
        return out
