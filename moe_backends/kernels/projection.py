"""An expert's gate_up or down projection as the kernels see it, and the epilogue's bias and activation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl

from moe_backends.backend import Weights
from moe_backends.config import Activation
from moe_backends.kernels.launch.launcher import next_power_of_2
from moe_backends.kernels.launch.strategy import QuantStrategy
from moe_backends.kernels.quant.activations import InputPrep
from moe_backends.kernels.quant.dequant import QPARAM_SUFFIXES, WeightQuant
from moe_backends.kernels.quant.scales import ActQuant
from moe_backends.specs import ExpertsSpec


@dataclass(frozen=True)
class Projection:
    """The compile-time description of one projection.

    The weights are [experts, parts * size_n, size_k], with strides in elements. The bias is contiguous, with one value
    for each weight row. In a gated gate_up projection the two parts are gate and up. They are stored as two halves, or
    as alternating rows if `interleaved`. `activation` is None for the down projection.

    The backward pass multiplies by the transposed matrices in the reverse order, so its kernels see down's transpose as
    a gate_up, and gate_up's as a down. See `transposed`.

    Attributes:
        static_act_quant: The input has one static scale, with which the GEMM itself quantizes it to e4m3.
        keeps_preactivation: The GEMM also stores its result before the activation, for the backward pass.
        forward: In the backward pass, the projection of which this is the transpose.
    """

    experts: int
    parts: int
    size_n: int
    size_k: int
    interleaved: bool
    expert_stride: int
    row_stride: int
    k_stride: int
    top_k: int
    weight_on_input: bool
    activation: Activation | None
    weight_quant: WeightQuant | None
    static_act_quant: bool
    dtype: torch.dtype
    adapter_columns: int
    has_bias: bool
    keeps_preactivation: bool = False
    forward: "Projection | None" = None

    @property
    def is_n_major(self) -> bool:
        """Return whether the weights are contiguous along N rather than K."""
        return self.k_stride != 1

    @property
    def padded_top_k(self) -> int:
        return next_power_of_2(self.top_k)

    @property
    def activates(self) -> bool:
        """Return whether the GEMM's result passes through the activation."""
        return self.activation is not None and self.forward is None

    @property
    def dequantizes_transpose(self) -> bool:
        return self.forward is not None and self.forward.weight_quant is not None

    @property
    def act_quant(self) -> ActQuant | None:
        return self.weight_quant.act_quant if self.weight_quant else None

    @property
    def input_prep(self) -> InputPrep | None:
        """Return how activations are quantized or permuted before this GEMM, or None if it reads them as they are."""
        permutation = self.weight_quant.permutation if self.weight_quant else None
        return InputPrep(self.size_k, self.act_quant, permutation) if self.act_quant or permutation else None

    @property
    def quantizes_by_route(self) -> bool:
        """Return whether `input_prep` depends on the expert, so that the GEMM reads a sorted row for each route."""
        return self.act_quant is not None and self.act_quant.has_global

    @property
    def act_pack_factor(self) -> int:
        """Return the number of activation values in each stored element: 2 for packed FP4, otherwise 1."""
        return self.act_quant.per_byte if self.act_quant else 1

    @property
    def unpacks_weights(self) -> bool:
        """Return whether the weights are unpacked in registers on their way to the MMA."""
        quant = self.weight_quant
        return quant is not None and (quant.operand is None or quant.element == "int4")

    @property
    def gemv_chunk(self) -> int:
        """Return the number of weights in a 16-byte load (8 if dense), or fewer if a scale covers fewer."""
        return min(4 * self.weight_quant.per_word, self.weight_quant.k_per_scale) if self.weight_quant else 8

    @property
    def tl_dtype(self) -> tl.dtype:
        return getattr(tl, str(self.dtype).removeprefix("torch."))

    @property
    def has_int_acc(self) -> bool:
        quant = self.weight_quant
        return quant is not None and quant.operand == torch.int8 and quant.num_groups == 1

    @property
    def has_act_groups(self) -> bool:
        """Return whether an activation row has several scales, which the mainloop must then apply at every step."""
        return self.act_quant is not None and self.act_quant.num_groups > 1

    @property
    def block_scaled(self) -> bool:
        return self.weight_quant is not None and self.weight_quant.block_scaled

    def tensors(self, weights: Weights) -> tuple[torch.Tensor | None, ...]:
        """Return the bias, then the tensors of `dequant.QPARAM_SUFFIXES`, with None for each one that is absent."""
        if len(weights) == 2:  # dense experts without biases, for which the lookups would be 4% of a one-token call
            return _NO_EXTRA_TENSORS
        return tuple(map(weights.get, _EXTRA_TENSORS["down" if self.activation is None else "gate_up"]))


_EXTRA_TENSORS = {name: [name + suffix for suffix in ("_bias", *QPARAM_SUFFIXES)] for name in ("gate_up", "down")}
_NO_EXTRA_TENSORS = (None,) * len(_EXTRA_TENSORS["down"])


def projections(
    spec: ExpertsSpec, strides: Sequence[tuple[int, ...]], strategy: QuantStrategy
) -> tuple[Projection, Projection]:
    """Return the gate_up and down projections, given the strides of their weights."""
    is_static = spec.quantization is not None and spec.quantization.static_activations

    def project(name: str, strides: tuple[int, ...]) -> Projection:
        matrix, is_gate_up = spec.matrices[name], name == "gate_up"
        expert_stride, row_stride, k_stride = strides
        quant = WeightQuant.of(spec, matrix, strategy)
        is_only_static = is_static and quant is not None and quant.act_quant is None
        return Projection(
            spec.num_local_experts, *matrix, spec.interleaved and is_gate_up,
            expert_stride, row_stride, k_stride,
            spec.top_k, spec.weight_on_input, spec.activation if is_gate_up else None,
            quant, is_only_static, spec.dtype, spec.adapter_columns(name), spec.bias,
        )  # fmt: skip

    return project("gate_up", strides[0]), project("down", strides[1])


def transposed(gate_up: Projection, down: Projection) -> tuple[Projection, Projection]:
    """Return the backward pass's two projections, which read the result of `backward.transposing.Transposer`.

    The first multiplies the output's gradient by down, and has the activation whose derivative follows. The second
    multiplies by gate_up. Routing weights that scale the experts' input become the factors of its combine.
    """

    def transpose(forward: Projection, **fields: Any) -> Projection:
        return replace(
            forward, parts=1, size_n=forward.size_k, size_k=forward.parts * forward.size_n,
            row_stride=forward.k_stride, k_stride=forward.row_stride,
            weight_quant=None, static_act_quant=False, has_bias=False, forward=forward, **fields,
        )  # fmt: skip

    return (
        transpose(down, activation=gate_up.activation, interleaved=gate_up.interleaved, weight_on_input=False),
        transpose(gate_up, activation=None, interleaved=False, weight_on_input=not gate_up.weight_on_input),
    )


@triton.jit
def weight_rows(
    n_start: tl.tensor, BLOCK_N: tl.constexpr, P: tl.constexpr, NUM_BLOCKS: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor]:
    """Return the BLOCK_N weight rows for the outputs from `n_start` on, in stored order, and their bounds mask.

    NUM_BLOCKS is the number of such blocks that one program covers.
    """
    OUTPUTS: tl.constexpr = BLOCK_N // P.parts
    index = tl.arange(0, BLOCK_N)
    if P.parts == 1 or P.interleaved:
        row = n_start * P.parts + index
        exists = in_bounds(row, P.parts * P.size_n, NUM_BLOCKS * BLOCK_N)
    else:
        column = n_start + index % OUTPUTS
        row = index // OUTPUTS * P.size_n + column
        exists = in_bounds(column, P.size_n, NUM_BLOCKS * OUTPUTS)
    return row, exists


@triton.jit
def in_bounds(index: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Return `index < SIZE`, as a constant that the compiler removes when SIZE is a multiple of STEP."""
    return tl.full(index.shape, True, tl.int1) if tl.constexpr(SIZE) % STEP == 0 else index < SIZE


@triton.jit
def load_bias(bias: tl.tensor, expert: tl.tensor, row: tl.tensor, mask: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return tl.load(bias + expert.to(tl.int64) * (P.parts * P.size_n) + row, mask, 0.0).to(tl.float32)


@triton.jit
def output_factor(slot: tl.tensor, weight: tl.tensor, P: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return whether a route has a local expert, and its output's factor: 0 if skipped, NaN for an invalid id."""
    valid = (slot >= 0) & (slot < P.experts)
    idle = tl.where(slot == -1, 0.0, float("nan"))
    return valid, tl.where(valid, 1.0 if P.weight_on_input else weight, idle)


@triton.jit
def activate(projected: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Apply the activation to float32 [M, N], ordered as `weight_rows` gives it. Return [M, N / parts]."""
    A: tl.constexpr = P.activation
    if A.name == "relu2":
        positive = tl.maximum(projected, 0.0, propagate_nan=tl.PropagateNan.ALL)
        result = positive * positive
    else:
        if P.interleaved:
            pairs = tl.reshape(projected, [projected.shape[0], projected.shape[1] // 2, 2])
        else:
            pairs = tl.permute(tl.reshape(projected, [projected.shape[0], 2, projected.shape[1] // 2]), 0, 2, 1)
        gate, up = tl.split(pairs)
        if A.limit is not None:
            up = -_clamp_max(-_clamp_max(up, A.limit), A.limit)
        if A.name == "silu":
            result = _times_sigmoid(gate, gate) * up
        elif A.name == "swiglu_clamp_input":
            gate = _clamp_max(gate, A.limit)
            result = _times_sigmoid(gate, gate) * up
        elif A.name == "swiglu_clamp_output":
            result = _clamp_max(_times_sigmoid(gate, gate), A.limit) * up
        elif A.name == "swiglu_oai":
            gate = _clamp_max(gate, A.limit)
            result = _times_sigmoid(gate, gate * A.alpha) * (up + 1.0)
        elif A.name == "gelu":
            result = 0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476)) * up
        else:
            tl.static_assert(A.name == "gelu_tanh")
            # (1 + tanh(z)) / 2 is sigmoid(2z).
            result = _times_sigmoid(gate, 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    return result


@triton.jit
def gated_derivatives(gate: tl.tensor, up: tl.tensor, A: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a gated activation of float32 values, and its derivatives by `gate` and by `up`."""
    passes_gate, passes_up = True, True
    if A.limit is not None:
        passes_up, up = tl.abs(up) <= A.limit, -_clamp_max(-_clamp_max(up, A.limit), A.limit)
        if A.name != "swiglu_clamp_output":
            passes_gate, gate = gate <= A.limit, _clamp_max(gate, A.limit)
    # Each is gate * cdf(gate), for the normal distribution or for a sigmoid.
    if A.name == "gelu":
        cdf = 0.5 * (1.0 + tl.erf(gate * 0.7071067811865476))
        density = 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    else:
        argument, slope = gate, 1.0
        if A.name == "gelu_tanh":
            argument = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
            slope = 1.5957691216057308 * (1.0 + 0.134145 * gate * gate)
        elif A.name == "swiglu_oai":
            argument, slope, up = gate * A.alpha, A.alpha, up + 1.0
        cdf = 1.0 / (1.0 + tl.exp(-argument))
        density = cdf * (1.0 - cdf) * slope
    gated = gate * cdf
    if A.name == "swiglu_clamp_output":
        passes_gate, gated = gated <= A.limit, _clamp_max(gated, A.limit)
    return gated * up, tl.where(passes_gate, (cdf + gate * density) * up, 0.0), tl.where(passes_up, gated, 0.0)


@triton.jit
def _times_sigmoid(value: tl.tensor, argument: tl.tensor) -> tl.tensor:
    return value / (1.0 + tl.exp(-argument))


@triton.jit
def _clamp_max(value: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.minimum(value, LIMIT, propagate_nan=tl.PropagateNan.ALL)
