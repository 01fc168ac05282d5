"""Unpacking the int32 words of GPTQ and AWQ, and finding NaN among e4m3 bytes."""

import torch

from moe_backends.quantization.repack import has_e4m3_nan, unpack_awq_words, unpack_words


def words(*values):
    return torch.tensor(values).int()[:, None]


def test_gptq_stores_the_first_code_in_the_lowest_bits():
    assert unpack_words(words(0x76543210, 0xFEDCBA98), 4).flatten().tolist() == list(range(16))
    assert unpack_words(words(0xFF800100), 8).tolist() == [[0, 1, 128, 255]]


def test_awq_stores_the_even_codes_before_the_odd_ones():
    assert unpack_awq_words(words(0x75316420, 0xFDB9ECA8)).flatten().tolist() == list(range(16))


def test_the_nan_check_agrees_with_torch_on_every_byte():
    codes = torch.arange(256, dtype=torch.uint8)
    assert [has_e4m3_nan(code) for code in codes] == codes.view(torch.float8_e4m3fn).float().isnan().tolist()
    assert has_e4m3_nan(codes)
    assert not has_e4m3_nan(codes[:0])
