"""What MC2, the fused exchange between expert-parallel ranks, accepts on each chip and with each algorithm."""

import dataclasses
import os

import torch

from tests.support.npu.rules import HALVES, expect, require, within


@dataclasses.dataclass(frozen=True)
class Limits:
    worlds: range | tuple
    hidden: range
    tokens: int
    experts: int = 1024
    top_k: int = 16
    mask_dimensions: tuple = (1, 2)
    uneven: bool = True


_A2 = Limits((*range(2, 9), 16, 32, 64, 128, 256), range(32, 7169, 32), 256)
_A3 = Limits(range(2, 769), range(1024, 8193), 512)
_A5 = dataclasses.replace(_A3, worlds=range(2, 1025))  # CANN's page, which names the 950DT and not the 950PR
_V2 = {"tokens": 256, "top_k": 12, "mask_dimensions": (), "uneven": False}
_LIMITS = {
    "A2": {"fullmesh": _A2, "hierarchy": Limits((16, 32, 64), range(32, 10241, 32), 512, 512, 16, ())},
    "A3": {
        "": _A3,
        "fullmesh_v1": _A3,
        "fullmesh_v2": dataclasses.replace(_A3, **_V2),
        "hierarchy": Limits(range(16, 257, 16), _A3.hidden, 256, 512, 16, (1,)),
    },
    "A5": {"": _A5, "fullmesh_v1": _A5, "fullmesh_v2": dataclasses.replace(_A5, **_V2)},
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments that must be the same on every rank."""

    world: int
    experts: int
    global_bs: int
    comm_alg: str
    hidden: int
    top_k: int
    dtype: torch.dtype


def algorithm(chip, comm_alg):
    """Return the algorithm that runs. By op-plugin's page, the A2 leaves an empty `comm_alg` to the environment."""
    if chip != "A2" or comm_alg:
        return comm_alg
    links = os.environ.get("HCCL_INTRA_PCIE_ENABLE"), os.environ.get("HCCL_INTRA_ROCE_ENABLE")
    return "hierarchy" if links == ("1", "0") else "fullmesh"


def check_rank(chip, x, ids, mask, scales, world, experts, global_bs, comm_alg):
    """Check one rank's call. Return its settings, and a [T, k] mask of its active routes."""
    require(comm_alg in _LIMITS[chip], f"comm_alg must be one of {list(_LIMITS[chip])}")
    limits = _LIMITS[chip][comm_alg]
    expect("x", x, HALVES, (None, None))
    expect("expert_ids", ids, torch.int32, (len(x), None))
    (tokens, hidden), top_k = x.shape, ids.shape[1]
    require(world in limits.worlds, f"ep_world_size must be in {limits.worlds}")
    require(1 <= tokens <= limits.tokens, f"a rank must have 1 to {limits.tokens} tokens")
    require(hidden in limits.hidden, f"the hidden size must be in {limits.hidden}")
    require(1 <= experts <= limits.experts, f"there must be 1 to {limits.experts} experts")
    require(experts % world == 0, "ep_world_size must divide moe_expert_num")
    require(1 <= top_k <= limits.top_k, f"k must lie in [1, {limits.top_k}]")
    # The pages make no exception for choices that are masked out.
    within("expert_ids", ids, 0, experts)
    require(ids.sort().values.diff().all(), "a token's expert_ids must be distinct")
    if scales is not None or needs_scales(chip, comm_alg):
        expect("expert_scales", scales, torch.float32, (tokens, top_k))
    active = torch.ones_like(ids, dtype=torch.bool)
    if mask is not None:
        require(mask.dim() in limits.mask_dimensions, f"comm_alg {comm_alg!r} takes no {mask.dim()}-D x_active_mask")
        expect("x_active_mask", mask, torch.bool, (tokens,), (tokens, top_k))
        require(mask.dim() == 2 or (mask[:-1] >= mask[1:]).all(), "in a 1-D x_active_mask every True must come first")
        active = active & mask.reshape(tokens, -1)
    return Settings(world, experts, global_bs, comm_alg, hidden, top_k, x.dtype), active


def needs_scales(chip, comm_alg):
    """Return whether the weights must be sent with the rows, from `expert_scales` to `expand_scales`."""
    return chip == "A2" or comm_alg == "hierarchy"


def check_group(chip, settings, actives):
    """Check the rules that span ranks, given each rank's settings and active routes."""
    require(len(set(settings)) == 1, f"the ranks disagree: {settings}")
    settings, sizes = settings[0], [len(active) for active in actives]
    even = len(set(sizes)) == 1
    allowed = {max(sizes) * settings.world, *[0] * even}
    require(settings.global_bs in allowed, f"with {sizes} tokens global_bs must be in {allowed}")
    if not even:
        require(_LIMITS[chip][settings.comm_alg].uneven, f"{settings.comm_alg} needs equal token counts on all ranks")
        require(all(active.all() for active in actives), "with uneven batches no token may be masked out")
    needed = _buffer_bytes(chip, settings, max(sizes)) / 2**20
    require(needed <= int(os.environ.get("HCCL_BUFFSIZE", 200)), f"HCCL_BUFFSIZE must be at least {needed:.0f} MB")


def _buffer_bytes(chip, settings, tokens):
    row, local = 2 * settings.hidden, settings.experts // settings.world
    if chip != "A2":
        sent = settings.experts * _aligned(_aligned(row, 32) + 64, 512)
        return 2 * tokens * (sent + (settings.top_k + 1) * _aligned(row, 512))
    if settings.comm_alg == "hierarchy":
        slot = _aligned(tokens * (row + 16 * _aligned(settings.top_k, 8)), 512)
        return (settings.experts + settings.world // 4) * slot + 8 * 2**20
    return 2 * tokens * settings.world * min(local, settings.top_k) * row + 4 * 2**20


def _aligned(size, step):
    return -(-size // step) * step
