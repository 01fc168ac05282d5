"""The first step of the backward pass: from the output's gradient, through down, to the pre-activation's gradient."""

from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl

from moe_backends.backend import Weights
from moe_backends.kernels.grouped.gemm import build_gemm
from moe_backends.kernels.grouped.lora import LoraOperands
from moe_backends.kernels.grouped.sort import Schedule
from moe_backends.kernels.launch.launcher import Launcher, ceil_div, next_power_of_2
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.launch.tiles import GemmConfig
from moe_backends.kernels.projection import Projection, gated_derivatives, in_bounds


class DownGradients(NamedTuple):
    """With g as a route's output gradient times down's matrix, and w as its weight:

    Attributes:
        preactivation: [routes, parts * I], sorted. The pre-activation's gradient.
        activations: [routes, I], sorted. The activation times w, from which down's gradient is computed.
        route_weights: float32 [routes]. The dot product of g and the activation, which is w's gradient without down's
            bias. It is 0 for a skipped route.
    """

    preactivation: torch.Tensor
    activations: torch.Tensor
    route_weights: torch.Tensor


class DownBackward(Protocol):
    def __call__(
        self,
        grad_y: torch.Tensor,
        weights: Weights,
        schedule: Schedule,
        lora: LoraOperands,
        route_weights: torch.Tensor | None,
        preactivation: torch.Tensor,
    ) -> DownGradients:
        """`weights` are from `Transposer`. `route_weights` is None if they scale the experts' input."""


@triton.jit
def _activation_backward(
    grads: tl.tensor,
    preactivation: tl.tensor,
    route_weights: tl.tensor | None,
    out: tl.tensor,
    dots: tl.tensor,
    sorted_token_ids: tl.tensor,
    offsets: tl.tensor,
    P: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Compute `DownGradients` from g in `grads` [routes, I], which its `activations` overwrite.

    A program takes BLOCK_M whole rows, so that their dot products need no atomics.
    """
    PDL_WAIT()
    A: tl.constexpr = P.activation
    TYPE: tl.constexpr = out.dtype.element_ty
    position = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    valid = position < tl.load(offsets + P.experts)
    route = tl.load(sorted_token_ids + position, valid, 0)
    factor = 1.0 if route_weights is None else tl.load(route_weights + route, valid, 0.0)
    row = position * (A.parts * P.size_n)
    products = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, P.size_n, BLOCK_N):
        column = start + tl.arange(0, BLOCK_N)[None, :]
        exists = valid & in_bounds(column, P.size_n, BLOCK_N)
        grad = tl.load(grads + position * P.size_n + column, exists, 0.0).to(tl.float32)
        if A.parts == 1:
            value = tl.load(preactivation + row + column, exists, 0.0).to(tl.float32)
            positive = tl.maximum(value, 0.0, propagate_nan=tl.PropagateNan.ALL)
            activated = positive * positive
            tl.store(out + row + column, (2.0 * positive * grad * factor).to(TYPE), exists)
        elif P.interleaved:
            both = 2 * start + tl.arange(0, 2 * BLOCK_N)[None, :]
            both_exist = valid & in_bounds(both, 2 * P.size_n, 2 * BLOCK_N)
            pairs = tl.load(preactivation + row + both, both_exist, 0.0).to(tl.float32)
            gate, up = tl.split(tl.reshape(pairs, [BLOCK_M, BLOCK_N, 2]))
            activated, by_gate, by_up = gated_derivatives(gate, up, A)
            result = tl.interleave(by_gate * (grad * factor), by_up * (grad * factor))
            tl.store(out + row + both, result.to(TYPE), both_exist)
        else:
            gate = tl.load(preactivation + row + column, exists, 0.0).to(tl.float32)
            up = tl.load(preactivation + row + P.size_n + column, exists, 0.0).to(tl.float32)
            activated, by_gate, by_up = gated_derivatives(gate, up, A)
            tl.store(out + row + column, (by_gate * (grad * factor)).to(TYPE), exists)
            tl.store(out + row + P.size_n + column, (by_up * (grad * factor)).to(TYPE), exists)
        products += grad * activated
        tl.debug_barrier()  # the compiler may load a value in another thread than the one that overwrites it
        tl.store(grads + position * P.size_n + column, (activated * factor).to(TYPE), exists)
    tl.store(dots + route, tl.sum(products, 1, keep_dims=True), valid)


class TwoKernelDownBackward:
    """Implements `DownBackward` as a GEMM and an elementwise kernel."""

    def __init__(self, projection: Projection, tile: GemmConfig, platform: Platform) -> None:
        self._gemm = build_gemm(projection, tile, None, platform)
        block_n = min(next_power_of_2(projection.size_n), 256 if projection.size_n < 4096 else 1024)
        self._block_m = min(32, 2048 // block_n)
        options = platform.register_limit(128) if platform.spills_early else {}
        self._launch = Launcher(
            _activation_backward, platform, projection, self._block_m, block_n, num_warps=8, **options
        )

    def __call__(
        self,
        grad_y: torch.Tensor,
        weights: Weights,
        schedule: Schedule,
        lora: LoraOperands,
        route_weights: torch.Tensor | None,
        preactivation: torch.Tensor,
    ) -> DownGradients:
        grads, routes = self._gemm((grad_y, None), weights, schedule, lora)[0], preactivation.shape[0]
        out, dots = torch.empty_like(preactivation), grads.new_zeros(routes, dtype=torch.float32)
        self._launch(
            ceil_div(routes, self._block_m),
            grads,
            preactivation,
            route_weights,
            out,
            dots,
            schedule.sorted_token_ids,
            schedule.offsets,
        )
        return DownGradients(out, grads, dots)
