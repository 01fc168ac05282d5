"""What each family of chips supports, according to the vendor's documentation."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class ExchangeLimits:
    """The limits of MC2's full-mesh algorithm.

    Attributes:
        carries_weights: Dispatch must send the routing weights too.
        algorithm: The `comm_alg` that selects the full mesh. On the A2, "" would let the environment choose.
    """

    ranks: Container[int]
    hidden: range
    tokens: int
    carries_weights: bool = False
    algorithm: str = ""
    slots: int = 1024
    top_k: int = 16


@dataclass(frozen=True)
class Chip:
    """One family of chips.

    Attributes:
        product: A regular expression for the start of what `get_device_name` returns.
        versions: What `get_soc_version` returns.
        skips_routes: The sort can leave out the routes to some experts, and the combine accepts their index of -1.
        mixes_dtypes: Scales may be float32 with any 16-bit dtype, and int4 groups may have zero points.
        has_w4a8: The grouped matmul multiplies int8 by int4 in every release of CANN.
        prefers_nz: The fused W8A8 matmul, SwiGLU and quantization exists, and needs weights in the tiled NZ format.
    """

    name: str
    product: str
    versions: range
    features: frozenset[str]
    exchange: ExchangeLimits | None
    skips_routes: bool = True
    mixes_dtypes: bool = False
    has_w4a8: bool = False
    prefers_nz: bool = False


class Npu(NamedTuple):
    """`ops` is the torch_npu module."""

    ops: Any
    chip: Chip

    @property
    def software(self) -> str:
        release = self.ops.npu.utils.get_cann_version() or "of unknown release"
        return f"torch_npu {self.ops.__version__} with CANN {release}"


_DENSE = frozenset({
    "dtype=float16",
    "activation=silu", "activation=gelu", "activation=gelu_tanh", "activation=relu2",
    "activation=swiglu_clamp_input", "activation=swiglu_clamp_output", "activation=swiglu_oai",
    "bias", "weight_on_input", "borrowed", "interleaved", "lora",
})  # fmt: skip
_INTEGERS = _DENSE | {
    "dtype=bfloat16", "zero_points",
    "quantization=w8a8-int8", "quantization=w8a16", "quantization=w4a16", "quantization=w4a8",
    "scoring=softmax", "scoring=sigmoid", "group_score=top2", "group_score=max",
    "renormalize", "scale", "selection_bias",
}  # fmt: skip
_MICROSCALED = _INTEGERS | {"quantization=mxfp8", "quantization=w4a4-mxfp4"}
_A2_EXCHANGE = ExchangeLimits(
    (*range(2, 9), 16, 32, 64, 128, 256), range(32, 7169, 32), 256, carries_weights=True, algorithm="fullmesh"
)
_A3_EXCHANGE = ExchangeLimits(range(2, 769), range(1024, 8193), 512)
_A5_EXCHANGE = ExchangeLimits(range(2, 1025), range(1024, 8193), 512)

CHIPS = {
    chip.name: chip
    for chip in (
        Chip("310P", "Ascend310P", range(200, 206), _DENSE, None, skips_routes=False),
        Chip("A2", r"Ascend910B\d", range(220, 226), _INTEGERS, _A2_EXCHANGE, has_w4a8=True, prefers_nz=True),
        Chip("A3", "Ascend910_93", range(250, 256), _INTEGERS, _A3_EXCHANGE, has_w4a8=True, prefers_nz=True),
        Chip("A5", "Ascend950", range(260, 261), _MICROSCALED, _A5_EXCHANGE, mixes_dtypes=True),
    )
}
