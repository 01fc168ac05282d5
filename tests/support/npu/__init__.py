"""A strict CPU model of torch_npu's MoE operators, written from the vendor's documents and never run on an NPU.

The sources are op-plugin's page for each operator, CANN's page for the kernel behind it, and the schemas and meta
functions in the torch_npu wheel. A call that they forbid raises `Forbidden`. One that they allow but the model does not
cover raises `NotImplementedError`. Outputs that they leave undefined come back as NaN or as garbage.
"""

from tests.support.npu.package import modelled
from tests.support.npu.rules import Forbidden

__all__ = ["Forbidden", "modelled"]
