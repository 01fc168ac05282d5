"""The experts that each token is routed to. A route is one pair of an expert id and a weight, and a token has K.

There are three id spaces, each with its own type so that they cannot be mixed up:

- Logical ids are the router's columns: the model's experts, followed by any zero experts.
- Physical ids are the slots of all ranks. An expert with redundant replicas has several.
- Local ids are the slots of this rank. `Experts.run` sees only these.
"""

from dataclasses import dataclass

import torch

from moe_backends.base.checks import FLOATS, INTEGERS, as_rows, check_tensor
from moe_backends.base.modes import is_free_to_read

SKIP = -1
"""The id of a route that adds nothing to the output, whatever its weight. Routes to other ranks' experts have it."""
STRAY = -2
"""The id that replaces an invalid (out-of-range) one when ids are mapped. It makes the token's output NaN."""
OVERFLOW = -3
"""The id that a rank sends in all its rows when it has more tokens than the capacity. It adds nothing to the output."""


@dataclass(frozen=True, eq=False)
class LogicalRoutes:
    """`ids` [T, K] are router columns, or -1 to add nothing. `weights` [T, K] include the routed scale."""

    ids: torch.Tensor
    weights: torch.Tensor


@dataclass(frozen=True, eq=False)
class PhysicalRoutes:
    """`ids` [T, K] are slots over all ranks, replicas included.

    `adapters`, int32 [T], is each token's LoRA adapter. A dispatcher must send it along with the ids and weights.
    """

    ids: torch.Tensor
    weights: torch.Tensor
    adapters: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class LocalRoutes:
    """`ids` [T, K], int32 or int64, are this rank's slots. `weights` [T, K] are float32.

    A token may list the same slot twice. A route with the id `SKIP` adds nothing. Any other id that is not a slot, such
    as `STRAY`, is the caller's mistake. Raising would need a host sync, so a backend must make that token's output NaN.
    """

    ids: torch.Tensor
    weights: torch.Tensor


def checked_routes(
    ids: torch.Tensor, weights: torch.Tensor, x: torch.Tensor, top_k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Validate a caller's ids and weights for the tokens of `x`. Return them as [T, K], the weights in float32."""
    device = x.device
    check_tensor("ids", ids, INTEGERS, device)
    check_tensor("weights", weights, FLOATS, device)
    ids, weights = as_rows("ids", ids, x, top_k, "top_k"), as_rows("weights", weights, x, top_k, "top_k")
    return ids, weights if weights.dtype == torch.float32 else weights.float()


def check_id_range(ids: torch.Tensor, count: int) -> None:
    """Raise if an id of [T, K] is out of range. It is skipped where it would need a host sync or a graph break."""
    if is_free_to_read(ids) and ids.numel():
        values = ids.tolist()[0] if ids.shape[0] == 1 else [*map(int, ids.aminmax())]  # the first is quicker
        lowest, highest = min(values), max(values)
        if lowest < SKIP or highest >= count:
            raise ValueError(
                f"ids contains {lowest if lowest < SKIP else highest}, which is out of range: "
                f"logical expert ids run from 0 to {count - 1}, and -1 skips a route"
            )
