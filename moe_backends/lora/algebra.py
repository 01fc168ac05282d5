"""Padding, rescaling, stacking, fusing and splitting LoRA factors, without changing the update `scale * B @ A`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.functional import pad

from moe_backends.lora.factors import Factors

Pair = tuple[Factors | None, Factors | None]


def deduplicated(stack: torch.Tensor) -> torch.Tensor:
    """Return a stack of one matrix if all experts have the same matrix, and otherwise `stack` unchanged."""
    if len(stack) > 1 and all(torch.equal(matrix, stack[0]) for matrix in stack[1:]):
        return stack[:1].clone()
    return stack


def broadcast(stack: torch.Tensor, count: int) -> torch.Tensor:
    return stack.expand(count, -1, -1)


def multiplied(tensor: torch.Tensor, ratio: float) -> torch.Tensor:
    """Return `tensor * ratio`. An inexact product is kept in a wider dtype, so that dividing restores `tensor`."""
    if ratio == 1:
        return tensor
    product = tensor.cpu().double() * ratio
    if torch.equal((narrow := product.to(tensor.dtype)).double(), product):
        return narrow.to(tensor.device)
    return product.to(tensor.device, torch.float32 if tensor.itemsize < 4 else torch.float64)


def rescaled(factors: Factors, scale: float) -> Factors:
    if scale == factors.scale:
        return factors
    return Factors(factors.a, multiplied(factors.b, factors.scale / scale), scale)


def padded(factors: Factors, rank: int) -> Factors:
    if not (extra := rank - factors.rank):
        return factors
    return Factors(pad(factors.a, (0, 0, 0, extra)), pad(factors.b, (0, extra)), factors.scale)


def trimmed(factors: Factors) -> Factors | None:
    """Drop the trailing ranks that are zero in both A and B. Return None if all of them are."""
    if factors.a[:, -1].any():
        return factors
    rank = _end(factors.a.any(2).any(0) | factors.b.any(1).any(0))
    return _slice_ranks(factors, slice(rank)) if rank else None


def zeros(like: Factors, transposed: bool) -> Factors:
    """Return all-zero factors for a matrix with the same shape as that of `like`, or with the transposed shape."""
    a, b = like.a.new_zeros(1, *like.a.shape[1:]), like.b.new_zeros(1, *like.b.shape[1:])
    return Factors(b.mT, a.mT, like.scale) if transposed else Factors(a, b, like.scale)


def stacked(experts: Sequence[Factors | None]) -> Factors:
    """Stack per-expert factors, bringing them to a common rank and scale. An expert that has none gets zeros."""
    present = [factors for factors in experts if factors]
    rank, scale = max(factors.rank for factors in present), max((factors.scale for factors in present), key=abs)
    uniform = [padded(rescaled(factors or zeros(present[0], False), scale), rank) for factors in experts]
    return Factors(torch.cat([factors.a for factors in uniform]), torch.cat([factors.b for factors in uniform]), scale)


def fused(gate: Factors, up: Factors, interleaved: bool) -> Factors:
    """Fuse gate and up. If they share A, the rank is unchanged. Otherwise the ranks add up and B is block-diagonal."""
    scale = gate.scale or up.scale
    gate, up = rescaled(gate, scale), rescaled(up, scale)
    halves = [gate.b, up.b]
    if torch.equal(gate.a, up.a) or not (up.a.any() or up.b.any()):
        a = gate.a
    elif not (gate.a.any() or gate.b.any()):
        a = up.a
    else:
        a = torch.cat([broadcast(half.a, max(len(gate.a), len(up.a))) for half in (gate, up)], 1)
        halves = [pad(gate.b, (0, up.rank)), pad(up.b, (gate.rank, 0))]
    halves = [broadcast(pad(b, (0, a.shape[1] - b.shape[2])), max(map(len, halves))) for b in halves]
    return Factors(a, torch.stack(halves, 2 if interleaved else 1).flatten(1, 2), scale)


def split(pair: Factors, interleaved: bool) -> Pair:
    """Split fused factors into gate and up, undoing `fused`. If only one half has an update, the other is None."""
    pair = trimmed(pair) or pair
    halves = (pair.b[:, 0::2], pair.b[:, 1::2]) if interleaved else pair.b.chunk(2, 1)
    gate, up = (replace(pair, b=half) for half in halves)
    in_gate, in_up = (half.any(1).any(0) for half in halves)
    if in_gate.any() != in_up.any():
        return (gate, None) if in_gate.any() else (None, up)
    gate_end, up_start = _end(in_gate), pair.rank - _end(in_up.flip(0))
    if not 0 < gate_end <= up_start:
        return gate, up
    boundary = min(max(pair.rank // 2, gate_end), up_start)
    return _slice_ranks(gate, slice(boundary)), _slice_ranks(up, slice(boundary, None))


def _slice_ranks(factors: Factors, kept: slice) -> Factors:
    return Factors(factors.a[:, kept], factors.b[:, :, kept], factors.scale)


def _end(used: torch.Tensor) -> int:
    """Return the index after the last true element, or 0 if there is none."""
    return int(used.nonzero().max()) + 1 if used.any() else 0
