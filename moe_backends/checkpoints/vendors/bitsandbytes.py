"""bitsandbytes. Its 8-bit weights are `w8a16`. Its 4-bit codes index a table of values, which no format here has."""

import json
import math
from typing import Any

import torch

from moe_backends.base.checks import FLOATS, check_int
from moe_backends.checkpoints.module_format import Decoded, Expanded, ModuleFormat, Settings
from moe_backends.checkpoints.stored import StoredMatrix
from moe_backends.quantization.formats import Quantization

_STATE = "weight.quant_state.bitsandbytes__"


def format_of(settings: Settings, module: str) -> ModuleFormat | Expanded:
    if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
        return ModuleFormat(Quantization("w8a16", group_size="channel"), _decode_8_bit)
    return Expanded(f"bitsandbytes {settings.get('bnb_4bit_quant_type', 'fp4')}", _expand_4_bit, _sizes)


def _decode_8_bit(stored: StoredMatrix, quantization: Quantization) -> Decoded:
    if "weight_format" in stored and stored.read("weight_format", [torch.uint8], ()):
        raise ValueError(f"{stored.where('weight_format')} is not row-major; save it again with a newer bitsandbytes")
    values = stored.values("weight", [torch.int8], (stored.rows, stored.depth))
    return {"": values, "_scale": stored.scales("SCB", (stored.rows,)).float()[:, None] / 127}


def _expand_4_bit(stored: StoredMatrix) -> torch.Tensor:
    """The matrix is flattened, with the first of each two codes in the high nibble. Blocks may span rows."""
    state, count = _state(stored), stored.rows * stored.depth
    if state["shape"] != [stored.rows, stored.depth]:
        raise ValueError(
            f"{stored.where('weight')} unpacks to {state['shape']}; the config implies {[stored.rows, stored.depth]}"
        )
    words = math.ceil(count / 2) // stored.dtype("weight").itemsize  # for FSDP, the bytes may pose as floats
    pairs = stored.read("weight", [torch.uint8, torch.int8, *FLOATS], (words, 1)).flatten().view(torch.uint8)
    blocks = math.ceil(count / state["blocksize"])
    if "weight.nested_absmax" in stored:
        codes, size = stored.read("weight.absmax", [torch.uint8], (blocks,)), state["nested_blocksize"]
        outer = stored.scales("weight.nested_absmax", (math.ceil(blocks / size),))
        table = stored.scales("weight.nested_quant_map", (256,))
        scales = _look_up(table, codes, outer, size) + state["nested_offset"]
    else:
        scales = stored.scales("weight.absmax", (blocks,))
    codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[:count]
    values = _look_up(stored.scales("weight.quant_map", (16,)), codes, scales, state["blocksize"])
    return values.view(stored.rows, stored.depth)


def _look_up(table: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, size: int) -> torch.Tensor:
    factors = scales.float().repeat_interleave(min(size, len(codes)))[: len(codes)]
    return table.float().index_select(0, codes.int()) * factors


def _sizes(stored: StoredMatrix) -> tuple[int, int]:
    rows, depth = _state(stored)["shape"]
    return rows, depth


def _state(stored: StoredMatrix) -> dict[str, Any]:
    """Return the matrix's shape and block sizes, which are stored as the bytes of a JSON object."""
    key = stored.first_present(f"{_STATE}fp4") or f"{_STATE}nf4"
    content = stored.read(key, [torch.uint8], stored.shape(key)).numpy().tobytes()
    try:
        state = json.loads(content)
        rows, depth = state["shape"]
        sizes = {"rows": rows, "columns": depth, "blocksize": state["blocksize"]}
        if "weight.nested_absmax" in stored:
            sizes["nested_blocksize"] = state["nested_blocksize"]
            if not math.isfinite(state["nested_offset"]):
                raise ValueError("nested_offset is not finite")
        for name, size in sizes.items():
            check_int(name, size, 1)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{stored.where(key)} is damaged: {type(error).__name__}: {error}") from error
    return state
