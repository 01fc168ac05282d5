"""Offsets past 2^31 elements."""

import pytest
import torch

import moe_backends as mb
from moe_backends import chunks

pytestmark = pytest.mark.gpu


def probe(experts, hidden, inner, tokens, dtype):
    """Return x and weights like `Target.probe`'s, built directly on the GPU to avoid a second copy."""
    gate_up, down = (
        torch.zeros(experts, *shape, dtype=dtype, device="cuda") for shape in [(2 * inner, hidden), (hidden, inner)]
    )
    gate_up[:, 0, 0], gate_up[:, inner, 0], down[:, 0, 0] = 32, 1 / 32, torch.arange(experts) + 1
    x = torch.zeros(tokens, hidden, dtype=dtype, device="cuda")
    x[:, 0] = 1
    return x, gate_up, down


@pytest.mark.parametrize("chunked", [True, False])
def test_rows_times_stride(chunked, monkeypatch):
    if not chunked:
        monkeypatch.setattr(chunks, "MAX_TOKENS", 2**20)
        monkeypatch.setattr(chunks, "MAX_SCRATCH_BYTES", 2**40)
    ids = torch.arange(8, device="cuda").expand(32769, 8)
    y = mb.fused_experts(*probe(8, 8192, 16, 32769, torch.bfloat16), ids, torch.full(ids.shape, 1 / 8, device="cuda"))
    assert (y[:, 0] == 4.5).all()
    assert not y[:, 1:].any()


def test_expert_times_stride():
    x, gate_up, down = probe(257, 4096, 1024, 200, torch.float16)
    for tokens in (1, 200):
        ids, weights = torch.full((tokens, 1), 256, device="cuda"), torch.ones(tokens, 1, device="cuda")
        assert mb.fused_experts(x[:tokens], gate_up, down, ids, weights)[:, 0].tolist() == [257] * tokens
    # With interleaved rows there is no descriptor, and the kernel computes the address itself.
    gate_up[:, 1, 0], gate_up[:, 1024, 0] = 1 / 32, 0
    assert mb.fused_experts(x, gate_up, down, ids, weights, interleaved=True)[:, 0].tolist() == [257] * 200
