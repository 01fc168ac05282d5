"""Tensors that FSDP has sharded. DTensor is slow to import, so nothing here does so unless one exists."""

import sys
from typing import Any

import torch


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def gathered(tensor: Any) -> torch.Tensor:
    """Return all of a DTensor, for which every rank of its mesh must call this, or a plain tensor as it is."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor as it is."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def local_box(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the offsets and the shape of this rank's shard of a DTensor."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    shape, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(offsets), tuple(shape)


def write_back(target: Any, whole: torch.Tensor) -> None:
    """Copy `whole` into `target`, or if that is a DTensor, only this rank's shard of it."""
    if is_dtensor(target):
        offsets, shape = local_box(target)
        target, whole = target.to_local(), whole[tuple(slice(at, at + n) for at, n in zip(offsets, shape, strict=True))]
    target.copy_(whole)


def sharded_like(model: Any, shard: torch.Tensor) -> torch.Tensor:
    """Return a DTensor of which `shard` is this rank's shard, with the shape and the placements of `model`."""
    return type(model.data).from_local(
        shard, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )
