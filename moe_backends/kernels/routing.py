"""Logits to ids and weights in one kernel, for every rule of `RouterConfig`."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moe_backends.backend import Routing
from moe_backends.config import RouterConfig
from moe_backends.kernels.launch.launcher import Launcher, ceil_div, padded
from moe_backends.kernels.launch.platform import Platform
from moe_backends.routes import LocalRoutes, LogicalRoutes
from moe_backends.specs import RouterSpec

# Many programs would queue to add to the load, so warps form teams that add once. A wider row would span warps.
_TEAM, _LEAST_FOR_TEAMS, _WIDEST_FOR_TEAMS = 8, 256, 128


@dataclass(frozen=True)
class Choice:
    """A `RouterSpec` with its block shapes. A row is laid out as [padded_groups, padded_size], flattened."""

    rule: RouterConfig
    columns: int
    logical: int
    top_k: int
    padded_top_k: int
    padded_groups: int
    padded_size: int

    @classmethod
    def of(cls, spec: RouterSpec) -> "Choice":
        groups, columns = spec.rule.num_groups, spec.num_columns
        blocks = padded(spec.top_k), padded(groups), padded(columns // groups)
        return cls(spec.rule, columns, spec.num_logical_experts, spec.top_k, *blocks)


@triton.constexpr_function
def _out() -> int:
    """The key of an expert that is already taken, in a rejected group or padding.

    Experts are ranked by integers, so that this one is below the key of -inf. That keeps a token's ids distinct.
    """
    return -(2**31) + 1


@triton.jit
def _columns(C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The router column at each place of a padded row, and which places are real."""
    SIZE: tl.constexpr = C.columns // C.rule.num_groups
    place = tl.arange(0, C.padded_groups * C.padded_size)[None, :]
    if C.padded_size == SIZE or C.padded_groups == 1:
        column = place
        real = place < C.columns
    else:
        column = place // C.padded_size * SIZE + place % C.padded_size
        real = (place % C.padded_size < SIZE) & (column < C.columns)
    return column, real


@triton.jit
def _read(logits: tl.tensor, token: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The padded float32 rows of `token` [n, 1], their maxima, and which are bad and so read as zeros."""
    column, real = _columns(C)
    row = tl.load(logits + token.to(tl.int64) * C.columns + column, real, float("-inf")).to(tl.float32)
    top = tl.max(tl.where(row == row, row, float("inf")), 1, keep_dims=True)
    bad = tl.abs(top) == float("inf")
    return tl.where(bad & real, 0.0, row), tl.where(bad, 0.0, top), bad


@triton.jit
def _score(value: tl.tensor, row: tl.tensor, top: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The scores of `value`, which is all or part of `row`."""
    if C.rule.scoring == "softmax":
        score = tl.exp(value - top) / tl.sum(tl.exp(row - top), 1, keep_dims=True)
    elif C.rule.scoring == "sigmoid":
        score = tl.div_rn(1.0, 1.0 + tl.exp(-value))
    else:
        tl.static_assert(C.rule.scoring == "sqrt_softplus")
        # log(1 + small), corrected for the rounding of that sum, which would swamp very negative logits.
        small = tl.exp(-tl.abs(value))
        kept = (1.0 + small) - 1.0
        log1p = tl.where(kept == 0.0, small, tl.log(1.0 + small) * small / tl.maximum(kept, 1e-30))
        score = tl.sqrt_rn(tl.maximum(value, 0.0) + log1p)
    return score


@triton.jit
def _ordered(value: tl.tensor) -> tl.tensor:
    """int32 keys in the order of float32 `value`, equal for 0.0 and -0.0, and all above `_out`."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.maximum(tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _out() + 1)


@triton.jit
def _take_best(keys: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The lowest id with the highest key in each row, and the keys without it."""
    highest = tl.max(keys, 1, keep_dims=True)
    best = tl.min(tl.where(keys == highest, ids, 2**30), 1, keep_dims=True)
    return best, tl.where(ids == best, _out(), keys)


@triton.jit
def _in_top_groups(merit: tl.tensor, C: tl.constexpr) -> tl.tensor:
    GROUPS: tl.constexpr = C.padded_groups
    SIZE: tl.constexpr = C.padded_size
    grouped = tl.reshape(merit, [merit.shape[0], GROUPS, SIZE])
    score = tl.max(grouped, 2)
    if C.rule.group_score == "top2":
        is_best = grouped == score[:, :, None]
        runner_up = tl.max(tl.where(is_best, float("-inf"), grouped), 2)
        score += tl.where(tl.sum(is_best.to(tl.int32), 2) > 1, score, runner_up)
    group = tl.arange(0, GROUPS)[None, :]
    keys = tl.where(group < C.rule.num_groups, _ordered(score), _out())
    for _ in range(C.rule.top_groups):
        _best, keys = _take_best(keys, group)
    return tl.reshape(tl.broadcast_to((keys == _out())[:, :, None], grouped.shape), merit.shape)


@triton.jit
def _keys(row: tl.tensor, top: tl.tensor, bias: tl.tensor | None, token: tl.tensor, C: tl.constexpr) -> tl.tensor:
    column, real = _columns(C)
    if C.rule.force_balanced:
        turn = token % C.logical * C.top_k % C.logical
        keys = tl.where(real & (column < C.logical), -((column + C.logical - turn) % C.logical), _out())
    else:
        merit = row if C.rule.chooses_on_logits else _score(row, row, top, C)
        if bias is not None:
            merit += tl.load(bias + column, real, 0.0)
        keys = tl.where(real, _ordered(merit), _out())
        if C.rule.num_groups > 1:
            keys = tl.where(_in_top_groups(tl.where(real, merit, float("-inf")), C), keys, _out())
    return keys


@triton.jit
def rank_rows(logits: tl.tensor, bias: tl.tensor | None, token: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """For `token` [n, 1]: the keys of its experts, then what `_read` gives."""
    row, top, bad = _read(logits, token, C)
    return _keys(row, top, bias, token, C), row, top, bad


@triton.jit
def tag_slots(slots: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Each column, which ranks ties, with its slot in the low bits to spare a load after the choice."""
    column, real = _columns(C)
    return tl.where(real, column * 8192 + tl.load(slots + column, real, 0) + 1, 2**30)


@triton.jit
def nth_slot(ranked: tl.tuple, tagged: tl.tensor, n: tl.tensor) -> tl.tensor:
    """The slot of one token's route number `n`, with no weight computed."""
    keys = ranked[0]
    best = tl.zeros([1, 1], tl.int32)
    for _ in range(n + 1):
        best, keys = _take_best(keys, tagged)
    return tl.sum(best) % 8192 - 1


@triton.jit
def store_routes(
    ranked: tl.tuple,
    logits: tl.tensor,
    slots: tl.tensor | None,
    load: tl.tensor | None,
    ids: tl.tensor,
    weights: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Store the routes of `token` [n, 1] where `live`. Given `slots`, store local ids and count the load."""
    PICKS: tl.constexpr = C.padded_top_k
    column, real = _columns(C)
    first_keys, row, top, bad = ranked
    keys = first_keys
    pick = tl.arange(0, PICKS)[None, :]
    chosen = tl.zeros([token.shape[0], PICKS], tl.int32)
    for n in range(C.top_k):
        best, keys = _take_best(keys, tl.where(real, column, 2**30))
        chosen = tl.where(pick == n, best, chosen)

    picked = tl.load(logits + token.to(tl.int64) * C.columns + chosen).to(tl.float32)
    picked = tl.where(pick < C.top_k, tl.where(bad, 0.0, picked), float("-inf"))
    if C.rule.score_after_top_k:
        weight = _score(picked, picked, tl.max(picked, 1, keep_dims=True), C)
    else:
        weight = _score(picked, row, top, C)
    if C.rule.renormalize:
        weight /= tl.sum(weight, 1, keep_dims=True) + 1e-20

    if slots is not None:
        chosen = tl.load(slots + chosen)
        counts = tl.sum(((keys != first_keys) & live & ~bad).to(tl.int32), 0, keep_dims=True)
        tl.atomic_add(load + column, counts.to(tl.int64), counts > 0, sem="relaxed")
    route = token.to(tl.int64) * C.top_k + pick
    tl.store(ids + route, chosen, live & (pick < C.top_k))
    tl.store(weights + route, tl.where(bad, float("nan"), weight * C.rule.scale), live & (pick < C.top_k))


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor | None,
    slots: tl.tensor | None,
    load: tl.tensor | None,
    ids: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    """logits [T, columns] to ids and weights [T, K]. One warp takes ROWS tokens, so no round needs a barrier."""
    FENCE()
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    live, token = token < tokens, tl.minimum(token, tokens - 1)
    store_routes(rank_rows(logits, bias, token, C), logits, slots, load, ids, weights, token, live, C)


class TritonRouter:
    """Implements `backend.TopK`."""

    def __init__(self, spec: RouterSpec, platform: Platform) -> None:
        self.choice = Choice.of(spec)
        width = self.choice.padded_groups * self.choice.padded_size
        self._rows = max(1, min(32, 256 // width))
        self._launch = Launcher(_route, platform, self.choice, self._rows, num_warps=ceil_div(width, 1024))
        self._launch_team = None
        if width <= _WIDEST_FOR_TEAMS:
            self._launch_team = Launcher(_route, platform, self.choice, self._rows * _TEAM, num_warps=_TEAM)

    def __call__(self, logits: torch.Tensor, bias: torch.Tensor | None) -> LogicalRoutes:
        with torch.cuda.device(logits.get_device()):
            return LogicalRoutes(*self._route(torch.int64, logits.contiguous(), bias, None, None))

    def local_routes(self, routing: Routing) -> LocalRoutes:
        return LocalRoutes(*self._route(torch.int32, *routing))

    def _route(
        self, dtype: torch.dtype, logits: torch.Tensor, *tables: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, top_k = logits.shape[0], self.choice.top_k
        ids, weights = (logits.new_empty((tokens, top_k), dtype=kind) for kind in (dtype, torch.float32))
        launch, programs = self._launch, ceil_div(tokens, self._rows)
        if self._launch_team and programs >= _LEAST_FOR_TEAMS:
            launch, programs = self._launch_team, ceil_div(programs, _TEAM)
        launch(programs, logits, *tables, ids, weights, tokens)
        return ids, weights
