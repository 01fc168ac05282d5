"""One of an expert's two matrices as the kernels see it, and what follows the product: bias and activation."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moe_backends.backend import Weights
from moe_backends.config import Activation
from moe_backends.kernels.launch.strategy import Method
from moe_backends.kernels.quant.activations import Staging
from moe_backends.kernels.quant.dequant import TABLES, Packing
from moe_backends.kernels.quant.scales import Rounding
from moe_backends.specs import ExpertsSpec


@dataclass(frozen=True)
class Projection:
    """Weights as [experts, parts * width, depth], with strides in elements, and a contiguous bias for each row.

    Gate and up are the two parts. They lie one after the other, or take turns if `interleaved`.
    """

    experts: int
    parts: int
    width: int
    depth: int
    interleaved: bool
    expert_stride: int
    row_stride: int
    depth_stride: int
    top_k: int
    weight_on_input: bool
    activation: Activation | None
    packing: Packing | None
    rounds_statically: bool
    dtype: torch.dtype
    adapter_columns: int
    has_bias: bool

    @property
    def inputs(self) -> Rounding | None:
        return self.packing.inputs if self.packing else None

    @property
    def staging(self) -> Staging | None:
        """What must be done to the rows before a GEMM reads them."""
        order = self.packing.order if self.packing else None
        return Staging(self.depth, self.inputs, order) if self.inputs or order else None

    @property
    def inputs_per_entry(self) -> int:
        """The values in each entry of the rows that a GEMM reads."""
        return self.inputs.per_byte if self.inputs else 1

    @property
    def unpacks(self) -> bool:
        return self.packing is not None and (self.packing.operand is None or self.packing.element == "int4")

    @property
    def vector_run(self) -> int:
        """The values in 16 bytes of a 16-bit or packed row, or fewer if fewer share a scale."""
        return min(4 * self.packing.per_word, self.packing.run) if self.packing else 8

    @property
    def stored_type(self) -> tl.dtype:
        return getattr(tl, str(self.dtype).removeprefix("torch."))

    @property
    def sums_integers(self) -> bool:
        return self.packing is not None and self.packing.operand == torch.int8 and self.packing.groups == 1

    @property
    def scales_rows_each_step(self) -> bool:
        return self.inputs is not None and self.inputs.groups > 1

    @property
    def block_scaled(self) -> bool:
        return self.packing is not None and self.packing.block_scaled

    def tensors(self, weights: Weights) -> tuple[torch.Tensor | None, ...]:
        """The bias, then the `unpacking.TABLES`."""
        return tuple(map(weights.get, _COMPANIONS["down" if self.activation is None else "gate_up"]))


_COMPANIONS = {name: [name + suffix for suffix in ("_bias", *TABLES)] for name in ("gate_up", "down")}


def projections(spec: ExpertsSpec, strides: Sequence[tuple[int, ...]], method: Method) -> tuple[Projection, Projection]:
    is_static = spec.quantization is not None and spec.quantization.static_activations

    def project(name: str, strides: tuple[int, ...]) -> Projection:
        matrix, first = spec.matrices[name], name == "gate_up"
        expert_stride, row_stride, depth_stride = strides
        return Projection(
            spec.num_local_experts, *matrix, spec.interleaved and first,
            expert_stride, row_stride, depth_stride,
            spec.top_k, spec.weight_on_input, spec.activation if first else None,
            Packing.of(spec, matrix, method), is_static, spec.dtype, spec.adapter_columns(name), spec.bias,
        )  # fmt: skip

    return project("gate_up", strides[0]), project("down", strides[1])


@triton.jit
def weight_rows(
    first: tl.tensor, COLUMNS: tl.constexpr, P: tl.constexpr, RUNS: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor]:
    """The COLUMNS weight rows behind the outputs from `first` on, in stored order, and which of them exist.

    They are one of a program's RUNS of that many.
    """
    OUTPUTS: tl.constexpr = COLUMNS // P.parts
    index = tl.arange(0, COLUMNS)
    if P.parts == 1 or P.interleaved:
        row = first * P.parts + index
        exists = within(row, P.parts * P.width, RUNS * COLUMNS)
    else:
        column = first + index % OUTPUTS
        row = index // OUTPUTS * P.width + column
        exists = within(column, P.width, RUNS * OUTPUTS)
    return row, exists


@triton.jit
def within(index: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """`index < SIZE`, as a constant that compiles away where steps of STEP cannot overrun."""
    return tl.full(index.shape, True, tl.int1) if tl.constexpr(SIZE) % STEP == 0 else index < SIZE


@triton.jit
def load_bias(bias: tl.tensor, expert: tl.tensor, row: tl.tensor, mask: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return tl.load(bias + expert.to(tl.int64) * (P.parts * P.width) + row, mask, 0.0).to(tl.float32)


@triton.jit
def output_factor(slot: tl.tensor, weight: tl.tensor, P: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Whether a route has an expert here, and the factor on its output: 0 if skipped, NaN for a stray id."""
    live = (slot >= 0) & (slot < P.experts)
    idle = tl.where(slot == -1, 0.0, float("nan"))
    return live, tl.where(live, 1.0 if P.weight_on_input else weight, idle)


@triton.jit
def activate(projected: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """float32 [rows, columns] in the order of `weight_rows`, to [rows, columns / parts]."""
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
            up = -_at_most(-_at_most(up, A.limit), A.limit)
        if A.name == "silu":
            result = _times_sigmoid(gate, gate) * up
        elif A.name == "swiglu_clamp_input":
            gate = _at_most(gate, A.limit)
            result = _times_sigmoid(gate, gate) * up
        elif A.name == "swiglu_clamp_output":
            result = _at_most(_times_sigmoid(gate, gate), A.limit) * up
        elif A.name == "swiglu_oai":
            gate = _at_most(gate, A.limit)
            result = _times_sigmoid(gate, gate * A.alpha) * (up + 1.0)
        elif A.name == "gelu":
            result = 0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476)) * up
        else:
            tl.static_assert(A.name == "gelu_tanh")
            # (1 + tanh(z)) / 2 is sigmoid(2z).
            result = _times_sigmoid(gate, 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    return result


@triton.jit
def _times_sigmoid(value: tl.tensor, argument: tl.tensor) -> tl.tensor:
    return value / (1.0 + tl.exp(-argument))


@triton.jit
def _at_most(value: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.minimum(value, LIMIT, propagate_nan=tl.PropagateNan.ALL)
