"""The mark that a tensor carries until it is loaded."""

import torch


def mark_empty(tensor: torch.Tensor) -> None:
    """Start each slot with NaN, which for an 8-bit scale is 255. The mark goes with the tensor, into a file too."""
    if tensor.is_floating_point() or tensor.dtype == torch.uint8:
        _marks(tensor).fill_(torch.nan if tensor.is_floating_point() else 255)
    elif tensor.dtype == torch.int16:  # a group index, which must never point outside its scales
        tensor.zero_()


def holds_values(tensor: torch.Tensor) -> bool:
    """For floats and for scales."""
    marks = _marks(tensor)
    return not (tensor.is_meta or (marks == 255 if marks.dtype == torch.uint8 else marks.isnan()).all())


def _marks(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() == 1 else _marks(tensor[:, 0])
