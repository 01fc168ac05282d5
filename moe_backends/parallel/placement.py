"""Which logical expert each physical slot holds."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch

from moe_backends.base.checks import check_int, check_type
from moe_backends.base.storage import output_file, read_json, user_path, write_atomically
from moe_backends.config import MAX_EXPERTS, ExpertCounts

_FORMAT, _VERSION = "moe_backends.placement", 1


@dataclass(frozen=True, init=False)
class Placement:
    """The logical expert in each slot, in rank order. If slots do not divide evenly, earlier ranks get more."""

    logical_ids: tuple[int, ...]
    num_ranks: int

    def __init__(self, logical_ids: Iterable[int] | torch.Tensor, num_ranks: int = 1) -> None:
        ids = tuple(logical_ids.tolist() if hasattr(logical_ids, "tolist") else logical_ids)
        check_int("the number of logical_ids", len(ids), 1, MAX_EXPERTS)
        check_int("num_ranks", num_ranks, 1, len(ids))
        for logical_id in ids:
            check_int("each of logical_ids", logical_id, 0, MAX_EXPERTS - 1)
        if absent := sorted(set(range(max(ids))) - set(ids)):
            raise ValueError(f"logical_ids gives expert {absent[0]} no slot; every expert needs one")
        object.__setattr__(self, "logical_ids", ids)
        object.__setattr__(self, "num_ranks", num_ranks)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file, atomically."""
        write_atomically(output_file(path), placement_json(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        content = read_json(user_path(path))
        if content.get("format") != _FORMAT:
            raise ValueError(f"{path} is not a placement: its format must be {_FORMAT!r}")
        if content.get("version") != _VERSION:
            raise ValueError(f"{path} has version {content.get('version')!r}; this release reads version {_VERSION}")
        try:
            check_type("logical_ids", content.get("logical_ids"), list)
            return cls(content["logical_ids"], content.get("num_ranks", "nothing"))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error}") from error


def placement_json(placement: Placement) -> bytes:
    """Return the content of the file that `Placement.load` reads."""
    content = {"num_ranks": placement.num_ranks, "logical_ids": placement.logical_ids}
    return f"{json.dumps({'format': _FORMAT, 'version': _VERSION} | content)}\n".encode()


def default_placement(counts: ExpertCounts, num_ranks: int = 1) -> Placement:
    """Return experts 0 to E-1 in order, followed by replicas of 0, 1 and so on."""
    return Placement((slot % counts.num_logical_experts for slot in range(counts.num_physical_experts)), num_ranks)


def divide(span: range, ways: int) -> tuple[range, ...]:
    """Split `span` into consecutive parts. If it does not divide evenly, the first parts are one longer."""
    size, extra = divmod(len(span), ways)
    return tuple(span[part * size + min(part, extra) :][: size + (part < extra)] for part in range(ways))
