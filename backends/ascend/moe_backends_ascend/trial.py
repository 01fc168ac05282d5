"""A small layer that is run before a real one is built. What an operator supports differs between CANN releases."""

import torch

from moe_backends import reference
from moe_backends.backend import Batch, Experts
from moe_backends.config import Activation
from moe_backends.portable.experts import PortableExperts
from moe_backends.quantization.formats import Quantization
from moe_backends.quantization.quantizer import quantize
from moe_backends.routes import LocalRoutes
from moe_backends.specs import ExpertsSpec
from moe_backends_ascend.chips import Npu
from moe_backends_ascend.experts import QuantizedExperts

_WIDTH, _SLOTS = 256, 2
_MAX_ERROR = 0.25  # far above what any format rounds, and far below the 1.4 of a layout that is misread


@torch.no_grad()
def failure(npu: Npu, device: torch.device, quantization: Quantization, dtype: torch.dtype, uses_nz: bool) -> str:
    """Return how the operators fail on this format, or "" if they agree with the portable backend on the CPU."""
    spec = ExpertsSpec(_WIDTH, _WIDTH, _SLOTS, 1, dtype, Activation("silu"), quantization=quantization)
    cpu = torch.device("cpu")
    want = _output(PortableExperts(spec, cpu), spec, cpu)
    try:
        got = _output(QuantizedExperts(spec, device, npu, uses_nz), spec, device)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AttributeError) as error:  # an older torch_npu may lack the operator
        return " ".join(str(error).split())[:300]
    error_size = reference.relative_error(got, want)
    return "" if error_size <= _MAX_ERROR else f"the output is off by {error_size:.2g}"


def _output(experts: Experts, spec: ExpertsSpec, device: torch.device) -> torch.Tensor:
    """Load slot by slot, swap the slots in pieces as a rebalance does, and run. With NZ, each step converts formats."""
    assert spec.quantization is not None
    weights, generator = experts.allocate(), torch.Generator().manual_seed(0)

    def draw(rows: int) -> torch.Tensor:
        return torch.randn(rows, _WIDTH, generator=generator, dtype=torch.float32, device="cpu")

    for slot in range(_SLOTS):
        for name, matrix in spec.matrices.items():
            packed = quantize(spec.quantization, matrix, draw(matrix.parts * _WIDTH) / _WIDTH**0.5)
            experts.load(weights, slot, {name + suffix: tensor for suffix, tensor in packed.items()})
    order = torch.arange(_SLOTS, device=device)
    for piece in (piece for tensor in weights.values() for piece in tensor.chunk(2, 1)):
        piece[order] = piece[order.flip(0)]
    routes = LocalRoutes(order.repeat(2)[:, None], torch.ones(2 * _SLOTS, 1, dtype=torch.float32, device=device))
    return experts.run(weights, Batch(draw(2 * _SLOTS).to(device, spec.dtype)), routes).cpu()
