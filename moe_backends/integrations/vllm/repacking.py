"""From the tensors that vLLM loads to the canonical packing, with no value changed.

Each function takes all local experts, [E, ...], and holds at most one expert's temporaries beside its result.
"""

from collections.abc import Callable

import torch

from moe_backends.quantization.elements import pack_nibbles

Repack = Callable[[torch.Tensor], torch.Tensor]

_NEGATIVE_ZERO = 0x80  # in e4m3
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight rows lies in a word


def e4m3(values: torch.Tensor) -> torch.Tensor:
    """In place. The dtype stays, so that a checkpoint can still be copied into it."""
    for codes in values.view(torch.uint8):
        if (codes & 0x7F).max() == 0x7F:
            raise ValueError("holds NaN")
        codes.masked_fill_(codes == _NEGATIVE_ZERO, 0)
    return values


def transposed(scales: torch.Tensor) -> torch.Tensor:
    return scales.mT.contiguous()


def packed_zeros(words: torch.Tensor) -> torch.Tensor:
    """compressed-tensors' [E, rows / 8, groups]."""
    return _each(lambda expert: _signed(_nibbles(expert.T).T), words)


def gptq_values(words: torch.Tensor) -> torch.Tensor:
    """[E, depth / 8, rows]."""
    return _each(lambda expert: _octets(expert.T), words)


def awq_values(words: torch.Tensor) -> torch.Tensor:
    """[E, depth, rows / 8]."""
    return _each(lambda expert: pack_nibbles(_awq_rows(expert)), words)


def awq_zeros(words: torch.Tensor) -> torch.Tensor:
    """[E, groups, rows / 8]."""
    return _each(lambda expert: _signed(_awq_rows(expert)), words)


def _each(convert: Repack, experts: torch.Tensor) -> torch.Tensor:
    first = convert(experts[0])
    converted = first.new_empty(len(experts), *first.shape)
    for target, expert in zip(converted, experts, strict=True):
        target.copy_(convert(expert))
    return converted


def _octets(words: torch.Tensor) -> torch.Tensor:
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    octets = _octets(words)
    return torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def _awq_rows(words: torch.Tensor) -> torch.Tensor:
    return _nibbles(words).unflatten(1, (-1, 8))[:, :, _AWQ_NIBBLES].flatten(1).T


def _signed(codes: torch.Tensor) -> torch.Tensor:
    return codes.to(torch.int8) - 8
