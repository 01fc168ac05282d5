"""Top-k routing in one kernel, for every rule of `RouterConfig`. `C` is always a `RouterParams`."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from moe_backends.backend import Routing
from moe_backends.config import RouterConfig
from moe_backends.kernels.launch.launcher import Launcher, ceil_div, next_power_of_2
from moe_backends.kernels.launch.platform import Platform
from moe_backends.kernels.logits import RouterLinear
from moe_backends.routes import LocalRoutes, LogicalRoutes
from moe_backends.specs import RouterSpec

# With many one-warp programs, the atomic adds to the load counts contend. Large batches therefore use programs of
# several warps that add once. A row wider than the limit would be split across warps.
_MULTI_WARPS, _MULTI_WARP_MIN_PROGRAMS, _MULTI_WARP_MAX_WIDTH = 4, 256, 128


@dataclass(frozen=True)
class RouterParams:
    """A `RouterSpec` with its block shapes. A row of logits is padded to [padded_groups, padded_size] and flattened."""

    rule: RouterConfig
    num_columns: int
    num_logical: int
    top_k: int
    padded_top_k: int
    padded_groups: int
    padded_size: int

    @classmethod
    def of(cls, spec: RouterSpec) -> "RouterParams":
        groups, columns = spec.rule.num_groups, spec.num_columns
        blocks = next_power_of_2(spec.top_k), next_power_of_2(groups), next_power_of_2(columns // groups)
        return cls(spec.rule, columns, spec.num_logical_experts, spec.top_k, *blocks)


@triton.constexpr_function
def _excluded_key() -> int:
    """Return the key of an expert that is already chosen, is in a rejected group, or is padding.

    Experts are ranked by integer keys so that this one can sort below -inf, which keeps a token's ids distinct.
    """
    return -(2**31) + 1


@triton.jit
def _columns(C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the router column at each position of a padded row, and a mask that is False for padding."""
    SIZE: tl.constexpr = C.num_columns // C.rule.num_groups
    position = tl.arange(0, C.padded_groups * C.padded_size)[None, :]
    if C.padded_size == SIZE or C.padded_groups == 1:
        column = position
        real = position < C.num_columns
    else:
        column = position // C.padded_size * SIZE + position % C.padded_size
        real = (position % C.padded_size < SIZE) & (column < C.num_columns)
    return column, real


@triton.jit
def _load_logits(logits: tl.tensor, token: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the padded float32 logits of `token` [n, 1], each row's max, and which rows are bad.

    A row is bad if it contains NaN or its max is infinite. A bad row is read as zeros.
    """
    column, real = _columns(C)
    row = tl.load(logits + token.to(tl.int64) * C.num_columns + column, real, float("-inf")).to(tl.float32)
    row_max = tl.max(tl.where(row == row, row, float("inf")), 1, keep_dims=True)
    bad = tl.abs(row_max) == float("inf")
    return tl.where(bad & real, 0.0, row), tl.where(bad, 0.0, row_max), bad


@triton.jit
def _score(value: tl.tensor, row: tl.tensor, row_max: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Return the scores of `value`, which is all or part of `row`."""
    if C.rule.scoring == "softmax":
        score = tl.exp(value - row_max) / tl.sum(tl.exp(row - row_max), 1, keep_dims=True)
    elif C.rule.scoring == "sigmoid":
        score = tl.div_rn(1.0, 1.0 + tl.exp(-value))
    else:
        tl.static_assert(C.rule.scoring == "sqrt_softplus")
        # This is log1p(small). It corrects for the rounding of 1 + small, which would swamp very negative logits.
        small = tl.exp(-tl.abs(value))
        kept = (1.0 + small) - 1.0
        log1p = tl.where(kept == 0.0, small, tl.log(1.0 + small) * small / tl.maximum(kept, 1e-30))
        score = tl.sqrt_rn(tl.maximum(value, 0.0) + log1p)
    return score


@triton.jit
def _sort_keys(value: tl.tensor) -> tl.tensor:
    """Return int32 keys that sort like float32 `value`. 0.0 and -0.0 tie, and every key exceeds `_excluded_key`."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.maximum(tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _excluded_key() + 1)


@triton.jit
def _take_best(keys: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the lowest id with the highest key in each row, and the keys with that id excluded."""
    highest = tl.max(keys, 1, keep_dims=True)
    best = tl.min(tl.where(keys == highest, ids, 2**30), 1, keep_dims=True)
    return best, tl.where(ids == best, _excluded_key(), keys)


@triton.jit
def _in_top_groups(selection_score: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Return a mask of the experts whose group is among the `top_groups` best."""
    GROUPS: tl.constexpr = C.padded_groups
    SIZE: tl.constexpr = C.padded_size
    grouped = tl.reshape(selection_score, [selection_score.shape[0], GROUPS, SIZE])
    score = tl.max(grouped, 2)
    if C.rule.group_score == "top2":
        is_best = grouped == score[:, :, None]
        runner_up = tl.max(tl.where(is_best, float("-inf"), grouped), 2)
        score += tl.where(tl.sum(is_best.to(tl.int32), 2) > 1, score, runner_up)
    group = tl.arange(0, GROUPS)[None, :]
    keys = tl.where(group < C.rule.num_groups, _sort_keys(score), _excluded_key())
    for _ in range(C.rule.top_groups):
        _best, keys = _take_best(keys, group)
    return tl.reshape(tl.broadcast_to((keys == _excluded_key())[:, :, None], grouped.shape), selection_score.shape)


@triton.jit
def _keys(row: tl.tensor, row_max: tl.tensor, bias: tl.tensor | None, token: tl.tensor, C: tl.constexpr) -> tl.tensor:
    column, real = _columns(C)
    if C.rule.force_balanced:
        first_expert = token % C.num_logical * C.top_k % C.num_logical
        keys = tl.where(
            real & (column < C.num_logical), -((column + C.num_logical - first_expert) % C.num_logical), _excluded_key()
        )
    else:
        selection_score = row if C.rule.chooses_on_logits else _score(row, row, row_max, C)
        if bias is not None:
            selection_score += tl.load(bias + column, real, 0.0)
        keys = tl.where(real, _sort_keys(selection_score), _excluded_key())
        if C.rule.num_groups > 1:
            keys = tl.where(_in_top_groups(tl.where(real, selection_score, float("-inf")), C), keys, _excluded_key())
    return keys


@triton.jit
def rank_rows(logits: tl.tensor, bias: tl.tensor | None, token: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Return the experts' sort keys for `token` [n, 1], followed by the results of `_load_logits`."""
    row, row_max, bad = _load_logits(logits, token, C)
    return _keys(row, row_max, bias, token, C), row, row_max, bad


@triton.jit
def tag_slots(slots: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Return each column index with its local slot in the low bits.

    The column still breaks ties, and the slot needs no load after the choice.
    """
    column, real = _columns(C)
    return tl.where(real, column * 8192 + tl.load(slots + column, real, 0) + 1, 2**30)


@triton.jit
def nth_slot(ranked: tl.tuple, tagged: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Return the local slot of one token's route number `n`, without computing its weight."""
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
    valid: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Store the routes of `token` [n, 1] where `valid`. Given `slots`, store local ids and add to the load counts."""
    PICKS: tl.constexpr = C.padded_top_k
    column, real = _columns(C)
    first_keys, row, row_max, bad = ranked
    keys = first_keys
    pick = tl.arange(0, PICKS)[None, :]
    chosen = tl.zeros([token.shape[0], PICKS], tl.int32)
    for n in range(C.top_k):
        best, keys = _take_best(keys, tl.where(real, column, 2**30))
        chosen = tl.where(pick == n, best, chosen)

    picked = tl.load(logits + token.to(tl.int64) * C.num_columns + chosen).to(tl.float32)
    picked = tl.where(pick < C.top_k, tl.where(bad, 0.0, picked), float("-inf"))
    if C.rule.score_after_top_k:
        weight = _score(picked, picked, tl.max(picked, 1, keep_dims=True), C)
    else:
        weight = _score(picked, row, row_max, C)
    if C.rule.renormalize:
        weight /= tl.sum(weight, 1, keep_dims=True) + 1e-20

    if slots is not None:
        chosen = tl.load(slots + chosen)
        counts = tl.sum(((keys != first_keys) & valid & ~bad).to(tl.int32), 0, keep_dims=True)
        tl.atomic_add(load + column, counts.to(tl.int64), counts > 0, sem="relaxed")
    route = token.to(tl.int64) * C.top_k + pick
    tl.store(ids + route, chosen, valid & (pick < C.top_k))
    tl.store(weights + route, tl.where(bad, float("nan"), weight * C.rule.scale), valid & (pick < C.top_k))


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
    BLOCK_M: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    """Route logits [T, columns] to ids and weights [T, K].

    Each program takes BLOCK_M tokens. A row normally stays within one warp, so the top-k loop needs no barrier.
    """
    PDL_WAIT()
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    valid, token = token < tokens, tl.minimum(token, tokens - 1)
    store_routes(rank_rows(logits, bias, token, C), logits, slots, load, ids, weights, token, valid, C)


class TritonRouter:
    """Implements `backend.TopK` and `backend.LinearTopK`."""

    def __init__(self, spec: RouterSpec, platform: Platform) -> None:
        self.params, self.linear = RouterParams.of(spec), RouterLinear(platform)
        width = self.params.padded_groups * self.params.padded_size
        self._block_m = max(1, min(32, 256 // width))
        self._launch = Launcher(_route, platform, self.params, self._block_m, num_warps=ceil_div(width, 1024))
        self._launch_multi_warp = None
        if width <= _MULTI_WARP_MAX_WIDTH:
            self._launch_multi_warp = Launcher(
                _route, platform, self.params, self._block_m * _MULTI_WARPS, num_warps=_MULTI_WARPS
            )

    def __call__(self, logits: torch.Tensor, bias: torch.Tensor | None) -> LogicalRoutes:
        with torch.cuda.device(logits.get_device()):
            return LogicalRoutes(*self._route(torch.int64, logits.contiguous(), bias, None, None))

    def local_routes(self, routing: Routing) -> LocalRoutes:
        return LocalRoutes(*self._route(torch.int32, *routing))

    def _route(
        self, dtype: torch.dtype, logits: torch.Tensor, *tables: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, top_k = logits.shape[0], self.params.top_k
        ids, weights = (logits.new_empty((tokens, top_k), dtype=kind) for kind in (dtype, torch.float32))
        launch, programs = self._launch, ceil_div(tokens, self._block_m)
        if self._launch_multi_warp and programs >= _MULTI_WARP_MIN_PROGRAMS:
            launch, programs = self._launch_multi_warp, ceil_div(programs, _MULTI_WARPS)
        launch(programs, logits, *tables, ids, weights, tokens)
        return ids, weights
