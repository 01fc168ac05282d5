"""The two operators that sum each token's rows.

Both follow the documented formula, so a weight of 0 does not hide a row of NaN. One CANN kernel skips such rows, but
the documentation does not promise it.
"""

import torch

from tests.support.npu.rules import FLOATS, absent, expect, floats_of, require, within


def token_unpermute(chip, permuted_tokens, sorted_indices, probs, padded_mode, restore_shape):
    require(not padded_mode and restore_shape is None, "padded_mode and restore_shape are not supported")
    expect("permuted_tokens", permuted_tokens, floats_of(chip), (None, None))
    rows, hidden = permuted_tokens.shape
    expect("sorted_indices", sorted_indices, torch.int32, (rows,))
    probs = torch.ones(rows, 1) if probs is None else probs
    expect("probs", probs, floats_of(chip), (None, None))
    require(probs.numel() == rows, "probs must have one weight for each row")
    require(chip == "A5" or probs.shape[1] <= 512, "at most 512 experts to a token")
    # The 310P is in no table of supported chips, but CANN's page gives its limits and vllm-ascend calls it there.
    require(chip != "310P" or (hidden % 128 == 0 and hidden < 10240), "width must be a multiple of 128 below 10240")
    require(chip != "A5" or rows > 0, "no tensor may be empty")  # it runs finalize_routing's kernel
    # The page requires distinct rows. For choices that it has given a weight of 0, vllm-ascend relies on more:
    # it repeats a row, or passes -1 on the A5.
    within("sorted_indices", sorted_indices, -1 if chip == "A5" else 0, rows)
    weighted = sorted_indices[probs.flatten().abs() > 0]
    require((weighted >= 0).all(), "an index of -1 must have a weight of 0")
    require(len(weighted.unique()) == len(weighted), "a repeated index must have a weight of 0")
    picked = _pick(permuted_tokens, sorted_indices.reshape(probs.shape))
    return (picked * probs.float()[..., None]).sum(1).to(permuted_tokens.dtype)


def finalize_routing(
    chip, expanded_permuted_rows, skip1, skip2, bias, scales, expanded_src_to_dst_row, export_for_source_row,
    drop_pad_mode, k,
):  # fmt: skip
    rows, index, ids = expanded_permuted_rows, expanded_src_to_dst_row, export_for_source_row
    require(drop_pad_mode in (0, 1, 2, 3), "drop_pad_mode must lie in [0, 3]")
    dropping = drop_pad_mode % 2
    expect("expanded_permuted_rows", rows, floats_of(chip), (None,) * (2 + dropping))
    hidden = rows.shape[-1]
    # op-plugin's page lists only the A2 and the A5. The A3, the 310P and mixed dtypes are from CANN's.
    if chip == "310P":
        absent(skip1=skip1, skip2=skip2, bias=bias, export_for_source_row=ids)
        require(drop_pad_mode == 2 and hidden % 32 == 0, "drop_pad_mode must be 2 and the width a multiple of 32")
    if scales is not None:
        mixed = FLOATS if chip == "A5" else (rows.dtype, *[torch.float32] * (rows.dtype == torch.bfloat16))
        expect("scales", scales, mixed, (None, None))
        k = scales.shape[1]
    expect("expanded_src_to_dst_row", index, torch.int32, (None if scales is None else scales.numel(),))
    require(rows.numel() and len(index), "no tensor may be empty")
    require(k > 0 and len(index) % k == 0, "k must divide the number of indices")
    tokens = len(index) // k
    if dropping:
        require(len(rows) >= k, "rows of shape [E, C, H] must have E >= k")
    else:
        require(len(rows) == len(index), "there must be one row for each index")
    within("expanded_src_to_dst_row", index, -dropping, rows.numel() // hidden)

    index = index.reshape(tokens, k) if drop_pad_mode >= 2 else index.reshape(k, tokens).T
    picked = _pick(rows.flatten(0, -2), index)
    if ids is not None or bias is not None:
        expect("export_for_source_row", ids, torch.int32, (tokens, k))
    if bias is not None:
        expect("bias", bias, rows.dtype, (None, hidden))
        require(len(bias) >= k, "bias must have at least k experts")
        within("export_for_source_row", ids, 0, len(bias))
        picked = picked + bias.float()[ids]  # the page's reference adds it to a dropped row too
    total = (picked if scales is None else picked * scales.float()[..., None]).sum(1)
    require(skip1 is not None or skip2 is None, "skip2 needs skip1")
    for skip in (skip1, skip2):
        if skip is not None:
            expect("a skip", skip, rows.dtype, (tokens, hidden))
            total = total + skip.float()
    return total.to(rows.dtype)


def _pick(rows, index):
    """Gather rows into float32 [T, k, H], with zeros for an index of -1."""
    return rows[index].float().masked_fill(index[..., None] < 0, 0)
