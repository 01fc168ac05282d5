"""The tiled NZ format, of which the model keeps only the label. Plain torch operators give the same values in both.

The source is Ascend/pytorch: `torch_npu/csrc/aten/common/FormatCastKernelNpu.cpp` (c8837fb) for the cast, and
`CopyKernel.cpp` (fa5301a) for copies, which convert to ND and back. `torch_npu/npu/npu_config.py` has the switch.
"""

from tests.support.npu.rules import ND, NZ, covered, format_of, require


def format_cast(config, tensor, acl_format, /):
    covered(acl_format in (ND, NZ), f"the format {acl_format}")
    require(acl_format == ND or config.allow_internal_format, "NZ needs torch.npu.config.allow_internal_format")
    if format_of(tensor) == acl_format:
        return tensor
    result = tensor.clone()
    result.untyped_storage().npu_format = acl_format
    return result
