"""Which experts and routers the native GEMV supports, and the constants with which it is compiled for one launch."""

from dataclasses import dataclass, replace

import torch

from moe_backends.config import RouterConfig
from moe_backends.kernels.launch.launcher import ceil_div
from moe_backends.kernels.launch.strategy import QuantStrategy
from moe_backends.kernels.launch.tiles import DecodeConfig, GemvConfig
from moe_backends.kernels.projection import Projection, projections
from moe_backends.kernels.routing import RouterParams
from moe_backends.specs import ExpertsSpec
from moe_backends_cuda.hopper.header import Constants, activation_constants, header
from moe_backends_cuda.hopper.plan import LINE, block_shared_bytes
from moe_backends_cuda.hopper.support import meets_common_conditions

ROWS = 16  # the weight rows of a thread block
_WARP_SIZE = 32  # one warp routes, with a lane for each pick and for each group
_MAX_ROUTER_COLUMNS = 1024
_MAX_OPERAND_BYTES = 120 * 1024  # the rest of shared memory is for the stages


@dataclass(frozen=True)
class HopperGemvConfig(GemvConfig):
    """A tile of the native GEMV. `block_n` counts weight rows, and `block_k` the bytes of each in one step.

    Attributes:
        num_stages: The steps for which each warp has loads in flight.
    """

    num_stages: int = 2

    @classmethod
    def of(cls, num_warps: int, num_stages: int) -> "HopperGemvConfig":
        return cls(ROWS, LINE, num_warps, num_stages=num_stages)


def has_gemv(spec: ExpertsSpec) -> bool:
    operand_bytes = max(_operand_bytes(spec, "gate_up"), spec.top_k * _operand_bytes(spec, "down"))
    return meets_common_conditions(spec) and spec.top_k <= _WARP_SIZE // 2 and operand_bytes <= _MAX_OPERAND_BYTES


def _operand_bytes(spec: ExpertsSpec, name: str) -> int:
    """Return the shared memory of one route's input vector, and of the scales and zero points of a block's rows."""
    tables = (spec.tensors.get(name + suffix) for suffix in ("_scale", "_zero"))
    return 2 * spec.matrices[name].depth + ROWS * sum(
        table.shape[-1] * table.dtype.itemsize for table in tables if table
    )


def has_router(params: RouterParams) -> bool:
    rule = params.rule
    return params.num_columns <= _MAX_ROUTER_COLUMNS and rule.num_groups <= _WARP_SIZE and not rule.force_balanced


@dataclass(frozen=True)
class GemvPlan:
    """One instantiation of the kernel.

    Attributes:
        role: "gate_up" or "down", or either followed by "_shrink" for the product with its adapters' A.
        router: The router with which the kernel finds its routes, or None if they are given.
    """

    role: str
    projection: Projection
    tile: HopperGemvConfig
    router: RouterParams | None

    @property
    def shrink(self) -> "GemvPlan":
        """Return the plan of the product with this projection's A. It has few blocks, so each loads much at once."""
        columns, size_k = self.projection.adapter_columns, self.projection.size_k
        a = replace(
            self.projection, parts=1, size_n=columns, interleaved=False, activation=None, weight_quant=None,
            adapter_columns=0, has_bias=False, expert_stride=columns * size_k, row_stride=size_k,
        )  # fmt: skip
        steps = ceil_div(2 * size_k, LINE)
        tile = HopperGemvConfig.of(min(steps, 16), min(ceil_div(steps, 16), 3))
        return GemvPlan(f"{self.role}_shrink", a, tile, self.router)

    @property
    def blocks_per_token(self) -> int:
        projection = self.projection
        return projection.parts * projection.size_n // ROWS * (projection.top_k // self._vectors)

    @property
    def scale_dtype(self) -> torch.dtype:
        return self.projection.weight_quant.scale_dtype if self.projection.weight_quant else torch.uint8

    @property
    def threads(self) -> int:
        return _WARP_SIZE * self.tile.num_warps

    @property
    def shared_bytes(self) -> int:
        """Return an upper bound on the size of the kernel's `Shared`."""
        quant, tile = self.projection.weight_quant, self.tile
        entries = 2 * (self._scale_rows * (quant.num_groups if quant else 1) + 15)
        tables = entries * (self.scale_dtype.itemsize + bool(quant and quant.has_zeros))
        vector = 2 * self.projection.size_k + tables + 4 * self._input_groups + 20
        return tile.num_warps * ROWS * (tile.num_stages * LINE + 4) + self._vectors * vector + 80

    @property
    def header(self) -> str:
        """Return the text of `plan.h`."""
        projection, quant, act_quant = self.projection, self.projection.weight_quant, self.projection.act_quant
        constants: Constants = {
            "Role ROLE": self.role,
            "Element ELEMENT": quant.element if quant else "plain",
            "Element INPUT": act_quant.element if act_quant else "plain",
            "EXPERTS": projection.experts,
            "PARTS": projection.parts,
            "SIZE_N": projection.size_n,
            "SIZE_K": projection.size_k,
            "TOP_K": projection.top_k,
            "GROUP_SIZE": quant.group_size if quant else projection.size_k,
            "NUM_GROUPS": quant.num_groups if quant else 1,
            "INPUT_GROUPS": self._input_groups,
            "ADAPTER_COLUMNS": projection.adapter_columns,
            "WARPS": self.tile.num_warps,
            "NUM_STAGES": self.tile.num_stages,
            "SHARED_BYTES": self.shared_bytes,
            "INTERLEAVED": projection.interleaved and projection.parts == 2,
            "WEIGHT_ON_INPUT": projection.weight_on_input,
            "HAS_BIAS": projection.has_bias,
            "HAS_ZEROS": quant is not None and quant.has_zeros,
            "HAS_BLOCK_SCALES": self._scale_rows == 1,
            "HAS_GLOBAL_SCALES": quant is not None and quant.scale == "e4m3",
            **activation_constants(projection.activation),
            **self._router_constants,
        }
        return header("gemv.cu", {"Value": projection.dtype, "Scale": self.scale_dtype}, constants)

    @property
    def _router_constants(self) -> Constants:
        rule = self.router.rule if self.router else RouterConfig()
        return {
            "COLUMNS": self.router.num_columns if self.router else 0,
            "Scoring SCORING": rule.scoring,
            "ROUTER_GROUPS": rule.num_groups,
            "TOP_GROUPS": rule.top_groups,
            "SUMS_TOP_TWO": rule.group_score == "top2",
            "CHOOSES_ON_LOGITS": rule.chooses_on_logits,
            "SCORES_AFTER_TOP_K": rule.score_after_top_k,
            "RENORMALIZES": rule.renormalize,
            "ROUTED_SCALE": float(rule.scale),
        }

    @property
    def _vectors(self) -> int:
        return self.projection.top_k if self.role == "down" else 1

    @property
    def _scale_rows(self) -> int:
        quant = self.projection.weight_quant
        return 1 if quant and quant.block_rows > 1 else ROWS // 2

    @property
    def _input_groups(self) -> int:
        """Return the number of scales that the kernel keeps for a vector. It folds MX scales into the values."""
        act_quant = self.projection.act_quant
        return act_quant.num_groups if act_quant and not act_quant.power_of_two else 1


def gemv_plans(
    projection_pair: tuple[Projection, Projection], tiles: DecodeConfig, router: RouterParams | None
) -> tuple[GemvPlan, GemvPlan]:
    """Return the plans of gate_up and down. They have no router if the kernel does not support this one."""
    router = router if router and has_router(router) else None

    def plan(role: str, projection: Projection, tile: GemvConfig) -> GemvPlan:
        assert isinstance(tile, HopperGemvConfig)
        return GemvPlan(role, projection, tile, router)

    return plan("gate_up", projection_pair[0], tiles.gate_up), plan("down", projection_pair[1], tiles.down)


def down_blocks_share_an_sm(spec: ExpertsSpec, tiles: DecodeConfig) -> bool:
    """Return whether two of down's thread blocks fit in the shared memory of an SM."""
    unknown_strides = [(0, 0, 1)] * 2  # they do not affect shared memory
    _, down = gemv_plans(projections(spec, unknown_strides, QuantStrategy()), tiles, None)
    return down.shared_bytes <= block_shared_bytes(2)
