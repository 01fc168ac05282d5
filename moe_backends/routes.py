"""Which experts each token visits. One type for each id space, so that one cannot pass for another."""

from dataclasses import dataclass

import torch

from moe_backends.base.checks import FLOATS, INTEGERS, as_rows, check_tensor
from moe_backends.base.modes import is_free_to_read

SKIP = -1
"""The id of a route that adds nothing, whatever its weight."""
STRAY = -2
"""What any id that names no expert becomes."""
OVERFLOW = -3
"""Between ranks, in the rows of one that had more tokens than there was room for. It adds nothing."""


@dataclass(frozen=True, eq=False)
class LogicalRoutes:
    """`ids` [T, K] are router columns, or -1 to add nothing. `weights` [T, K] include the routed scale."""

    ids: torch.Tensor
    weights: torch.Tensor


@dataclass(frozen=True, eq=False)
class PhysicalRoutes:
    """`ids` [T, K] are slots over all ranks, replicas included. `adapters`, int32 [T], must travel with them."""

    ids: torch.Tensor
    weights: torch.Tensor
    adapters: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class LocalRoutes:
    """`ids` [T, K], int32 or int64, are this rank's slots; `weights` [T, K] are float32.

    A token may list a slot twice. `SKIP` adds nothing. Any other id outside the slots is a caller's mistake
    that an accelerator cannot report without waiting, so it makes that token's output NaN.
    """

    ids: torch.Tensor
    weights: torch.Tensor


def checked_routes(
    ids: torch.Tensor, weights: torch.Tensor, x: torch.Tensor, top_k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """A caller's ids and weights for the tokens of `x`, as [T, K] with the weights in float32."""
    check_tensor("ids", ids, INTEGERS, x.device)
    check_tensor("weights", weights, FLOATS, x.device)
    return as_rows("ids", ids, x, top_k, "top_k"), as_rows("weights", weights, x, top_k, "top_k").float()


def check_id_range(ids: torch.Tensor, count: int) -> None:
    """Raise for an id that names no expert, where looking costs no wait for a device."""
    if is_free_to_read(ids) and ids.numel():
        least, most = map(int, ids.aminmax())
        if least < SKIP or most >= count:
            raise ValueError(
                f"ids holds {least if least < SKIP else most}, which is out of range: "
                f"logical expert ids run from 0 to {count - 1}, and -1 skips"
            )
